"""The "numpy" and "xla" backends, which run an emitted Python module on whole arrays."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from optgen.emit.python_module import Flavor, load_rule
from optgen.emit.support.core import Tensor
from optgen.errors import ArrayError, BackendError, SettingError
from optgen.ir.link import link
from optgen.ir.node import Hyper, Level, Node, find
from optgen.plan.specialize import optimize
from optgen.rows import PADDING_ID, Rows
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.runner import Backend, Call, Member, Outcome, Runner
from optgen.runtime.tensor import State


def create(name: str, library: Library, like: Array) -> Backend:
    if name == "numpy":
        return WholeArrayBackend(name, library, NumPyRunner)
    try:
        from optgen.runtime.whole_array_xla import XlaRunner
    except ImportError as error:
        raise BackendError(f"backend='xla' needs JAX ({error}): install optgen's `jax` extra") from error
    return WholeArrayBackend(name, library, XlaRunner)


class WholeArrayBackend:
    def __init__(self, name: str, library: Library, runner: type[WholeArrayRunner]) -> None:
        self._name, self._library, self._runner = name, library, runner

    def prepare(self, members: Sequence[Member], model_state: State) -> Runner:
        for member in members:
            if member.binding.shard is not None:
                raise SettingError(f"{member.tensor.label} is sharded, which backend={self._name!r} does not support")
        return self._runner(self._library, members, model_state)

    def is_capturing(self, stream: int | None) -> bool:
        return False

    def check_earlier_steps(self) -> None:
        """Every fault is raised by the step that has it."""

    def keeps_on_device(self, scalar: Array) -> bool:
        return not self._library.is_mutable and isinstance(scalar, self._library.array_type)


def hypers_read(roots: Iterable[Node], level: Level) -> list[Hyper]:
    return [node.attribute for node in find(roots, ["hyper"]) if node.level == level]


def nested(hypers: Iterable[Hyper], numbers: Mapping[Hyper, Any]) -> dict[Any, Any]:
    """The numbers as emitted code reads them, as in `hypers["betas"][0]`."""
    tree: dict[Any, Any] = {}
    for hyper in hypers:
        *parents, last = hyper.name, *hyper.path
        branch = tree
        for key in parents:
            branch = branch.setdefault(key, {})
        number = numbers[hyper]
        branch[last] = np.float64(number) if isinstance(number, float) else number.reshape(())
    return tree


def check_ids(ids: Any, length: int, label: str) -> None:
    ids = ids[ids != PADDING_ID]
    if ids.size and not (ids.min() >= 0 and int(ids.max()) < length):
        bad = ids.min() if ids.min() < 0 else ids.max()
        raise ArrayError(f"{label} has {length:,} rows, so {bad} is not a row id")


class WholeArrayRunner(ABC):
    flavor: Flavor

    def __init__(self, library: Library, members: Sequence[Member], model_state: State) -> None:
        self.library, self.members, self.model_state = library, members, model_state
        programs = list(dict.fromkeys(member.program for member in members))
        self.unit = link(tuple(map(optimize, programs) if self.flavor == "jax" else programs))
        self.rule = load_rule(self.unit, self.flavor)
        self._variants = {program: index for index, program in enumerate(programs)}
        self._hypers = [hypers_read(variant.roots, Level.TENSOR) for variant in self.unit.variants]
        self._model_hypers = hypers_read(self.unit.roots, Level.MODEL)
        self._model_states = [operand.name for operand in self.unit.model_states]
        self._last_updated: Any = False

    @abstractmethod
    def run(self, members: Sequence[Member], tensors: list[Tensor], hypers: Any, state: dict[str, Any]) -> Outcome: ...

    def __call__(self, call: Call) -> Outcome:
        members = [member for member in self.members if call.grads.items[member.position] is not None]
        for member in members:
            if member.position in call.grads.sparse:
                ids = self.library.to_numpy(call.grads.items[member.position].indices)
                check_ids(ids, member.binding.param.shape[0], member.tensor.label)
        if not members:
            return Outcome(False, {})
        tensors = [self._tensor(member, call) for member in members]
        state = {name: self._view(self.model_state[name]) for name in self._model_states}
        outcome = self.run(members, tensors, nested(self._model_hypers, call.model_numbers), state)
        self._last_updated = outcome.updated
        return outcome

    def has_applied(self) -> bool:
        return bool(self._last_updated)

    def host_outcome(self, applied: Any, reports: Mapping[str, Any]) -> Outcome:
        like = self.members[0].tensor.param
        return Outcome(bool(applied), {k: self.library.full(like, (), "float64", float(x)) for k, x in reports.items()})

    def _view(self, array: Array) -> Array:
        return self.library.to_numpy(array) if self.library.is_mutable else array

    def _tensor(self, member: Member, call: Call) -> Tensor:
        variant, tensor, grad = self._variants[member.program], member.tensor, call.grads.items[member.position]
        return Tensor(
            self.rule.variants[variant],
            tensor.index,
            member.binding.param.shape,
            member.binding.viewed,
            self._view(tensor.param),
            Rows(*map(self._view, grad)) if isinstance(grad, Rows) else self._view(grad),
            {operand.name: self._view(tensor.get(operand.name)) for operand in member.program.tensor_states},
            nested(self._hypers[variant], call.groups[tensor.group].numbers),
            {name: self._view(call.inputs[name].items[member.position]) for name in member.binding.inputs},
        )


class NumPyRunner(WholeArrayRunner):
    flavor = "numpy"

    def run(self, members: Sequence[Member], tensors: list[Tensor], hypers: Any, state: dict[str, Any]) -> Outcome:
        return self.host_outcome(*self.rule.run(tensors, hypers, state))
