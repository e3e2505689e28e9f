"""Finds, at every step, the arrays that a plan writes. A user may have moved, replaced or freed any of them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optgen.errors import ArrayError
from optgen.runtime.libraries.base import Array, Layout, Library
from optgen.runtime.overlap import Occupied, Region
from optgen.runtime.tensor import Owner, Tensor

PARAM = "param"
Place = tuple[Tensor | None, str]  # whose an array is, with None for the model; and the name of the state, or `PARAM`
Addresses = Mapping[Place, int]


class Memory:
    """Keeps no array alive, so that one which the user offloads or drops is freed at once."""

    def __init__(self, library: Library, tensors: Sequence[Tensor], names: Mapping[Owner, Sequence[str]]) -> None:
        """The step writes the params of these tensors, and the states with these names."""
        self._library, self._tensors = library, tensors
        self._states = [(owner, name) for owner, each in names.items() for name in each]
        self._places: list[Place] = [(tensor, PARAM) for tensor in tensors]
        self._places += [(owner if isinstance(owner, Tensor) else None, name) for owner, name in self._states]
        self._param_fields = [tensor.PARAM_FIELD for tensor in tensors]
        # A flag that is kept apart from the state is out of the user's reach.
        held = {owner: tuple(n for n in each if owner.holder(n) is owner.state) for owner, each in names.items()}
        self._owners = [owner for owner, each in held.items() if each]
        self._state_fields = [owner.STATE_FIELD for owner in self._owners]
        self._getters = [_getter(held[owner]) for owner in self._owners]
        self._sizes = list(map(len, self._dicts()))
        arrays = self.arrays()
        found = regions(library, arrays)
        self._layouts = [region.layout for region in found]
        self.addresses: Addresses
        """A new mapping whenever an array has moved, and else the same one."""
        self.occupied: Occupied | None
        self._is_unchanged: Callable[[Sequence[Any]], bool]
        self._take_up(found)

    def follow(self) -> bool:
        """Takes up new addresses, and says whether every array is still of the kind that the plan was made for."""
        dicts = self._dicts()
        # An entry that appears may change the meaning of the others, as a scale or the training weights do.
        if list(map(len, dicts)) != self._sizes:
            return False
        try:
            if self._is_unchanged(self._held(dicts)):
                return True
        except KeyError:
            return False
        library, arrays = self._library, self.arrays()
        if not all(map(library.is_addressable, arrays)) or library.freed(arrays):
            return False
        found = regions(library, arrays)
        if [region.layout for region in found] != self._layouts:
            return False
        self._take_up(found)
        return True

    def arrays(self) -> list[Array]:
        return [*(tensor.param for tensor in self._tensors), *itertools.starmap(Owner.get, self._states)]

    def held_params(self) -> list[Any]:
        return list(map(getattr, self._tensors, self._param_fields))

    def _dicts(self) -> list[Any]:
        return list(map(getattr, self._owners, self._state_fields))

    def _held(self, dicts: Sequence[Any]) -> list[Any]:
        """The user's own objects. This runs on every step, so it has no loop in Python."""
        return functools.reduce(operator.iadd, map(operator.call, self._getters, dicts), self.held_params())

    def _take_up(self, found: Sequence[Region]) -> None:
        self.occupied = occupied_by(found, self._label) if self._library.is_mutable else None
        self.addresses = dict(zip(self._places, map(operator.itemgetter(0), found), strict=True))
        self._is_unchanged = self._library.watcher(self._held(self._dicts()))

    def _label(self, index: int) -> str:
        count = len(self._tensors)
        return self._tensors[index].label if index < count else f"the state of {self._states[index - count][0].label}"


@functools.lru_cache(maxsize=128)
def _getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    """With one name, `itemgetter` would give no tuple."""
    return operator.itemgetter(*(names if len(names) > 1 else names * 2))


def regions(library: Library, arrays: Sequence[Array]) -> list[Region]:
    signatures = library.signatures(arrays)
    layouts: dict[Any, Layout] = {signature: library.layout_from(signature) for signature in set(signatures)}
    return list(map(Region, library.addresses(arrays), map(layouts.__getitem__, signatures)))


def occupied_by(found: Sequence[Region], label: Callable[[int], str]) -> Occupied:
    """Raises if two of the regions share memory."""
    occupied = Occupied(found)
    if (pair := occupied.first_overlap()) is not None:
        first, second = map(label, pair)
        raise ArrayError(f"{first} and {second} share memory: give tied weights once, and copy anything else")
    return occupied
