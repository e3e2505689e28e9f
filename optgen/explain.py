"""What a rule costs, and why: its passes, its bytes and its state, as the CPU and CUDA backends would run it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from optgen.dtypes import itemsize
from optgen.errors import SettingError
from optgen.ir.cut import Sweep, bytes_per_element
from optgen.ir.node import Level, Operand
from optgen.ir.printer import format_condition
from optgen.ir.program import STEP, Program
from optgen.ir.schedule import Pass, Stage, element_traffic
from optgen.language.settings import input_names
from optgen.language.spec import Spec
from optgen.plan.binding import Member
from optgen.plan.driver import plan
from optgen.plan.settings import settings_of
from optgen.plan.step import Step
from optgen.plan.tensors import GPU, HOST, typical_tensor

_PURPOSES = {
    "flag": "whether {} has its first value",
    "scale": "the largest code of each block",
    "master": "makes the weight an exact float32",
}


class PassRow(NamedTuple):
    level: str
    reads: str
    writes: str
    reductions: str
    moved: float  # bytes an element


class StateRow(NamedTuple):
    name: str
    kind: str  # "saved", or "hidden" for what the compiler added, which checkpoints hold too
    level: str
    initial: str
    format: str
    reason: str
    size: int | None  # in bytes, where the shape is known


@dataclass(frozen=True)
class Explanation:
    """Of one variant."""

    condition: str
    program: Program
    passes: list[PassRow]
    launches: int
    bytes_per_element: float
    quiet_bytes_per_element: float  # on the steps that take no periodic branch
    floor: float  # bytes an element, if each array were read once and written once
    states: list[StateRow]
    state_bytes_per_parameter: float  # without a shape, of the element-level state alone
    weight_bytes_per_parameter: float  # of the weight and its gradient


def explain(
    spec: Spec, values: Mapping[str, Any], dtype: str, shape: tuple[int, ...] | None = None, name: str = "weight"
) -> list[Explanation]:
    """For resolved settings, on a GPU unless they name the CPU backend. Without a shape, one for each variant."""
    if (backend := values.get("backend") or "cuda") not in ("cuda", "cpu"):
        raise SettingError(f"only the CPU and CUDA backends run in passes: `backend` cannot be {backend!r} here")
    tensor = typical_tensor(dtype, shape, name, GPU if backend == "cuda" else HOST)
    step = plan(spec, [settings_of(spec, values, input_names(spec))], [tensor], backend)
    default = "as state_dtype asks" if values.get("state_dtype") else "the default for the parameter's dtype"
    return [_explain(replace(step, members=[member]), default) for member in step.members]


def _explain(step: Step, default: str) -> Explanation:
    """Of a step of one tensor. `default` is the reason for a format that has no other."""
    (member,), schedule, program = step.members, step.schedule, step.members[0].program
    variant = step.variant_of(member.binding)
    sweeps = [work for work in schedule.work_of(variant) if isinstance(work, Sweep)]
    loaded = {operand for sweep in sweeps for operand in sweep.loads().values()}
    stored = {operand for sweep in sweeps for operand in sweep.stores}
    if not member.tensor.is_generic and (count := math.prod(member.binding.param.shape)):
        state_bytes = sum(buffer.size for buffer in member.binding.buffers) / count
    else:
        state_bytes = _bytes(operand for operand in program.states if operand.level == Level.ELEMENT)
    guards = [format_condition(guard, holds) for guard, holds in program.guards.items() if holds is not None]
    return Explanation(
        " and ".join(guards),
        schedule.unit.variants[variant],
        list(map(_pass, schedule.stages)),
        len(schedule.passes),
        schedule.bytes_per_element(variant),
        schedule.bytes_per_element(variant, is_quiet=True),
        _bytes(operand for operand in (*loaded, *stored) if operand.role != "scratch"),
        [_state(operand, member, default) for operand in program.states],
        state_bytes,
        _bytes(operand for operand in program.operands if operand.role in ("param", "grad")),
    )


def _bytes(operands: Iterable[Operand]) -> float:
    return sum(map(bytes_per_element, operands))


def _names(operands: Iterable[Operand]) -> str:
    return ", ".join(sorted({operand.name for operand in operands}))


def _pass(stage: Stage) -> PassRow:
    if not isinstance(stage, Pass):
        return PassRow("matrix products", "", "", "", 0)
    *_, work = stage.work.values()
    reduced = dict.fromkeys(f"{node.op} per {node.level}" for link in work.links for node in link.reductions)
    moved = sum(map(_bytes, element_traffic(work)))
    return PassRow(str(stage.level), _names(stage.reads), _names(stage.writes), ", ".join(reduced), moved)


def _state(operand: Operand, member: Member, default: str) -> StateRow:
    lowered, formats = member.binding.lowered, member.binding.specialized.formats
    declared = next((o for o in lowered.program.states if (o.name, o.level) == (operand.name, operand.level)), operand)
    initial = f"{declared.fill:g}"
    if declared in lowered.starts:
        initial = format_condition(lowered.starts[declared].arguments[-1], True)
    if operand.kind != "state":
        reason = _PURPOSES[operand.kind].format(operand.of)
    elif declared in formats:
        reason = formats[declared].reason or default
    else:
        reason = "counts the applied updates" if operand.name == STEP.name else "too small to narrow"
    kind = "saved" if operand.kind == "state" else "hidden"
    level = f"block of {operand.block}" if operand.kind == "scale" else str(operand.level)
    size = None if member.tensor.is_generic else math.prod(member.binding.shape_of(operand)) * itemsize(operand.dtype)
    return StateRow(operand.name, kind, level, initial, operand.dtype, reason, size)
