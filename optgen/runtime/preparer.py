"""Finds a plan that fits a step, or builds one."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from optgen.errors import UsageError
from optgen.ir.node import Hyper
from optgen.plan.tensors import Layout, RowsSignature
from optgen.runtime import unstarted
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

    def forget(self) -> None:
        self._plans.clear()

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
        for plan in self._plans:
            if plan.fits(key, signatures, groups):
                return plan
        if is_captured:
            raise UsageError(_NEEDS_STEP)
        self.follow()
        return self._build(groups, key, signatures)

    @_collector_paused()
    def _build(self, groups: Groups, key: Any, signatures: list[Hashable]) -> PreparedStep:
        parameters = self._parameters
        parameters.check_training_mode()
        numbers, names, _ = key
        # Tensors that sit this step out stay in the plan, so that gradients which come and go settle on one.
        earlier = next((plan.signatures for plan in self._plans if plan.key == key), signatures)
        absent = {position for position, signature in enumerate(signatures) if signature is None}
        signatures = [old if covers(old, new) else new for new, old in zip(signatures, earlier, strict=True)]
        layouts_from = functools.cache(functools.partial(self._layouts_from, names))
        given = {position: layouts_from(each) for position, each in enumerate(signatures) if each is not None}
        step = parameters.plan(groups, given, frozenset(hyper.name for hyper in numbers))
        for positions in needed_positions(step.members):
            if absent.issuperset(positions):
                step = replace(step, members=[member for member in step.members if member.position not in positions])
                signatures = [None if at in positions else signature for at, signature in enumerate(signatures)]
        memory = parameters.complete_state(step)
        unstarted.doubt_tables(step, parameters.tensors)
        starts = unstarted.starts_of(step, parameters.tensors, parameters.model)
        plan = PreparedStep(key, signatures, step.members, parameters.backend.prepare(step), memory, starts)
        plan.conditions.hold(groups)  # a requirement on a schedule's value is checked only here
        self._plans[:] = [plan, *self._plans[: _KEPT_PLANS - 1]]
        return plan

    def _layouts_from(self, names: Sequence[str], signature: Any) -> tuple[Any, tuple[tuple[str, Layout], ...]]:
        """Those of a gradient and of the named inputs that come with it."""
        layout_from = self._parameters.library.layout_from
        grad, *inputs = signature if names else (signature,)
        named = tuple((name, layout_from(each)) for name, each in zip(names, inputs, strict=True) if each is not None)
        return grad if isinstance(grad, RowsSignature) else layout_from(grad), named
