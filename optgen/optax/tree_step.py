"""Plans a step for the leaves of a pytree. All of it happens in Python, from shapes and static settings."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from optgen.dtypes import working_dtype
from optgen.errors import SettingError
from optgen.ir.node import Hyper, Level, Node, Operand, find
from optgen.ir.program import STEP, Program
from optgen.language.diagnostics import SpecError
from optgen.language.spec import Spec
from optgen.optax.rewrites import DELTA, with_delta, with_known_zeros, with_state_dtypes, without_terms
from optgen.optax.shards import Split, check_split
from optgen.plan.binding import Binding, Buffer, Member
from optgen.plan.driver import plan
from optgen.plan.settings import Settings
from optgen.plan.step import Step
from optgen.plan.tensors import TensorType, typical_tensor

# A "conditional update" is one whose deltas must have the gradients' dtypes.
Purpose = Literal["update", "conditional update", "step", "evaluate"]


class LeafSettings(NamedTuple):
    settings: Settings
    absent: frozenset[Hyper]  # zeros that stand for a term that the rule does not have for this leaf
    dtypes: tuple[tuple[str, str], ...]  # the states that have a dtype of their own, and that dtype


class Leaf(NamedTuple):
    """All that planning knows about one leaf."""

    tensor: TensorType
    given: LeafSettings
    split: Split


@dataclass(frozen=True)
class TreeStep:
    """A step as a static argument of jit. Two are equal if they can share compiled code."""

    step: Step = field(compare=False)
    splits: tuple[Split, ...]  # of each leaf
    identity: Hashable

    @property
    def reads_params(self) -> bool:
        return any(operand.role == "param" for each in self.step.variants for operand in each.program.operands)

    @functools.cached_property
    def shared_states(self) -> list[Operand]:
        states = (operand for binding in self.step.bindings for operand in binding.program.states)
        return list(dict.fromkeys(filter(is_shared, states)))


def is_shared(operand: Operand) -> bool:
    """Whether one copy of a state serves the whole tree. A count or a flag does, since no leaf ever sits a step out."""
    return operand.level == Level.MODEL or operand == STEP or operand.kind == "flag"


@functools.lru_cache(maxsize=1024)
def own_buffers(binding: Binding) -> list[Buffer]:
    """Returns the states that each leaf has its own copy of."""
    return [each for each in binding.buffers if not is_shared(each.operand) and each.operand.name != DELTA]


@functools.lru_cache(maxsize=64)
def tree_step(spec: Spec, leaves: tuple[Leaf, ...], purpose: Purpose) -> TreeStep:
    groups: dict[tuple[Settings, LeafSettings, Split], int] = {}
    tensors = [
        tensor._replace(index=index, group=groups.setdefault((_settings(given, tensor), given, split), len(groups)))
        for index, (tensor, given, split) in enumerate(leaves)
    ]
    step = plan(spec, [settings for settings, _, _ in groups], tensors, "xla")
    for member in step.members:
        check_split(leaves[member.position].split, member.binding, member.tensor.label)
    _check_masks([given.absent for _, given, _ in groups], (binding.program for binding in step.bindings))

    def adapted(member: Member) -> Program:
        tensor, given, _ = leaves[member.position]
        (configuration, runtime, known), absent, dtypes = given
        zeros = frozenset(hyper for hyper, value in known if value == 0)
        unbounded = configuration.inputs | {hyper.name for hyper, value in known if math.isinf(value)}
        delta_dtype = _delta_dtype(tensor, runtime.master_weights, purpose)
        return _adapted(member.program, zeros, absent, unbounded, dtypes, delta_dtype)

    step = (step.evaluation if purpose == "evaluate" else step).pure.rewritten(adapted)
    # The leaves' settings differ only in what is compiled in, so the kernels need one row of hypers.
    step = replace(step, members=[each._replace(tensor=each.tensor._replace(group=0)) for each in step.members])
    _check_flags(variant.program for variant in step.variants)
    places = tuple((each.position, step.variant_of(each.binding), each.binding.viewed) for each in step.members)
    return TreeStep(step, tuple(leaf.split for leaf in leaves), (step.unit if places else None, places))


@functools.lru_cache(maxsize=64)
def possible_programs(spec: Spec, settings: Settings) -> list[Program]:
    """Returns the programs for every shape and dtype, since `tree_map_params` needs the same states for any params."""
    dtypes = ("bfloat16", "float16") if settings.runtime.master_weights else ("float32",)
    with contextlib.suppress(SpecError):  # A fault that matters is raised for the leaf that has it.
        return [each.program for each in plan(spec, [settings], list(map(typical_tensor, dtypes)), "xla").bindings]
    return []


def _settings(given: LeafSettings, tensor: TensorType) -> Settings:
    """Returns a leaf's settings.

    State is kept in float32 beside 16-bit params if any state is to be wider than those.
    """
    settings, is_wider = given.settings, any(dtype != "bfloat16" for _, dtype in given.dtypes)
    if is_wider and settings.runtime.state_dtype is None and working_dtype(tensor.param.dtype) == "float32":
        return settings._replace(runtime=settings.runtime._replace(state_dtype="float32"))
    return settings


@functools.lru_cache(maxsize=512)
def _adapted(
    program: Program,
    zeros: frozenset[Hyper],
    absent: frozenset[Hyper],
    unbounded: frozenset[str],
    dtypes: tuple[tuple[str, str], ...],
    delta_dtype: str | None,
) -> Program:
    program = with_known_zeros(without_terms(program, absent, unbounded), zeros, unbounded)
    program = with_state_dtypes(program, dict(dtypes))
    return with_delta(program, delta_dtype) if delta_dtype else program


def _delta_dtype(tensor: TensorType, has_master: bool, purpose: Purpose) -> str | None:
    """Returns the dtype of the deltas, or None if the step stores the params themselves.

    16 bits are enough for a 16-bit weight, since a delta under half of the weight is exact in them.
    """
    param, grad = tensor.param.dtype, tensor.grad.dtype
    if purpose == "update":
        return param if grad == param and not has_master else working_dtype(param)
    return grad if purpose == "conditional update" else None


def _check_masks(absent: list[frozenset[Hyper]], programs: Iterable[Program]) -> None:
    """Raises if a mask turns off a hyper that goes into the model's state, which all leaves share."""
    masked = {hyper for each in absent for hyper in each if any(hyper not in other for other in absent)}
    for program in programs if masked else ():
        shared = [program.applied, *(value for state, value in program.stores.items() if state.level == Level.MODEL)]
        if hypers := masked.intersection(node.attribute for node in find(shared, ["hyper"])):
            raise SettingError(
                f"`{min(hypers).name}` goes into a value for the whole model, so no mask can turn it off"
            )


def _check_flags(programs: Iterable[Program]) -> None:
    """Raises if a state would start at different steps for different leaves, since they share its flag."""
    agreed: dict[Operand, Node] = {}
    for flag, value in (store for program in programs for store in program.stores.items()):
        if flag.kind == "flag" and (agreed.setdefault(flag, value) is not value or find([value], ["fact"])):
            raise SettingError(
                f"the state `{flag.of}` would start at different steps for different tensors: "
                "give plain numbers for the hypers in the conditions above it"
            )
