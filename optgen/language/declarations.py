"""Turns an optimizer's `hyper`, `option` and `input` lines into Settings, with their constants checked."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection
from dataclasses import replace

from optgen.language import builtins, syntax
from optgen.language.diagnostics import Faults, fault, suggest
from optgen.language.lex import trailing_comment
from optgen.language.spec import Bounds, Constant, Setting

SettingDeclaration = syntax.Hyper | syntax.Option | syntax.Input

_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
    "**": operator.pow,
}


def read_settings(optimizer: syntax.Optimizer, step_options: Collection[str], faults: Faults) -> dict[str, Setting]:
    """Returns the settings that an optimizer declares. A faulty one is kept, so its uses add no further errors."""
    taken = {
        **dict.fromkeys(builtins.VALUES, "a built-in value"),
        **dict.fromkeys(builtins.RESERVED_SETTINGS, "an argument of every optimizer"),
        **dict.fromkeys(builtins.RUNTIME_SETTINGS, "a runtime setting of every optimizer"),
        **dict.fromkeys({*step_options} - {*builtins.HIDEABLE_STEP_OPTIONS}, "a step option of every optimizer"),
    }
    settings: dict[str, Setting] = {}
    for node in syntax.walk(optimizer.body):
        if not isinstance(node, SettingDeclaration):
            continue
        name = node.name.text
        if name in taken:
            faults.add("reserved-name", f"`{name}` is {taken[name]}", node.name.span, "choose another name")
        if name in settings:
            faults.add_duplicate(f"`{name}` is declared twice", node.name.span, settings[name].span)
        elif name not in builtins.VALUES:
            settings[name] = _bare_setting(node)
            with faults.catching():
                settings[name] = _complete(settings[name], node)
    return settings


def _bare_setting(node: SettingDeclaration) -> Setting:
    setting = Setting("input", node.name.text, node.name.span, comment=trailing_comment(node.span))
    if isinstance(node, syntax.Input):
        return setting
    return replace(setting, kind="hyper" if isinstance(node, syntax.Hyper) else "option", required=node.default is None)


def _complete(setting: Setting, node: SettingDeclaration) -> Setting:
    match node:
        case syntax.Hyper():
            bounds = _bounds(node.range) if node.range else None
            default = _hyper_value(node.default, bounds) if node.default else None
            return replace(setting, default=default, bounds=bounds)
        case syntax.Option():
            choices = tuple(map(_option_value, node.choices.items)) if node.choices else None
            default = _option_value(node.default, choices) if node.default else None
            return replace(setting, default=default, choices=choices)
        case syntax.Input():
            return replace(setting, level=node.level.text) if node.level else setting


def _bounds(node: syntax.Range) -> Bounds:
    lower, upper = float(_number(node.lower)), float(_number(node.upper))
    bounds = Bounds(lower, upper, node.includes_lower, node.includes_upper)
    if lower >= upper and lower not in bounds:
        raise fault("bad-range", f"no number is in {bounds}", node.span)
    return bounds


def _hyper_value(node: syntax.Expression, bounds: Bounds | None) -> Constant:
    value = evaluate_constant(node)
    for item in value if isinstance(value, tuple) else (value,):
        if isinstance(item, bool | str | tuple):
            help = "" if isinstance(item, tuple) else "a boolean or a string makes an `option`"
            raise fault("wrong-type", "a hyper is a number, `none`, or a tuple of them", node.span, help)
        if item is not None and bounds and item not in bounds:
            raise fault("bad-default", f"the default {item:g} is not in {bounds}", node.span)
    return value


def _option_value(node: syntax.Expression, choices: tuple[Constant, ...] | None = None) -> Constant:
    value = evaluate_constant(node)
    if isinstance(value, float) or (isinstance(value, tuple) and not all(isinstance(item, str) for item in value)):
        message = "an option is a boolean, an integer, a string, a list of strings or `none`"
        raise fault("wrong-type", message, node.span, "other numbers, and tuples of them, make a `hyper`")
    if value is not None and choices and not any(type(value) is type(c) and value == c for c in choices):
        help = suggest(value, (c for c in choices if isinstance(c, str))) if isinstance(value, str) else ""
        raise fault("bad-default", "the default is not among the choices", node.span, help)
    return value


def evaluate_constant(expression: syntax.Expression) -> Constant:
    """Evaluates literals, `inf`, `pi`, arithmetic and tuples, and raises a SpecError for anything else."""
    match expression:
        case syntax.Literal():
            return expression.value
        case syntax.Name() if expression.text in builtins.CONSTANTS:
            return builtins.CONSTANTS[expression.text]
        case syntax.Tuple():
            return tuple(map(evaluate_constant, expression.items))
        case syntax.Unary(operator="-"):
            return -_number(expression.operand)
        case syntax.Unary(operator="+"):
            return _number(expression.operand)
        case syntax.Binary() if expression.operator in _ARITHMETIC:
            return _arithmetic(expression)
    help = "only literals, `inf`, `pi`, arithmetic and tuples may stand here"
    if isinstance(expression, syntax.Name):
        help = suggest(expression.text, (*builtins.CONSTANTS, "true", "false", "none")) or help
    raise fault("not-constant", "this is not a constant", expression.span, help)


def _number(expression: syntax.Expression) -> float:
    value = evaluate_constant(expression)
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise fault("wrong-type", "expected a number", expression.span)
    return value


def _arithmetic(expression: syntax.Binary) -> float:
    left, right = _number(expression.left), _number(expression.right)
    apply = _ARITHMETIC[expression.operator]
    try:
        # Floats go first: they overflow at once where a power of integers would fill the memory.
        estimate = apply(float(left), float(right))
        if not isinstance(estimate, complex) and not math.isnan(estimate):
            result = apply(left, right)
            if math.isfinite(result) or math.isinf(left) or math.isinf(right):
                return result
    except ArithmeticError:
        pass
    raise fault("bad-constant", "this is undefined, or too large for a float", expression.span)
