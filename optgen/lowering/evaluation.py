"""Lowers `evaluate`, which gives the weights that `opt.eval()` swaps in, to a program of its own."""

from __future__ import annotations

from dataclasses import replace

from optgen.ir.node import TRUE, Level, Node, Operand, apply, find, load
from optgen.ir.program import FLAG_SUFFIX, STEP, Program
from optgen.language import syntax
from optgen.language.diagnostics import fault
from optgen.lowering.expressions import Expressions
from optgen.lowering.placement import fit_to_level, refuse_blocks
from optgen.lowering.scope import EVALUATE, Provisional, Scope
from optgen.lowering.states import States
from optgen.lowering.values import Unusable, Value, truth


class Evaluation:
    def __init__(self, scope: Scope, expressions: Expressions, states: States, inputs: frozenset[str]) -> None:
        """`inputs` names the rule's inputs, which are given only during a step."""
        self.scope, self.expressions, self.states, self._inputs = scope, expressions, states, inputs
        self._gathers: list[Node] = []  # the reductions over the model that `evaluate` lines have made
        scope.recorders.append(self)

    def lower(self, statement: syntax.Evaluate) -> None:
        """Lowers the expression as of between steps: states and `param` are what was stored, and `grad` is gone."""
        scope = self.scope
        refuse_blocks(scope, "`evaluate`", statement.span)
        if not all(map(scope.is_static, scope.conditions)):
            message = "`evaluate` can stand under conditions on settings and shapes only"
            raise fault("not-static", message, statement.span)
        gone = Unusable("`evaluate` runs between steps, so it reads only `param`, states, settings and shapes")

        def between_steps(value: Value | Operand) -> Value | Operand:
            if isinstance(value, tuple):
                return value if all(between_steps(item) is item for item in value) else gone
            is_gone = isinstance(value, Provisional) or (isinstance(value, Node) and not scope.is_static(value))
            return gone if is_gone else value

        inputs = dict.fromkeys(self._inputs & scope.frame.settings.keys(), gone)
        values = {**scope.frame.settings, **inputs, **scope.frame.names}
        frame = replace(scope.frame, names={name: between_steps(value) for name, value in values.items()})
        current, step, states = scope.current, scope.step, len(self.states.operands)
        scope.current, scope.step, gathers = {}, load(STEP), len(scope.contributions)
        value = scope.within(frame, lambda: self.expressions.number(statement.value))
        value = fit_to_level(scope, value, Level.ELEMENT, "`evaluate`", statement.value.span)
        shares = list(scope.contributions.values())[gathers:]
        if load(scope.grad) in find([value, *shares], ["load"]) or len(self.states.operands) > states:
            raise fault("unusable-value", gone.reason, statement.value.span)
        self._gathers += list(scope.contributions)[gathers:]
        scope.current, scope.step = current | {EVALUATE: value}, step

    def program_beside(self, program: Program) -> Program | None:
        """Returns the program that stores the weights to evaluate with in `param`, or None if the rule has none."""
        if EVALUATE not in self.scope.current:
            return None
        param, value = load(self.scope.param), self.scope.current[EVALUATE]
        shares = [program.contributions[gather] for gather in self._gathers]
        states = (node.attribute for node in find([value, *shares], ["load"]) if node.attribute.role == "state")
        # A state has a value of its own once its flag is set, or without a flag once a step has applied.
        flags = dict.fromkeys(self.states.operands.get(s.name + FLAG_SUFFIX, STEP) for s in states if s != EVALUATE)
        is_ready = self.scope.all_of([truth(load(flag)) for flag in flags])
        evaluation = replace(
            program,
            stores={self.scope.param: apply("select", is_ready, value, param)},
            applied=TRUE,
            reports={},
            contributions={gather: program.contributions[gather] for gather in self._gathers},
        )
        return evaluation.substituted({load(EVALUATE): param})
