"""Checks the values that users give to a spec's settings, and finds the configuration that they call for."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from optgen.errors import SettingError, UsageError
from optgen.ir.node import Hyper
from optgen.language.diagnostics import suggest
from optgen.language.resolve import step_options
from optgen.language.spec import Constant, Setting, Spec

Structure = bool | tuple["Structure", ...]  # True for a number, False for none


@dataclass(frozen=True)
class Configuration:
    """What a rule is compiled for: its options, which hypers and inputs are given, and the working dtype."""

    options: tuple[tuple[str, Constant], ...]
    hypers: tuple[tuple[str, Structure], ...]
    inputs: frozenset[str] = frozenset()  # those that are given
    dtype: str = "float32"


def all_settings(spec: Spec, *kinds: str) -> dict[str, Setting]:
    """Returns the spec's own settings of these kinds, followed by the step options'."""
    settings = {**spec.settings, **step_options().settings, **spec.settings}  # its own may hide a step option
    return {name: s for name, s in settings.items() if s.kind in kinds}


def input_names(spec: Spec) -> frozenset[str]:
    """Returns the names of the rule's own inputs, without those of the step options."""
    return frozenset(name for name, setting in spec.settings.items() if setting.kind == "input")


def model_input_names(spec: Spec) -> frozenset[str]:
    """Returns the names of the rule's own inputs that are one value for the whole model."""
    return frozenset(name for name in input_names(spec) if spec.settings[name].level == "model")


def loss_input(spec: Spec, loss: Any) -> dict[str, Any]:
    """Returns the keyword that gives `step` the loss, if the rule has the input `loss per model`."""
    return {"loss": loss} if "loss" in model_input_names(spec) else {}


def refuse_unknown(names: Iterable[str], known: Iterable[str], owner: str) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            hint = suggest(str(name), known) or f"it takes {', '.join(known)}"
            raise UsageError(f"{owner} has no setting `{name}`: {hint}")


def configuration_of(
    spec: Spec, values: Mapping[str, Any], inputs: Iterable[str] = (), dtype: str = "float32"
) -> Configuration:
    """Returns the configuration for `values`, which must hold every hyper and option, checked."""
    return Configuration(
        tuple((name, values[name]) for name in all_settings(spec, "option")),
        tuple((name, structure_of(values[name])) for name in all_settings(spec, "hyper")),
        frozenset(inputs),
        dtype,
    )


def structure_of(value: object) -> Structure:
    """Returns a hyper's value with True in place of each number, and False in place of each none."""
    return tuple(map(structure_of, value)) if isinstance(value, tuple) else value is not None


def numbers_of(name: str, value: object, path: tuple[int, ...] = ()) -> Iterator[tuple[Hyper, Any]]:
    """Yields each number, schedule or array in a checked hyper."""
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from numbers_of(name, item, (*path, index))
    elif value is not None:
        yield Hyper(name, path), value


def known_hypers(spec: Spec, values: Mapping[str, Any]) -> dict[Hyper, float]:
    """Returns the hypers that are plain numbers, as opposed to schedules and arrays."""
    leaves = (leaf for name in all_settings(spec, "hyper") for leaf in numbers_of(name, values[name]))
    return {hyper: value for hyper, value in leaves if isinstance(value, float)}


def check_value(setting: Setting, value: object) -> Any:
    """Raises unless the setting allows the value. Returns it with lists as tuples, and a hyper's numbers as floats."""
    if setting.kind == "option":
        return _check_option(setting, value)
    if isinstance(setting.default, tuple) and not callable(value) and value is not None:
        if not isinstance(value, tuple | list) or len(value) != len(setting.default):
            raise SettingError(f"`{setting.name}` must be a tuple of {len(setting.default)}, not {value!r}")
    elif isinstance(value, tuple | list) and setting.default is not None:
        raise SettingError(f"`{setting.name}` must be one number, not {value!r}")
    return _check_hyper(setting, value)


def _check_hyper(setting: Setting, value: object) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_check_hyper(setting, item) for item in value)
    if isinstance(value, float | int | np.bool_ | numbers.Real):
        try:
            number = float(value)
        except OverflowError:
            raise SettingError(f"`{setting.name}` is too large for a float") from None
        if setting.bounds is not None and number not in setting.bounds:
            raise SettingError(f"`{setting.name}` must be in {setting.bounds}, not {value}")
        if math.isnan(number) and setting.kind == "hyper":
            raise SettingError(f"`{setting.name}` is NaN")
        return number
    if value is None or callable(value):
        return value
    shape = getattr(value, "shape", None)
    if shape is None:
        raise UsageError(f"`{setting.name}` must be a number, a device scalar or a schedule, not {value!r}")
    if math.prod(shape) != 1:
        raise SettingError(f"`{setting.name}` must hold one number, but has shape {tuple(shape)}")
    return value


def _check_option(setting: Setting, value: object) -> Constant:
    plain = value.item() if isinstance(value, np.generic) else tuple(value) if isinstance(value, list) else value
    if isinstance(setting.default, tuple) and isinstance(plain, str):
        plain = (plain,)
    if setting.choices is not None:
        if not isinstance(plain, bool | int | str | tuple | None) or plain not in setting.choices:
            raise SettingError(
                f"`{setting.name}` must be one of {', '.join(map(repr, setting.choices))}, not {value!r}"
            )
        return setting.choices[setting.choices.index(plain)]
    if isinstance(setting.default, bool) and type(plain) is int and plain in (0, 1):
        return bool(plain)
    kinds = {bool: "true or false", int: "an integer", str: "a string", tuple: "a list of strings"}
    wanted = list(kinds) if setting.default is None else [type(setting.default)]
    is_valid = type(plain) in wanted and (not isinstance(plain, tuple) or all(isinstance(x, str) for x in plain))
    if not is_valid and not (plain is None and (setting.default is None or isinstance(setting.default, tuple))):
        raise UsageError(f"`{setting.name}` must be {' or '.join(kinds[kind] for kind in wanted)}, not {value!r}")
    return plain  # type: ignore[return-value]
