"""The files that give a package's kernels their C API."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optgen.dtypes import itemsize, numpy_dtype, working_dtype
from optgen.emit.c_api import text
from optgen.emit.c_api.branches import choice_lines, fact_text, patterns_of
from optgen.emit.c_api.hypers import Field, fields_of, hyper_entries
from optgen.emit.native.expressions import declared
from optgen.emit.native.tables import Tables, tables_of
from optgen.emit.render import render
from optgen.ir.node import TRUE, Level, Operand
from optgen.ir.stages import Schedule
from optgen.language.spec import Spec
from optgen.plan.cache_groups import CACHED_ELEMENTS, rereading_stages
from optgen.plan.every_shape import MOST_AXES, EveryShape
from optgen.plan.geometry import SELDOM_BLOCKS, walk_of

HOST_FILE = "host.hpp"
SHARED_FILES = ("host_rule.h", "host_api.h", "package.cmake")  # the support files that the API's own include
_LONGEST_LIST = 150


class _Array(NamedTuple):
    dtype: str

    @property
    def pointee(self) -> str:
        """The C type of an element. A 16-bit float is `void`, since C has none and each library has its own."""
        return {"float32": "float", "float64": "double"}.get(self.dtype, "void")


class _Header(NamedTuple):
    """The context of `c_api/header.h.j2`. The lists of names are text for comments."""

    name: str
    title: str
    devices: Sequence[str]
    fields: list[Field]
    param: _Array
    grad: _Array
    has_names: bool
    is_sparse: bool
    can_skip: bool
    state_names: str
    input_names: str
    report_names: str
    most_axes: int = MOST_AXES


class _Host(NamedTuple):
    """The context of `c_api/host.hpp.j2` and `c_api/CMakeLists.txt.j2`."""

    name: str
    support: str
    declarations: list[str]
    choice: list[str]


def api_files(
    spec: Spec, values: Mapping[str, Any], planned: EveryShape, name: str, support: str, devices: Sequence[str]
) -> dict[str, str]:
    """Returns the text of the API's files by name. `support` is the path from the package to the shared headers."""
    schedule, tensor = planned.step.schedule, planned.step.members[0].tensor
    tables, can_skip = tables_of(schedule), schedule.unit.applied is not TRUE
    fields, patterns = fields_of(spec, values, tables), patterns_of(planned.branches)
    stored = (operand for slots in tables.variants for operand in slots.operands if operand.role == "state")
    states = list(dict.fromkeys([*tables.model_states, *stored]))
    state_names = dict.fromkeys(state.name for state in states)
    inputs = [key for key, setting in spec.settings.items() if setting.kind == "input" and setting.level != "model"]
    real = working_dtype(tensor.param.dtype)
    header = _Header(
        name,
        text.comment(spec.name),
        devices,
        fields,
        _Array(tensor.param.dtype),
        _Array(tensor.grad.dtype),
        bool(patterns),
        tables.is_sparse,
        can_skip,
        _listed(state_names),
        _listed(f"{each} ({real} per {spec.settings[each].level})" for each in inputs),
        _listed(each + " (per tensor)" * (each not in schedule.unit.reports) for each in tables.reports),
    )
    rereading = rereading_stages(schedule)
    constants = {
        "PARAM_BYTES": itemsize(tensor.param.dtype),
        "GRAD_BYTES": itemsize(tensor.grad.dtype),
        "REAL_BYTES": itemsize(real),
        "MOST_STATES": len(state_names),
        "MODEL_VALUES": len(tables.model_values),
        "MODEL_REPORTS": len(schedule.unit.reports),
        "CAN_SKIP": int(can_skip),
        "FIRST_REREADING": rereading.start,
        "END_REREADING": rereading.stop,
        "CACHED_ELEMENTS": CACHED_ELEMENTS,
    }
    lists = {
        ("HyperField", "HYPER_FIELDS"): list(hyper_entries(fields, tables)),
        ("State", "STATES"): list(map(_state, states)),
        ("int", "STATES_OF_MODEL"): [str(states.index(state)) for state in tables.model_states],
        ("const char*", "INPUT_NAMES"): list(map(text.string, inputs)),
        ("const char*", "REPORT_NAMES"): list(map(text.string, tables.reports)),
        ("const char*", "PATTERNS"): list(map(text.string, patterns.values())),
        ("Variant", "VARIANTS"): [_variant(planned, tables, k, states, inputs) for k in range(len(tables.variants))],
        ("Stage", "STAGES"): [_stage(schedule, number) for number in range(len(schedule.passes))],
    }
    places = {hyper: place for field in fields for hyper, place in field.places.items()}
    host = _Host(name, support, _declarations(constants, lists), choice_lines(planned.branches, places))
    texts = [render("c_api/header.h.j2", header), render("c_api/host.hpp.j2", host)]
    return dict(zip(api_file_names(name), [*texts, render("c_api/CMakeLists.txt.j2", host)], strict=True))


