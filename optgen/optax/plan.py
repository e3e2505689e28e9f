"""Compiles a rule for the leaves of a pytree. All of it happens in Python, from shapes and static settings."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from optgen.errors import SettingError
from optgen.ir.evaluate import Known
from optgen.ir.link import Unit, link
from optgen.ir.node import Hyper, Level, Node, Operand, find
from optgen.ir.program import FLAG_SUFFIX, STEP, Program
from optgen.language.diagnostics import SpecError
from optgen.language.settings import Configuration
from optgen.language.spec import Spec
from optgen.lowering.lower import lower_every_shape
from optgen.optax.rewrites import DELTA, with_delta, with_known_zeros, with_state_dtypes, without_terms
from optgen.optax.shards import Split, check_split
from optgen.plan.binding import Binding, bind
from optgen.plan.placeholders import flag_names, keeping_edits
from optgen.plan.settings import RuntimeSettings
from optgen.plan.specialize import Specialized, Storage, optimize, specialize, working_dtype
from optgen.plan.tensors import Layout, RowsSignature, Shard
from optgen.runtime import runner
from optgen.runtime.tensor import Tensor

# A "conditional update" is one whose deltas must have the gradients' dtypes.
Purpose = Literal["update", "conditional update", "step", "evaluate"]


class Kind(NamedTuple):
    """The static settings of a leaf."""

    variant: Configuration
    runtime: RuntimeSettings
    known: tuple[tuple[Hyper, float], ...]
    absent: frozenset[Hyper]  # zeros that stand for a term that the rule does not have for this leaf
    dtypes: tuple[tuple[str, str], ...]  # of single states, by name


class Leaf(NamedTuple):
    name: str
    kind: Kind
    param: Layout
    grad: Layout | RowsSignature
    inputs: tuple[tuple[str, Layout], ...]
    split: Split


class Member(NamedTuple):
    index: int  # type: ignore[assignment]  # among the leaves
    variant: int
    view: tuple[int, ...]
    own: tuple[tuple[Operand, tuple[int, ...]], ...]  # its states, and their shapes
    shared: tuple[Operand, ...]
    mesh_axes: tuple[tuple[str, ...], ...]  # that split each of its axes, under shard_map


@dataclass(frozen=True)
class Bound:
    """The members as the CPU and CUDA kernels take them. The rest of a plan, and the arrays' shapes, settle these."""

    members: Sequence[runner.Member] = field(compare=False)


class Plan(NamedTuple):
    """Equal for steps that can share compiled code."""

    unit: Unit | None  # None where no leaf has anything to do
    members: tuple[Member, ...]
    bound: Bound
    initialization: Plan | None = None  # gives lazy tables their first state

    @property
    def model_states(self) -> list[Operand]:
        return self.unit.model_states if self.unit else []

    @property
    def reads_params(self) -> bool:
        variants = self.unit.variants if self.unit else ()
        return any(operand.role == "param" for program in variants for operand in program.operands)


def is_shared(operand: Operand, flags: Collection[str]) -> bool:
    """Every leaf takes part in every step, so one count and one set of flags serve the whole tree."""
    return operand.level == Level.MODEL or operand == STEP or operand.name in flags


@functools.lru_cache(maxsize=64)
def make_plan(spec: Spec, leaves: tuple[Leaf, ...], purpose: Purpose) -> Plan:
    bindings = [_bind(spec, leaf) for leaf in leaves]
    specialized = [binding.specialized for binding in bindings]
    if purpose == "evaluate":
        return _linked(leaves, bindings, [each.evaluation for each in specialized], purpose)
    plan = _linked(leaves, bindings, [each.program for each in specialized], purpose)
    initialization = _linked(leaves, bindings, [each.initialization for each in specialized], "step")
    return plan._replace(initialization=initialization if initialization.members else None)


@functools.lru_cache(maxsize=64)
def possible_programs(spec: Spec, kind: Kind, inputs: frozenset[str]) -> list[Program]:
    """For a tensor of any shape and dtype: `tree_map_params` needs the same state names whatever the params."""
    lowered = []
    with contextlib.suppress(SpecError):  # a fault that matters is raised for the leaf that has it
        lowered = lower_every_shape(spec, replace(kind.variant, inputs=inputs), dict(kind.known))
    storages = [
        Storage(dtype, dtype, kind.runtime.state_dtype, kind.runtime.master_weights)
        for dtype in (("bfloat16", "float16") if kind.runtime.master_weights else ("float32",))
    ]
    return [specialize(each, storage).program for each in lowered for storage in storages]


