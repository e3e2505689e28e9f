"""Makes a Hugging Face Trainer, of any subclass, train with an optgen optimizer. Nothing here imports transformers."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from optgen.errors import SettingError, UsageError
from optgen.torch.checkpoint import evaluating_params
from optgen.torch.classes import load
from optgen.torch.errors import UnsupportedError
from optgen.torch.optimizer import Optimizer

_AnyTrainer = TypeVar("_AnyTrainer")
# What torch.compile, activation checkpointing and FullyShardedDataParallel add to a parameter's name.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def configure_trainer(
    trainer: _AnyTrainer, rule: type[Optimizer] | str | os.PathLike[str], /, **settings: Any
) -> _AnyTrainer:
    """Has the trainer use this class, catalogue name or spec file, with these settings. Returns the same trainer.

    The optimizer gets the parameters' names and the trainer's decay groups, and clips inside its step. Whatever the
    trainer saves holds the weights to evaluate with.
    """
    optimizer_class = rule if isinstance(rule, type) else load(rule)
    if not issubclass(optimizer_class, Optimizer):
        raise UsageError(f"configure_trainer takes a class of optgen.torch, not {rule!r}")
    if "lr" not in optimizer_class.spec.settings:
        raise SettingError(f"the Trainer schedules a hyper named `lr`, which {optimizer_class.spec.name} does not have")
    _check_trainer(trainer)
    configured: Any = trainer
    configured.__class__ = type(type(trainer).__name__, (_Hooks, type(trainer)), {})
    configured._optgen_class, configured._optgen_settings = optimizer_class, settings
    # The trainer builds this bare optimizer, which only holds its groups, and `create_optimizer` replaces it.
    configured.optimizer_cls_and_kwargs = (torch.optim.Optimizer, {"defaults": {}})
    return trainer


def _check_trainer(trainer: Any) -> None:
    overridden = (name for name, value in vars(_Hooks).items() if inspect.isfunction(value))
    if missing := [name for name in overridden if not hasattr(trainer, name)]:
        raise UsageError(
            f"configure_trainer takes a Trainer instance of transformers 5.27 or a compatible release, but this "
            f"{type(trainer).__name__} has no `{missing[0]}`"
        )
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise UsageError("the trainer already has an optimizer: leave out `optimizers` and `optimizer_cls_and_kwargs`")
    is_fsdp1 = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1
    if is_fsdp1 or trainer.is_deepspeed_enabled:
        raise UnsupportedError("DeepSpeed and FSDP1 hand the optimizer pieces of flat buffers: use FSDP2 or DDP")


if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class _Hooks(_Trainer):  # type: ignore[misc]
    """A mixin that comes before the trainer's own class. Every method here overrides one of the Trainer's."""

    optimizer: Any

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:
            grouped = super().create_optimizer(*args, **kwargs)
            self.optimizer = None  # It stays None if the settings are refused.
            if type(grouped) is not torch.optim.Optimizer:
                raise UnsupportedError(
                    f"{type(self).__name__}.create_optimizer makes a {type(grouped).__name__} itself"
                )
            self.optimizer = _build(self, grouped.param_groups)
        return self.optimizer

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        is_last = self.optimizer is None or self.accelerator.sync_gradients
        with contextlib.nullcontext() if is_last else _unwrapped(self).accumulating():
            return super().training_step(*args, **kwargs)

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        return None if _clips_in_step(self) else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        if not _clips_in_step(self):
            return super()._get_grad_norm(model, grad_norm=grad_norm)
        if not self._optgen_settings.get("fused"):
            self.accelerator.unscale_gradients()  # Callbacks expect this, and GradScaler would do it next anyway.
        return None

    def _maybe_log_save_evaluate(self, loss: torch.Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        if self.control.should_log and _clips_in_step(self):
            # On an overflow GradScaler does not call the step, whose report is then an older one.
            grad_norm = math.inf if self.accelerator.optimizer_step_was_skipped else _unwrapped(self).grad_norm
        super()._maybe_log_save_evaluate(loss, grad_norm, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        with _evaluation_weights(self):
            return super().save_model(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        # An optimizer that is saved in this mode holds the training weights, from which the run resumes.
        with _evaluation_weights(self):
            return super()._save_checkpoint(*args, **kwargs)

    def _tune_save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with _evaluation_weights(self):
            return super()._tune_save_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        optimizer = _unwrapped(self)
        if self.is_fsdp_enabled:
            from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

            # The distributed checkpoint loads only the keys that an optimizer shows, so have it show them all.
            get_optimizer_state_dict(self.model, optimizer)
            optimizer.eval()
        super()._load_optimizer_and_scheduler(checkpoint)
        # The Trainer takes its clipping from the arguments of this run, and not from a checkpoint.
        for group in optimizer.param_groups:
            group["max_grad_norm"] = optimizer.defaults.get("max_grad_norm")

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.optimizer.eval()
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        if evaluating_params(self.optimizer.state):
            # It would swap the last step's weights back in. Further training starts afresh from the best ones.
            self.optimizer = self.lr_scheduler = None


def _build(trainer: Any, groups: list[dict[str, Any]]) -> Optimizer:
    optimizer_class, model = trainer._optgen_class, trainer.model
    settings = _from_arguments(trainer.args, optimizer_class) | trainer._optgen_settings
    if settings.get("in_backward"):
        if settings.setdefault("max_grad_norm", trainer.args.max_grad_norm or None) is not None:
            raise UnsupportedError(
                "the Trainer clips by the norm of all gradients, which in_backward=True never has at once: set "
                'max_grad_norm=0 in its arguments, and to clip each tensor by itself, use "clip_tensors(adamw)"'
            )
    # A step can take the norm of tensors on one device only. Otherwise the trainer goes on clipping.
    elif len({param.device for group in groups for param in group["params"]}) == 1:
        settings.setdefault("max_grad_norm", trainer.args.max_grad_norm if trainer.args.max_grad_norm > 0 else math.inf)
    names = {param: name for name, param in model.named_parameters()}
    decayed = set(trainer.get_decay_parameter_names(model))
    for group in groups:
        group["param_names"] = [_WRAPPERS.sub("", names[param]) for param in group["params"]]
        _set_decay(group, all(names[param] in decayed for param in group["params"]), settings, optimizer_class)
    return optimizer_class(groups, **settings)  # type: ignore[no-any-return]


def _from_arguments(args: Any, optimizer_class: type[Optimizer]) -> dict[str, Any]:
    """Takes the rate from the TrainingArguments, and those of Adam's that were changed if the rule has them."""
    settings, declared = {"lr": args.learning_rate}, optimizer_class.spec.settings
    usual = type(args)  # A dataclass keeps its defaults in the class.
    betas = declared["betas"].default if "betas" in declared else None
    if isinstance(betas, tuple) and len(betas) == 2:
        if (args.adam_beta1, args.adam_beta2) != (usual.adam_beta1, usual.adam_beta2):
            settings["betas"] = (args.adam_beta1, args.adam_beta2)
        if "eps" in declared and args.adam_epsilon != usual.adam_epsilon:
            settings["eps"] = args.adam_epsilon
    return settings


