"""Works out a rule's passes, bytes and state, as the CPU and CUDA backends would run it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from optgen.dtypes import itemsize
from optgen.errors import SettingError
from optgen.ir.alternatives import is_known_to_host, next_tests, tested_states
from optgen.ir.calls import as_calls
from optgen.ir.cut import Sweep, bytes_per_element
from optgen.ir.node import TRUE, Level, Operand, find, in_order
from optgen.ir.ops import DECOMPOSITIONS, SOLVES
from optgen.ir.printer import format_condition
from optgen.ir.program import STEP, Program
from optgen.ir.shapes import level_shape
from optgen.ir.stages import MODEL, Pass, Schedule, Stage, element_traffic
from optgen.language.spec import Spec
from optgen.plan.binding import Member
from optgen.plan.driver import plan_one_group
from optgen.plan.forecast import STEPS, Alternative, forecast
from optgen.plan.step import Step
from optgen.plan.tensors import GPU, HOST, typical_tensor

_PRODUCTS = ("product", "symmetric_product")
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


class OperationRow(NamedTuple):
    """Calls of the host library that are alike."""

    name: str
    shapes: str
    calls: int
    flops: int | None  # of one call, for a product of known shapes; a symmetric one may need as few as half


class KindOfStep(NamedTuple):
    """One of the ways through a rule's costly branches."""

    when: str
    launches: int
    operations: list[OperationRow]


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
    """The costs of one variant. If it has costly branches, the passes and bytes are those of its most frequent step."""

    condition: str
    program: Program
    passes: list[PassRow]
    launches: int
    bytes_per_element: float
    quiet_bytes_per_element: float  # on the steps that take no periodic branch
    floor: float  # bytes an element, if each array were read once and written once
    kinds: list[KindOfStep]  # none for a rule without matrix work
    syncs: list[str]  # what makes a GPU's host wait
    states: list[StateRow]
    state_bytes_per_parameter: float  # without a shape, of the element-level state alone
    weight_bytes_per_parameter: float  # of the weight and its gradient


def explain(
    spec: Spec, values: Mapping[str, Any], dtype: str, shape: tuple[int, ...] | None = None, name: str = "weight"
) -> list[Explanation]:
    """Explains resolved settings on a GPU, or on the CPU if they name it. Without a shape, it covers each variant."""
    if (backend := values.get("backend") or "cuda") not in ("cuda", "cpu"):
        raise SettingError(f"only the CPU and CUDA backends run in passes: `backend` cannot be {backend!r} here")
    tensor = typical_tensor(dtype, shape, name, GPU if backend == "cuda" else HOST)
    step = plan_one_group(spec, values, [tensor], backend)
    default = "as state_dtype asks" if values.get("state_dtype") else "the default for the parameter's dtype"
    return [_explain(replace(step, members=[member]), default) for member in step.members]


def _explain(step: Step, default: str) -> Explanation:
    """Explains a step of one tensor. `default` is the reason to show for a format that has no other."""
    (member,), program = step.members, step.members[0].program
    alternatives = forecast(member.binding)
    steps = [step.running([each.program]) for each in alternatives]
    schedule, variant = steps[0].schedule, steps[0].variant_of(steps[0].members[0].binding)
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
        [row for stage in schedule.stages for row in _passes(stage, schedule, variant)],
        len(schedule.passes),
        schedule.bytes_per_element(variant),
        schedule.bytes_per_element(variant, is_quiet=True),
        _bytes(operand for operand in (*loaded, *stored) if operand.role != "scratch"),
        list(map(_kind, alternatives, steps)) if program.has_products else [],
        list(_syncs(program, alternatives)) if step.target == "cuda" else [],
        [_state(operand, member, default) for operand in program.states],
        state_bytes,
        _bytes(operand for operand in program.operands if operand.role in ("param", "grad")),
    )


def _bytes(operands: Iterable[Operand]) -> float:
    return sum(map(bytes_per_element, operands))


def _names(operands: Iterable[Operand]) -> str:
    return ", ".join(sorted({operand.name for operand in operands}))


