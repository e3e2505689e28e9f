"""Finds, at every step, the arrays that a plan writes. A user may have moved, replaced or freed any of them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optgen.ir.node import Operand
from optgen.ir.program import FLAG_SUFFIX, companions
from optgen.plan.tensors import Layout
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.overlap import Occupied, reaches_of
from optgen.runtime.tensor import Owner, Tensor

Names = Mapping[Owner, tuple[str, ...]]  # of each one's states


class Memory:
    """Fetches them from their owners, so that a torch tensor which the user offloads or drops is freed at once."""

    def __init__(
        self, library: Library, tensors: Mapping[int, Tensor], model: Owner, names: Names, layouts: list[Layout]
    ) -> None:
        """The step writes the params of the tensors at these positions, and the states with these names and layouts."""
        self._library, self.tensors, self.model, self._names = library, tensors, model, names
        self._tensors = list(tensors.values())
        self._param_indices = {tensor: index for index, tensor in enumerate(self._tensors)}
        starts = itertools.accumulate(map(len, names.values()), initial=len(tensors))
        self._state_starts = dict(zip(names, starts, strict=False))
        self._param_fields = [tensor.PARAM_FIELD for tensor in self._tensors]
        held = {owner: _unflagged(each) if owner.HIDES_FLAGS else each for owner, each in names.items()}
        self._owners = [owner for owner, each in held.items() if each]
        self._state_fields = [owner.STATE_FIELD for owner in self._owners]
        self._getters = [_getter(held[owner]) for owner in self._owners]
        self._sizes = list(map(len, self._dicts()))
        self._layouts = layouts
        self._reaches = reaches_of(self._layouts)
        self.addresses: list[int]
        """Those of `arrays`: a new list whenever an array has moved, and else the same one."""
        self.occupied: Occupied | None
        self._take_up(self.arrays(), is_watched=False)

    def follow(self) -> bool:
        """Takes up new addresses, and says whether every array is still of the kind that the plan was made for."""
        dicts = self._dicts()
        # An entry that appears may change the meaning of the others, as a scale or the training weights do.
        if list(map(len, dicts)) != self._sizes:
            return False
        try:
            seen = self._watch(self._held(dicts))
        except KeyError:
            return False
        if seen is not None and seen == self._seen:
            return True
        library, arrays = self._library, self.arrays()
        is_alike = seen is not None or (
            all(map(library.is_addressable, arrays)) and library.layouts(arrays) == self._layouts
        )
        if not is_alike or library.freed(arrays):
            return False
        self._take_up(arrays, is_watched=seen is not None)
        return True

    def arrays(self) -> list[Array]:
        return [tensor.param for tensor in self._tensors] + states_of(self._names)

    def addresses_of(self, owners: Sequence[Any], operand: Operand) -> list[int]:
        """Of each one's param, or of one of its states."""
        if operand.kind == "param":
            return [self.addresses[self._param_indices[owner]] for owner in owners]
        return [self.addresses[self._state_starts[owner] + self._names[owner].index(operand.name)] for owner in owners]

    def held_params(self) -> list[Any]:
        return list(map(getattr, self._tensors, self._param_fields))

    def _dicts(self) -> list[Any]:
        return list(map(getattr, self._owners, self._state_fields))

    def _held(self, dicts: Sequence[Any]) -> list[Any]:
        """The user's own objects. This runs on every step, so it has no loop in Python."""
        return functools.reduce(operator.iadd, map(operator.call, self._getters, dicts), self.held_params())

    def _take_up(self, arrays: Sequence[Array], is_watched: bool) -> None:
        library, held = self._library, self._held(self._dicts())
        addresses = library.addresses(arrays)
        occupied = Occupied(addresses, self._layouts, self._reaches) if library.is_mutable else None
        if occupied is not None:
            occupied.refuse_overlap(self._label)
        if not is_watched:
            self._watch = library.watcher(held)
        self.addresses, self.occupied, self._seen = addresses, occupied, self._watch(held)

    def _label(self, index: int) -> str:
        if index < len(self._tensors):
            return self._tensors[index].label
        return f"the state of {[owner for owner, start in self._state_starts.items() if start <= index][-1].label}"


def states_of(names: Names) -> list[Any]:
    """None for each that is missing."""
    states: list[Any] = []
    for owner, each in names.items():
        states += map(owner.get if owner.HIDES_FLAGS and owner.flags else owner.state.get, each)
    return states


@functools.lru_cache(maxsize=128)
def _unflagged(names: tuple[str, ...]) -> tuple[str, ...]:
    flags = companions(names, FLAG_SUFFIX)
    return tuple(name for name in names if name not in flags)


@functools.lru_cache(maxsize=128)
def _getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    """With one name, `itemgetter` would give no tuple."""
    return operator.itemgetter(*(names if len(names) > 1 else names * 2))
