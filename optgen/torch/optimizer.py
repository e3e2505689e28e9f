"""The base of every class in `optgen.torch`."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch

from optgen.checkpoint import refusals
from optgen.dtypes import named_dtypes
from optgen.errors import UsageError
from optgen.language.spec import Spec
from optgen.runtime.interrupts import Integrity, Uninterrupted
from optgen.runtime.patterns import warn_of_unmatched_patterns
from optgen.runtime.runner import TensorReport
from optgen.torch import backward, checkpoint
from optgen.torch.arguments import MODEL_STATE, PROGRESS, Arguments, named_params
from optgen.torch.distributed import enclosing_zero
from optgen.torch.errors import translated
from optgen.torch.inputs import read_inputs
from optgen.torch.passes import refuse_lightnings_clipping, untraced
from optgen.torch.settings import LiveSettings, ParamGroups, logged_names
from optgen.torch.stepper import Stepper


class Optimizer(torch.optim.Optimizer):
    """Updates parameters by the rule in `spec`."""

    spec: ClassVar[Spec]
    _arguments: ClassVar[Arguments]

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        if not hasattr(self, "_arguments"):
            raise UsageError("optgen.torch.Optimizer has no rule: use a class such as AdamW, or optgen.torch.load()")
        params, defaults = self._arguments.bind(args, kwargs)
        defaults |= named_dtypes(defaults)
        in_backward = "in_backward" not in self.spec.settings and defaults.pop("in_backward", False)
        if not isinstance(in_backward, bool):
            raise UsageError(f"`in_backward` must be True or False, not {in_backward!r}")
        self._start(Stepper(self._arguments, enclosing_zero()), defaults)
        with translated():
            super().__init__(params, defaults)
        self._arguments.check_params(self.param_groups)
        self._check_patterns(self.param_groups, stacklevel=3)
        self._take_params(self.param_groups, in_backward)
        self._stepper.is_constructed = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            if "params" not in param_group:
                raise UsageError('a parameter group needs the key "params"')
            if "in_backward" in param_group and "in_backward" not in self.spec.settings:
                raise UsageError("`in_backward` is one for the whole optimizer: give it to the constructor")
            self._arguments.resolve(self.defaults | param_group)
            param_group |= named_dtypes(param_group)
            progress = (*PROGRESS, *logged_names(self.spec))
            if not param_group.keys().isdisjoint(progress):  # The group has served another optimizer.
                param_group = {key: value for key, value in param_group.items() if key not in progress}
            own = {key: value for key, value in param_group.items() if key != "params"}
        with translated():
            super().add_param_group(param_group)
        if self._stepper.is_constructed:
            self._check_patterns([own], stacklevel=2)
            self._take_params(self.param_groups[-1:], self._stepper.hooks is not None)

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Within this, backward passes only add to `.grad`, even with `in_backward=True`."""
        if (hooks := self._stepper.hooks) is None:
            yield
            return
        was_accumulating, hooks.is_accumulating = hooks.is_accumulating, True
        try:
            yield
        finally:
            hooks.is_accumulating = was_accumulating

    @untraced
    def zero_grad(self, set_to_none: bool = True) -> None:
        """With `in_backward=True`, this also ends a step whose backward pass has raised."""
        self._stepper.end_failed_step(self)
        self._stepper.refuse_begun_step("zero_grad")
        super().zero_grad(set_to_none)

    @untraced
    def step(self, /, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """Applies one update, and returns the closure's value.

        An input for the whole model is a number or a scalar tensor. Any other is a dict by parameter, or a list in the
        order of the groups' parameters.
        """
        stepper = self._stepper
        stepper.integrity.check()
        if inputs:
            inputs = read_inputs(self.spec, self.param_groups, inputs)
        loss = None
        if closure is not None:
            if stepper.hooks is not None and not stepper.hooks.is_accumulating:
                refuse_lightnings_clipping(closure)
            with torch.enable_grad():
                loss = closure()
        stepper.step(self, inputs)
        return loss

    @property
    def updated(self) -> bool | torch.Tensor:
        """Whether the last step changed the weights: a tensor where finding out would mean a sync."""
        return self._stepper.outcome.updated  # type: ignore[no-any-return]

    @property
    def reports(self) -> Mapping[str, Any]:
        """What the last step reported, as scalar tensors on the parameters' device.

        A report of the tensor level is a dict by parameter, of those that had a gradient.
        """
        reports: dict[str, Any] = {}
        for params, outcome in self._stepper.outcomes:
            for name, report in outcome.reports.items():
                if isinstance(report, TensorReport):
                    report = reports.get(name, {}) | {params[at]: report.at(at) for at in sorted(report.places)}
                reports[name] = report
        # Buckets are stepped in any order, but a script may stack a report's values in that of the parameters.
        order = [param for group in self.param_groups for param in group["params"]]
        return {
            name: {param: report[param] for param in order if param in report} if isinstance(report, dict) else report
            for name, report in reports.items()
        }

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's gradient norm before clipping, if `max_grad_norm` was set."""
        return self._stepper.outcome.reports.get("grad_norm")

    @property
    def model_state(self) -> Mapping[str, torch.Tensor]:
        """The rule's state for the whole model."""
        return self.param_groups[0].get(MODEL_STATE, {})  # type: ignore[no-any-return]

    @untraced
    def eval(self) -> None:
        """Swaps in the weights to evaluate with: the rule's own, or the average that `ema_decay` keeps."""
        self._stepper.refuse_begun_step("eval")
        if self.state:
            settings = self._stepper.settings(self.param_groups)
            attachment = self._stepper.attach(self, settings)
            for bucket in attachment.buckets:
                bucket.engine.eval(settings, self._stepper.calls)
            attachment.publish(self.param_groups, self.state)
            attachment.drop_gathered_weights()

    @untraced
    def train(self) -> None:
        """Restores the training weights exactly."""
        if self.state or self._stepper.attachment is not None:
            attachment = self._stepper.attach(self, self._stepper.settings(self.param_groups))
            attachment.drop_gathered_weights()
            for bucket in attachment.buckets:
                bucket.engine.train()

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """Returns tensors and plain values in torch's layout. As in torch, they share the state's memory."""
        stepper, arguments = self._stepper, self._arguments

        def export(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            tensors = [] if stepper.attachment is None else list(stepper.attachment.tensors.values())
            return checkpoint.exported(saved, arguments, tensors, stepper.calls)

        with (
            self.register_state_dict_pre_hook(lambda _: stepper.settle(self, checkpoint.peer_states(arguments))),
            self.register_state_dict_post_hook(export, prepend=True),
        ):
            return super().state_dict()

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from a checkpoint of this class or of torch's. One that does not fit changes nothing."""
        self._stepper.refuse_begun_step("load_state_dict")
        # The base class's method is not called, since it casts all state to the parameter's dtype.
        saved = copy.copy(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
        stepper = self._stepper
        with refusals():
            groups, state = checkpoint.imported(saved, self.param_groups, self.state, self._arguments)
            calls = checkpoint.calls_in(saved, groups, state)
            settings = LiveSettings(self._arguments)(groups)
            checkpoint.check_replaceable(stepper.attachment, self.state, state)
            attachment = None
            if any(state.values()):  # Without state, the parameters may still be placeholders.
                attachment = stepper.new_attachment(groups, state, settings)
                checkpoint.convert(attachment, settings, calls)
        with Uninterrupted():
            checkpoint.keep_tensor_hypers(self.spec, self.param_groups, groups)
            for group, resumed in zip(self.param_groups, groups, strict=True):
                group.clear()
                group.update(resumed)
            self.state.clear()
            self.state.update(state)
            stepper.resume(self, attachment, calls)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        self._stepper.settle(self)
        stepper = self._stepper
        return super().__getstate__() | {
            "calls": stepper.calls,
            "failure": stepper.integrity.failure,
            "in_backward": bool(stepper.hooks),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        in_backward = state.pop("in_backward", False)
        stepper = Stepper(self._arguments)
        stepper.calls, stepper.integrity = state.pop("calls", 0), Integrity(state.pop("failure", None))
        stepper.is_constructed = True
        self._start(stepper, state.get("defaults") or self.defaults)
        super().__setstate__(state)
        if in_backward:
            self._take_params(self.param_groups, in_backward)

    def _take_params(self, groups: ParamGroups, in_backward: bool) -> None:
        if in_backward:
            self._stepper.hook(groups, self._begin)
        else:
            backward.release([param for group in groups for param in group["params"]])

    def _begin(self) -> backward.BegunStep:
        return self._stepper.begin(self)

    def _start(self, stepper: Stepper, defaults: Mapping[str, Any]) -> None:
        self._stepper = stepper
        if defaults.get("fused"):
            # Only on request, as in torch: with it Lightning refuses to clip, and accelerate misses skipped steps.
            self._step_supports_amp_scaling = True

    def _check_patterns(self, groups: ParamGroups, stacklevel: int) -> None:
        whole = self.param_groups if (zero := self._stepper.zero) is None else zero.param_groups
        names = [name for group in whole for name, _ in named_params(group)]
        warn_of_unmatched_patterns(self.spec, groups, names, stacklevel + 1)
