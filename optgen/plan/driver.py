"""The one way from a spec to a `Step`, for the engine, optax, the exports and every command.

lower        lowering.lower    spec, settings -> Lowered: one for each way that shapes and names settle its conditions
bind         plan.binding      Lowered, tensor -> Binding: with the storage formats, and the rows that it runs on
simplify     plan.step         Program -> Program, unless the target is the NumPy reference
link         plan.step         Programs -> Unit
schedule     plan.step         Unit -> the stages of the CPU and CUDA targets
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from optgen.dtypes import FLOATS, FLOATS_IN_WORDS, working_dtype
from optgen.errors import ArrayError
from optgen.ir.known import Known
from optgen.ir.node import Node, find
from optgen.language.settings import input_names
from optgen.language.spec import Spec
from optgen.lowering.variants import every_variant, select_variant
from optgen.plan.binding import Binding, Member, bind
from optgen.plan.settings import Settings, settings_of
from optgen.plan.step import Step, Target
from optgen.plan.tensors import TensorType


def plan(
    spec: Spec,
    groups: Sequence[Settings],
    tensors: Sequence[TensorType | None],
    target: Target,
    knowing: type[Known] = Known,
) -> Step:
    """Plans a step. A tensor that is None sits it out, and a generic one is a member once for each variant.

    `knowing` answers the rule's questions about a tensor. Raises if the rule refuses a tensor or the settings.
    """
    members: list[Member] = []
    # Tensors that are alike share their bindings, unless the rule tells their names apart.
    alike: dict[Hashable, list[tuple[list[tuple[Node, bool | None]], list[Binding]]]] = {}
    for position, tensor in enumerate(tensors):
        if tensor is None:
            continue
        candidates = alike.setdefault(tensor.likeness, [])
        for tests, bindings in candidates:  # noqa: B007
            if not tests or all(Known((), tensor.name).decide(test) is outcome for test, outcome in tests):
                break
        else:
            bindings = _bindings(spec, groups[tensor.group], tensor, knowing)
            names = [] if tensor.is_generic else find(bindings[0].lowered.program.guards, ["named"])
            candidates.append(([(test, bindings[0].known.decide(test)) for test in names], bindings))
        for binding in bindings:
            members.append(Member(position, tensor, binding))
    return Step(target, members)


def plan_one_group(spec: Spec, values: Mapping[str, Any], tensors: Sequence[TensorType], target: Target) -> Step:
    """Plans a step in which every tensor has these resolved settings and all of the rule's own inputs."""
    return plan(spec, [settings_of(spec, values, input_names(spec))], tensors, target)


def _bindings(spec: Spec, settings: Settings, tensor: TensorType, knowing: type[Known]) -> list[Binding]:
    if (dtype := tensor.param.dtype) not in FLOATS:
        raise ArrayError(f"{tensor.label} is {dtype}; parameters must be {FLOATS_IN_WORDS}")
    inputs = settings.configuration.inputs.union(name for name, _ in tensor.inputs)
    configuration = replace(settings.configuration, inputs=inputs, dtype=working_dtype(dtype))
    known = knowing(tensor.shard.shape if tensor.shard else tensor.param.shape, tensor.name, dict(settings.known))
    if tensor.is_generic:
        variants = every_variant(spec, configuration, settings.known)
    else:
        variants = [select_variant(spec, configuration, known)]
    return [bind(lowered, settings.runtime, known, tensor) for lowered in variants]
