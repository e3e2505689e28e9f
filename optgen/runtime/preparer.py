"""Finds a plan that fits a step, or builds one."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from optgen.errors import UsageError
from optgen.ir.node import Hyper
from optgen.plan.tensors import Layout, RowsSignature
from optgen.runtime import unstarted
from optgen.runtime.first_values import FirstValues, Start, starts_of
from optgen.runtime.gradients import Arrays, covers, joint_signatures
from optgen.runtime.groups import Groups
from optgen.runtime.parameters import Parameters
from optgen.runtime.prepared import PreparedStep, needed_positions

_KEPT_PLANS = 4
_NEEDS_STEP = "take one step with the same gradients and settings before capturing a CUDA graph"


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A plan has objects for each tensor, which set off searches of the whole heap that take as long as the plan."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Preparer:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._plans: list[PreparedStep] = []
        self._started: set[Start] = set()  # known to have been applied

    def forget(self) -> None:
        self._plans.clear()
        self._started.clear()

    def follow(self) -> None:
        """Starts afresh if a param or a state has been removed, freed, or replaced by another kind of array."""
        if not all(plan.memory.follow() for plan in self._plans):
            self.forget()

    def check_capture(self) -> None:
        if not self._plans:
            raise UsageError(_NEEDS_STEP)

    def plan(
        self,
        groups: Groups,
        grads: Arrays,
        inputs: Mapping[str, Arrays],
        numbers: Mapping[Hyper, Any],
        is_captured: bool,
    ) -> PreparedStep:
        key = (tuple(numbers), tuple(inputs), groups.kinds)
        signatures = joint_signatures(grads, inputs)
        plan = next((plan for plan in self._plans if plan.fits(key, signatures, groups)), None)
        if plan is not None and (first := plan.first_values) and not first.is_permanent and plan.runner.has_applied():
            plan = self._retire_first_values(plan, first)
        if plan is not None:
            return plan
        if is_captured:
            raise UsageError(_NEEDS_STEP)
        self.follow()
        return self._build(groups, key, signatures)

    def _retire_first_values(self, plan: PreparedStep, first_values: FirstValues) -> PreparedStep | None:
        """After a step has applied. If a tensor may have missed that one, only a new plan can tell of the next."""
        self._started |= first_values.always_present
        plan.first_values = None
        if first_values.waiting <= self._started:
            return plan
        self._plans.remove(plan)
        return None

    @_collector_paused()
    def _build(self, groups: Groups, key: Any, signatures: list[Hashable]) -> PreparedStep:
        parameters = self._parameters
        parameters.check_training_mode()
        numbers, names, _ = key
        # Tensors that sit this step out stay in the plan, so that gradients which come and go settle on one.
        earlier = next((plan.signatures for plan in self._plans if plan.key == key), signatures)
        absent = {position for position, signature in enumerate(signatures) if signature is None}
        signatures = [old if covers(old, new) else new for new, old in zip(signatures, earlier, strict=True)]
        layouts_from = functools.cache(lambda each: tuple(map(self._layout_from, each if names else (each,))))
        layouts = {position: layouts_from(each) for position, each in enumerate(signatures) if each is not None}
        members = parameters.members(groups, layouts, names, frozenset(hyper.name for hyper in numbers))
        for positions in needed_positions(members):
            if absent.issuperset(positions):
                members = [member for member in members if member.position not in positions]
                signatures = [None if at in positions else signature for at, signature in enumerate(signatures)]
        memory = parameters.complete_state(members)
        waiting = starts_of(members) - self._started
        runner = parameters.backend.prepare(members, parameters.model.state)
        first_values = FirstValues(parameters.backend, members, waiting, parameters.model.state) if waiting else None
        plan = PreparedStep(
            key, signatures, members, runner, first_values, memory, unstarted.starts_of(members, parameters.model)
        )
        plan.conditions.hold(groups)  # a requirement on a schedule's value is checked only here
        self._plans[:] = [plan, *self._plans[: _KEPT_PLANS - 1]]
        return plan

    def _layout_from(self, signature: Hashable) -> Layout | RowsSignature | None:
        return (
            signature
            if isinstance(signature, RowsSignature | None)
            else self._parameters.library.layout_from(signature)
        )
