"""The C++ that is the same for every rule, in `templates/include`."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from optgen.bundled import bundled
from optgen.emit.c_api.sizes import sizes_text
from optgen.emit.native.tables import LAUNCH, SPARSE_TENSOR, STEP, TENSOR, Field
from optgen.emit.render import render
from optgen.ir.ops import BLOCK
from optgen.plan import geometry
from optgen.rows import PADDING_ID

INCLUDE = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)  # the line by which one header takes in another
_GEOMETRY = (
    *("THREADS", "WARP", "CPU_FOLD_ITEMS", "LOCAL_VALUES", "LONGEST_WHOLE_ROW"),
    *("FAN", "DIRECTORY_ROWS", "SORT_TILE", "MERGE_COLUMNS"),
)


class _Shared(NamedTuple):
    """The context of `tables.h.j2`: what the headers and the host have to agree on."""

    constants: Mapping[str, int]
    tensor: Sequence[Field] = TENSOR
    sparse_tensor: Sequence[Field] = SPARSE_TENSOR
    step: Sequence[Field] = STEP
    launch: Sequence[Field] = LAUNCH


class _Sizes(NamedTuple):
    sizes: str


@functools.cache
def header(name: str) -> str:
    if name == "tables.h":
        constants = {"BLOCK": BLOCK, "PADDING_ID": PADDING_ID, **{key: getattr(geometry, key) for key in _GEOMETRY}}
        return render("include/tables.h.j2", _Shared(constants))
    if name == "sizes.h":
        return render("include/sizes.h.j2", _Sizes(sizes_text()))
    return (bundled("templates") / "include" / name).read_text(encoding="utf-8")


@functools.cache
def pasted(name: str) -> str:
    """Returns a header with all that it includes pasted in, for a compiler that is handed one text."""
    return INCLUDE.sub(lambda line: pasted(line[1]), header(name))
