"""Lowers `state` lines. A state with a computed first value also gets a flag, which says whether it has got it."""

from __future__ import annotations

import math
from dataclasses import replace

from optgen.ir.codecs import SCALE_SUFFIX
from optgen.ir.node import Level, Node, Operand, apply, const, load
from optgen.ir.program import FLAG_SUFFIX
from optgen.language import syntax
from optgen.language.diagnostics import fault
from optgen.lowering.expressions import Expressions, level_named
from optgen.lowering.placement import fit_to_level
from optgen.lowering.scope import CallFrame, Scope
from optgen.lowering.values import truth


class States:
    """The states that one variant has declared so far."""

    def __init__(self, scope: Scope, expressions: Expressions, flagged: frozenset[str]) -> None:
        """The `flagged` states get a flag even if their first value is a constant."""
        self.scope, self.expressions, self._flagged = scope, expressions, flagged
        self.operands: dict[str, Operand] = {}  # the states and their flags, by the names that they are saved under
        self.starts: dict[Operand, Node] = {}  # as in `Lowered`
        self._claims: dict[str, tuple[str, syntax.Span, CallFrame]] = {}  # by each name that a state may be saved under
        scope.recorders.append(self)

    def declare(self, statement: syntax.State) -> Operand:
        """Binds the state's name to its operand, and returns that."""
        scope = self.scope
        if not all(map(scope.is_static, scope.conditions)):
            message = "a state can stand under conditions on options, hypers and shapes only"
            raise fault("not-static", message, statement.span, "declare it, or call what keeps it, above the condition")
        name = scope.frame.prefix + statement.name.text
        self._claim(name, statement.span)
        initial = self.expressions.number(statement.initial)
        has_own_shape = initial.level.has_own_shape and scope.language > 1
        level = level_named(statement.level, initial.level if has_own_shape else Level.ELEMENT)
        initial = fit_to_level(scope, initial, level, f"`{name}`", statement.initial.span)
        operand = Operand("state", name, level, "float64" if level.within(Level.TENSOR) else scope.dtype)
        if initial.op == "const" and not math.isnan(initial.attribute) and name not in self._flagged:
            operand, start = replace(operand, fill=initial.attribute), None
        else:
            flag = Operand("flag", name + FLAG_SUFFIX, level.reduced(Level.TENSOR), "float64", of=name)
            start = scope.current[operand] = apply("select", truth(load(flag)), load(operand), initial)
            scope.origins[start] = statement.span
            scope.current[flag] = const(1)
            self.operands[flag.name] = flag
        stored = scope.blocks.operand(operand) if scope.blocks else operand
        if start is not None:
            self.starts[stored] = scope.blocks.node(start) if scope.blocks else start
        if self.operands.setdefault(name, stored) != stored:
            message = f"the state `{name}` is declared twice, differently, and both can be reached"
            raise fault("duplicate-state", message, statement.span, "give each its own name")
        scope.frame.names[statement.name.text] = operand
        scope.origins[load(stored)] = statement.span
        return operand

    def _claim(self, name: str, span: syntax.Span) -> None:
        """Keeps two states from sharing an array. One body may declare the same state in several branches."""
        if name.startswith("param."):
            message = f"`{name}` is a name for the weights' own state"
            raise fault("duplicate-state", message, span, "rename the function")
        for saved in (name, name + FLAG_SUFFIX, name + SCALE_SUFFIX):
            other, first, frame = self._claims.setdefault(saved, (name, span, self.scope.frame))
            if other != name:
                message = f"the states `{other}` and `{name}` would both be saved as `{saved}`"
                raise fault("duplicate-state", message, span, "rename one of them")
            if frame.spec is not self.scope.frame.spec:
                raise fault("duplicate-state", f"a step option has a state `{name}` too", first, "choose another name")
            if frame.site != self.scope.frame.site:
                message = f"another state is saved as `{name}` too"
                raise fault("duplicate-state", message, span, "give a call that is `as self` a name of its own")
