"""Finds, at every step, the arrays that a plan writes. A user may have moved, replaced or freed any of them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from optgen.errors import ArrayError
from optgen.runtime.libraries.base import Array, Layout, Library
from optgen.runtime.overlap import Occupied, reaches_of
from optgen.runtime.tensor import Owner, Tensor

PARAM = "param"
Place = tuple[Tensor | None, str]  # whose an array is, with None for the model; and the name of the state, or `PARAM`


class Memory:
    """Fetches them from their owners, so that a torch tensor which the user offloads or drops is freed at once."""

    def __init__(self, library: Library, tensors: Sequence[Tensor], names: Mapping[Owner, Sequence[str]]) -> None:
        """The step writes the params of these tensors, and the states with these names."""
        self._library, self._tensors = library, tensors
        self._states = [(owner, name) for owner, each in names.items() for name in each]
        places: list[Place] = [(tensor, PARAM) for tensor in tensors]
        places += [(owner if isinstance(owner, Tensor) else None, name) for owner, name in self._states]
        self._param_fields = [tensor.PARAM_FIELD for tensor in tensors]
        # A flag that is kept apart from the state is out of the user's reach.
        held = {owner: tuple(n for n in each if owner.holder(n) is owner.state) for owner, each in names.items()}
        self._owners = [owner for owner, each in held.items() if each]
        self._state_fields = [owner.STATE_FIELD for owner in self._owners]
        self._getters = [_getter(held[owner]) for owner in self._owners]
        self._sizes = list(map(len, self._dicts()))
        arrays = self.arrays()
        self._layouts = layouts_of(library, arrays)
        self._reaches = reaches_of(self._layouts)
        self.indices = {place: index for index, place in enumerate(places)}
        """Where each array is in `addresses`."""
        self.addresses: list[int]
        """A new list whenever an array has moved, and else the same one."""
        self.occupied: Occupied | None
        self._take_up(arrays, is_watched=False)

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
            all(map(library.is_addressable, arrays)) and layouts_of(library, arrays) == self._layouts
        )
        if not is_alike or library.freed(arrays):
            return False
        self._take_up(arrays, is_watched=seen is not None)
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

    def _take_up(self, arrays: Sequence[Array], is_watched: bool) -> None:
        library, held = self._library, self._held(self._dicts())
        addresses = library.addresses(arrays)
        occupied = Occupied(addresses, self._layouts, self._reaches) if library.is_mutable else None
        if occupied is not None:
            refuse_overlap(occupied, self._label)
        if not is_watched:
            self._watch = library.watcher(held)
        self.addresses, self.occupied, self._seen = addresses, occupied, self._watch(held)

    def _label(self, index: int) -> str:
        count = len(self._tensors)
        return self._tensors[index].label if index < count else f"the state of {self._states[index - count][0].label}"


@functools.lru_cache(maxsize=128)
def _getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    """With one name, `itemgetter` would give no tuple."""
    return operator.itemgetter(*(names if len(names) > 1 else names * 2))


def layouts_of(library: Library, arrays: Sequence[Array]) -> list[Layout]:
    return list(map(library.layout_from, library.signatures(arrays)))


def refuse_overlap(occupied: Occupied, label: Callable[[int], str]) -> None:
    if (pair := occupied.first_overlap()) is not None:
        first, second = map(label, pair)
        raise ArrayError(f"{first} and {second} share memory: give tied weights once, and copy anything else")
