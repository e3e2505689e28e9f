"""Finds, at every step, the arrays that a plan writes. A user may have moved, replaced or freed any of them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from optgen.ir.node import Operand
from optgen.ir.program import FLAG_SUFFIX, companions
from optgen.plan.tensors import Layout
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.overlap import Occupied, Region, reaches_of
from optgen.runtime.tensor import Owner, Tensor

Names = Mapping[Owner, tuple[str, ...]]  # the names of each owner's states


class _Cohort(NamedTuple):
    """Owners whose states have the same names, so that one `map` fetches a state from all of them."""

    owners: list[Owner]
    state_of: Callable[[Owner], Any]
    sizes: list[int]  # of their dicts
    entries: list[Callable[[Any], Any]]


class Memory:
    """Fetches a step's params and states from their owners, so that one which the user drops is freed at once."""

    def __init__(
        self, library: Library, tensors: Mapping[int, Tensor], model: Owner, names: Names, layouts: list[Layout]
    ) -> None:
        """The step writes the params of the tensors at these positions, and the states with these names and layouts."""
        self._library, self.tensors, self.model, self._names = library, tensors, model, names
        self._tensors = list(tensors.values())
        self._param_indices = {tensor: index for index, tensor in enumerate(self._tensors)}
        starts = itertools.accumulate(map(len, names.values()), initial=len(tensors))
        self._state_starts = dict(zip(names, starts, strict=False))
        self._kept_params: list[Any] | None = None
        if library.is_mutable:  # Only a library without in-place updates gives a tensor a new param.
            self._kept_params = self.held_params()
        self._cohorts = _cohorts(names)
        self._layouts = layouts
        self._reaches = reaches_of(self._layouts)
        self.addresses: list[int]
        """The addresses of `arrays()`. This is a new list whenever an array has moved, and else the same one."""
        self.occupied: Occupied | None
        self._take_up(self.arrays(), is_watched=False)

    def follow(self) -> bool:
        """Takes up new addresses, and says whether every array is still of the kind that the plan was made for."""
        if (held := self._held()) is None:
            return False
        seen = self._watch(held)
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
        """Returns for each owner the address of its param, or of one of its states."""
        if operand.kind == "param":
            return [self.addresses[self._param_indices[owner]] for owner in owners]
        return [self.addresses[self._state_starts[owner] + self._names[owner].index(operand.name)] for owner in owners]

    def regions_of(self, tensors: Iterable[Tensor]) -> Iterator[Region]:
        """Yields where the param and each state of these tensors lie."""
        for tensor in tensors:
            start = self._state_starts[tensor]
            for index in (self._param_indices[tensor], *range(start, start + len(self._names[tensor]))):
                yield Region(self.addresses[index], self._layouts[index])

    def held_params(self) -> list[Any]:
        return self._kept_params or [getattr(tensor, tensor.PARAM_FIELD) for tensor in self._tensors]

    def _held(self) -> list[Any] | None:
        """Fetches the user's own objects, or returns None if an entry has come or gone. It has no loop over tensors."""
        held = self.held_params().copy()
        for cohort in self._cohorts:
            dicts = list(map(cohort.state_of, cohort.owners))
            # An entry that appears may change the meaning of the others, as a scale or the training weights do.
            if list(map(len, dicts)) != cohort.sizes:
                return None
            try:
                for entry_of in cohort.entries:
                    held += map(entry_of, dicts)
            except KeyError:
                return None
        return held

    def _take_up(self, arrays: Sequence[Array], is_watched: bool) -> None:
        library, held = self._library, self._held() or []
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
    """Lists the named states of each owner, with None for each that is missing."""
    states: list[Any] = []
    for owner, each in names.items():
        states += map(owner.get if owner.HIDES_FLAGS and owner.flags else owner.state.get, each)
    return states


def _cohorts(names: Names) -> list[_Cohort]:
    alike: dict[tuple[str, tuple[str, ...]], list[Owner]] = {}
    for owner, each in names.items():
        if shown := _unflagged(each) if owner.HIDES_FLAGS else each:
            alike.setdefault((owner.STATE_FIELD, shown), []).append(owner)
    cohorts = []
    for (field, shown), owners in alike.items():
        state_of = operator.attrgetter(field)
        sizes = list(map(len, map(state_of, owners)))
        cohorts.append(_Cohort(owners, state_of, sizes, list(map(operator.itemgetter, shown))))
    return cohorts


@functools.lru_cache(maxsize=128)
def _unflagged(names: tuple[str, ...]) -> tuple[str, ...]:
    flags = companions(names, FLAG_SUFFIX)
    return tuple(name for name in names if name not in flags)
