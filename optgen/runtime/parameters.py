"""The tensors of one engine: where their memory is, which programs they get, and the state that those need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from optgen.errors import ArrayError, UsageError
from optgen.ir.evaluate import Known
from optgen.ir.link import link
from optgen.ir.node import Node, find
from optgen.ir.program import FLAG_SUFFIX, companions
from optgen.language.settings import input_names
from optgen.language.spec import Spec
from optgen.plan.binding import Binding, bind
from optgen.plan.tensors import Layout
from optgen.runtime.groups import Groups
from optgen.runtime.libraries import library_of
from optgen.runtime.libraries.base import Array, Library, refuse_freed
from optgen.runtime.memory import Memory, layouts_of, refuse_overlap, states_of
from optgen.runtime.overlap import Occupied, overlaps_itself, reaches_of
from optgen.runtime.runner import Member, create_backend
from optgen.runtime.state import is_complete, model_state, state_layouts, tensor_state
from optgen.runtime.tensor import Owner, Tensor
from optgen.runtime.unstarted import BLANK


class Parameters:
    def __init__(self, spec: Spec, tensors: Sequence[Tensor], model: Owner, backend: str | None) -> None:
        self.spec, self.tensors, self.model, self.backend_name = spec, tensors, model, backend
        self.library = _common_library(tensors)
        self.on_members: Callable[[Sequence[Member]], None] | None = None  # may refuse them, before any change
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

    def members_like_params(self, groups: Groups, positions: Sequence[int] | None = None) -> list[Member]:
        chosen = range(len(self.tensors)) if positions is None else positions
        params = self._layouts()
        layouts = {position: (params[position],) for position in chosen}
        return self.members(groups, layouts, (), input_names(self.spec), params)  # a rule may insist on its inputs

    def members(
        self,
        groups: Groups,
        layouts: Mapping[int, tuple[Any, ...]],
        names: Sequence[str],
        model: frozenset[str],
        params: Sequence[Layout] = (),
    ) -> list[Member]:
        """`layouts` has, by position, the gradient's and then each named input's."""
        members, params = [], params or self._layouts()
        bindings: dict[Hashable, list[Binding]] = {}
        for position, arrays in layouts.items():
            tensor, param = self.tensors[position], params[position]
            alike = bindings.setdefault((tensor.group, param, arrays, tensor.shard), [])
            for binding in alike:
                if _suits_name(binding, tensor.name):
                    break
            else:
                (grad, *given), group = arrays, groups[tensor.group]
                known = Known(tensor.shard.shape if tensor.shard else param.shape, tensor.name, dict(group.known))
                variant, runtime = group.kind
                inputs = {name: layout for name, layout in zip(names, given, strict=True) if layout is not None}
                variant = replace(variant, inputs=model)
                binding = bind(self.spec, variant, runtime, known, param, grad, inputs, tensor.shard, tensor.label)
                alike.append(binding)
            members.append(Member(position, tensor, binding, binding.specialized.program))
        if self.on_members is not None:
            self.on_members(members)
        return members

    def complete_state(self, members: Sequence[Member]) -> Memory:
        """Gives the members the state that their programs expect, and returns all the memory that they write."""
        library, model, tensors = self.library, self.model, [member.tensor for member in members]
        refuse_freed(library, [tensor.param for tensor in tensors], lambda index: tensors[index].label)
        operands = link(tuple(dict.fromkeys(member.program for member in members))).model_states if members else ()
        changes = [(model, model_state(library, self.tensors[0].param, operands, model.state))]
        alike: dict[Binding, list[Tensor]] = {}
        for member in members:
            alike.setdefault(member.binding, []).append(member.tensor)
        complete = {binding for binding, each in alike.items() if is_complete(library, binding, each)}
        for binding, each in alike.items():
            for tensor in () if binding in complete else each:
                state = {**tensor.flags, **tensor.state}
                changes.append((tensor, tensor_state(library, tensor.param, binding, state, tensor.label)))
        for owner, added in changes:
            _apply(owner, added)
        names = {model: tuple(operand.name for operand in operands)}
        layouts = [member.binding.param for member in members] + layouts_of(library, states_of(names))
        for binding, each in alike.items():
            wanted = state_layouts(binding)
            own: dict[Owner, tuple[str, ...]] = dict.fromkeys(each, tuple(wanted))
            names |= own
            layouts += [*wanted.values()] * len(each) if binding in complete else layouts_of(library, states_of(own))
        return Memory(library, tensors, model, names, layouts)

    def _layouts(self) -> list[Layout]:
        """Of the params as they are now. Raises if one cannot be updated."""
        library, tensors = self.library, self.tensors
        params = [tensor.param for tensor in tensors]
        for tensor, param in zip(tensors, params, strict=True):
            library.check_param(param, tensor.label)
        found = layouts_of(library, params)
        for tensor, layout in zip(tensors, found, strict=True):
            if layout.device != found[0].device:
                first = f"{tensors[0].label} is on {found[0].device}"
                raise ArrayError(f"{first}, but {tensor.label} on {layout.device}: use one optimizer for each device")
            if overlaps_itself(layout):
                raise ArrayError(f"{tensor.label} repeats its own elements (strides {layout.strides}): copy it first")
        if library.is_mutable:
            reaches = reaches_of(found)
            reaches[:, library.freed(params)] = 0
            refuse_overlap(Occupied(library.addresses(params), found, reaches), lambda index: tensors[index].label)
        return found


def _suits_name(binding: Binding, name: str | None) -> bool:
    """Whether a tensor that differs from the binding's own only in its name gets the same program."""
    return all(Known((), name).decide(test) is outcome for test, outcome in _name_tests(binding))


@functools.lru_cache(maxsize=256)
def _name_tests(binding: Binding) -> list[tuple[Node, bool | None]]:
    return [(test, binding.known.decide(test)) for test in find(list(binding.lowered.program.guards), ["named"])]


def _apply(owner: Owner, changes: Mapping[str, Array]) -> None:
    flags = companions([*owner.state, *changes], FLAG_SUFFIX).intersection(changes)
    for flag in sorted(flags):
        name = flag.removesuffix(FLAG_SUFFIX)
        if owner.get(name) is None or owner.get(flag) is None:
            owner.unstarted[name] = BLANK
        owner.state.pop(flag, None)  # Where flags are hidden, one that was loaded without its state is still here.
    for name, array in changes.items():
        if array is None:
            del owner.state[name]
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
