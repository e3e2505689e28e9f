"""The base of every class in `optgen.torch`."""

from __future__ import annotations

import contextlib
import copy
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from optgen.checkpoint import refusals
from optgen.dtypes import named_dtypes
from optgen.errors import ArrayError, Error, UsageError
from optgen.language.settings import all_settings, refuse_unknown
from optgen.language.spec import Spec
from optgen.runtime.interrupts import Integrity, Uninterrupted
from optgen.runtime.patterns import warn_of_unmatched_patterns
from optgen.runtime.runner import Outcome, TensorReport
from optgen.torch import backward, checkpoint
from optgen.torch.arguments import MODEL_STATE, PROGRESS, Arguments, is_trainable, named_params
from optgen.torch.attachment import Attachment
from optgen.torch.buckets import IN_BACKWARD, Bucket, refuse_model_values
from optgen.torch.distributed import enclosing_zero, is_probed
from optgen.torch.errors import translated
from optgen.torch.noise import draws_noise, with_own_seeds
from optgen.torch.passes import refuse_lightnings_clipping, untraced
from optgen.torch.settings import LiveSettings, ParamGroups, logged_names

_NO_UPDATE = Outcome(False, {})


@dataclass
class _Run:
    """All that changes. Lightning calls our methods on a proxy, where assigning an attribute would not reach us."""

    settings: LiveSettings
    calls: int = 0
    zero: Callable[[], Any] | None = None  # a weak reference
    attachment: Attachment | None = None
    outcome: Outcome = _NO_UPDATE
    outcomes: Sequence[tuple[Sequence[torch.Tensor], Outcome]] = ()  # each device's, with its parameters
    integrity: Integrity = field(default_factory=Integrity)
    is_constructed: bool = True
    hooks: backward.Hooks | None = None  # with `in_backward`

    @property
    def begun(self) -> backward.BegunStep | None:
        return None if self.hooks is None else self.hooks.begun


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
        zero = enclosing_zero()
        self._start(
            _Run(LiveSettings(self._arguments), zero=zero and weakref.ref(zero), is_constructed=False), defaults
        )
        with translated():
            super().__init__(params, defaults)
        self._arguments.check_params(self.param_groups)
        self._check_patterns(self.param_groups, stacklevel=3)
        self._take_params(self.param_groups, in_backward)
        self._run.is_constructed = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            if "params" not in param_group:
                raise UsageError('a parameter group needs the key "params"')
            if "in_backward" in param_group and "in_backward" not in self.spec.settings:
                raise UsageError("`in_backward` is one for the whole optimizer: give it to the constructor")
            self._arguments.resolve(self.defaults | param_group)
            param_group |= named_dtypes(param_group)
            progress = (*PROGRESS, *logged_names(self.spec))
            if not param_group.keys().isdisjoint(progress):  # it has served another optimizer
                param_group = {key: value for key, value in param_group.items() if key not in progress}
            own = {key: value for key, value in param_group.items() if key != "params"}
        with translated():
            super().add_param_group(param_group)
        if self._run.is_constructed:
            self._check_patterns([own], stacklevel=2)
            self._take_params(self.param_groups[-1:], self._run.hooks is not None)

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Within this, backward passes only add to `.grad`, even with `in_backward=True`."""
        if (hooks := self._run.hooks) is None:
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
        run = self._run
        if (begun := run.begun) is not None and begun.passes.is_running:
            self._end_step(begun.outcomes, counts=bool(begun.outcomes))
            if begun.outcomes:
                message = "the backward pass that raised had already stepped some of the parameters, which stay so"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._need_whole_step("zero_grad")
        super().zero_grad(set_to_none)

    @untraced
    def step(self, /, closure: Callable[[], Any] | None = None, **inputs: Any) -> Any:
        """Applies one update, and returns the closure's value.

        An input for the whole model is a number or a scalar tensor. Any other is a dict by parameter, or a list in the
        order of the groups' parameters.
        """
        run = self._run
        run.integrity.check()
        if inputs:
            inputs = self._read_inputs(inputs)
        loss = None
        if closure is not None:
            if run.hooks is not None and not run.hooks.is_accumulating:
                refuse_lightnings_clipping(closure)
            with torch.enable_grad():
                loss = closure()
        if not any(self.state.values()) and is_probed():
            self._answer_probe()
            return loss
        backward.refuse_taken_gradients(self.param_groups, run.hooks)
        settings = run.settings(self.param_groups)
        if (begun := run.begun) is not None:
            self._finish(begun, settings, inputs)
            return loss
        attachment = self._attach(settings)
        if draws_noise(self.spec):
            settings = with_own_seeds(self, settings)
        try:
            if (found_inf := getattr(self, "found_inf", None)) is not None:
                settings, inputs = _with_scaler(getattr(self, "grad_scale", None), found_inf, settings, inputs)
            # Every bucket is checked before any is changed.
            steps = [bucket.prepare(settings, inputs, run.calls) for bucket in attachment.buckets]
        finally:
            attachment.publish(self.param_groups, self.state)
        with Uninterrupted():
            self._end_step(zip(attachment.buckets, run.integrity.apply(steps), strict=True))
        return loss

    @property
    def updated(self) -> bool | torch.Tensor:
        """Whether the last step changed the weights: a tensor where finding out would mean a sync."""
        return self._run.outcome.updated  # type: ignore[no-any-return]

    @property
    def reports(self) -> Mapping[str, Any]:
        """What the last step reported, as scalar tensors on the parameters' device.

        A report of the tensor level is a dict by parameter, of those that had a gradient.
        """
        reports: dict[str, Any] = {}
        for params, outcome in self._run.outcomes:
            for name, report in outcome.reports.items():
                if isinstance(report, TensorReport):
                    report = reports.get(name, {}) | {params[at]: report.at(at) for at in sorted(report.places)}
                reports[name] = report
        return reports

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's gradient norm before clipping, if `max_grad_norm` was set."""
        return self._run.outcome.reports.get("grad_norm")

    @property
    def model_state(self) -> Mapping[str, torch.Tensor]:
        """The rule's state for the whole model."""
        return self.param_groups[0].get(MODEL_STATE, {})  # type: ignore[no-any-return]

    @untraced
    def eval(self) -> None:
        """Swaps in the weights to evaluate with: the rule's own, or the average that `ema_decay` keeps."""
        self._need_whole_step("eval")
        if self.state:
            settings = self._run.settings(self.param_groups)
            attachment = self._attach(settings)
            for bucket in attachment.buckets:
                bucket.engine.eval(settings, self._run.calls)
            attachment.publish(self.param_groups, self.state)

    @untraced
    def train(self) -> None:
        """Restores the training weights exactly."""
        if self.state or self._run.attachment is not None:
            for bucket in self._attach(self._run.settings(self.param_groups)).buckets:
                bucket.engine.train()

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """In torch's layout, with tensors and plain values only. As there, it shares the state's memory."""
        run, arguments = self._run, self._arguments

        def export(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            tensors = [] if run.attachment is None else list(run.attachment.tensors.values())
            return checkpoint.exported(saved, arguments, tensors, run.calls)

        with (
            self.register_state_dict_pre_hook(lambda _: self._settle(checkpoint.peer_states(arguments))),
            self.register_state_dict_post_hook(export, prepend=True),
        ):
            return super().state_dict()

    @untraced
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from a checkpoint of this class or of torch's. One that does not fit changes nothing."""
        self._need_whole_step("load_state_dict")
        # torch's own casts all state to the parameter's dtype.
        saved = copy.copy(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved
        run = self._run
        with refusals():
            groups, state = checkpoint.imported(saved, self.param_groups, self.state, self._arguments)
            calls = checkpoint.calls_in(saved, groups, state)
            settings = LiveSettings(self._arguments)(groups)
            checkpoint.check_replaceable(run.attachment, self.state, state)
            attachment = None
            if any(state.values()):  # else the parameters may be placeholders yet
                attachment = Attachment(
                    self.spec, groups, state, settings[0]["backend"], self._zero, None, bool(run.hooks)
                )
                checkpoint.convert(attachment, settings, calls)
        with Uninterrupted():
            checkpoint.keep_tensor_hypers(self.spec, self.param_groups, groups)
            for group, resumed in zip(self.param_groups, groups, strict=True):
                group.clear()
                group.update(resumed)
            self.state.clear()
            self.state.update(state)
            run.attachment, run.calls, run.settings = attachment, calls, LiveSettings(self._arguments)
            run.integrity = Integrity()
            if attachment is not None:
                attachment.publish(self.param_groups, self.state)
                if run.hooks is not None:
                    run.hooks.hook(attachment.tensors)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        run = self._run
        return super().__getstate__() | {
            "calls": run.calls,
            "failure": run.integrity.failure,
            "in_backward": bool(run.hooks),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        in_backward = state.pop("in_backward", False)
        run = _Run(
            LiveSettings(self._arguments), state.pop("calls", 0), integrity=Integrity(state.pop("failure", None))
        )
        self._start(run, state.get("defaults") or self.defaults)
        super().__setstate__(state)
        if in_backward:
            self._take_params(self.param_groups, in_backward)

    def _take_params(self, groups: ParamGroups, in_backward: bool) -> None:
        params = [param for group in groups for param in group["params"]]
        if not in_backward:
            backward.release(params)
            return
        for group in groups:
            step = self._arguments.plan_of(group, (each for each in named_params(group) if is_trainable(each[1])))
            refuse_model_values(self.spec.name, step, IN_BACKWARD)
        self._run.hooks = self._run.hooks or backward.Hooks(self._begin)
        self._run.hooks.hook(params)

    def _begin(self) -> backward.BegunStep:
        run = self._run
        run.integrity.check()
        settings = run.settings(self.param_groups)
        return backward.BegunStep(self._attach(settings), settings, run.calls, run.integrity)

    def _finish(self, begun: backward.BegunStep, settings: ParamGroups, inputs: Mapping[str, Any]) -> None:
        if inputs:
            raise UsageError(
                f"`{min(inputs)}` comes too late, since this step began in the backward pass: end it with step(), "
                "and run the backward pass of a step that takes inputs within `with optimizer.accumulating():`"
            )
        steps = begun.remaining()
        with Uninterrupted():
            outcomes = zip(steps, self._run.integrity.apply(steps.values()), strict=True)
            self._end_step([*begun.outcomes, *outcomes])
        if name := begun.changed_setting(settings, all_settings(self.spec, "hyper", "option")):
            raise UsageError(
                f"{name} was changed after this step had begun, so the step has used its earlier value: with "
                "in_backward=True, change settings after step() or before the backward pass"
            )

    def _end_step(self, outcomes: Iterable[tuple[Bucket, Outcome]], counts: bool = True) -> None:
        run = self._run
        run.outcomes = [(bucket.params, outcome) for bucket, outcome in outcomes]
        # A bucket that had no gradients says False; the others agree.
        results = (outcome for _, outcome in run.outcomes)
        run.outcome = max(results, key=lambda outcome: outcome.updated is not False, default=_NO_UPDATE)
        run.calls += counts
        if run.hooks is not None and (begun := run.hooks.begun) is not None:
            run.hooks.begun = None
            begun.attachment.publish(self.param_groups, self.state)

    def _need_whole_step(self, action: str) -> None:
        if self._run.begun is not None:
            raise UsageError(f"in_backward=True has begun a step in the backward pass: call step() before {action}()")

    def _start(self, run: _Run, defaults: Mapping[str, Any]) -> None:
        self._run = run
        if defaults.get("fused"):
            # Only on request, as in torch: with it Lightning refuses to clip, and accelerate misses skipped steps.
            self._step_supports_amp_scaling = True

    @property
    def _zero(self) -> Any:
        return self._run.zero and self._run.zero()

    def _attach(self, settings: ParamGroups) -> Attachment:
        run, groups = self._run, self.param_groups
        if run.attachment is None or not run.attachment.follow(groups, self.state):
            backend = settings[0]["backend"]
            run.attachment = Attachment(
                self.spec, groups, self.state, backend, self._zero, run.attachment, bool(run.hooks)
            )
            if run.hooks is not None:
                run.hooks.hook(run.attachment.tensors)
        return run.attachment

    def _answer_probe(self) -> None:
        """Allocates the state without taking a step. The probe's rate of 0 is not the user's, and may be refused."""
        rate = {"lr": self.defaults.get("lr", 1.0)}
        groups = [group | rate if "lr" in group else group for group in self.param_groups]
        settings = LiveSettings(self._arguments)(groups)
        attachment = self._attach(settings)
        for bucket in attachment.buckets:
            positions = [place for place, param in enumerate(bucket.params) if param.grad is not None]
            bucket.engine.allocate(settings, positions, self._run.calls)
        attachment.publish(self.param_groups, self.state, logs=False)

    def _settle(self, shown: Collection[str] = ()) -> None:
        """Brings all that a state dict or a copy must hold into the state and the groups. See `Engine.settle`."""
        run, groups = self._run, self.param_groups
        self._need_whole_step("state_dict")
        run.integrity.warn()
        # State that no step would accept as it is, as while half of a model is offloaded, can still be saved.
        with contextlib.suppress(Error):
            if run.attachment is not None or any(self.state.values()):
                settings = run.settings(groups)
                for bucket in self._attach(settings).buckets:
                    bucket.settle(settings, run.calls, shown)
        if (attachment := run.attachment) is not None:
            for tensor in attachment.tensors.values():
                tensor.complete_entry()
            attachment.publish(groups, self.state, logs=False)
        checkpoint.record_progress(groups, self.state, run.calls, attachment is not None and attachment.can_evaluate)

    def _check_patterns(self, groups: ParamGroups, stacklevel: int) -> None:
        whole = self.param_groups if self._zero is None else self._zero.param_groups
        names = [name for group in whole for name, _ in named_params(group)]
        warn_of_unmatched_patterns(self.spec, groups, names, stacklevel + 1)

    def _read_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        declared = all_settings(self.spec, "input")
        refuse_unknown(inputs, declared, "step()")
        return {
            name: value if declared[name].level == "model" else self._by_param(name, value)
            for name, value in inputs.items()
            if value is not None
        }

    def _by_param(self, name: str, value: Any) -> dict[torch.Tensor, Any]:
        params = [param for group in self.param_groups for param in group["params"]]
        if isinstance(value, Mapping):
            if not set(value) <= set(params):
                raise ArrayError(f"`{name}` has a key that is not one of this optimizer's parameters")
            return dict(value)
        if isinstance(value, torch.Tensor) or not isinstance(value, Iterable):
            raise UsageError(f"`{name}` must be a dict by parameter or a list, not a {type(value).__name__}")
        items = list(value)
        if len(items) != len(params):
            raise ArrayError(f"there are {len(params)} parameters, but {len(items)} items in `{name}`")
        return dict(zip(params, items, strict=True))


def _with_scaler(
    scale: torch.Tensor | None, found_inf: torch.Tensor, settings: list[dict[str, Any]], inputs: dict[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """GradScaler leaves its two tensors on the optimizer for one step. `scale` is None after `unscale_`."""
    is_finite, signal = found_inf == 0, inputs.get("update_signal")
    if scale is not None:
        if any(group["grad_scale"] is not None for group in settings):
            raise UsageError("`grad_scale` is set, and GradScaler has a scale too: use one of them")
        settings = [group | {"grad_scale": scale} for group in settings]
    return settings, inputs | {"update_signal": is_finite if signal is None else is_finite & (signal != 0)}