def _set_decay(
    group: dict[str, Any], is_decayed: bool, settings: Mapping[str, Any], optimizer_class: type[Optimizer]
) -> None:
    """Sets a group's decay. One among the settings replaces that of the arguments, and spares the same parameters."""
    if "weight_decay" not in optimizer_class.spec.settings and group.pop("weight_decay", 0):
        raise SettingError(
            f"the TrainingArguments have a weight_decay, but {optimizer_class.spec.name} has no such setting: "
            "set it to 0, and give configure_trainer a `weight_decay_factor`"
        )
    if is_decayed and "weight_decay" in settings:
        group["weight_decay"] = settings["weight_decay"]
    if not is_decayed and "weight_decay_factor" in settings:
        group["weight_decay_factor"] = None


def _unwrapped(trainer: Any) -> Optimizer:
    optimizer = trainer.optimizer
    while not isinstance(optimizer, Optimizer):  # accelerate wraps it
        optimizer = optimizer.optimizer
    return optimizer


def _clips_in_step(trainer: Any) -> bool:
    return "max_grad_norm" in trainer.optimizer.defaults


@contextlib.contextmanager
def _evaluation_weights(trainer: Any) -> Iterator[None]:
    """Swaps in the evaluation weights, and then returns to the earlier mode: a callback may save in mid-step."""
    optimizer = trainer.optimizer
    if optimizer is None or evaluating_params(optimizer.state):
        yield
        return
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()
