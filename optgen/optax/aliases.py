"""Drop-in factories for optax's own rules. Each takes its signature from the installed optax, and gives its results."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optgen.bundled import bundled
from optgen.dtypes import FLOATS
from optgen.errors import SettingError
from optgen.language.resolve import load_spec
from optgen.language.spec import Spec
from optgen.optax.dimension_numbers import ARGUMENT, with_dimension_numbers
from optgen.optax.factory import Factory, decay_masks, make_factory, setting_names
from optgen.optax.rule import ConfiguredRule, Mask
from optgen.optax.switching import switchable
from optgen.optax.transformation import Transformation, transformation_of
from optgen.optax.wrappers import with_hessian_estimates, with_longest_axes_last, with_loss_as_value, with_shared_bounds

Arguments = dict[str, Any]
Wrapper = Callable[[Transformation], Transformation] | None

# From "Dion: Distributed Orthonormalized Updates" (Ahn et al., 2025).
_DION = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


def _adafactor(arguments: Arguments) -> Wrapper:
    arguments["weight_decay"] = arguments.pop("weight_decay_rate")
    if arguments["learning_rate"] is None:
        arguments["learning_rate"] = 1.0
    if arguments["momentum"] is None or (arguments.get("state_dtype") and arguments["dtype_momentum"] is jnp.float32):
        del arguments["dtype_momentum"]
    shortest = arguments["min_dim_size_to_factor"]
    if not isinstance(shortest, int):
        raise SettingError("`min_dim_size_to_factor` is compiled in: under inject_hyperparams, name it in static_args")
    return functools.partial(with_longest_axes_last, shortest=shortest) if arguments["factored"] else None


def _muon(arguments: Arguments) -> None:
    if arguments[ARGUMENT] is not None:
        if arguments.get("stacked") is not None or arguments.get("stacked_names"):
            raise SettingError(f"`{ARGUMENT}` settles every leaf, so `stacked` and `stacked_names` cannot go with it")
        arguments["stacked"] = True
    coefficients, steps = arguments["ns_coeffs"], arguments["ns_steps"]
    if isinstance(coefficients, str):
        coefficients = {"standard": (3.4445, -4.775, 2.0315), "dion": _DION}.get(coefficients, ())
    table = np.array(coefficients, object)
    if table.ndim not in (1, 2) or table.shape[-1] != 3:
        raise SettingError('`ns_coeffs` must be "standard", "dion", three numbers, or three for each round')
    if isinstance(steps, int):
        if table.ndim == 2 and len(table) > steps:
            raise SettingError(f"`ns_coeffs` has {len(table)} rounds, but `ns_steps` is {steps}")
        rounds = table.tolist() if table.ndim == 2 else [table.tolist()] * steps
        arguments.update(ns_coeffs=rounds, ns_steps=len(rounds))


def _sophia(arguments: Arguments) -> Wrapper:
    del arguments["print_win_rate_every_n_steps"]  # It acts only with `verbose`, which is refused.
    estimator, interval = arguments.pop("hessian_diagonal_fn"), arguments["update_interval"]
    return functools.partial(with_hessian_estimates, estimator=estimator, interval=interval)


def _schedule_free(arguments: Arguments) -> None:
    rate = arguments["learning_rate"]
    if (warmup := arguments.pop("warmup_steps")) is not None:
        rate = arguments["learning_rate"] = optax.warmup_constant_schedule(0.0, rate, warmup)
    if callable(rate):
        arguments["next_lr"] = lambda count: rate(count + 1)
    if not isinstance(arguments["state_dtype"], str):  # A dtype is optax's argument, and a name is optgen's setting.
        arguments["z_dtype"] = arguments.pop("state_dtype")


def _schedule_free_sgd(arguments: Arguments) -> None:
    _schedule_free(arguments)
    arguments["b2"] = None


def _dog(arguments: Arguments) -> None:
    if not isinstance(pair := arguments["init_step"], tuple | list) or len(pair) != 2:
        raise SettingError(f'`init_step` must be a pair such as ("heuristic", 1e-6), not {pair!r}')
    arguments["init_step_type"], arguments["init_step"] = pair


def _noisy_sgd(arguments: Arguments) -> None:
    key, seed = arguments.pop("key"), arguments.pop("seed")
    if key is not None and seed is not None:
        raise SettingError("`key` and `seed` both choose the noise: give one")
    if isinstance(key, jax.Array) and (key.ndim or jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        key = jax.random.bits(key, dtype=jnp.uint32)
    arguments["seed"] = next(each for each in (key, seed, 0) if each is not None)


def _optimistic_adam(arguments: Arguments) -> None:
    rate, optimism = arguments["learning_rate"], arguments.pop("optimism")
    arguments.update(learning_rate=1.0, alpha=rate, beta=rate if optimism is None else optimism)


def _polyak_sgd(arguments: Arguments) -> Wrapper:
    arguments["learning_rate"] = arguments.pop("max_learning_rate")
    return with_loss_as_value


class Alias(NamedTuple):
    """Says how one of optax's factories maps to a spec."""

    spec: str  # a name in the catalogue, or a file in specs/optax
    dtypes: Mapping[str, tuple[str, ...]] = {}  # the arguments that set a dtype, and for which states
    # It edits the arguments that do not map to a setting by name alone, and may return a wrapper for the result.
    adapt: Callable[[Arguments], Wrapper] = lambda _: None


