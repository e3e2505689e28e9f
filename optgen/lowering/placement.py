"""Checks that a statement may stand where it does: under its conditions, at its level, or inside `view blocks`."""

from __future__ import annotations

from optgen.ir.node import Level, Node
from optgen.language import syntax
from optgen.language.diagnostics import fault
from optgen.lowering.scope import Scope
from optgen.lowering.shapes import bare


def fit_to_level(scope: Scope, value: Node, level: Level, what: str, span: syntax.Span) -> Node:
    """Returns the value to store at this level. Raises if it, or a condition above it, is finer than that."""
    scope.span = span
    for subject, x in (*(("a condition above it", x) for x in scope.conditions), ("this value", value)):
        clash = f"{what} is a {level.lengths} matrix, so {subject} cannot be a {x.level.lengths} one"
        x = scope.promote(x) if level == Level.MODEL else scope.fitted(x, level, clash)
        if not x.level.within(level):
            found = f"a {x.level} matrix" if x.level.has_own_shape else f"per {x.level}"
            message = f"{what} is one value per {level}, but {subject} is {found}"
            raise fault("level-mismatch", message, span, f"reduce it first, as in `mean(x, per={level})`")
    return bare(x)


def refuse_step_conditions(scope: Scope, what: str, span: syntax.Span) -> None:
    if scope.conditions:
        raise fault("not-static", f"{what} can stand under conditions on options, shapes and none-ness only", span)


def refuse_blocks(scope: Scope, what: str, span: syntax.Span) -> None:
    if scope.blocks:
        raise fault("bad-view", f"{what} cannot stand under `view blocks`", span)
