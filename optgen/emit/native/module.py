"""A schedule as the text of `kernel.cu` or `cpu.cpp`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from optgen.emit.native.expressions import C_TYPES, declared
from optgen.emit.native.folds import FoldCode, FoldWriter
from optgen.emit.native.headers import pasted
from optgen.emit.native.occupancy import MOST_RESIDENT_BLOCKS
from optgen.emit.native.sweeps import SweepCode, sweep_code
from optgen.emit.native.tables import Tables, tables_of
from optgen.emit.render import comment_text, render
from optgen.ir.cut import Sweep
from optgen.ir.node import TRUE, Level, Operand
from optgen.ir.printer import format_case
from optgen.ir.program import Access, Program
from optgen.ir.stages import Pass, Schedule, Work
from optgen.plan import geometry
from optgen.plan.step import ROWS_VALID

_TEMPLATE = "native/module.cpp.j2"
UPLOAD_WORDS = (496, 4088)  # what fits in a kernel's arguments: small, and as large as CUDA 12.1 allows


class Export(NamedTuple):
    """What a package's file has of its own. A module for the runtime has its headers pasted in instead."""

    name: str
    support: str  # the path to the headers
    comment: Sequence[str] = ()
    last_line: str = ""


class _PassCode(NamedTuple):
    function: str  # the call that runs one block of the pass
    works: list[SweepCode | FoldCode]
    resident_blocks: int
    is_reversed: bool  # whether its first CUDA block takes the last chunk


class _Module(NamedTuple):
    """The context of `native/module.cpp.j2`."""

    is_cuda: bool
    is_sparse: bool
    comment: Sequence[str]
    macros: dict[str, object]
    namespace: str
    declarations: list[str]  # of the constants that the support code needs
    support: str
    last_line: str
    passes: list[_PassCode]
    summed: dict[int, tuple[str, str]]  # for each variant that sums repeated ids: the types of the terms and the sums


def emit_cuda(schedule: Schedule, export: Export | None = None) -> str:
    return render(_TEMPLATE, _module(schedule, True, export))


def emit_cpp(schedule: Schedule, export: Export | None = None) -> str:
    return render(_TEMPLATE, _module(schedule, False, export))


def without_spills(schedule: Schedule) -> Callable[[str, str], str]:
    """Returns a `revise` for `build_cuda`, which takes one resident block from each pass where ptxas spills."""
    spills = Counter[int]()

    def revise(source: str, log: str) -> str:
        spills.update(set(map(int, re.findall(r"spilled to local memory in function 'optgen_pass_(\d+)'", log))))
        return render(_TEMPLATE, _module(schedule, True, None, spills)) if spills else source

    return revise


def _module(schedule: Schedule, is_cuda: bool, export: Export | None, spills: Mapping[int, int] = {}) -> _Module:
    tables, programs = tables_of(schedule), schedule.unit.variants
    parts = {
        "OPTGEN_SPARSE": tables.is_sparse,
        "OPTGEN_BLOCKS": any(program.has_blocks for program in programs),
        "OPTGEN_LOCAL_BUFFERS": max(len(slots.locals) for slots in tables.variants),
    }
    lengths = {**tables.lengths, "ARRAYS": tables.arrays_per_tensor}
    declarations = [
        *declared(("constexpr int", f"{name} = {length}") for name, length in lengths.items()),
        f"constexpr bool HAS_LAYOUTS = {str(schedule.has_layouts).lower()};  // whether any array may be strided",
        f"enum {{ {', '.join([*tables.hyper_names.values(), 'HYPERS'])} }};",
    ]
    if tables.is_sparse:
        declarations.append(f"[[maybe_unused]] constexpr int ROWS_VALID = {tables.hyper_names[ROWS_VALID]};")
    device = "cuda" if is_cuda else "cpu"
    namespace = f"optgen_{export.name}_{device}" if export else "optgen"
    macros: dict[str, object] = {"OPTGEN_NAMESPACE": namespace} if export else {}
    return _Module(
        is_cuda,
        tables.is_sparse,
        comment=export.comment if export else (),
        macros=macros | {name: int(value) for name, value in parts.items() if value},
        namespace=namespace,
        declarations=declarations,
        support=f'#include "{export.support}/{device}_support.h"' if export else pasted(f"{device}_support.h"),
        last_line=export.last_line if export else "",
        passes=[_pass(tables, k, stage, is_cuda, spills.get(k, 0)) for k, stage in enumerate(schedule.passes)],
        summed={
            variant: (C_TYPES[slots.grad.dtype], C_TYPES[program.dtype])
            for variant, (program, slots) in enumerate(zip(programs, tables.variants, strict=True))
            if program.access in (Access.LAZY, Access.SCATTERED) and slots.grad in program.operands
        },
    )


