"""A schedule as the text of `kernel.cu` or `cpu.cpp`."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace

from optgen.emit.native.expressions import C_TYPES
from optgen.emit.native.folds import FoldCode, fold_code
from optgen.emit.native.headers import constants_for, header, headers_for
from optgen.emit.native.occupancy import MOST_RESIDENT_BLOCKS
from optgen.emit.native.sweeps import SweepCode, sweep_code
from optgen.emit.native.tables import LAUNCH, ROWS_VALID, Tables, tables_of
from optgen.emit.render import ascii_identifier, render
from optgen.ir.cut import Sweep
from optgen.ir.fuse import fuse
from optgen.ir.link import Unit
from optgen.ir.node import Level, apply, make
from optgen.ir.ops import BLOCK
from optgen.ir.printer import describe_leaf, format_condition
from optgen.ir.program import Access
from optgen.ir.schedule import AllReduce, Chain, Fold, Pass, Schedule, schedule
from optgen.plan import geometry

UPLOAD_WORDS = (496, 4088)  # what fits in a kernel's arguments: small, and as large as CUDA 12.1 allows


@dataclass(frozen=True)
class _PassCode:
    level: str
    work: dict[int, list[SweepCode | FoldCode]]  # each variant's links

    @property
    def resident_blocks(self) -> int:
        codes = (code for links in self.work.values() for code in links if isinstance(code, SweepCode))
        return min((code.resident_blocks for code in codes), default=MOST_RESIDENT_BLOCKS)


@functools.lru_cache(maxsize=128)
def native_schedule(unit: Unit, has_layouts: bool = True, scopes: tuple[Level, ...] | None = None) -> Schedule:
    """Of a unit of localized programs. `scopes` has each one's `geometry.scope_of`, by default for a plain matrix."""
    if any(program.access is not Access.DENSE for program in unit.variants):
        # A bad row id cannot raise on a device, so there it skips the step.
        is_valid = apply("ne", make("hyper", (), ROWS_VALID, Level.MODEL), 0)
        unit = replace(unit, applied=apply("and", unit.applied, is_valid))
    scopes = scopes or tuple(map(geometry.scope_of, unit.variants))
    return Schedule(unit, fuse(schedule(unit).stages, scopes), scopes, has_layouts)


def emit_cuda(schedule: Schedule, note: str = "") -> str:
    """`note` says in the header which variant this is."""
    return _emit("kernel.cu.j2", schedule, note, is_cuda=True)


def emit_cpp(schedule: Schedule, note: str = "") -> str:
    return _emit("cpu.cpp.j2", schedule, note, is_cuda=False)


def _emit(template: str, schedule: Schedule, note: str, is_cuda: bool) -> str:
    tables, unit = tables_of(schedule), schedule.unit
    walks = [geometry.walk_of(p, scope, is_cuda) for p, scope in zip(unit.variants, schedule.scopes, strict=True)]

    def code(name: str, variant: int, link: Sweep | Fold) -> SweepCode | FoldCode:
        if isinstance(link, Sweep):
            return sweep_code(name, tables, variant, link, walks[variant])
        return fold_code(name, tables, variant, link)

    passes = []
    for index, stage in enumerate(schedule.passes):
        work = {}
        for variant, each in stage.work.items():
            name = f"Pass{index}" + f"Variant{variant}" * (len(stage.work) > 1)
            is_chain = isinstance(each, Chain)
            work[variant] = [code(name + f"Link{k}" * is_chain, variant, link) for k, link in enumerate(each.links)]
        passes.append(_PassCode(stage.level.name, work))
    is_sparse, has_blocks = tables.is_sparse, any(map(geometry.has_blocks, unit.variants))
    has_tiles = any(walk.is_tiled for walk in walks)
    return render(
        template,
        name=ascii_identifier(unit.name),
        manual=[_comment(line) for line in [*_manual(tables, walks), *[""] * bool(note), *note.splitlines()]],
        structs={
            struct: [field._replace(comment=_comment(field.comment)) for field in fields]
            for struct, fields in {"Tensor": tables.tensor, "Step": tables.step, "Launch": LAUNCH}.items()
        },
        is_cuda=is_cuda,
        hypers=tables.hyper_names.values(),
        array_count=tables.arrays_per_tensor,
        rows_valid=tables.hyper_names.get(ROWS_VALID),
        passes=passes,
        header=header,
        headers=headers_for(is_cuda, is_sparse=is_sparse, has_tiles=has_tiles, has_blocks=has_blocks),
        constants=constants_for(is_cuda, is_sparse=is_sparse),
        has_blocks=has_blocks,
        summed={
            variant: (C_TYPES[slots.grad.dtype], C_TYPES[program.dtype])
            for variant, (program, slots) in enumerate(zip(unit.variants, tables.variants, strict=True))
            if program.access in (Access.LAZY, Access.SCATTERED) and slots.grad in program.operands
        },
        has_layouts=schedule.has_layouts,
        has_variants=len(unit.variants) > 1,
        local_buffers=max(len(slots.locals) for slots in tables.variants),
        is_sparse=is_sparse,
        geometry=geometry,
        block=BLOCK,
        upload_words=UPLOAD_WORDS,
    )


def _comment(text: str) -> str:
    """Printable ASCII with nothing that could end a // comment or carry it on to the next line."""
    return re.sub(r"[^ -~]|\\|\?(?=\?)", lambda match: f"<U+{ord(match[0]):04X}>", text)


def _manual(tables: Tables, walks: list[geometry.Walk]) -> list[str]:
    """What a caller has to put in each slot, and the order of the passes."""
    unit = tables.schedule.unit
    lines = [""]
    for variant, (program, slots, walk) in enumerate(zip(unit.variants, tables.variants, walks, strict=True)):
        guards = [format_condition(guard, holds) for guard, holds in program.guards.items() if holds is not None]
        lines.append(f"variant {variant}{', where ' * bool(guards)}{' and '.join(guards)}:")
        contents = {
            "operands": [
                f"{o.name} ({o.dtype} per {o.level}{f', first {o.fill:g}' * (o.role == 'state')})"
                for o in slots.operands
            ],
            "arrays": [f"{operand.name} ({operand.dtype})" for operand in slots.arrays],
            "layouts": [operand.name for operand in slots.layouts],
            "facts": [describe_leaf(node) for node in slots.facts],
            "buffers": [
                f"{b.dtype} per {b.node.level}" + (f" in parts by {b.node.attribute}" if b.is_partial else "")
                for b in slots.buffers
            ],
        }
        lines += [f"  {kind}[{index}]: {item}" for kind, items in contents.items() for index, item in enumerate(items)]
        whole_rows = ", with tiles_per_chunk a multiple of column_tiles" * (walk.scope == Level.ROW)
        lines.append(f"  chunks: by tiles{whole_rows}" if walk.is_tiled else f"  chunks: of {walk.chunk} elements")
    lines.append("a step is, in order:")
    for stage in tables.schedule.stages:
        if isinstance(stage, Pass):
            lines.append(f"  pass {tables.schedule.passes.index(stage)}, per {stage.level}")
        else:
            lines.append("  an all-reduce" if isinstance(stage, AllReduce) else "  matrix products, by the caller")
    return lines