def _bind(spec: Spec, leaf: Leaf) -> Binding:
    variant, runtime, hypers, _, dtypes = leaf.kind
    if runtime.state_dtype is None and working_dtype(leaf.param.dtype) == "float32":
        # Beside bfloat16 params all state is bfloat16, unless some is asked to be wider.
        runtime = runtime._replace(state_dtype="float32" if {dtype for _, dtype in dtypes} - {"bfloat16"} else None)
    # A split table is bound as a table of its own, since its ids count from its own first row.
    split = leaf.split if isinstance(leaf.grad, Layout) else Split()
    known = Known(split.whole(leaf.param.shape), leaf.name, dict(hypers))
    splits: Any = tuple((axis, None) for axis in split.axes)  # among no processes: JAX's collectives join the shards
    shard = Shard(known.shape, (), splits) if splits else None
    label = f"parameter {leaf.name!r}" if leaf.name else "the parameter"
    binding = bind(spec, variant, runtime, known, leaf.param, leaf.grad, dict(leaf.inputs), shard, label)
    check_split(leaf.split, binding, label)
    return binding


@functools.lru_cache(maxsize=512)
def _adapted(
    program: Program,
    specialized: Specialized,
    zeros: frozenset[Hyper],
    absent: frozenset[Hyper],
    unbounded: frozenset[str],
    dtypes: tuple[tuple[str, str], ...],
    delta_dtype: str | None,
) -> Program:
    program = keeping_edits(program, specialized)
    program = with_known_zeros(without_terms(program, absent, unbounded), zeros, unbounded)
    program = with_state_dtypes(program, dict(dtypes))
    return optimize(with_delta(program, delta_dtype) if delta_dtype else program)


def _delta_dtype(leaf: Leaf, purpose: Purpose) -> str | None:
    """In 16 bits, a delta under half of its weight is still exact."""
    if purpose == "conditional update":
        return leaf.grad.dtype
    if purpose == "update":
        is_narrow = leaf.grad.dtype == leaf.param.dtype and not leaf.kind.runtime.master_weights
        return leaf.param.dtype if is_narrow else working_dtype(leaf.param.dtype)
    return None


def _linked(
    leaves: Sequence[Leaf], bindings: Sequence[Binding], programs: Sequence[Program | None], purpose: Purpose
) -> Plan:
    variants: dict[Program, int] = {}
    members, bound = [], []
    flags = flag_names({state for each in {b.specialized for b in bindings} for state in each.program.states})
    for index, (leaf, binding, given) in enumerate(zip(leaves, bindings, programs, strict=True)):
        if given is None:
            continue
        kind, delta_dtype = leaf.kind, _delta_dtype(leaf, purpose)
        zeros = frozenset(hyper for hyper, value in kind.known if value == 0)
        unbounded = kind.variant.inputs | {hyper.name for hyper, value in kind.known if math.isinf(value)}
        program = _adapted(given, binding.specialized, zeros, kind.absent, unbounded, kind.dtypes, delta_dtype)
        own = tuple((o, binding.shape_of(o)) for o in program.states if not is_shared(o, flags) and o.name != DELTA)
        shared = tuple(operand for operand in program.tensor_states if is_shared(operand, flags))
        variant = variants.setdefault(program, len(variants))
        members.append(Member(index, variant, binding.viewed, own, shared, leaf.split.mesh_axes))
        bound.append(runner.Member(index, Tensor(None, index), binding, program))
    _check_flags(variants, flags)
    return Plan(link(tuple(variants)) if variants else None, tuple(members), Bound(bound))


def _check_flags(programs: Iterable[Program], flags: Collection[str]) -> None:
    agreed: dict[Operand, Node] = {}
    for flag, value in (store for program in programs for store in program.stores.items()):
        if flag.name in flags and (agreed.setdefault(flag, value) is not value or find([value], ["fact"])):
            raise SettingError(
                f"the state `{flag.name.removesuffix(FLAG_SUFFIX)}` would start at different steps for different "
                "tensors: give plain numbers for the hypers in the conditions above it"
            )
