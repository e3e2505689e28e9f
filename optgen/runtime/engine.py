"""Steps a list of tensors of one library on one device. `Optimizer` and the torch adapter are thin layers over it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from optgen.errors import ArrayError, UsageError
from optgen.ir.node import Hyper
from optgen.language.settings import all_settings, check_value
from optgen.language.spec import Spec
from optgen.rows import Sparse, map_arrays
from optgen.runtime import unstarted
from optgen.runtime.conditions import SharedHypers
from optgen.runtime.gradients import Arrays, Inspector, inspect, joint_signatures
from optgen.runtime.groups import Groups
from optgen.runtime.interrupts import Uninterrupted
from optgen.runtime.libraries.base import refuse_freed
from optgen.runtime.parameters import Parameters
from optgen.runtime.prepared import Key, PreparedStep
from optgen.runtime.runner import Call, Chooser, Outcome, Runner
from optgen.runtime.sampler import Sampler
from optgen.runtime.tensor import TRAINING_WEIGHTS, Owner, Tensor

_KEPT_STEPS = 4
_NEEDS_STEP = "take one step with the same gradients and settings before capturing a CUDA graph"
# Each group's mapping has every hyper, option and field of `RuntimeSettings`. Other keys are ignored.
GroupValues = Sequence[Mapping[str, Any]]


class Engine:
    def __init__(
        self,
        spec: Spec,
        tensors: Sequence[Tensor],
        backend: str | None = None,
        model: Owner | None = None,
        ranges: Spec | None = None,
    ) -> None:
        """Hypers are checked against `ranges` if it is given, which is the spec with other ranges for them."""
        self.spec, self.tensors = spec, tensors
        self.model = Owner() if model is None else model
        self.parameters = Parameters(spec, tensors, self.model, backend)
        self.library = self.parameters.library
        self._prepared: list[PreparedStep] = []  # the latest first
        self._inspect_grads = Inspector(self.library, tensors)
        self._inputs = all_settings(spec, "input")
        self._ranges = ranges or spec
        self._groups = Groups(self._ranges, 0)
        self._steps_run = 0
        self._has_swapped = False  # After an `eval` each step checks the mode, which otherwise only a new plan does.
        self._replayed: dict[int, object] = {}  # by id, the memory of ours that a CUDA graph may use at any time

    def prepare(
        self,
        grads: Sequence[Any],
        groups: GroupValues,
        inputs: Mapping[str, Any],
        calls: int = 0,
        stream: int | None = None,
    ) -> Callable[[], Outcome]:
        """Checks and compiles a step. The function that it returns applies it, and belongs within `Uninterrupted`.

        `grads`, and each input finer than the model, hold an item or None for each tensor. Schedules get `calls`.
        """
        if (checked := self.check(grads, groups, inputs, calls, stream)) is None:
            return functools.partial(Outcome, False, {})
        prepared, call = checked
        runner = prepared.runner.choose(call) if isinstance(prepared.runner, Chooser) else prepared.runner
        return functools.partial(self._apply, prepared, runner, call)

    def check(
        self, grads: Sequence[Any], groups: GroupValues, inputs: Mapping[str, Any], calls: int, stream: int | None
    ) -> tuple[PreparedStep, Call] | None:
        """Returns the step that fits these arguments and the call to run it with, or None if there is no gradient."""
        if stream is not None and not self.library.takes_stream:
            raise UsageError(f"`stream` is for PyCUDA arrays; {self.library.name} arrays follow their own library")
        if self._has_swapped:
            self.parameters.check_training_mode()
        self.parameters.backend.check_earlier_steps()
        self._follow_device()
        if (is_captured := self.parameters.backend.is_capturing(stream)) and not self._prepared:
            raise UsageError(_NEEDS_STEP)
        sample = self._sample(groups, calls, is_captured)
        arrays = self._inspect_grads(grads)
        if not arrays.is_complete and not any(arrays.signatures):
            return None
        if arrays.densified:
            self._refuse_lazy_elements(arrays.densified)
        numbers, per_tensor = self._read_inputs(inputs, sample) if inputs else ({}, {})
        prepared = self._fitting(arrays, per_tensor, numbers, is_captured)
        if any(prepared.overwritten(name, given) for name, given in ((None, arrays), *per_tensor.items())):
            arrays = self._separated(prepared, None, arrays)
            per_tensor = {name: self._separated(prepared, name, given) for name, given in per_tensor.items()}
            prepared = self._fitting(arrays, per_tensor, numbers, is_captured)
        shared = prepared.shared.numbers(self._groups, numbers)
        if prepared.unstarted and not is_captured:
            unstarted.settle_for_step(self.library, self._reached(prepared, arrays), self._groups)
            prepared.unstarted = [start for start in prepared.unstarted if start.name in start.owner.unstarted]
        has_started = not prepared.unstarted and self.tensors[0].HIDES_FLAGS  # A user may clear a visible flag.
        call = Call(
            arrays, per_tensor, self._groups, shared, prepared.memory, stream, is_captured, has_started, self._steps_run
        )
        if is_captured:
            self._keep_for_replay(prepared, call, [*grads, *(x for name in per_tensor for x in inputs[name])])
        return prepared, call

    def forget(self) -> None:
        """Drops the prepared steps. Call it after giving a tensor state that may not have started."""
        self._prepared.clear()

    def allocate(self, groups: GroupValues, positions: Sequence[int] | None = None, calls: int = 0) -> None:
        """Checks the settings against these tensors (all by default) and completes their state, compiling nothing."""
        self._refresh(groups, calls)
        self.parameters.complete_state(self.parameters.plan_like_params(self._groups, positions))

    def settle(
        self, groups: GroupValues, calls: int, shown: Collection[str] = (), others: Collection[int] = ()
    ) -> None:
        """Makes the flags say which states have a value, as a checkpoint needs. No array is moved or converted.

        The unstarted states that are to be `shown` get their first value as a placeholder. `on_plan` also hears
        of the tensors at the `others` positions.
        """
        positions = [i for i, t in enumerate(self.tensors) if t.unstarted or (t.state and self.model.unstarted)]
        if not (positions := sorted({*positions, *others})):
            return
        self._refresh(groups, calls)
        step = self.parameters.plan_like_params(self._groups, positions)
        for start in unstarted.starts_of(step, self.tensors, self.model):
            unstarted.settle(self.library, start, self._groups)
            if start.name in shown:
                unstarted.show_first_value(self.library, start, self._groups)

    def eval(self, groups: GroupValues, calls: int = 0) -> None:
        """Swaps in the weights that the rule's `evaluate` names, if it has any."""
        if any(tensor.is_evaluating for tensor in self.tensors):
            return
        self._refresh(groups, calls)
        step = self.parameters.plan_like_params(self._groups, [i for i, each in enumerate(self.tensors) if each.state])
        if not (evaluation := step.evaluation).members:
            return
        memory = self.parameters.complete_state(step)
        for start in unstarted.starts_of(step, self.tensors, self.model):
            unstarted.settle(self.library, start, self._groups)
        runner = self.parameters.backend.prepare(evaluation)
        swapped = {member.position: self.tensors[member.position] for member in evaluation.members}
        params = [tensor.param if position in swapped else None for position, tensor in enumerate(self.tensors)]
        arrays = inspect(self.library, self.tensors, params, "gradient")
        call = Call(arrays, {}, self._groups, SharedHypers(evaluation.members).numbers(self._groups, {}), memory)
        backups = [self.library.copy(tensor.param) for tensor in swapped.values()]
        with Uninterrupted():
            self._has_swapped = True
            for tensor, backup in zip(swapped.values(), backups, strict=True):
                tensor.state[TRAINING_WEIGHTS] = tensor.backup = backup
            runner(call)
            self.library.mark_written(memory.held_params())

    def train(self) -> None:
        """Swaps the training weights back in."""
        swapped = [(tensor, tensor.training_weights) for tensor in self.tensors if tensor.is_evaluating]
        for tensor, weights in swapped:
            if (found := tuple(weights.shape)) != (shape := tuple(tensor.param.shape)):
                raise ArrayError(f"{tensor.label} has shape {shape}, but its training weights {found}")
            arrays = [array for array in (tensor.param, weights) if self.library.is_addressable(array)]
            refuse_freed(self.library, arrays, lambda _: f"{tensor.label} or its training weights")  # noqa: B023
        with Uninterrupted():
            for tensor, weights in swapped:
                tensor.param = self.library.assign(tensor.param, weights)
                tensor.state.pop(TRAINING_WEIGHTS, None)
                tensor.backup = None
            self._has_swapped = False

    def _fitting(
        self, grads: Arrays, inputs: Mapping[str, Arrays], numbers: Mapping[Hyper, Any], is_captured: bool
    ) -> PreparedStep:
        """Returns a kept step that fits these arrays and the present settings, or else prepares a new one."""
        key, signatures = Key(tuple(numbers), tuple(inputs), self._groups.kinds), joint_signatures(grads, inputs)
        for prepared in self._prepared:
            if prepared.fits(key, signatures, self._groups):
                return prepared
        if is_captured:
            raise UsageError(_NEEDS_STEP)
        self._follow_memory()
        self.parameters.check_training_mode()
        earlier = next((each.signatures for each in self._prepared if each.key == key), signatures)
        prepared = PreparedStep(self.parameters, self._groups, key, signatures, earlier)
        self._prepared = [prepared, *self._prepared[: _KEPT_STEPS - 1]]
        return prepared

    def _follow_memory(self) -> None:
        """Starts afresh if a param or a state has been removed, freed, or replaced by another kind of array."""
        if not all(prepared.memory.follow() for prepared in self._prepared):
            self.forget()

    def _apply(self, prepared: PreparedStep, runner: Runner, call: Call) -> Outcome:
        self._steps_run += not call.is_captured
        outcome = runner(call)
        self.library.mark_written(prepared.stepped_params(call.grads))
        if call.is_captured and not self.library.has_graph_memory:
            self._replayed[id(outcome)] = outcome
        if prepared.unstarted and outcome.updated is True and not call.is_captured:
            for start in filter(unstarted.is_sure_to_start, self._reached(prepared, call.grads)):
                start.owner.unstarted.pop(start.name, None)
        return outcome

    def _reached(self, prepared: PreparedStep, grads: Arrays) -> list[unstarted.Start]:
        """Lists the unstarted states of the model, and of the tensors that have a gradient."""
        return [
            start
            for start in prepared.unstarted
            if start.owner is self.model or grads.signatures[start.member.position]
        ]

    def _keep_for_replay(self, prepared: PreparedStep, call: Call, given: Sequence[Any]) -> None:
        """Keeps alive what a CUDA graph will use of optgen's memory. The caller must keep its own arrays alive."""
        kept: list[object] = [prepared.runner]
        if not self.library.has_graph_memory:
            theirs = set(map(id, _parts(given)))
            used = _parts(item for arrays in (call.grads, *call.inputs.values()) for item in arrays.items)
            kept += [array for array in used if id(array) not in theirs]
        self._replayed |= {id(each): each for each in kept}

    def _refuse_lazy_elements(self, positions: Sequence[int]) -> None:
        for tensor in map(self.tensors.__getitem__, positions):
            if self._groups[tensor.group].kind[1].lazy:
                raise ArrayError(
                    f"the gradient of {tensor.label} is sparse in single elements, and a lazy step takes whole rows: "
                    "use grad.to_dense().to_sparse(1) to step the rows that it touches, or lazy=False to step all"
                )

    def _follow_device(self) -> None:
        if self.parameters.follow_device():
            self.forget()

    def _refresh(self, groups: GroupValues, calls: int) -> None:
        """Catches up with the device, the memory and the settings, before work that happens between steps.

        That work may put back state that a prepared step would otherwise have found missing.
        """
        self._follow_device()
        self._follow_memory()
        self._sample(groups, calls, is_captured=False)

    def _sample(self, groups: GroupValues, calls: int, is_captured: bool) -> Sampler:
        if len(groups) != len(self._groups):
            self._groups = Groups(self._ranges, len(groups))
        sample = Sampler(self.parameters, calls, is_captured)
        self._groups.update(groups, sample)
        return sample

    def _read_inputs(self, inputs: Mapping[str, Any], sample: Sampler) -> tuple[dict[Hyper, Any], dict[str, Arrays]]:
        numbers, per_tensor = {}, {}
        for name, setting in self._inputs.items():
            if (value := inputs.get(name)) is None:
                continue
            if setting.level == "model":
                numbers[Hyper(name)] = sample(setting, check_value(replace(setting, default=0.0), value))
                continue
            items = [
                self.library.full(tensor.param, (), "float64", item) if isinstance(item, int | float) else item
                for tensor, item in zip(self.tensors, value, strict=True)
            ]
            per_tensor[name] = inspect(self.library, self.tensors, items, f"`{name}`")
        return numbers, per_tensor

    def _separated(self, prepared: PreparedStep, name: str | None, arrays: Arrays) -> Arrays:
        """Replaces with a copy each array that shares memory with a param, as the gradient of w * w / 2 may."""
        items, copy = list(arrays.items), self.library.copy
        for position in prepared.overwritten(name, arrays):
            item = items[position]
            items[position] = map_arrays(copy, item) if isinstance(item, Sparse) else copy(item)
        return inspect(self.library, self.tensors, items, "gradient")


def check_training_weights(loaded: Iterable[Mapping[str, Any]]) -> None:
    """Raises if loading these states over those of evaluating tensors would lose the only copy of their weights."""
    if any(TRAINING_WEIGHTS not in state for state in loaded):
        raise UsageError("the evaluation weights are swapped in: call train() before loading")


def _parts(items: Iterable[Any]) -> list[Any]:
    return [part for item in items for part in (item if isinstance(item, Sparse) else (item,))]
