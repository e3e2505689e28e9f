"""A parameter as the engine holds it."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from optgen.runtime.libraries.base import Array

TRAINING_WEIGHTS = "param.training"  # the state that holds them while `eval` has swapped others in

State = MutableMapping[str, Any]  # arrays by name; the user may edit it between any two steps


class Ranks(Protocol):
    """The processes that one axis of a tensor is split among. Equal groups must compare and hash equal."""

    size: int
    rank: int  # of this process; shards lie in the order of their ranks

    def all_to_all(self, send: Sequence[Array], receive: Sequence[Array]) -> None:
        """Fills `receive[r]` with rank r's `send[self.rank]`. The arrays have one dtype, and any shapes and strides."""

    def all_reduce(self, array: Array, combine: str) -> None:
        """In place, on a flat float64 array; `combine` is "add", "max" or "min"."""


@dataclass(frozen=True)
class Shard:
    """Where a local array lies in the whole tensor."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]
    splits: tuple[tuple[int, Ranks], ...]  # each split axis, and among whom


@dataclass(eq=False, kw_only=True)
class Owner:
    """Of state: the model, or as a `Tensor` one parameter."""

    STATE_FIELD: ClassVar[str] = "state"  # the attribute that is the user's own dict
    HIDES_FLAGS: ClassVar[bool] = False  # whether `flags` is a dict of its own, out of the user's reach

    state: State = field(default_factory=dict)
    # The states that are not known to have started, and the placeholder that each was given: see `unstarted`.
    unstarted: dict[str, float] = field(default_factory=dict)

    @property
    def flags(self) -> State:
        """Where the flags of states with a computed first value are kept."""
        return self.state

    @property
    def label(self) -> str:
        return "the model"

    def get(self, name: str) -> Any:
        return self.flags[name] if name in self.flags else self.state.get(name)


@dataclass(eq=False)
class Tensor(Owner):
    PARAM_FIELD: ClassVar[str] = "param"  # the attribute that is the user's own array

    param: Array
    index: int  # its place among the optimizer's tensors, which keys its noise
    name: str | None = None
    group: int = 0
    shard: Shard | None = None
    # The training weights once more, so that clearing the state after `eval` does not lose them.
    backup: Array | None = None

    @property
    def training_weights(self) -> Array:
        """None unless `eval` has swapped others in."""
        return self.state.get(TRAINING_WEIGHTS, self.backup)

    @property
    def is_evaluating(self) -> bool:
        return self.training_weights is not None

    @property
    def label(self) -> str:
        return f"parameter {self.index if self.name is None else repr(self.name)}"
