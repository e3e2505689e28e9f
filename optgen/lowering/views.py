"""Lowers `view SHAPE`, which sets the shape in which the rest of a body sees the tensor."""

from __future__ import annotations

import functools

from optgen.ir.node import Node, apply, const, fact
from optgen.language import syntax
from optgen.language.diagnostics import fault
from optgen.lowering.expressions import Expressions
from optgen.lowering.placement import refuse_blocks, refuse_step_conditions
from optgen.lowering.scope import Scope
from optgen.lowering.shapes import bare
from optgen.lowering.values import number


def set_view(scope: Scope, expressions: Expressions, statement: syntax.View) -> None:
    span = statement.shape.span
    refuse_step_conditions(scope, "`view`", statement.span)
    refuse_blocks(scope, "`view`", statement.span)
    if scope.tensor_used:
        raise fault("late-view", "`view` must come once, before any use of the tensor", statement.span)
    value = expressions.value(statement.shape)
    lengths = [bare(number(length, span)) for length in (value if isinstance(value, tuple) else (value,))]
    if any(scope.reads(length) - {"shape"} for length in lengths) or lengths.count(const(-1)) > 1:
        raise fault("bad-view", "a view's lengths come from the shape and options, with at most one -1", span)

    def product(factors: list[Node]) -> Node:
        return functools.reduce(lambda a, b: apply("mul", a, b), factors, const(1))

    rest = apply("div", fact("numel"), apply("max", product([x for x in lengths if x is not const(-1)]), 1))
    lengths = [rest if length is const(-1) else length for length in lengths]
    whole = [apply("eq", length, apply("abs", apply("floor", length))) for length in lengths]
    fits = scope.all_of([*whole, apply("eq", product(lengths), fact("numel"))])
    scope.require(fits, "the tensor's elements do not fill this view", span)
    scope.view = tuple(lengths)