def _case(program: Program, chunk_level: Level) -> str:
    """Describes a variant's tensors, for a comment."""
    is_narrow = any(operand.role == "param" and operand.dtype != "float64" for operand in program.stores)
    shape = {Level.ROW: "a chunk holds whole rows", Level.MATRIX: "the matrices are small"}.get(chunk_level)
    shape = "the matrices are 1 x 1" if is_narrow and program.dtype == "float64" else shape
    return comment_text(" and ".join(filter(None, [format_case(program), shape])))


def _is_stream(program: Program, work: Work, codes: Sequence[SweepCode | FoldCode]) -> bool:
    """Whether the work is lazy and reduces nothing but rows, so that the CPU can run it as in `cpu_stream.h`."""
    if not program.access.is_lazy or not isinstance(codes[0], SweepCode):
        return False
    has_quiet_form = any(isinstance(code, SweepCode) and code.quiet for code in codes)
    return not has_quiet_form and all(node.level == Level.ROW for link in work.links for node in link.reductions)


def _mark_repeated_loads(work: Work, codes: Sequence[SweepCode | FoldCode]) -> None:
    """Spares a link of a stream the prefetching of rows that earlier links have asked for."""
    loaded: set[Operand] = set()
    for link, code in zip(work.links, codes, strict=True):
        if isinstance(link, Sweep):
            code.constants += [("bool", "LOADS_NEW_ARRAYS = false")] * loaded.issuperset(link.loads().values())
            loaded.update(link.loads().values())


def _pass(tables: Tables, index: int, stage: Pass, is_cuda: bool, spills: int) -> _PassCode:
    programs, works = tables.schedule.unit.variants, list[SweepCode | FoldCode]()
    names = []
    for variant, work in stage.work.items():
        is_shared = len(programs) == 1 or stage.level == Level.MODEL
        case = "" if is_shared else _case(programs[variant], tables.schedule.chunk_levels[variant])
        for place, link in enumerate(work.links):
            name = f"Pass{index}" + f"Variant{variant}" * (not is_shared) + f"Link{place}" * (len(work.links) > 1)
            code: SweepCode | FoldCode
            if isinstance(link, Sweep):
                walk = geometry.walk_of(programs[variant], tables.schedule.chunk_levels[variant], is_cuda)
                code = sweep_code(name, tables, variant, link, walk)
            else:
                code = FoldWriter(tables, variant, link).code(name)
            code.constants += [("int", f"VARIANT = {variant}")] * (not is_shared)
            code.constants += [("bool", "FOLLOWS = true")] * (place > 0)
            code.title = "For the model" if stage.level == Level.MODEL else f"For each {code.level.lower()}"
            code.title += f", where {case}" * bool(case)
            works.append(code)
        codes = works[-len(work.links) :]
        links = ", ".join(code.name for code in codes)
        is_stream = not is_cuda and _is_stream(programs[variant], work, codes)
        names.append(f"Stream<{links}>" if is_stream else links)
        if is_stream:
            _mark_repeated_loads(work, codes)
    blocks = min((code.resident_blocks for code in works if isinstance(code, SweepCode)), default=MOST_RESIDENT_BLOCKS)
    arguments = ", ".join([stage.level.name, *names])
    is_seldom = tables.schedule.when(stage) is not TRUE and stage.level != Level.TENSOR
    function = f"run_pass_if_due<{geometry.SELDOM_BLOCKS}, {arguments}>" if is_seldom else f"run_pass<{arguments}>"
    # Passes over the elements go back and forth, so that each starts on what the last has left in the cache.
    later = sum(each.level == Level.ELEMENT for each in tables.schedule.passes[index + 1 :])
    return _PassCode(function, works, max(blocks - spills, 1), stage.level == Level.ELEMENT and later % 2 == 1)
