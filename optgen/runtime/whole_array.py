"""The "numpy" and "xla" backends, which run an emitted Python module on whole arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from optgen.emit.python_module import load_rule
from optgen.emit.support.core import Tensor
from optgen.emit.support.sparse import has_good_offsets
from optgen.errors import ArrayError, SettingError
from optgen.ir.node import Hyper, Level
from optgen.plan.binding import Member
from optgen.plan.step import Step
from optgen.rows import BAD_OFFSETS, PADDING_ID, Bags, Sparse, map_arrays
from optgen.runtime.conditions import hypers_read
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.memory import Memory
from optgen.runtime.runner import Backend, Call, Outcome, Runner, TensorReport


def nested(hypers: Iterable[Hyper], numbers: Mapping[Hyper, Any]) -> dict[Any, Any]:
    """Nests the numbers as emitted code reads them, as in `hypers["betas"][0]`."""
    tree: dict[Any, Any] = {}
    for hyper in hypers:
        *parents, last = hyper.name, *hyper.path
        branch = tree
        for key in parents:
            branch = branch.setdefault(key, {})
        number = numbers[hyper]
        branch[last] = np.float64(number) if isinstance(number, float) else number.reshape(())
    return tree


def check_ids(grad: Sparse, length: int, label: str, to_numpy: Callable[[Any], Any]) -> None:
    """Raises if a sparse gradient has an id outside the table, or bad offsets."""
    ids = to_numpy(grad.indices)
    offsets = getattr(grad, "offsets", None)
    if offsets is not None and not has_good_offsets(Bags(ids, to_numpy(offsets), grad.values)):
        raise ArrayError(BAD_OFFSETS.format(label))
    ids = ids[ids != PADDING_ID]
    if ids.size and not (ids.min() >= 0 and int(ids.max()) < length):
        bad = ids.min() if ids.min() < 0 else ids.max()
        raise ArrayError(f"{label} has {length:,} rows, so {bad} is not a row id")


class NumPyRunner:
    def __init__(self, library: Library, step: Step) -> None:
        for member in step.members:
            if member.tensor.shard is not None:
                raise SettingError(f"{member.tensor.label} is sharded, which backend={step.target!r} does not support")
        self.library, self.step, unit = library, step, step.unit
        self.rule = load_rule(unit, "jax" if step.target == "xla" else "numpy")
        self._hypers = [hypers_read(variant, Level.TENSOR) for variant in unit.variants]
        self._model_hypers = hypers_read(unit, Level.MODEL)
        self._model_states = [operand.name for operand in unit.model_states]

    def __call__(self, call: Call) -> Outcome:
        members = [member for member in self.step.members if call.grads.items[member.position] is not None]
        for member in members:
            if member.position in call.grads.sparse:
                grad = call.grads.items[member.position]
                check_ids(grad, member.binding.param.shape[0], member.tensor.label, self.library.to_numpy)
        if not members:
            return Outcome(False, {})
        tensors = [self._tensor(member, call) for member in members]
        state = {name: self._view(call.memory.model.state[name]) for name in self._model_states}
        outcome = self.run(members, tensors, nested(self._model_hypers, call.model_numbers), state, call.memory)
        places = {member.position: place for place, member in enumerate(members)}
        own = {each.of: TensorReport(outcome.reports[each.of], places) for each in self.step.unit.tensor_reports}
        return Outcome(outcome.updated, {**outcome.reports, **own})

    def run(self, members: Sequence[Member], tensors: list[Tensor], hypers: Any, state: Any, memory: Memory) -> Outcome:
        return self.host_outcome(memory, *self.rule.run(tensors, hypers, state))

    def host_outcome(self, memory: Memory, applied: Any, reports: Mapping[str, Any]) -> Outcome:
        like = memory.tensors[self.step.members[0].position].param

        def owned(x: Any) -> Any:
            return list(map(owned, x)) if isinstance(x, list) else self.library.full(like, (), "float64", float(x))

        return Outcome(bool(applied), {name: owned(x) for name, x in reports.items()})

    def _view(self, array: Array) -> Array:
        return self.library.to_numpy(array) if self.library.is_mutable else array

    def _tensor(self, member: Member, call: Call) -> Tensor:
        variant = self.step.variant_of(member.binding)
        tensor, grad = call.memory.tensors[member.position], call.grads.items[member.position]
        return Tensor(
            self.rule.variants[variant],
            tensor.index,
            member.binding.param.shape,
            member.binding.viewed,
            self._view(tensor.param),
            map_arrays(self._view, grad) if isinstance(grad, Sparse) else self._view(grad),
            {operand.name: self._view(tensor.get(operand.name)) for operand in member.program.tensor_states},
            nested(self._hypers[variant], call.groups[tensor.group].numbers),
            {name: self._view(call.inputs[name].items[member.position]) for name in member.binding.inputs},
        )


class NumPyBackend(Backend):
    target = "numpy"

    def prepare(self, step: Step) -> Runner:
        return NumPyRunner(self.library, step)
