"""What a rule costs, and why: its passes, its bytes and its state, as the CPU and CUDA backends would run it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optgen.emit.native.module import native_schedule
from optgen.export import lower_variants, schedule_of
from optgen.ir.cut import Sweep, bytes_per_element
from optgen.ir.evaluate import Known
from optgen.ir.link import link
from optgen.ir.node import Level, Operand
from optgen.ir.printer import format_condition
from optgen.ir.program import FLAG_SUFFIX, STEP, Program
from optgen.ir.schedule import MODEL, Fold, MatrixProducts, Pass, Schedule, element_traffic
from optgen.language.settings import configuration_of, input_names, known_hypers
from optgen.language.spec import Spec
from optgen.lowering.lower import Lowered
from optgen.plan.binding import Binding, bind
from optgen.plan.geometry import scope_of
from optgen.plan.placeholders import flag_names
from optgen.plan.settings import check_runtime_settings
from optgen.plan.specialize import Specialized, Storage, localize, specialize
from optgen.plan.tensors import HOST, Layout, RowsSignature, dense_strides
from optgen.runtime.native.blueprint import walked_shape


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
    floor: float  # bytes an element, if each array were read once and written once
    states: list[StateRow]
    state_bytes_per_parameter: float  # without a shape, of the element-level state alone
    weight_bytes_per_parameter: float  # of the weight and its gradient


def explain_every_shape(spec: Spec, values: Mapping[str, Any], dtype: str) -> list[Explanation]:
    """`values` are resolved settings. 8-bit state is taken to fit the tensor."""
    runtime = check_runtime_settings(values)
    storage = Storage(dtype, dtype, runtime.state_dtype, runtime.master_weights, matmul=runtime.matmul_dtype)
    variants = lower_variants(spec, values, dtype)
    return [_explain(lowered, specialize(lowered, storage), None, values) for lowered in variants]


def explain_shape(spec: Spec, values: Mapping[str, Any], dtype: str, shape: tuple[int, ...], name: str) -> Explanation:
    binding = bind_shape(spec, values, dtype, shape, name, inputs=input_names(spec))
    return _explain(binding.lowered, binding.specialized, binding, values)


def bind_shape(
    spec: Spec,
    values: Mapping[str, Any],
    dtype: str,
    shape: tuple[int, ...],
    name: str,
    is_sparse: bool = False,
    inputs: Iterable[str] = (),
) -> Binding:
    """How the runtime would step a contiguous tensor. Raises if the rule refuses it."""
    param = Layout(shape, dense_strides(shape), dtype, HOST)
    grad = RowsSignature(0, "int64", dtype, HOST) if is_sparse else param
    known = Known(shape, name, known_hypers(spec, values))
    return bind(spec, configuration_of(spec, values, inputs), check_runtime_settings(values), known, param, grad, {})


def state_size(binding: Binding, operands: Iterable[Operand]) -> int:
    return sum(round(math.prod(binding.shape_of(o)) * bytes_per_element(o) * o.block) for o in operands)


def _explain(
    lowered: Lowered, specialized: Specialized, binding: Binding | None, values: Mapping[str, Any]
) -> Explanation:
    program = specialized.program
    default = "as state_dtype asks" if values.get("state_dtype") else "the default for the parameter's dtype"
    schedule = schedule_of([program]) if binding is None else _schedule_for(binding)
    sweeps = [work for work in schedule.work_of(0) if isinstance(work, Sweep)]
    loaded = {operand for sweep in sweeps for operand in sweep.loads().values()}
    stored = {operand for sweep in sweeps for operand in sweep.stores}
    if binding is not None and (count := math.prod(binding.param.shape)):
        state_bytes = state_size(binding, program.tensor_states) / count
    else:
        state_bytes = _bytes(operand for operand in program.states if operand.level == Level.ELEMENT)
    guards = [format_condition(guard, holds) for guard, holds in program.guards.items() if holds is not None]
    return Explanation(
        " and ".join(guards),
        schedule.unit.variants[0],
        list(_passes(schedule)),
        len(schedule.passes),
        schedule.bytes_per_element(0),
        _bytes(operand for operand in (*loaded, *stored) if operand.role != "scratch"),
        [_state(operand, lowered, specialized, binding, default) for operand in program.states],
        state_bytes,
        _bytes(operand for operand in program.operands if operand.role in ("param", "grad")),
    )


def _schedule_for(binding: Binding) -> Schedule:
    program = localize(binding.specialized.program, 0, binding.has_unit_matrices)
    return native_schedule(link((program,)), scopes=(scope_of(program, walked_shape(binding, program)),))


def _bytes(operands: Iterable[Operand]) -> float:
    return sum(map(bytes_per_element, operands))


def _names(operands: Iterable[Operand]) -> str:
    return ", ".join(sorted({operand.name for operand in operands}))


def _passes(schedule: Schedule) -> Iterator[PassRow]:
    for stage in schedule.stages:
        if isinstance(stage, MatrixProducts):
            yield PassRow("matrix products", "", "", "", 0)
        elif isinstance(stage, Pass):
            work = stage.work[0 if 0 in stage.work else MODEL]
            reductions = (node for each in work.links for node in each.reductions)
            reduced = ", ".join(dict.fromkeys(f"{node.op} per {node.level}" for node in reductions))
            loads = (operand for each in work.links for operand in _loads(each))
            moved = sum(map(_bytes, element_traffic(work)))
            yield PassRow(str(stage.level), _names(loads), _names(work.stores), reduced, moved)


def _loads(work: Sweep | Fold) -> Sequence[Operand]:
    if isinstance(work, Sweep):
        return list(work.loads().values())
    return [node.attribute for node in work.nodes() if node.op == "load" and node.level == work.level]


def _state(
    operand: Operand, lowered: Lowered, specialized: Specialized, binding: Binding | None, default: str
) -> StateRow:
    declared = next((o for o in lowered.program.states if (o.name, o.level) == (operand.name, operand.level)), None)
    is_flag = operand.name in flag_names(lowered.program.states)
    initial = f"{(declared or operand).fill:g}"
    if declared is not None and declared in lowered.starts:
        initial = format_condition(lowered.starts[declared].arguments[-1], True)
    if declared is None:
        reason = "the largest code of each block" if operand.block > 1 else "makes the weight an exact float32"
    elif is_flag:
        reason = f"whether {operand.name.removesuffix(FLAG_SUFFIX)} has its first value"
    elif declared in specialized.formats:
        reason = specialized.formats[declared].reason or default
    else:
        reason = "counts the applied updates" if operand.name == STEP.name else "too small to narrow"
    kind = "hidden" if declared is None or is_flag else "saved"
    level = f"block of {operand.block}" if operand.block > 1 else str(operand.level)
    size = None if binding is None else state_size(binding, [operand])
    return StateRow(operand.name, kind, level, initial, operand.dtype, reason, size)
