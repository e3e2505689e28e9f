"""The settings that a plan depends on: the spec's own, and those that every rule takes for how it is stored and run."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from optgen.dtypes import named_dtypes
from optgen.errors import SettingError
from optgen.ir.node import Hyper
from optgen.language.settings import Configuration, configuration_of, known_hypers
from optgen.language.spec import Spec
from optgen.lowering.weight_average import EXCEPT_EMA


class RuntimeSettings(NamedTuple):
    """The runtime settings that may differ between groups. `backend` is one for the whole optimizer."""

    seed: int = 0
    state_dtype: str | None = None
    master_weights: bool = False
    matmul_dtype: str | None = None
    lazy: bool | str | None = None  # None is lazy where that changes no result
    use_gradient_accumulation: bool = True


class Settings(NamedTuple):
    """All of one group's settings that a plan depends on."""

    configuration: Configuration  # Its inputs are those given without an array; each tensor adds its own.
    runtime: RuntimeSettings
    known: tuple[tuple[Hyper, float], ...]  # the hypers that are plain numbers, which may pick a variant


def settings_of(spec: Spec, values: Mapping[str, Any], inputs: Iterable[str] = ()) -> Settings:
    """Checks and sorts a group's resolved settings, for a step that is given these inputs."""
    known = tuple(known_hypers(spec, values).items())
    return Settings(configuration_of(spec, values, inputs), check_runtime_settings(values), known)


_CHOICES = {
    "state_dtype": (None, "float32", "bfloat16", "int8"),
    "matmul_dtype": (None, "full", "float64", "float32", "bfloat16"),
    "lazy": (None, False, True, EXCEPT_EMA),
    **dict.fromkeys(("master_weights", "use_gradient_accumulation"), (False, True)),
}


def check_runtime_settings(values: Mapping[str, Any]) -> RuntimeSettings:
    settings = {name: values.get(name, default) for name, default in RuntimeSettings._field_defaults.items()}
    settings |= named_dtypes(settings)
    for name, choices in _CHOICES.items():
        if not isinstance(settings[name], str | int | float | None) or settings[name] not in choices:
            raise SettingError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {settings[name]!r}")
    if not isinstance(settings["seed"], numbers.Integral) or not 0 <= int(settings["seed"]) < 2**64:
        raise SettingError(f"`seed` must be an integer in [0, 2**64), not {settings['seed']!r}")
    return RuntimeSettings(**settings)


def seed_word(seed: int) -> float:
    """Folds a seed into the 32 bits that key the noise."""
    return float((int(seed) + (int(seed) >> 32) * 0x9E3779B9) % 2**32)
