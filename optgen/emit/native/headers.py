"""The C++ that is the same for every rule: which headers of `templates/include` a module takes, and their constants."""

import functools

from optgen.bundled import bundled
from optgen.ir.ops import BLOCK
from optgen.plan import geometry
from optgen.rows import PADDING_ID


@functools.cache
def header(name: str) -> str:
    """Its text, to be pasted in, so that an emitted module is one file."""
    return (bundled("templates") / "include" / name).read_text(encoding="utf-8")


def headers_for(is_cuda: bool, *, is_sparse: bool, has_tiles: bool, has_blocks: bool) -> list[str]:
    """Those that come before the rule's own code, in order."""
    target = "cuda" if is_cuda else "cpu"
    is_needed = {
        "numbers.h": True,
        "places.h": True,
        f"{target}_lanes.h": True,
        f"{target}_blocks.h": has_blocks,
        "rows.h": is_sparse,
        "access.h": True,
        "cuda_totals.h": is_cuda,
        f"{target}_loops.h": True,
        "tiles.h": has_tiles,
        f"{target}_tiles.h": has_tiles,
    }
    return [name for name in is_needed if is_needed[name]]


def constants_for(is_cuda: bool, *, is_sparse: bool) -> dict[str, int]:
    """The numbers on which the headers and the host have to agree."""
    constants = {"BLOCK": BLOCK, "LOCAL_VALUES": geometry.LOCAL_VALUES}
    if is_cuda:
        constants |= {"THREADS": geometry.THREADS, "WARP": geometry.WARP}
    else:
        constants |= {"FOLD_ITEMS": geometry.CPU_FOLD_ITEMS}
    if is_sparse:
        constants |= {"FAN": geometry.FAN, "DIRECTORY_ROWS": geometry.DIRECTORY_ROWS, "PADDING_ID": PADDING_ID}
    if is_sparse and is_cuda:
        constants |= {"SORT_TILE": geometry.SORT_TILE, "MERGE_COLUMNS": geometry.MERGE_COLUMNS}
    return constants
