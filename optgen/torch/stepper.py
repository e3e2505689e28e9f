"""What an optimizer keeps between calls, and how it takes a step."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from optgen.errors import Error, UsageError
from optgen.language.settings import all_settings
from optgen.runtime.interrupts import Integrity, Uninterrupted
from optgen.runtime.runner import Outcome
from optgen.torch import backward, checkpoint
from optgen.torch.arguments import Arguments, is_trainable, named_params
from optgen.torch.attachment import Attachment, States
from optgen.torch.buckets import IN_BACKWARD, Bucket, refuse_model_values
from optgen.torch.distributed import is_probed
from optgen.torch.inputs import with_scaler
from optgen.torch.noise import draws_noise, with_own_seeds
from optgen.torch.settings import LiveSettings, ParamGroups

_NO_UPDATE = Outcome(False, {})


class Stepper:
    """Holds all that changes in an optimizer, apart from its groups and state.

    It is an object of its own because Lightning calls the optimizer's methods on a proxy, and an attribute assigned
    there would not reach the optimizer.
    """

    def __init__(self, arguments: Arguments, zero: Any = None) -> None:
        """`zero` is the ZeroRedundancyOptimizer that the optimizer is a part of."""
        self._arguments, self._spec = arguments, arguments.spec
        self._zero = zero and weakref.ref(zero)
        self.settings = LiveSettings(arguments)
        self.calls = 0
        self.attachment: Attachment | None = None
        self.outcome = _NO_UPDATE
        self.outcomes: Sequence[tuple[Sequence[torch.Tensor], Outcome]] = ()  # each bucket's, with its parameters
        self.integrity = Integrity()
        self.hooks: backward.Hooks | None = None  # only with `in_backward`
        self.is_constructed = False  # whether the optimizer's constructor has returned

    @property
    def zero(self) -> Any:
        return self._zero and self._zero()

    @property
    def begun(self) -> backward.BegunStep | None:
        return None if self.hooks is None else self.hooks.begun

    def step(self, optimizer: torch.optim.Optimizer, inputs: dict[str, Any]) -> None:
        """Applies one update, or finishes the one that the backward pass has begun."""
        groups, state = optimizer.param_groups, optimizer.state
        if not any(state.values()) and is_probed():
            self._answer_probe(optimizer)
            return
        backward.refuse_taken_gradients(groups, self.hooks)
        settings = self.settings(groups)
        if (begun := self.begun) is not None:
            self._finish(optimizer, begun, settings, inputs)
            return
        attachment = self.attach(optimizer, settings)
        if draws_noise(self._spec):
            settings = with_own_seeds(optimizer, settings)
        try:
            if (found_inf := getattr(optimizer, "found_inf", None)) is not None:
                settings, inputs = with_scaler(getattr(optimizer, "grad_scale", None), found_inf, settings, inputs)
            # Every bucket is checked before any is changed.
            steps = [bucket.prepare(settings, inputs, self.calls) for bucket in attachment.buckets]
        finally:
            attachment.publish(groups, state)
        with Uninterrupted():
            self._end_step(optimizer, zip(attachment.buckets, self.integrity.apply(steps), strict=True))

    def attach(self, optimizer: torch.optim.Optimizer, settings: ParamGroups) -> Attachment:
        """Returns an attachment that fits the present parameters and state: the last one if it still does."""
        groups, state = optimizer.param_groups, optimizer.state
        if self.attachment is None or not self.attachment.follow(groups, state):
            self.attachment = self.new_attachment(groups, state, settings, self.attachment)
            if self.hooks is not None:
                self.hooks.hook(self.attachment.tensors)
        return self.attachment

    def new_attachment(
        self, groups: ParamGroups, state: States, settings: ParamGroups, earlier: Attachment | None = None
    ) -> Attachment:
        attachment = Attachment(self._spec, groups, state, settings[0]["backend"], self.zero, earlier, bool(self.hooks))
        self._arguments.check_complex(groups, attachment.tensors)
        return attachment

    def resume(self, optimizer: torch.optim.Optimizer, attachment: Attachment | None, calls: int) -> None:
        """Goes on from a checkpoint, whose groups and state the optimizer now holds."""
        self.attachment, self.calls = attachment, calls
        self.settings, self.integrity = LiveSettings(self._arguments), Integrity()
        if attachment is not None:
            attachment.publish(optimizer.param_groups, optimizer.state)
            if self.hooks is not None:
                self.hooks.hook(attachment.tensors)

    def settle(self, optimizer: torch.optim.Optimizer, shown: Collection[str] = ()) -> None:
        """Brings all that a state dict or a copy must hold into the state and the groups. See `Engine.settle`."""
        groups, state = optimizer.param_groups, optimizer.state
        self.refuse_begun_step("state_dict")
        self.integrity.warn()
        # State that no step would accept as it is, as while half of a model is offloaded, can still be saved.
        with contextlib.suppress(Error):
            if self.attachment is not None or any(state.values()):
                settings = self.settings(groups)
                for bucket in self.attach(optimizer, settings).buckets:
                    bucket.settle(settings, self.calls, shown)
        if (attachment := self.attachment) is not None:
            for tensor in attachment.tensors.values():
                tensor.complete_entry()
            attachment.publish(groups, state, logs=False)
        checkpoint.record_progress(groups, state, self.calls, attachment is not None and attachment.can_evaluate)

    def hook(self, groups: ParamGroups, begin: Callable[[], backward.BegunStep]) -> None:
        """Has these groups stepped in the backward pass, whose first gradient calls `begin`."""
        for group in groups:
            step = self._arguments.plan_of(group, (each for each in named_params(group) if is_trainable(each[1])))
            refuse_model_values(self._spec.name, step, IN_BACKWARD)
        self.hooks = self.hooks or backward.Hooks(begin)
        self.hooks.hook([param for group in groups for param in group["params"]])

    def begin(self, optimizer: torch.optim.Optimizer) -> backward.BegunStep:
        """Begins a step in the backward pass."""
        self.integrity.check()
        settings = self.settings(optimizer.param_groups)
        return backward.BegunStep(self.attach(optimizer, settings), settings, self.calls, self.integrity)

    def end_failed_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Ends the begun step, if its backward pass has raised."""
        if (begun := self.begun) is not None and begun.passes.is_running:
            self._end_step(optimizer, begun.outcomes, counts=bool(begun.outcomes))
            if begun.outcomes:
                message = "the backward pass that raised had already stepped some of the parameters, which stay so"
                warnings.warn(message, RuntimeWarning, stacklevel=3)

    def refuse_begun_step(self, action: str) -> None:
        if self.begun is not None:
            raise UsageError(f"in_backward=True has begun a step in the backward pass: call step() before {action}()")

    def _finish(
        self,
        optimizer: torch.optim.Optimizer,
        begun: backward.BegunStep,
        settings: ParamGroups,
        inputs: Mapping[str, Any],
    ) -> None:
        if inputs:
            raise UsageError(
                f"`{min(inputs)}` comes too late, since this step began in the backward pass: end it with step(), "
                "and run the backward pass of a step that takes inputs within `with optimizer.accumulating():`"
            )
        steps = begun.remaining()
        with Uninterrupted():
            outcomes = zip(steps, self.integrity.apply(steps.values()), strict=True)
            self._end_step(optimizer, [*begun.outcomes, *outcomes])
        if name := begun.changed_setting(settings, all_settings(self._spec, "hyper", "option")):
            raise UsageError(
                f"{name} was changed after this step had begun, so the step has used its earlier value: with "
                "in_backward=True, change settings after step() or before the backward pass"
            )

    def _end_step(
        self, optimizer: torch.optim.Optimizer, outcomes: Iterable[tuple[Bucket, Outcome]], counts: bool = True
    ) -> None:
        self.outcomes = [(bucket.params, outcome) for bucket, outcome in outcomes]
        # A bucket that had no gradients says False; the others agree.
        results = (outcome for _, outcome in self.outcomes)
        self.outcome = max(results, key=lambda outcome: outcome.updated is not False, default=_NO_UPDATE)
        self.calls += counts
        if self.hooks is not None and (begun := self.hooks.begun) is not None:
            self.hooks.begun = None
            begun.unmark()
            begun.attachment.publish(optimizer.param_groups, optimizer.state)

    def _answer_probe(self, optimizer: torch.optim.Optimizer) -> None:
        """Allocates the state without taking a step, for torch.distributed.checkpoint (see `is_probed`)."""
        rate = {"lr": optimizer.defaults.get("lr", 1.0)}  # The probe's rate of 0 is not the user's, and may be refused.
        groups = [group | rate if "lr" in group else group for group in optimizer.param_groups]
        settings = LiveSettings(self._arguments)(groups)
        attachment = self.attach(optimizer, settings)
        for bucket in attachment.buckets:
            positions = [place for place, param in enumerate(bucket.params) if param.grad is not None]
            bucket.engine.allocate(settings, positions, self.calls)
        attachment.publish(optimizer.param_groups, optimizer.state, logs=False)
