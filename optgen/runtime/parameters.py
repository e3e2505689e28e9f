"""The tensors of one engine: where their memory is, which programs they get, and the state that those need."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from optgen.errors import ArrayError, UsageError
from optgen.ir.node import Operand
from optgen.language.settings import input_names
from optgen.language.spec import Spec
from optgen.plan.binding import Binding
from optgen.plan.driver import plan
from optgen.plan.step import Step
from optgen.plan.tensors import Layout, TensorType
from optgen.runtime.collector import collector_paused
from optgen.runtime.groups import Groups
from optgen.runtime.libraries import library_of
from optgen.runtime.libraries.base import Array, Library, refuse_freed
from optgen.runtime.memory import Memory, states_of
from optgen.runtime.overlap import Occupied, overlaps_itself, reaches_of
from optgen.runtime.runner import create_backend
from optgen.runtime.state import is_complete, model_state, tensor_state
from optgen.runtime.tensor import Owner, Tensor
from optgen.runtime.unstarted import BLANK, outdated


class Parameters:
    def __init__(self, spec: Spec, tensors: Sequence[Tensor], model: Owner, backend: str | None) -> None:
        self.spec, self.tensors, self.model, self.backend_name = spec, tensors, model, backend
        self.library = _common_library(tensors)
        # It sees each new plan, and may refuse it before any change.
        self.on_plan: Callable[[Step], None] | None = None
        self._layouts()
        self._device: str | None = None
        self.follow_device()

    def follow_device(self) -> bool:
        """Takes the backend for the device that the params are on now, and says whether that is another."""
        first = self.tensors[0]
        if not self.library.is_addressable(first.param):
            self.library.check_param(first.param, first.label)
        if (device := self.library.layout(first.param).device) == self._device:
            return False
        self.backend = create_backend(self.backend_name, self.library, first.param)
        self._device = device
        return True

    def check_training_mode(self) -> None:
        if any(tensor.is_evaluating for tensor in self.tensors):
            raise UsageError("the evaluation weights are swapped in: call train() before step()")

    def plan_like_params(self, groups: Groups, positions: Sequence[int] | None = None) -> Step:
        """Plans for gradients that are laid out as their params, and for all inputs, which the rule may require."""
        chosen = range(len(self.tensors)) if positions is None else positions
        params = self._layouts()
        return self.plan(groups, {at: (params[at], ()) for at in chosen}, input_names(self.spec), params)

    def plan(
        self,
        groups: Groups,
        given: Mapping[int, tuple[Any, tuple[tuple[str, Layout], ...]]],
        inputs: frozenset[str],
        params: Sequence[Layout] = (),
    ) -> Step:
        """Plans for the tensors in `given`, which has by position the layouts of the gradient and of its own inputs.

        `inputs` names those that are given without a layout.
        """
        types = [
            TensorType(param, *given[at], tensor.name, tensor.index, tensor.group, tensor.shard)
            if at in given
            else None
            for at, (tensor, param) in enumerate(zip(self.tensors, params or self._layouts(), strict=True))
        ]
        step = plan(self.spec, [group.settings(inputs) for group in groups], types, self.backend.target)
        if self.on_plan is not None:
            self.on_plan(step)
        return step

    @collector_paused()
    def complete_state(self, step: Step) -> Memory:
        """Gives the members the state that their programs expect, and returns all the memory that they write."""
        library, model = self.library, self.model
        tensors = {member.position: self.tensors[member.position] for member in step.members}
        refuse_freed(library, [tensor.param for tensor in tensors.values()], lambda at: step.members[at].tensor.label)
        operands = step.model_states
        changes = {model: _changes(model, operands, partial(model_state, library, self.tensors[0].param, operands))}
        alike: dict[Binding, list[Tensor]] = {}
        for member in step.members:
            alike.setdefault(member.binding, []).append(tensors[member.position])
        complete = set()
        for binding, each in alike.items():
            states = binding.program.tensor_states
            if is_complete(library, binding, each) and not any(outdated(tensor, states) for tensor in each):
                complete.add(binding)
            for tensor in () if binding in complete else each:
                completed = partial(tensor_state, library, tensor.param, binding, label=tensor.label)
                changes[tensor] = _changes(tensor, states, completed)
        _apply(model, operands, changes[model])
        for binding, each in alike.items():
            for tensor in each:
                _apply(tensor, binding.program.tensor_states, changes.get(tensor, {}))
        names = {model: tuple(operand.name for operand in operands)}
        layouts = [member.binding.param for member in step.members] + library.layouts(states_of(names))
        for binding, each in alike.items():
            own: dict[Owner, tuple[str, ...]] = dict.fromkeys(each, tuple(b.operand.name for b in binding.buffers))
            names |= own
            wanted = [buffer.layout for buffer in binding.buffers]
            layouts += wanted * len(each) if binding in complete else library.layouts(states_of(own))
        return Memory(library, tensors, model, names, layouts)

    @collector_paused()
    def _layouts(self) -> list[Layout]:
        """Returns the params' present layouts. Raises if one cannot be updated."""
        library, tensors = self.library, self.tensors
        params = [tensor.param for tensor in tensors]
        for tensor, param in zip(tensors, params, strict=True):
            library.check_param(param, tensor.label)
        found = library.layouts(params)
        for tensor, layout in zip(tensors, found, strict=True):
            if layout.device != found[0].device:
                first = f"{tensors[0].label} is on {found[0].device}"
                raise ArrayError(f"{first}, but {tensor.label} on {layout.device}: use one optimizer for each device")
            if overlaps_itself(layout):
                raise ArrayError(f"{tensor.label} repeats its own elements (strides {layout.strides}): copy it first")
        if library.is_mutable:
            reaches = reaches_of(found)
            reaches[:, library.freed(params)] = 0
            Occupied(library.addresses(params), found, reaches).refuse_overlap(lambda index: tensors[index].label)
        return found


def _changes(
    owner: Owner, states: Sequence[Operand], completed: Callable[[Mapping[str, Any]], dict[str, Array]]
) -> dict[str, Array]:
    """Returns the entries to add or replace, and None for those to remove. An outdated state is made anew."""
    stale = outdated(owner, states)
    kept = {name: value for name, value in {**owner.flags, **owner.state}.items() if name not in stale}
    return dict.fromkeys(stale) | completed(kept)


def _apply(owner: Owner, states: Sequence[Operand], changes: Mapping[str, Array]) -> None:
    owner.made_for = states
    if not changes:
        return
    flags = {flag.name: flag.of for flag in states if flag.kind == "flag" and flag.name in changes}
    for flag, name in flags.items():
        if owner.get(name) is None or owner.get(flag) is None:
            owner.unstarted[name] = BLANK
        owner.state.pop(flag, None)  # Where flags are hidden, one that was loaded without its state is still here.
    for name, array in changes.items():
        if array is None:
            (owner.flags if name in owner.flags else owner.state).pop(name, None)
        else:
            (owner.flags if name in flags else owner.state)[name] = array


def _common_library(tensors: Sequence[Tensor]) -> Library:
    if not tensors:
        raise ArrayError("there are no parameters to optimize")
    first = library_of(tensors[0].param)
    for tensor in tensors:
        library = library_of(tensor.param)
        if library is None:
            kind = type(tensor.param).__name__
            raise UsageError(f"{tensor.label} is a {kind}, not a NumPy, CuPy, PyCUDA, torch or JAX array")
        if first is not None and library is not first:
            raise UsageError(f"{tensors[0].label} is a {first.name} array, but {tensor.label} a {library.name} one")
    assert first is not None
    return first