def _passes(stage: Stage, schedule: Schedule, main: int) -> Iterator[PassRow]:
    """Yields a row for each shape that the stage works on."""
    if not isinstance(stage, Pass):
        yield PassRow("matrix products", "", "", "", 0)
        return
    for variant, work in stage.work.items():
        is_main, alone = variant in (main, MODEL), Pass(stage.level, {variant: work})
        level = str(stage.level) if is_main else f"{stage.level} of {schedule.unit.variants[variant].frame.lengths}"
        reduced = dict.fromkeys(f"{node.op} per {node.level}" for link in work.links for node in link.reductions)
        moved = sum(map(_bytes, element_traffic(work)))
        if is_main or alone.reads or alone.writes or reduced:
            yield PassRow(level, _names(alone.reads), _names(alone.writes), ", ".join(reduced), moved)


def _kind(alternative: Alternative, step: Step) -> KindOfStep:
    (member,), steps = step.members, alternative.steps
    when = "every step" if len(steps) == STEPS else f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps[:3]))}"
    when += f", ... ({len(steps):,} of the first {STEPS:,})" * (3 < len(steps) < STEPS)
    tests = " and ".join(format_condition(test, holds) for test, holds in alternative.assumed.items())
    program = step.unit.variants[step.variant_of(member.binding)]
    calls: Counter[tuple[str, str, int | None]] = Counter()
    for node in in_order(as_calls(program).values() if program.products else ()):
        if node.op in (*_PRODUCTS, *DECOMPOSITIONS, *SOLVES):
            shapes = (" @ " if node.op in _PRODUCTS else ", ").join(
                _shape_text(x.level, member) for x in node.arguments[:2]
            )
            flops = None
            if node.op in _PRODUCTS and not member.tensor.is_generic:
                inner = level_shape(node.arguments[0].level, member.binding.whole)[-1]
                flops = 2 * inner * math.prod(level_shape(node.level, member.binding.whole))
            calls[node.op.replace("_", " "), shapes, flops] += 1
    operations = [OperationRow(name, shapes, count, flops) for (name, shapes, flops), count in calls.items()]
    return KindOfStep(when + f", where {tests}" * bool(tests), len(step.schedule.passes), operations)


def _shape_text(level: Level, member: Member) -> str:
    return level.lengths if member.tensor.is_generic else "x".join(map(str, level_shape(level, member.binding.whole)))


def _syncs(program: Program, alternatives: Sequence[Alternative]) -> Iterator[str]:
    """Yields each reason for which the host waits for a GPU."""
    probed = dict.fromkeys(test for each in alternatives for test in each.assumed if not is_known_to_host(test))
    for test in probed:
        yield f"to read back whether {format_condition(test, True)}, which takes a pass of its own"
    if any(map(is_known_to_host, next_tests(program))) and (states := tested_states(program)):
        names = _names(state.attribute for state in states)
        if program.applied is not TRUE or not all(map(is_known_to_host, states.values())):
            yield f"on every step, to read {names}, since the host cannot tell what the last step did to that"
        else:
            yield f"to read {names}: with torch after a load or an edit, and with CuPy on every step"
    for op in dict.fromkeys(node.op for node in find(program.roots, ["eigh", "svd"])):
        yield f"in each call of {op}, as the library checks that it has converged"


def _state(operand: Operand, member: Member, default: str) -> StateRow:
    lowered, formats = member.binding.lowered, member.binding.specialized.formats
    declared = next((o for o in lowered.program.states if (o.name, o.level) == (operand.name, operand.level)), operand)
    initial = f"{declared.fill:g}"
    if declared in lowered.starts:
        first = lowered.starts[declared].arguments[-1]
        initial = "noise" if find([first], ["place", "position"]) else format_condition(first, True)
    if operand.kind != "state":
        reason = _PURPOSES[operand.kind].format(operand.of)
    elif declared in formats:
        reason = formats[declared].reason or default
    else:
        reason = "counts the applied updates" if operand.name == STEP.name else "too small to narrow"
    kind = "saved" if operand.kind == "state" else "hidden"
    level = f"block of {operand.block}" if operand.kind == "scale" else str(operand.level)
    if operand.level.has_own_shape and not member.tensor.is_generic:
        level += " = " + _shape_text(operand.level, member)
    size = None if member.tensor.is_generic else math.prod(member.binding.shape_of(operand)) * itemsize(operand.dtype)
    return StateRow(operand.name, kind, level, initial, operand.dtype, reason, size)
