"""The options that several commands share, and the values that `--set` takes."""

from __future__ import annotations

import ast
import inspect
import re
from typing import Any

import click

from optgen.errors import UsageError

_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf")}
DTYPES = click.Choice(["float32", "bfloat16", "float16", "float64"])


def parse_value(text: str) -> Any:
    """Reads a constant as a spec writes it, or a call of one of `optgen.schedules`. Anything else is a string."""
    try:
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, _NotConstant):
        return text


class _NotConstant(Exception):
    pass


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Constant(bool() | int() | float() | str() | None as constant):
            return constant
        case ast.Name(word):
            return _WORDS.get(word, word)
        case ast.UnaryOp(ast.USub(), operand) if isinstance(number := _value(operand), int | float):
            return -number
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_value, items))
        case ast.Call(ast.Name(name), arguments, keywords):
            return _schedule(name, list(map(_value, arguments)), {str(k.arg): _value(k.value) for k in keywords})
    raise _NotConstant


def _schedule(name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    from optgen import schedules

    known = [each for each in schedules.__all__ if each.islower()]
    if name not in known:
        raise UsageError(f"`{name}` is not a schedule: there are {', '.join(known)}")
    function = getattr(schedules, name)
    signature = inspect.signature(function)
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise UsageError(f"{name}({', '.join(signature.parameters)}): {error}") from None
    return function(*arguments, **keywords)


def parse_shape(text: str) -> tuple[int, ...]:
    lengths = [length for length in re.split(r"[x,\s]+", text.strip("()[] ")) if length]
    if not all(length.isdecimal() and len(length) < 20 for length in lengths):
        raise UsageError(f"a shape is whole numbers, such as 768x3072, not `{text}`")
    return tuple(map(int, lengths))


def parse_settings(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    settings = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals or not name.strip():
            raise UsageError(f"{parameter.opts[0]} takes NAME=VALUE, such as lr=3e-4, not `{text}`")
        parsed = settings[name.strip()] = parse_value(value)
        # As one pattern, `[embed, head.weight]` would match nearly every name, and `embed,head.weight` none.
        if parsed == value and ("," in value or re.fullmatch(r"\s*\[[^\]]*\]\s*", value)):
            raise UsageError(
                f"cannot tell whether `{value}` is a list or one string: quote each string for optgen as well as "
                f"""for the shell, as in {parameter.opts[0]} '{name}=["a.b", "c"]'"""
            )
    return settings


settings_option = click.option(
    "--set",
    "settings",
    metavar="NAME=VALUE",
    multiple=True,
    callback=parse_settings,
    help="A hyper, option, step option or runtime setting, such as amsgrad=true or betas=0.9,0.95. Repeatable.",
)
dtype_option = click.option(
    "--dtype", type=DTYPES, default="float32", show_default=True, help="Of the parameters and gradients."
)
