"""What the engine asks of a backend."""

from __future__ import annotations

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from optgen.errors import BackendError, SettingError
from optgen.ir.node import Hyper
from optgen.plan.step import Step, Target
from optgen.plan.tensors import HOST
from optgen.runtime.gradients import Arrays
from optgen.runtime.groups import Group
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.memory import Memory
from optgen.runtime.toolchain import find_cxx


@dataclass
class Call:
    """All that a runner needs for one step."""

    grads: Arrays  # a member whose gradient is None sits this step out
    inputs: Mapping[str, Arrays]
    groups: Sequence[Group]
    model_numbers: Mapping[Hyper, Any]  # the model-level hypers and inputs
    memory: Memory  # where the params and states are for this step
    stream: int | None = None
    is_captured: bool = False  # whether the step is being recorded in a CUDA graph
    has_started: bool = False  # whether every flag is known to be set
    earlier_steps: int = 0  # how many the engine has run before, with whichever runner


class TensorReport(NamedTuple):
    """Holds a number for each tensor that had a gradient. They are taken apart only if somebody reads them."""

    numbers: Array | list[Array]  # a vector, or a list of arrays of one number
    places: Mapping[int, int]  # each tensor's place among the numbers, by its position

    def at(self, position: int) -> Array | None:
        if (place := self.places.get(position)) is None:
            return None
        return self.numbers[place] if isinstance(self.numbers, list) else self.numbers[place : place + 1].reshape(())


class Outcome(NamedTuple):
    updated: Any  # a bool, or an array of one where finding out would mean a sync
    reports: Mapping[str, Any]  # new for each step: an array of one number, or a `TensorReport`


Runner = Callable[[Call], Outcome]


class Chooser(ABC):
    """A runner that picks another runner for each step, as a rule with a periodic refresh needs."""

    @abstractmethod
    def choose(self, call: Call) -> Runner:
        """Picks the runner for this call. It may compile, and may raise, but changes no param and no state."""

    def __call__(self, call: Call) -> Outcome:
        return self.choose(call)(call)


class Backend(ABC):
    target: Target

    def __init__(self, library: Library, like: Array) -> None:
        self.library, self.like, self.device = library, like, library.layout(like).device
        self.pools: dict[str, Array] = {}  # matrix scratch by dtype; backends that take turns may share it

    @abstractmethod
    def prepare(self, step: Step) -> Runner:
        """Compiles a step. Its arrays may move during the runner's life, but must keep their layouts."""

    def is_capturing(self, stream: int | None) -> bool:
        """Whether the step is being recorded in a CUDA graph."""
        return False

    def check_earlier_steps(self) -> None:  # noqa: B027
        """Raises any error that an earlier step found on the device, after its call had returned."""

    def keeps_on_device(self, scalar: Array) -> bool:
        """Whether a hyper given as this array reaches the runner as it is, instead of as a float."""
        return not self.library.is_mutable and isinstance(scalar, self.library.array_type)


BACKENDS = {
    "numpy": "whole_array:NumPyBackend",
    "xla": "whole_array_xla:XlaBackend",
    "cpu": "native.cpu:CpuBackend",
    "cuda": "native.cuda:CudaBackend",
    "emulated": "native.emulated:EmulatedBackend",
}


def create_backend(name: str | None, library: Library, like: Array) -> Backend:
    """Makes the named backend, or by default the fastest one for arrays like this."""
    device = library.layout(like).device
    if not library.is_mutable:
        allowed = ["xla"]
    elif device == HOST:
        allowed = ["cpu", "numpy", "xla", "emulated"]
    else:
        allowed = ["cuda"] if device.startswith("cuda") else []
    if name is None and allowed:
        name = "numpy" if allowed[0] == "cpu" and find_cxx() is None else allowed[0]
    if name not in allowed:
        if name is not None and name not in BACKENDS:
            raise SettingError(f"`backend` must be one of {', '.join(map(repr, BACKENDS))}, not {name!r}")
        which = f"backend={name!r} does not" if allowed else "no backend can"
        hint = f": use {' or '.join(map(repr, allowed))}" if allowed else ""
        raise SettingError(f"{which} update {library.name} arrays on {device}{hint}")
    if name == "xla" and importlib.util.find_spec("jax") is None:
        raise BackendError("backend='xla' needs JAX: install optgen's `jax` extra")
    module, _, kind = BACKENDS[name].partition(":")
    backend: Backend = getattr(importlib.import_module(f"optgen.runtime.{module}"), kind)(library, like)
    return backend