def api_file_names(name: str) -> tuple[str, str, str]:
    return f"{name}.h", HOST_FILE, "CMakeLists.txt"


def _declarations(constants: Mapping[str, int], lists: Mapping[tuple[str, str], list[str]]) -> list[str]:
    """Declares constants and lists in C++. The key of a list is its items' type and its name."""
    short, lines = [("constexpr i64", f"{name} = {value}") for name, value in constants.items()], []
    for (type, name), items in lists.items():
        if len(whole := f"{name} = {text.braced(*items)}") <= _LONGEST_LIST:
            short.append((f"constexpr List<{type}>", whole))
        else:
            lines += [f"constexpr List<{type}> {name} = {{", *(f"    {item}," for item in items), "};"]
    return declared(short) + lines


def _listed(names: Iterable[str]) -> str:
    return text.comment(", ".join(names))


def _state(state: Operand) -> str:
    size = itemsize(state.dtype)
    with np.errstate(over="ignore"):
        fill = int(np.full(8 // size, state.fill, numpy_dtype(state.dtype)).view(np.uint64)[0]) if state.fill else 0
    names = map(text.string, (state.name, state.dtype))
    return text.braced(*names, size, state.level.name, state.block, f"0x{fill:016X}" if fill else 0)


def _stage(schedule: Schedule, number: int) -> str:
    stage = schedule.passes[number]
    blocks = 1 if stage.level == Level.TENSOR else SELDOM_BLOCKS * (schedule.when(stage) is not TRUE)
    return text.braced(f"OPTGEN_PASS({number})", stage.level.name, blocks, text.braced(*stage.work))


def _variant(planned: EveryShape, tables: Tables, number: int, states: list[Operand], inputs: list[str]) -> str:
    slots = tables.variants[number]
    program = tables.schedule.unit.variants[number]
    branch, has_blocks, is_collapsed, prelude = planned.purposes.get(number, (-1, False, False, None))
    cpu, cuda = (walk_of(program, tables.schedule.chunk_levels[number], is_cuda) for is_cuda in (False, True))
    sizes = f"BY_DEVICE({cpu.width}, {cuda.width})", f"BY_DEVICE({cpu.chunk}, {cuda.chunk})"
    patches = "!OPTGEN_CUDA" if cpu.has_patches else False
    buffers = []
    for node, is_partial, dtype in slots.buffers:
        source = node.attribute if is_partial else node.level
        buffers.append(
            text.braced(node.level.name, source.name, 0 if is_partial and node in slots.locals else itemsize(dtype))
        )
    return text.braced(
        branch,
        -1 if prelude is None else prelude,
        program.access.name,
        has_blocks,
        is_collapsed,
        text.braced("OPTGEN_CUDA", *sizes, cpu.is_tiled, cpu.folds_columns, cpu.chunk_level.name, patches),
        text.braced(*(-1 if operand.role == "param" else states.index(operand) for operand in slots.operands)),
        text.braced(*(inputs.index(operand.name) for operand in slots.arrays if operand.role == "input")),
        text.braced(*map(fact_text, slots.facts)),
        text.braced(*buffers),
    )
