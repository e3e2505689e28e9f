"""The functions that users call to make a transformation. Their signatures are real, for `inject_hyperparams`."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from optgen.errors import UsageError
from optgen.language.settings import all_settings, refuse_unknown
from optgen.language.spec import Setting, Spec
from optgen.optax.rule import ConfiguredRule, Mask
from optgen.optax.transformation import Transformation, transformation_of
from optgen.plan.settings import RuntimeSettings

Factory = Callable[..., Transformation]
Parameter = inspect.Parameter


class _Unset:
    """The default that leaves a setting to the spec.

    A number would not do, since `inject_hyperparams` traces it, and None is a value that settings can have.
    """

    def __repr__(self) -> str:
        return "unset"


UNSET = _Unset()


def setting_names(spec: Spec) -> list[str]:
    """Lists every setting that a transformation of this spec takes."""
    return [*all_settings(spec, "hyper", "option"), *RuntimeSettings._fields, "partition_specs"]


def make_factory(
    name: str,
    doc: str,
    spec: Spec,
    own: Iterable[Parameter],
    hidden: Iterable[str],
    build: Callable[[dict[str, Any]], Transformation],
) -> Factory:
    """Makes a function that takes the `own` parameters, and by keyword every other setting that is not `hidden`.

    It hands them all to `build`.
    """
    parameters = {parameter.name: parameter for parameter in own}
    others = [each for each in setting_names(spec) if each not in {*parameters, *hidden}]
    unspellable = list(filter(keyword.iskeyword, others))
    extra = [Parameter(each, Parameter.KEYWORD_ONLY, default=UNSET) for each in others if each not in unspellable]
    signature = inspect.Signature([*parameters.values(), *extra])

    def factory(*args: Any, **kwargs: Any) -> Transformation:
        refuse_unknown(kwargs, [*signature.parameters, *unspellable], name)
        arguments = {each: kwargs.pop(each) for each in unspellable if each in kwargs}
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"{name}(): {error}") from None
        bound.apply_defaults()
        return build({key: value for key, value in (arguments | bound.arguments).items() if value is not UNSET})

    factory.__name__ = factory.__qualname__ = name
    factory.__doc__ = doc
    factory.__signature__ = signature  # type: ignore[attr-defined]
    return factory


def decay_masks(arguments: dict[str, Any], names: Iterable[str]) -> list[Mask]:
    """Removes the named arguments, and returns them as masks on `weight_decay`."""
    trees = {name: arguments.pop(name, None) for name in names}
    return [Mask(name, tree, {"weight_decay": 0.0}) for name, tree in trees.items() if tree is not None]


def spec_factory(spec: Spec) -> Factory:
    """Makes a factory that takes the spec's own settings, with `lr` as `learning_rate`, and a `mask` for any decay."""
    settings: Mapping[str, Setting] = {
        k: s for k, s in spec.settings.items() if s.kind == "hyper" and not keyword.iskeyword(k)
    }
    is_renamed = "lr" in settings and "learning_rate" not in spec.settings
    rate = settings.get("lr" if is_renamed else "learning_rate")
    masks = ["mask"] if "weight_decay" in settings and "mask" not in spec.settings else []

    def default(setting: Setting) -> Any:
        return UNSET if setting.required else setting.default

    own = [Parameter("learning_rate", Parameter.POSITIONAL_OR_KEYWORD, default=default(rate))] if rate else []
    own += [Parameter(k, Parameter.KEYWORD_ONLY, default=default(s)) for k, s in settings.items() if s is not rate]
    own += [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in masks]

    def build(arguments: dict[str, Any]) -> Transformation:
        if is_renamed and "learning_rate" in arguments:
            arguments["lr"] = arguments.pop("learning_rate")
        if {"output_axis", "stacked"} <= spec.settings.keys():
            arguments.setdefault("output_axis", -1)  # JAX's libraries lay kernels out as (..., inputs, outputs).
        masked = decay_masks(arguments, masks)
        return transformation_of(ConfiguredRule(spec, arguments, masked, {}))

    return make_factory(spec.name, spec.docstring, spec, own, ["lr"] * is_renamed, build)
