"""Fills in the settings that a user leaves out, from their declarations and the spec's `default` lines."""

from collections.abc import Collection, Mapping
from typing import Any

from optgen.dtypes import named_dtypes
from optgen.errors import UsageError
from optgen.ir.node import Node
from optgen.language import builtins, syntax
from optgen.language.settings import all_settings, check_value, numbers_of, refuse_unknown
from optgen.language.spec import Constant, Spec
from optgen.lowering.expressions import Expressions
from optgen.lowering.scope import CallFrame, Scope
from optgen.lowering.values import Shape, Unusable, Value, from_constant
from optgen.lowering.weight_average import with_exact_average


def resolve_settings(spec: Spec, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every hyper and option, checked, and the runtime settings that are given or have a `default` line."""
    return with_runtime_defaults(spec, resolve_live_settings(spec, given))


def resolve_live_settings(spec: Spec, given: Mapping[str, Any]) -> dict[str, Any]:
    """Resolves settings whose hypers may yet change: runtime settings that a `default` line gives are left None."""
    settings = all_settings(spec, "hyper", "option")
    refuse_unknown(given, [*settings, *builtins.RUNTIME_SETTINGS], spec.name)
    values = {**given, **named_dtypes(given)}
    for name, setting in settings.items():
        if setting.required and name not in given:
            raise UsageError(f"{spec.name} needs a value for `{name}`")
        values[name] = check_value(setting, given.get(name, setting.default))
    for name, default in _defaults(spec).items():
        if name not in given:
            if name in settings:
                readable = {key: _readable(key, values[key], name) for key in settings}
                values[name] = check_value(settings[name], _evaluate(spec, default, readable))
            else:
                values[name] = None
    return with_runtime_defaults(spec, values, ["backend", "seed"])


def with_runtime_defaults(
    spec: Spec, values: Mapping[str, Any], names: Collection[str] = builtins.RUNTIME_SETTINGS
) -> dict[str, Any]:
    """Fills in each of these runtime settings that is None, if the spec has a `default` line for it."""
    values = dict(values)
    for name, default in _defaults(spec).items():
        if name in names and values.get(name) is None:
            settings = all_settings(spec, "hyper", "option")
            read = {key: _readable(key, values[key], name) for key in syntax.names_in(default.value) & settings.keys()}
            values.pop(name, None)
            # Where it reads a schedule, the runtime's own default applies: that suits every rule.
            if not any(isinstance(value, Unusable) for value in read.values()):
                value = _evaluate(spec, default, read)
                values[name] = with_exact_average(value, values) if name == "lazy" else value
    return values


def read_by_runtime_defaults(spec: Spec) -> set[str]:
    """Returns the names that the spec's `default` lines for runtime settings read."""
    runtime = (default.value for name, default in _defaults(spec).items() if name in builtins.RUNTIME_SETTINGS)
    return syntax.names_in(tuple(runtime))


def _defaults(spec: Spec) -> dict[str, syntax.Default]:
    return {statement.name.text: statement for statement in spec.body if isinstance(statement, syntax.Default)}


def _readable(name: str, value: Any, wanted: str) -> Value:
    if all(isinstance(item, float | int | str) for _, item in numbers_of(name, value)):
        return from_constant(value)
    return Unusable(f"`{name}` is not a plain number, so give `{wanted}` a value yourself")


def _evaluate(spec: Spec, default: syntax.Default, settings: Mapping[str, Value]) -> Constant:
    def constant(value: Value) -> Constant:
        if isinstance(value, tuple):
            return tuple(map(constant, value))
        if isinstance(value, Node):
            return value.attribute  # type: ignore[no-any-return]
        assert not isinstance(value, Shape | Unusable)
        return value

    scope = Scope(CallFrame(spec, spec.body, settings), lambda _: None, "float64")
    return constant(Expressions(scope, lambda _: None).value(default.value))
