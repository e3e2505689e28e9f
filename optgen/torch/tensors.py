"""A parameter as the engine steps it. Its state is the very dict that `optimizer.state` holds."""

from __future__ import annotations

from typing import Any

from optgen.ir.program import FLAG_SUFFIX, companions
from optgen.plan.binding import Binding
from optgen.runtime import unstarted
from optgen.runtime.libraries import to_numpy
from optgen.runtime.libraries.torch import LIBRARY
from optgen.runtime.tensor import TRAINING_WEIGHTS, State, Tensor


class TorchTensor(Tensor):
    """Keeps its flags apart from the entry, since scripts slice, cast or zero every tensor that they find there."""

    HIDES_FLAGS = True
    binding: Binding | None = None  # how the parameter was last stepped

    def __init__(self, source: Any, index: int, name: str | None, group: int) -> None:
        self.source = source
        self.entry: dict[str, Any] = {}
        self.hidden: dict[str, Any] = {}
        super().__init__(source, index, name, group, state=self.entry)

    @property
    def flags(self) -> State:
        return self.hidden

    def gradient(self, grad: Any) -> Any:
        """Converts a gradient or an input to the form that the engine takes."""
        return grad

    def take_entry(self, entry: dict[str, Any]) -> None:
        self.entry = self.state = entry

    def take_binding(self, binding: Binding) -> None:
        self.binding = binding

    def saved_entry(self) -> dict[str, Any]:
        """Returns the entry in the form that a state dict has."""
        return dict(self.entry)

    def take_flags(self) -> bool:
        """Hides the flags that were loaded into the entry, and says whether there were any."""
        if not (names := self.entry and companions(list(map(str, self.entry)), FLAG_SUFFIX)):
            return False
        flags = {name: to_numpy(self.entry.pop(name)).copy() for name in sorted(names)}
        unstarted.loaded(self, flags)
        return True

    def take_over(self, earlier: TorchTensor) -> None:
        """Goes on from the tensor that the parameter had before the groups changed."""
        self.hidden, self.unstarted, self.backup = earlier.hidden, earlier.unstarted, earlier.backup
        self.binding = earlier.binding

    def complete_entry(self) -> None:
        """Makes the entry say all that the tensor knows, for a reader that has only the entry."""
        if self.backup is not None and TRAINING_WEIGHTS not in self.entry:
            self.state[TRAINING_WEIGHTS] = self.backup
        for flag, is_set in self.hidden.items():
            array = self.get(flag.removesuffix(FLAG_SUFFIX))
            if LIBRARY.is_reachable(array) and array.is_floating_point() and not array.any() and is_set:
                # Zeros of one sign mean a state that has not started: -0.0 now, and 0.0 in release 0.1.0.
                array.detach().zero_()
                if array.numel() > 1:
                    array.detach()[(0,) * array.ndim] = -0.0
