"""Lowers the statements of a checked spec.

Calls are inlined and loops unrolled. Options, none-ness and guards pick branches; other conditions become selects.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from optgen.ir.labels import Label
from optgen.ir.node import FALSE, Level, Node, Operand, apply, const, fact
from optgen.language import builtins, syntax
from optgen.language.diagnostics import fault
from optgen.language.settings import input_names
from optgen.lowering.blocks import for_each_block
from optgen.lowering.evaluation import Evaluation
from optgen.lowering.expressions import Expressions
from optgen.lowering.placement import fit_to_level, refuse_blocks, refuse_step_conditions
from optgen.lowering.scope import CallFrame, Scope
from optgen.lowering.shapes import bare, broadcast
from optgen.lowering.sizes import LONGEST
from optgen.lowering.states import States
from optgen.lowering.values import Shape, Value, describe, number, truth, whole_number
from optgen.lowering.views import set_view

MAX_ROUNDS = 1000  # of one loop
_EVERY_TENSOR = apply("le", 0, fact("ndim"))  # a condition that always holds, yet is at the tensor level


class Statements:
    """Runs statements in a scope, and collects what they declare, report and skip."""

    def __init__(self, scope: Scope, rule: CallFrame, flagged: frozenset[str]) -> None:
        """`rule` is what `yield` runs. `flagged` is as in `States`."""
        self.scope, self._rule = scope, rule
        self.expressions = Expressions(scope, self.block)
        self.states = States(scope, self.expressions, flagged)
        self.evaluation = Evaluation(scope, self.expressions, self.states, input_names(rule.spec))
        self.skipped = FALSE
        self.reports: dict[str, Node] = {}
        self.labels = {scope.step: Label(0, "step")}
        scope.recorders.append(self)

    def block(self, statements: syntax.Block) -> Value:
        """Runs the statements, and returns what they return."""
        for index, statement in enumerate(statements):
            if isinstance(statement, syntax.Return):
                return self.expressions.value(statement.value)
            if sizes := builtins.block_sizes(statement, self.scope.frame.spec.callees.__contains__):
                return self._blocks(sizes, statements[index + 1 :], statement.span)
            if isinstance(statement, syntax.If):
                returns = any(isinstance(node, syntax.Return) for node in syntax.walk(statement))
                # What follows a conditional return belongs to each side that does not return.
                result = self._if(statement, statements[index + 1 :] if returns else ())
                if returns:
                    return result
            else:
                self._statement(statement)
        return None

    def _if(self, statement: syntax.If, rest: syntax.Block) -> Value:
        return self.expressions.branch(
            statement,
            lambda: self.block(statement.then + rest),
            lambda: self.block(statement.otherwise + rest),
        )

    def _blocks(self, sizes: Sequence[syntax.Expression], rest: syntax.Block, span: syntax.Span) -> Value:
        refuse_blocks(self.scope, "`view`", span)
        height, width = (whole_number(self.expressions.value(x), x.span, "a block's size") for x in sizes)
        if not 0 <= min(height, width) <= max(height, width) <= LONGEST:
            raise fault("bad-view", f"a block's size must be from 1 to {LONGEST:,}, or 0 for a whole side", span)
        return for_each_block(self.scope, height, width, lambda: self.block(rest), self.labels, span)

    def _statement(self, statement: syntax.Statement) -> None:
        scope, expressions = self.scope, self.expressions
        match statement:
            case syntax.Assign():
                self._assign(statement.target, expressions.value(statement.value), statement.value.span)
            case syntax.State():
                operand = self.states.declare(statement)
                self._label(bare(scope.read(operand)), statement.name, statement.initial.span)
            case syntax.For():
                self._for(statement)
            case syntax.Require():
                scope.require(truth(expressions.value(statement.condition)), statement.message, statement.span)
            case syntax.View():
                set_view(scope, expressions, statement)
            case syntax.Evaluate():
                self.evaluation.lower(statement)
            case syntax.Report():
                self._report(statement)
            case syntax.Skip():
                reached = fit_to_level(scope, scope.all_of(scope.conditions), Level.MODEL, "`skip`", statement.span)
                self.skipped = apply("or", self.skipped, reached)
            case syntax.Yield():
                scope.tensor_used = False
                scope.within(self._rule, lambda: self.block(self._rule.body))

    def _report(self, statement: syntax.Report) -> None:
        """Records a report for each tensor, or one for the model if that is its level or it reads no tensor."""
        refuse_step_conditions(self.scope, "a report", statement.span)
        refuse_blocks(self.scope, "a report", statement.span)
        given = self.expressions.number(statement.value)
        level = Level.MODEL if self.scope.promote(given).level.within(Level.MODEL) else Level.TENSOR
        value = fit_to_level(self.scope, given, level, "a report", statement.value.span)
        # The level of what is computed tells the two kinds apart, even where every tensor has the same number.
        kept = value if level in (value.level, Level.MODEL) else apply("select", _EVERY_TENSOR, value, math.nan)
        name = self.scope.frame.prefix + statement.name.text
        if name in self.reports and name != "grad_norm":  # a rule may give its own in place of `max_grad_norm`'s
            message = f"`{name}` is reported twice, by the rule and by `stats=True` or a call that is `as self`"
            raise fault("duplicate", message, statement.name.span, "rename the rule's report")
        self.reports[name] = kept
        self._assign(statement.name, broadcast(value, level), statement.span)

    def _assign(self, target: syntax.Expression, value: Value, span: syntax.Span) -> None:
        scope = self.scope
        if isinstance(target, syntax.Tuple):
            for item, part in zip(target.items, self._unpack(value, len(target.items), span), strict=True):
                self._assign(item, part, span)
            return
        assert isinstance(target, syntax.Name)
        operand = scope.frame.names.get(target.text, {"param": scope.param, "grad": scope.grad}.get(target.text))
        if isinstance(operand, Operand):
            value = scope.current[operand] = fit_to_level(
                scope, number(value, span), operand.level, f"`{target.text}`", span
            )
            (scope.weights if operand == scope.param else scope.gradients).add(value)
        else:
            scope.frame.names[target.text] = value
            value = bare(value) if isinstance(value, Node) else value
        if isinstance(value, Node) and (value.arguments or value.op == "gather" or _is_part_of_hyper(value)):
            self._label(value, target, span)

    def _label(self, value: Node, name: syntax.Name, rest: syntax.Span) -> None:
        """Labels a value with its name and its statement, whose last line `rest` reaches into."""
        if value not in self.labels:
            source = name.span.source
            start = source.text.rfind("\n", 0, name.span.start) + 1
            end = source.text.find("\n", max(rest.end - 1, start))
            text = " ".join(map(str.strip, source.text[start : end if end >= 0 else None].split("\n")))
            line = 1 + source.text.count("\n", 0, start)
            self.labels[value] = Label(len(self.labels), name.text, source.path, line, text)

    def _unpack(self, value: Value, count: int, span: syntax.Span) -> Iterator[Value]:
        if isinstance(value, Shape):
            if self.scope.settle(apply("eq", fact("ndim"), count)) is FALSE:
                raise fault("no-such-axis", f"the tensor does not have {count} axes", span, "test `ndim` first")
            return (fact("extent", axis) for axis in range(count))
        if not isinstance(value, tuple) or len(value) != count:
            raise fault("bad-unpacking", f"expected a tuple of {count}, but this is {describe(value)}", span)
        return iter(value)

    def _for(self, statement: syntax.For) -> None:
        frame = self.scope.frame
        rounds = whole_number(self.expressions.value(statement.count), statement.count.span, "the count of a loop")
        if rounds > MAX_ROUNDS:
            raise fault("too-large", f"a loop can have at most {MAX_ROUNDS:,} rounds", statement.count.span)
        site = frame.site
        for index in range(rounds):
            self.expressions.spend(statement.span)
            frame.site = (*site, -1 - index)
            self._assign(statement.variable, const(index), statement.span)
            self.block(statement.body)
        frame.site = site


def _is_part_of_hyper(value: Node) -> bool:
    return value.op == "hyper" and bool(value.attribute.path)
