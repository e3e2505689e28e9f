"""Lowers the built-in functions to the IR's operations."""

import functools
import re
from collections.abc import Sequence

from optgen.ir import noise
from optgen.ir.change import split_decay, without_divisors
from optgen.ir.node import FALSE, Level, Node, find, make
from optgen.ir.ops import Type
from optgen.language import builtins
from optgen.language.diagnostics import fault
from optgen.language.syntax import Span
from optgen.lowering.matrices import MATRIX_FUNCTIONS, Argument, rounded, transpose
from optgen.lowering.reductions import reduce
from optgen.lowering.scope import Scope
from optgen.lowering.shapes import apply, bare, broadcast
from optgen.lowering.sizes import shaped
from optgen.lowering.values import Value, describe, nonnegative_hypers, number


def call_builtin(scope: Scope, name: str, arguments: Sequence[Argument], per: Level, site: tuple[int, ...]) -> Value:
    if name == "named":
        return _named(scope, *arguments[0])
    if name in ("normal", "uniform"):
        return _noise(scope, name, arguments, ".".join(map(str, site)))
    if name in MATRIX_FUNCTIONS:
        return MATRIX_FUNCTIONS[name](scope, *arguments)
    if name == "clip":
        x = number(*arguments[0])
        for op, (limit, span) in zip(("max", "min"), arguments[1:], strict=True):
            x = x if limit is None else scope.apply(op, x, number(limit, span))
        return x
    x, *others = (number(*argument) for argument in arguments)
    if name in builtins.REDUCTIONS:
        return reduce(scope, name, x, arguments[0][1], per, site)
    if name in builtins.VARIADIC:
        return functools.reduce(lambda a, b: scope.apply(name, a, b), others, x)
    if name == "transpose":
        return transpose(scope, x)
    if name == "rounded":
        return rounded(scope, x)
    if name == "same_sign":
        return _same_sign(scope, x, *others)
    if name == "split_decay":
        return tuple(broadcast(part, x.level) for part in split_decay(bare(x), scope.weights, scope.gradients))
    if name == "rsqrt":
        return apply("div", 1, apply("sqrt", x))
    if name == "sigmoid":
        return apply("div", 1, apply("add", 1, apply("exp", apply("neg", x))))
    if name == "lerp":
        return _lerp(scope, x, *others)
    return scope.apply(name, x, *others)


def _noise(scope: Scope, name: str, sizes: Sequence[Argument], stream: str) -> Node:
    given = sum(size is not None for size, _ in sizes)
    if given == 1:
        raise fault("arity", f"`{name}` takes both sizes or neither", scope.span, f"the form is `{name}(m, n)`")
    scope.tensor_used = True
    level = shaped(scope, *sizes) if given else Level.ELEMENT
    value = (noise.normal if name == "normal" else noise.uniform)(stream, level)
    scope.origins.update(dict.fromkeys(find([value], ["place"]), scope.span))
    return value


def _same_sign(scope: Scope, *values: Node) -> Node:
    """Leaves out the divisors that cannot change a sign, so that a mask of Adam's update does not read its variance."""
    nonnegative = nonnegative_hypers(scope.frame.spec)
    a, b = (broadcast(without_divisors(bare(x), nonnegative), x.level) for x in values)
    return apply("lt", 0, scope.apply("mul", a, apply("sign", b)))


def _lerp(scope: Scope, start: Node, end: Node, weight: Node) -> Node:
    # Measured from the nearer end, so that a weight of 1 gives `end` however large `start` is.
    near_start = apply("lt", weight, 0.5)
    distance = apply("select", near_start, weight, apply("sub", weight, 1))
    change = scope.apply("mul", distance, scope.apply("sub", end, start))
    return scope.apply("add", scope.apply("select", near_start, start, end), change)


def _named(scope: Scope, value: Value, span: Span) -> Node:
    patterns = value if isinstance(value, tuple) else () if value is None else (value,)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise fault("bad-pattern", f"`named` takes strings, but was given {describe(pattern)}", span)
        try:
            re.compile(pattern)
        except re.error as error:
            raise fault("bad-pattern", f"{pattern!r} is not a regular expression: {error}", span) from None
    return scope.settle(make("named", (), patterns, Level.TENSOR, Type.BOOL)) if patterns else FALSE
