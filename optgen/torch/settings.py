"""The settings of an optimizer's groups as they stand at a step, after schedulers and users have written to them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from optgen.errors import SettingError
from optgen.language.resolve import step_options
from optgen.language.spec import Spec, own_states
from optgen.torch.arguments import PROGRESS, RUNTIME_DEFAULTS, Arguments

ParamGroups = Sequence[MutableMapping[str, Any]]


class LiveSettings:
    """Gives each group's settings in full. The dicts are used again for the next step."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._keys: list[tuple[str, ...]] = []
        self._settings: list[dict[str, Any]] = []

    def __call__(self, groups: ParamGroups) -> list[dict[str, Any]]:
        if (keys := list(map(tuple, groups))) != self._keys:
            settings = list(map(self._resolve, groups))
            if any(each["backend"] != settings[0]["backend"] for each in settings):
                raise SettingError("`backend` is one for the whole optimizer, and cannot differ between groups")
            self._settings, self._keys = settings, keys
        return list(map(operator.ior, self._settings, groups))

    def _resolve(self, group: Mapping[str, Any]) -> dict[str, Any]:
        spec, rate = self._arguments.spec, group.get("lr")
        if isinstance(rate, float) and rate < 0 and scheduled_ranges(spec) is not spec:
            group = {**group, "lr": 0.0}
        return self._arguments.resolve(group)


@functools.lru_cache(maxsize=128)
def scheduled_ranges(spec: Spec) -> Spec:
    """Returns the spec with a rate that may go below zero, as in torch: a linear scheduler's last value does."""
    rate = spec.settings.get("lr")
    if rate is None or rate.bounds is None or (rate.bounds.lower, rate.bounds.includes_lower) != (0, True):
        return spec
    bounds = replace(rate.bounds, lower=-math.inf, includes_lower=False)
    return replace(spec, settings={**spec.settings, "lr": replace(rate, bounds=bounds)})


@functools.lru_cache(maxsize=128)
def logged_names(spec: Spec) -> tuple[str, ...]:
    """Names the model's states. Every group shows them, since trainers log Prodigy's `d` from there."""
    states = own_states(spec, spec.body)
    names = (state.name.text for state in states if state.level is not None and state.level.text == "model")
    taken = {"params", "param_names", "lr", *PROGRESS, *RUNTIME_DEFAULTS, *step_options().settings}
    return tuple(name for name in names if name not in taken)
