"""The inputs of a step: those given to `step()`, and those that GradScaler leaves on the optimizer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from optgen.errors import ArrayError, UsageError
from optgen.language.settings import all_settings, refuse_unknown
from optgen.language.spec import Spec
from optgen.torch.settings import ParamGroups


def read_inputs(spec: Spec, groups: ParamGroups, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the keywords of `step()`. Each input that is finer than the model becomes a dict by parameter."""
    declared = all_settings(spec, "input")
    refuse_unknown(inputs, declared, "step()")
    return {
        name: value if declared[name].level == "model" else _by_param(groups, name, value)
        for name, value in inputs.items()
        if value is not None
    }


def _by_param(groups: ParamGroups, name: str, value: Any) -> dict[torch.Tensor, Any]:
    params = [param for group in groups for param in group["params"]]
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


def with_scaler(
    scale: torch.Tensor | None, found_inf: torch.Tensor, settings: list[dict[str, Any]], inputs: dict[str, Any]
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Adds GradScaler's two tensors to a step's settings and inputs. `scale` is None after `unscale_`."""
    is_finite, signal = found_inf == 0, inputs.get("update_signal")
    if scale is not None:
        if any(group["grad_scale"] is not None for group in settings):
            raise UsageError("`grad_scale` is set, and GradScaler has a scale too: use one of them")
        settings = [group | {"grad_scale": scale} for group in settings]
    return settings, inputs | {"update_signal": is_finite if signal is None else is_finite & (signal != 0)}
