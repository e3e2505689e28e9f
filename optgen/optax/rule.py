"""A spec with its settings, which may be schedules, traced numbers, or differ between leaves by a mask."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optgen.errors import SettingError
from optgen.ir.noise import SEED
from optgen.language.settings import all_settings, check_value, configuration_of, known_hypers
from optgen.language.spec import Setting, Spec
from optgen.lowering.defaults import resolve_settings
from optgen.optax.tree_step import LeafSettings
from optgen.plan.settings import Settings, check_runtime_settings, seed_word


class Mask(NamedTuple):
    """Chooses the leaves that a setting applies to."""

    argument: str
    tree: Any  # booleans in a prefix of the params' structure, or a function from the params to them
    otherwise: Mapping[str, Any]  # where it is false: options, and hypers that are zero

    def leaves(self, params: Any) -> list[bool]:
        is_function = callable(self.tree) and all(map(callable, jax.tree.leaves(self.tree)))
        tree = self.tree(params) if is_function else self.tree
        try:
            return [bool(leaf) for leaf in jax.tree.leaves(jax.tree.broadcast(tree, params))]
        except (ValueError, TypeError) as error:
            raise SettingError(
                f"`{self.argument}` must hold plain booleans, in the params' structure: {error}"
            ) from None


class ConfiguredRule:
    """Holds a factory's arguments, and works out from them each step's numbers and each leaf's settings."""

    def __init__(
        self, spec: Spec, settings: Mapping[str, Any], masks: Sequence[Mask], dtypes: Mapping[str, str]
    ) -> None:
        """`dtypes` maps the name of a state to its dtype, as optax's `mu_dtype` does."""
        self.spec, self._masks, self._dtypes = spec, masks, tuple(dtypes.items())
        self.inputs = all_settings(spec, "input")
        self._hypers = all_settings(spec, "hyper")
        for name in all_settings(spec, "option"):
            if isinstance(settings.get(name), jax.Array):
                raise SettingError(f"`{name}` is compiled in: under inject_hyperparams, name it in static_args")
        settings = dict(settings)
        self.partition_specs = settings.pop("partition_specs", None)
        self.values = resolve_settings(spec, settings)
        # optax's adam has no decay at all, though its spec has one for adamw.
        self._lacks_decay = "weight_decay" not in settings
        seed = self.values.get("seed", 0)
        is_traced = isinstance(seed, jax.Array)
        self._runtime = check_runtime_settings(self.values | {"seed": 0 if is_traced else seed})._replace(seed=0)
        self._seed = seed.astype(jnp.uint32) if is_traced else np.float64(seed_word(seed))
        if dtypes and self._runtime.state_dtype is not None:
            raise SettingError(
                f"`state_dtype` sets the dtype of all state, so `{next(iter(dtypes))}` cannot have its own"
            )

    def numbers(self, count: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns this step's hypers and model-level inputs, in the form that emitted code reads."""
        numbers = {name: _sampled(setting, self.values[name], count) for name, setting in self._hypers.items()}
        for name, value in inputs.items():
            setting = replace(self.inputs[name], default=0.0)
            numbers[name] = _sampled(setting, check_value(setting, value), count)
        return numbers | {SEED.name: self._seed}

    def leaf_settings(
        self, params: Any, numbers: Mapping[str, Any], inputs: Collection[str], has_params: bool = True
    ) -> list[LeafSettings]:
        """Returns each leaf's settings for a step with these inputs. Without params, a decay of zero counts as none."""
        length = len(jax.tree.leaves(params))
        if not length:
            return []
        choices = list(zip(*(mask.leaves(params) for mask in self._masks), strict=True)) or [()] * length
        leaf_settings = {choice: self._leaf_settings(numbers, inputs, choice, has_params) for choice in set(choices)}
        return [leaf_settings[choice] for choice in choices]

    def every_leaf_settings(self, numbers: Mapping[str, Any], inputs: Collection[str]) -> list[LeafSettings]:
        """Returns the settings of every combination of the masks, whether or not some leaf has it."""
        choices = itertools.product((True, False), repeat=len(self._masks))
        return [self._leaf_settings(numbers, inputs, choice, True) for choice in choices]

    def _leaf_settings(
        self, numbers: Mapping[str, Any], inputs: Collection[str], chosen: Iterable[bool], has_params: bool
    ) -> LeafSettings:
        """Returns the settings of one leaf. `chosen` says for each mask whether it is true there."""
        masked = {
            k: x for mask, keep in zip(self._masks, chosen, strict=True) if not keep for k, x in mask.otherwise.items()
        }
        configuration = configuration_of(self.spec, {**self.values, **numbers, **masked}, inputs)
        known = known_hypers(self.spec, self.values | masked)
        off = {*masked, *["weight_decay"] * self._lacks_decay}
        absent = frozenset(h for h, value in known.items() if value == 0 and (h.name in off or not has_params))
        return LeafSettings(Settings(configuration, self._runtime, tuple(known.items())), absent, self._dtypes)


def _sampled(setting: Setting, value: Any, count: Any) -> Any:
    """Returns a setting's value at this count, with its schedules called."""
    if isinstance(value, tuple):
        return tuple(_sampled(setting, item, count) for item in value)
    if callable(value):
        if (value := value(count)) is None or callable(value):
            raise SettingError(f"the schedule for `{setting.name}` returned {value!r}")
        item = setting if isinstance(value, tuple | list) else replace(setting, default=None)
        return _sampled(setting, check_value(item, value), count)
    if value is None or isinstance(value, float):
        return value if value is None else np.float64(value)
    if value.dtype in (jnp.bfloat16, jnp.float16) and setting.bounds is not None and setting.bounds.upper == 1:
        raise SettingError(
            f"`{setting.name}` arrived as {value.dtype}, in which a decay rate can round to 1: "
            "give inject_hyperparams hyperparam_dtype=jnp.float32"
        )
    return value.reshape(())
