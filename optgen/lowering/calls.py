"""Inlines a call of a def or of an optimizer, whose arguments are already values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from optgen.errors import Error
from optgen.ir.change import difference
from optgen.ir.node import Level, Node, Operand, apply, in_order
from optgen.ir.ops import Type
from optgen.language import syntax
from optgen.language.builtins import LAYOUT_OPTIONS
from optgen.language.diagnostics import SpecError, fault
from optgen.language.settings import check_value
from optgen.language.spec import Rule, Setting
from optgen.lowering.scope import EVALUATE, CallFrame, Scope
from optgen.lowering.shapes import bare, broadcast
from optgen.lowering.values import Value, from_constant, number

_MOST_SUMS = 8  # of a rule's intermediate weights that are remembered; each costs a walk through the rule

Run = Callable[[syntax.Block], Value]


def inline(scope: Scope, call: syntax.Call, callee: CallFrame, run: Run) -> Value:
    """Runs the callee's body. Its `view` ends with it, and a fault in a bundled file is reported at the user's call."""
    view, tensor_used, scope.tensor_used = scope.view, scope.tensor_used, False
    requirements, origins = len(scope.requirements), len(scope.origins)

    def blamed(span: syntax.Span) -> syntax.Span:
        is_hidden = span.source.is_bundled and span.call is None and not call.span.source.is_bundled
        return replace(span, call=call.span) if is_hidden else span

    try:
        result = scope.within(callee, lambda: run(callee.body))
    except SpecError as error:
        raise SpecError(*(replace(each, span=blamed(each.span)) for each in error.diagnostics)) from None
    scope.requirements[requirements:] = [replace(x, span=blamed(x.span)) for x in scope.requirements[requirements:]]
    scope.origins.update({node: blamed(span) for node, span in list(scope.origins.items())[origins:]})
    scope.view, scope.tensor_used = view, tensor_used or scope.tensor_used
    return result


def call_rule(
    scope: Scope, call: syntax.Call, rule: Rule, callee: CallFrame, gradient: Node, given: Mapping[str, Value], run: Run
) -> Node:
    """Returns the change that the rule would make to the weights. Its state moves on; `param` and `grad` stay."""
    for keyword in call.keywords:
        _check_constant(rule.settings[keyword.name.text], given[keyword.name.text], keyword.value.span)
    inherited = scope.frame.spec.wrapped.get(call, {})
    passed = layout_options(scope.frame) | {name: scope.frame.settings[outer] for name, outer in inherited.items()}
    defaults = {name: from_constant(setting.default) for name, setting in rule.settings.items()}
    callee.settings = defaults | {name: passed[name] for name in defaults if name in passed} | dict(given)

    outer: dict[Operand, Node] = {operand: bare(scope.read(operand)) for operand in (scope.param, scope.grad)}
    if EVALUATE in scope.current:  # the caller's, or that of an earlier call, holds
        outer[EVALUATE] = scope.current[EVALUATE]
    clash = f"a gradient has the tensor's shape, so it cannot be a {gradient.level.lengths} matrix"
    scope.current[scope.grad] = bare(scope.fitted(gradient, Level.ELEMENT, clash))
    scope.gradients.add(scope.current[scope.grad])
    inline(scope, call, callee, run)
    old, new = outer[scope.param], bare(scope.read(scope.param))
    scope.current.update(outer)

    # Adding a change back gives the rule's own weights, so what a caller only passes on is rounded as in the rule.
    steps = [node for node in in_order([new], stop=lambda node: node is old) if node in scope.weights]
    for weights in (*steps[-_MOST_SUMS:], new):
        change = difference(weights, old)
        scope.sums |= dict.fromkeys((apply("add", old, change), apply("add", change, old)), weights)
    return broadcast(change, Level.ELEMENT)


def layout_options(frame: CallFrame) -> dict[str, Value]:
    return {name: frame.settings[name] for name in LAYOUT_OPTIONS if name in frame.settings}


def _check_constant(setting: Setting, value: Value, span: syntax.Span) -> None:
    """Checks the constants that a call gives for a setting against its declaration, as a user's values are."""

    def plain(item: Value) -> object:
        if isinstance(item, tuple):
            return tuple(map(plain, item))
        if item is None or isinstance(item, str):
            return item
        node = bare(item if isinstance(item, Node) else number(item, span))
        if node.op != "const":
            return float  # it stands in as a schedule, which is not checked
        is_whole = setting.kind == "option" and node.type is Type.REAL and node.attribute.is_integer()
        return int(node.attribute) if is_whole else node.attribute

    given = plain(value)
    if setting.kind == "input" or (setting.kind == "option" and given is float):
        return
    try:
        check_value(setting, given)
    except Error as error:
        raise fault("bad-setting", str(error).replace(repr(float), "a number"), span) from None