_MU = {"mu_dtype": ("mu",)}
ALIASES = {
    **{name: Alias(name) for name in ("acprop", "adabelief", "adadelta", "adamax", "adamaxw", "adan", "cocob")},
    **{name: Alias(name) for name in ("dadapt_adamw", "dowg", "fromage", "lamb", "lars", "novograd", "sign_sgd")},
    **{name: Alias(name) for name in ("optimistic_gradient_descent", "simplified_ademamix", "yogi")},
    **{name: Alias(f"{name}.opt") for name in ("adagrad", "galore", "madgrad", "prodigy", "radam", "rmsprop")},
    **{name: Alias(name, adapt=lambda _: with_loss_as_value) for name in ("momo", "momo_adam")},
    **dict.fromkeys(("adam", "adamw", "nadam", "nadamw"), Alias("adamw.opt", _MU)),
    "adafactor": Alias("adafactor.opt", {"dtype_momentum": ("ema",)}, _adafactor),
    "ademamix": Alias("ademamix", {"mu_dtype": ("m1", "m2", "nu")}),
    "adopt": Alias("adopt", _MU),
    "amsgrad": Alias("amsgrad", _MU),
    "dog": Alias("dog", adapt=_dog),
    "lion": Alias("lion", _MU),
    "muon": Alias("muon.opt", _MU, _muon),
    "noisy_sgd": Alias("noisy_sgd", adapt=_noisy_sgd),
    "optimistic_adam": Alias("optimistic_adam", {"mu_dtype": ("adam_direction.m",)}, _optimistic_adam),
    "optimistic_adam_v2": Alias("optimistic_adam", {"mu_dtype": ("adam_direction.m",)}),
    "polyak_sgd": Alias("polyak_sgd", adapt=_polyak_sgd),
    "rprop": Alias("rprop.opt"),
    "schedule_free_adamw": Alias("schedule_free_adamw.opt", {"z_dtype": ("z",)}, _schedule_free),
    "schedule_free_sgd": Alias("schedule_free_adamw.opt", {"z_dtype": ("z",)}, _schedule_free_sgd),
    "sgd": Alias("sgd.opt", {"accumulator_dtype": ("trace",)}),
    "signum": Alias("signum", {"accumulator_dtype": ("ema",)}),
    "sm3": Alias("sm3", adapt=lambda _: with_shared_bounds),
    "sophia": Alias("sophia.opt", _MU, _sophia),
}


@functools.cache
def _spec(name: str) -> Spec:
    return load_spec(str(bundled("specs") / "optax" / name) if name.endswith(".opt") else name)


def alias_spec(name: str) -> Spec:
    return _spec(ALIASES[name].spec)


def alias_factory(name: str) -> Factory:
    """Makes the factory that stands in for optax's of this name."""
    alias, spec = ALIASES[name], alias_spec(name)
    original = inspect.signature(getattr(optax, name, None) or getattr(optax.contrib, name)).parameters
    known = set(setting_names(spec))

    def build(arguments: Arguments) -> Transformation:
        wrap = alias.adapt(arguments)
        masks = decay_masks(arguments, ["mask", "weight_decay_mask"])
        if (tree := arguments.pop("trust_ratio_mask", None)) is not None:
            masks.append(Mask("trust_ratio_mask", tree, {"trust_ratio_mask": False}))
        dtypes = {
            state: _float_name(key, dtype)
            for key, states in alias.dtypes.items()
            if (dtype := arguments.pop(key, None)) is not None
            for state in states
        }
        # Without a rate optax leaves the direction unscaled and unflipped, for a later link of a chain.
        arguments["lr"] = np.array(-1.0) if (rate := arguments.pop("learning_rate")) is None else rate
        if betas := tuple(arguments.pop(key) for key in ("b1", "b2", "b3") if key in arguments):
            arguments["betas"] = betas
        if arguments.get("weight_decay", 0) is None:
            arguments["weight_decay"] = 0.0
            # With no decay at all, `update` needs no params.
            masks.append(Mask("weight_decay", False, {"weight_decay": 0.0}))
        dimension_numbers = arguments.pop(ARGUMENT, None)
        for key in set(arguments) - known:
            if arguments.pop(key) is not original[key].default:
                raise SettingError(f"optgen's {name} supports only optax's default for `{key}`")

        def masked(masks: Sequence[Mask]) -> Transformation:
            return transformation_of(ConfiguredRule(spec, dict(arguments), masks, dtypes))

        transformation = masked(masks)  # This also checks the settings.
        if dimension_numbers is not None:
            transformation = with_dimension_numbers(masked, masks, dimension_numbers)
        return switchable(name, wrap(transformation) if wrap else transformation)

    doc = f"optax's {name}, compiled. It also takes optgen's step options and runtime settings, by keyword."
    return make_factory(name, doc, spec, original.values(), spec.settings.keys() - {"stacked", "stacked_names"}, build)


def _float_name(argument: str, dtype: Any) -> str:
    try:
        name: str = jax.dtypes.canonicalize_dtype(dtype).name
    except TypeError:
        name = repr(dtype)
    if name not in FLOATS:
        raise SettingError(f"`{argument}` must be one of {', '.join(FLOATS)}, not {name}")
    return name
