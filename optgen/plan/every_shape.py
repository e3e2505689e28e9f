"""Plans one step with every variant that a tensor can need, for a host that chooses among them without optgen."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from optgen.errors import ExportError, SettingError
from optgen.ir.known import Known
from optgen.ir.node import Node, apply, fact, find
from optgen.ir.program import Access
from optgen.language.diagnostics import SpecError
from optgen.language.settings import input_names, model_input_names
from optgen.language.spec import Spec
from optgen.lowering.lower import Lowered
from optgen.plan.binding import Member
from optgen.plan.driver import plan
from optgen.plan.settings import settings_of
from optgen.plan.specialize import has_blocks
from optgen.plan.step import Step
from optgen.plan.tensors import HOST, Layout, RowsSignature, TensorType, row_major

Planned = TypeVar("Planned")

MOST_AXES = 8
# Between them these take every path that a shape decides: 1 x 1 matrices, then matrices, rows and neither held whole
# by a chunk, each with and without room for 8-bit blocks.
_SHAPES = ((2, 1, 1), (2, 32, 32), (2, 3, 3), (64, 64), (64, 3), (2, 2**17), (2, 2**17 + 1))


class Assumption(NamedTuple):
    """A condition on hypers that was settled when the variants were chosen."""

    condition: Node
    only_sparse: bool


class Branch(NamedTuple):
    """One way through the rule's conditions on shapes, names and inputs."""

    lowered: Lowered
    has_inputs: bool  # whether it is given the inputs that each tensor has its own of
    guards: dict[Node, bool]
    assumptions: list[Assumption]


class Purpose(NamedTuple):
    """Which tensors a variant is for. Of those that fit a tensor, the first in the step is its own."""

    branch: int
    has_blocks: bool
    is_collapsed: bool
    prelude: int | None


class EveryShape(NamedTuple):
    step: Step
    branches: list[Branch]
    purposes: dict[int, Purpose]  # by variant; a prelude has none


def every_shape(spec: Spec, values: Mapping[str, Any], dtype: str, grad_dtype: str, is_sparse: bool) -> EveryShape:
    """Plans for row-major tensors and these resolved settings. `is_sparse` adds the variants for sparse gradients."""
    grads: list[tuple[tuple[int, ...], Layout | RowsSignature]] = [(s, row_major(s, grad_dtype)) for s in _SHAPES]
    grads += [(s, RowsSignature(256, "int64", grad_dtype, HOST)) for s in _SHAPES if is_sparse and len(s) == 2]

    def planned(*choices: frozenset[str]) -> EveryShape:
        tensors = [
            TensorType(row_major(shape, dtype), grad, group=group, is_generic=True)
            for group in range(len(choices))
            for shape, grad in grads
        ]
        # Without strides, one schedule serves both devices.
        members = plan(spec, [settings_of(spec, values, each) for each in choices], tensors, "cuda").members
        is_8_bit = values.get("state_dtype") == "int8"
        has_inputs = input_names(spec) != model_input_names(spec)
        return _with_purposes(list(filter(_is_possible, members)), is_8_bit, has_inputs)

    return with_optional_inputs(spec, planned)


def with_optional_inputs(spec: Spec, planned: Callable[..., Planned]) -> Planned:
    """Calls `planned` with each set of inputs that an export's step may be given, the full set first.

    A step may leave out the inputs that each tensor has its own of, unless planning for that fails: the rule may
    require them, or compute its model-level values differently without them.
    """
    if input_names(spec) != model_input_names(spec):
        with contextlib.suppress(SpecError, SettingError, ExportError):
            return planned(input_names(spec), model_input_names(spec))
    return planned(input_names(spec))


def _is_possible(member: Member) -> bool:
    """Rules out a stack's variant in a branch that is only for vectors or matrices, or views its tensors as those."""
    program = member.binding.lowered.program
    if len(member.tensor.param.shape) == 2:
        return True
    if program.view is not None:
        return len(program.view) > 2
    on_ndim = {
        g: holds for g, holds in program.guards.items() if find([g], ["fact", "named", "hyper"]) == [fact("ndim")]
    }
    stacks = (Known((1,) * ndim) for ndim in range(3, MOST_AXES + 1))
    return any(all(stack.decide(guard) is holds for guard, holds in on_ndim.items()) for stack in stacks)


def _with_purposes(members: list[Member], is_8_bit: bool, has_inputs: bool) -> EveryShape:
    """Orders the variants from the most particular, and records which tensors each is for."""

    def takes_blocks(member: Member) -> bool:
        shape = member.tensor.param.shape
        return is_8_bit and has_blocks(member.binding.lowered.program, shape, shape)

    if any(member.program.has_products for member in members):
        raise ExportError("the rule takes matrix products or decompositions, which need an array library")
    if len({member.program.model_effects for member in members}) > 1:
        raise ExportError("what the rule does for the whole model depends on which tensors there are")
    members.sort(
        key=lambda m: (m.program.access is not Access.DENSE, not takes_blocks(m), not m.binding.has_unit_matrices)
    )
    step, purposes = Step("cuda", members), dict[int, Purpose]()
    branches: dict[object, Branch] = {}
    for member in members:
        lowered, access = member.binding.lowered, member.program.access
        settled = {guard: holds for guard, holds in lowered.program.guards.items() if holds is not None}
        guards = {guard: holds for guard, holds in settled.items() if find([guard], ["fact", "named"])}
        key = (member.tensor.group, *guards.items())
        branch = branches.setdefault(key, Branch(lowered, has_inputs and not member.tensor.group, guards, []))
        # Updating every row is right whatever the hypers are, so only a lazy step rests on further conditions.
        for guard in [] if access is Access.SCATTERED else [each for each in settled if each not in guards]:
            condition = guard if settled[guard] else apply("not", guard)
            if all(each.condition is not condition for each in branch.assumptions):
                branch.assumptions.append(Assumption(condition, access.is_lazy))
        *prelude, variant = step.variants_of(member.binding)
        purpose = list(branches).index(key), takes_blocks(member), member.binding.has_unit_matrices
        purposes.setdefault(variant, Purpose(*purpose, prelude[0] if prelude else None))
    return EveryShape(step, list(branches.values()), purposes)
