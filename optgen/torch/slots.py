"""A parameter as the engine steps it. Its state is the very dict that `optimizer.state` holds."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from optgen.ir.program import FLAG_SUFFIX, companions
from optgen.runtime import unstarted
from optgen.runtime.libraries import to_numpy
from optgen.runtime.libraries.torch import LIBRARY
from optgen.runtime.tensor import TRAINING_WEIGHTS, State, Tensor
from optgen.torch.views import View, view_of


class TorchTensor(Tensor):
    """Flags are kept apart from the entry, since scripts slice, cast or zero every tensor that they find there."""

    HIDES_FLAGS = True

    def __init__(self, view: View, index: int, name: str | None, group: int) -> None:
        self.view, self.source = view, view.param
        self.entry: dict[str, Any] = {}
        self.hidden: dict[str, Any] = {}
        super().__init__(view.local(view.param), index, name, group, view.shard, state=self.entry)

    @property
    def flags(self) -> State:
        return self.hidden

    def take_entry(self, entry: dict[str, Any]) -> None:
        self.entry = self.state = entry

    def take_flags(self) -> bool:
        """Hides the flags that were loaded into the entry, and says whether there were any."""
        names = companions(list(map(str, self.entry)), FLAG_SUFFIX)
        flags = {name: to_numpy(self.entry.pop(name)).copy() for name in sorted(names)}
        unstarted.loaded(self, flags)
        return bool(flags)

    def take_over(self, earlier: TorchTensor) -> None:
        """Goes on from the slot that the parameter had before the groups changed."""
        self.hidden, self.unstarted, self.backup = earlier.hidden, earlier.unstarted, earlier.backup
        self.view.binding = earlier.view.binding

    def complete_entry(self) -> None:
        """Makes the entry say all that the slot knows, for a reader that has only the entry."""
        if self.backup is not None and TRAINING_WEIGHTS not in self.entry:
            self.state[TRAINING_WEIGHTS] = self.backup
        for flag, is_set in self.hidden.items():
            array = self.get(flag.removesuffix(FLAG_SUFFIX))
            is_readable = LIBRARY.is_addressable(array) and array.is_floating_point() and not LIBRARY.freed([array])
            if is_readable and not array.any() and is_set:
                # Zeros of one sign mean a state that has not started: -0.0 now, and 0.0 in release 0.1.0.
                array.detach().zero_()
                if array.numel() > 1:
                    array.detach()[(0,) * array.ndim] = -0.0


class ViewedSlot(TorchTensor):
    """Of a complex tensor or a DTensor. The engine's arrays are found anew from the user's whenever it asks."""

    PARAM_FIELD, STATE_FIELD = "source", "entry"

    @property
    def param(self) -> Any:
        return self.view.local(self.source)

    @param.setter
    def param(self, _: Any) -> None:
        """It is updated in place."""

    def take_entry(self, entry: dict[str, Any]) -> None:
        self.entry, self.state = entry, _ViewedState(self.view, entry)


class _ViewedState(MutableMapping[str, Any]):
    def __init__(self, view: View, entry: dict[str, Any]) -> None:
        self._view, self._entry = view, entry

    def __getitem__(self, name: str) -> Any:
        return self._view.local(self._entry[name])

    def __setitem__(self, name: str, array: Any) -> None:
        self._entry[name] = self._view.shown(name, array, self._entry.get(name))

    def __delitem__(self, name: str) -> None:
        del self._entry[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entry)

    def __len__(self) -> int:
        return len(self._entry)


def slot_of(param: torch.Tensor, index: int, name: str | None, group: int) -> TorchTensor:
    view = view_of(param, Tensor(param, index, name).label)
    slot = (TorchTensor if type(view) is View else ViewedSlot)(view, index, name, group)
    slot.take_entry({})
    return slot
