"""A parameter as the engine holds it."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from optgen.ir.node import Operand
from optgen.plan.tensors import Shard, label_of
from optgen.runtime.libraries.base import Array

TRAINING_WEIGHTS = "param.training"  # the state that holds them while `eval` has swapped others in

State = MutableMapping[str, Any]  # arrays by name; the user may edit it between any two steps


@dataclass(eq=False, kw_only=True)
class Owner:
    """Whatever has state: the model, or as a `Tensor` one parameter."""

    STATE_FIELD: ClassVar[str] = "state"  # the attribute that is the user's own dict
    HIDES_FLAGS: ClassVar[bool] = False  # whether `flags` is a dict of its own, out of the user's reach

    state: State = field(default_factory=dict)
    # The states that are not known to have started, and the placeholder that each was given: see `unstarted`.
    unstarted: dict[str, float] = field(default_factory=dict)
    made_for: Sequence[Operand] = ()  # the states of the program that it was last planned with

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
    # A second reference to the training weights, so that clearing the state after `eval` does not lose them.
    backup: Array | None = None

    @property
    def training_weights(self) -> Array:
        """The weights to train with while `eval` has swapped others in, or else None."""
        return self.state.get(TRAINING_WEIGHTS, self.backup)

    @property
    def is_evaluating(self) -> bool:
        return self.training_weights is not None

    @property
    def label(self) -> str:
        return label_of(self.name, self.index)
