"""Lowers the expressions of a checked spec, and raises the errors that depend on settings or on kinds of values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from optgen.ir.node import COLUMNS, FALSE, LEVELS, ROWS, TRUE, Level, Node, Operand, const, fact
from optgen.ir.ops import ARITHMETIC_SYMBOLS
from optgen.ir.shapes import whole_length
from optgen.language import builtins, syntax
from optgen.language.diagnostics import fault
from optgen.language.spec import Rule, Spec, keeps_own_names
from optgen.lowering.calls import call_rule, inline, layout_options
from optgen.lowering.functions import call_builtin
from optgen.lowering.matrices import matmul
from optgen.lowering.scope import CallFrame, Scope, Side
from optgen.lowering.shapes import apply, bare, broadcast
from optgen.lowering.values import Shape, Unusable, Value, describe, from_constant, number, truth, whole_number

MAX_EXPRESSIONS = 50_000  # after inlining and unrolling

_ARITHMETIC = {symbol: op for op, symbol in ARITHMETIC_SYMBOLS.items()}
_ORDERING = {"<": "lt", "<=": "le", ">": "lt", ">=": "le"}


def level_named(name: syntax.Name | None, default: Level) -> Level:
    return default if name is None else LEVELS[name.text]


@functools.lru_cache(maxsize=4096)
def declares_state(spec: Spec, tree: syntax.Syntax) -> bool:
    return any(
        isinstance(node, syntax.State)
        or (isinstance(node, syntax.Call) and node in spec.callees and declares_state(spec, spec.callees[node]))
        for node in syntax.walk(tree)
    )


@functools.lru_cache(maxsize=4096)
def _assigned_names(tree: syntax.Syntax) -> frozenset[str]:
    targets = tuple(node.target for node in syntax.walk(tree) if isinstance(node, syntax.Assign))
    return frozenset(syntax.names_in(targets))


@functools.lru_cache(maxsize=4096)
def _call_numbers(body: syntax.Block) -> dict[syntax.Call, tuple[int, int]]:
    """Returns each call's place among all of the body's calls, and among the unnamed calls of its function."""
    numbers: dict[syntax.Call, tuple[int, int]] = {}
    counts: dict[str, int] = {}
    for node in syntax.walk(body):
        if isinstance(node, syntax.Call):
            counts[node.function.text] = counts.get(node.function.text, 0) + (node.alias is None)
            numbers[node] = (len(numbers), counts[node.function.text])
    return numbers


def _nested(value: Value) -> Iterator[Value]:
    pending = [value]
    while pending:
        item = pending.pop()
        pending += item if isinstance(item, tuple) else ()
        yield item


def _tells_axes_apart(value: Node) -> bool:
    return not (value.level == Level.ELEMENT or value.level.within(Level.TENSOR))


class Expressions:
    def __init__(self, scope: Scope, run_block: Callable[[syntax.Block], Value]) -> None:
        self.scope = scope
        self._run_block = run_block
        self._spent = 0

    def spend(self, span: syntax.Span) -> None:
        self._spent += 1
        if self._spent > MAX_EXPRESSIONS:
            message = f"the rule has more than {MAX_EXPRESSIONS:,} operations once calls and loops are written out"
            raise fault("too-large", message, span)

    def number(self, tree: syntax.Expression) -> Node:
        return number(self.value(tree), tree.span)

    def branch(self, tree: syntax.If | syntax.Conditional, then: Side, otherwise: Side) -> Value:
        """Lowers an `if`.

        The host settles a condition that guards a state, since that exists or not for a whole step.
        """
        condition, has_state = truth(self.value(tree.condition)), declares_state(self.scope.frame.spec, tree)
        return self.scope.branch(condition, then, otherwise, _assigned_names(tree), ask_host=has_state)

    def value(self, tree: syntax.Expression) -> Value:
        self.spend(tree.span)
        outer, self.scope.span = self.scope.span, tree.span
        value = self._value(tree)
        if isinstance(value, Node) and _tells_axes_apart(value):
            self.scope.use_matrices()
        self.scope.span = outer
        if isinstance(value, Unusable):
            raise fault("unusable-value", f"this value cannot be used: {value.reason}", tree.span)
        return value

    def _value(self, tree: syntax.Expression) -> Value:
        match tree:
            case syntax.Literal():
                return from_constant(tree.value)
            case syntax.Name():
                return self._name(tree.text)
            case syntax.Tuple():
                items = tuple(map(self.value, tree.items))
                for _ in _nested(items):  # a tuple of tuples can double with every round of a loop
                    self.spend(tree.span)
                return items
            case syntax.Index():
                return self._index(tree)
            case syntax.Unary(operator="not"):
                return apply("not", truth(self.value(tree.operand)))
            case syntax.Unary():
                return apply("neg", self.number(tree.operand)) if tree.operator == "-" else self.number(tree.operand)
            case syntax.Binary(operator="and" | "or"):
                return self._logical(tree)
            case syntax.Binary():
                return self._binary(tree)
            case syntax.IsNone():
                return TRUE if self.value(tree.operand) is None else FALSE
            case syntax.Conditional():
                return self.branch(tree, lambda: self.value(tree.then), lambda: self.value(tree.otherwise))
            case syntax.Call():
                return self._call(tree)

    def _name(self, name: str) -> Value:
        scope = self.scope
        if name in scope.frame.names:
            value = scope.frame.names[name]
            return scope.read(value) if isinstance(value, Operand) else scope.relied_on(value)
        if name in scope.frame.settings:
            return scope.frame.settings[name]
        if name in builtins.CONSTANTS:
            return const(builtins.CONSTANTS[name])
        values: dict[str, Callable[[], Value]] = {
            "param": lambda: scope.read(scope.param),
            "grad": lambda: scope.read(scope.grad),
            "step": lambda: scope.step,
            "shape": lambda: Shape() if scope.view is None else scope.view,
            "ndim": lambda: fact("ndim") if scope.view is None else const(len(scope.view)),
            "numel": lambda: fact("numel"),
            "rows": lambda: whole_length(scope.view, ROWS),
            "columns": lambda: whole_length(scope.view, COLUMNS),
            "machine_eps": lambda: const(float(np.finfo(scope.dtype).eps)),
        }
        return values[name]()

    def _index(self, tree: syntax.Index) -> Value:
        value = self.value(tree.value)
        index = whole_number(self.value(tree.index), tree.index.span, "an index")
        if isinstance(value, Shape):
            if not self.scope.has_axis(index):
                raise fault("no-such-axis", f"the tensor has no axis {index}", tree.span, "test `ndim` first")
            return fact("extent", index)
        if not isinstance(value, tuple):
            raise fault("not-a-tuple", f"only a tuple can be indexed, and this is {describe(value)}", tree.value.span)
        if not -len(value) <= index < len(value):
            raise fault("bad-index", f"{describe(value)} has no item {index}", tree.index.span)
        return value[index]

    def _logical(self, tree: syntax.Binary) -> Value:
        left = self.value(tree.left)
        holds = self.scope.settle(truth(left))
        if left is truth(left):
            left = holds
        sides = (lambda: self.value(tree.right), lambda: left)
        return self.scope.branch(holds, *(sides if tree.operator == "and" else sides[::-1]))

    def _binary(self, tree: syntax.Binary) -> Node:
        if tree.operator in ("==", "!="):
            equal = self._equal(self.value(tree.left), self.value(tree.right), tree)
            return equal if tree.operator == "==" else apply("not", equal)
        left, right = self.number(tree.left), self.number(tree.right)
        if tree.operator == "@":
            return matmul(self.scope, left, right)
        if tree.operator in _ARITHMETIC:
            result = self.scope.apply(_ARITHMETIC[tree.operator], left, right)
            return broadcast(self.scope.sums.get(bare(result), result), result.level)
        return self.scope.apply(_ORDERING[tree.operator], *((left, right) if "<" in tree.operator else (right, left)))

    def _equal(self, left: Value, right: Value, tree: syntax.Binary) -> Node:
        if isinstance(left, Shape) or isinstance(right, Shape):
            raise fault("not-a-number", "`shape` cannot be compared whole", tree.span, "compare `ndim` and `shape[i]`")
        if isinstance(left, Node) and isinstance(right, Node):
            return self.scope.apply("eq", number(left, tree.span), number(right, tree.span))
        if isinstance(left, tuple) and isinstance(right, tuple) and len(left) == len(right):
            return self.scope.all_of([self._equal(a, b, tree) for a, b in zip(left, right, strict=True)])
        return TRUE if left == right else FALSE

    def _call(self, tree: syntax.Call) -> Value:
        frame = self.scope.frame
        place, ordinal = _call_numbers(frame.body)[tree]
        site = (*frame.site, place)
        function = frame.spec.callees.get(tree)
        name = tree.function.text
        keywords = {keyword.name.text: keyword.value for keyword in tree.keywords}
        if function is None:
            per = keywords.pop("per", None)
            assert per is None or isinstance(per, syntax.Name)
            trees = [*tree.arguments, *map(keywords.get, builtins.FUNCTIONS[name][len(tree.arguments) :])]
            arguments = [(self.value(x), x.span) if x else (None, tree.span) for x in trees]
            return call_builtin(self.scope, name, arguments, level_named(per, Level.TENSOR), site)

        saved_as = tree.alias.text if tree.alias else name if ordinal == 1 else f"{name}.{ordinal}"
        prefix = frame.prefix if keeps_own_names(tree, function) else f"{frame.prefix}{saved_as}."
        callee = CallFrame(frame.spec, function.body, layout_options(frame), prefix=prefix, site=site)
        if isinstance(function, Rule):
            gradient = self.number(tree.arguments[0])
            settings = {key: self.value(argument) for key, argument in keywords.items()}
            return call_rule(self.scope, tree, function, callee, gradient, settings, self._run_block)

        given = dict(zip((p.name.text for p in function.parameters), tree.arguments, strict=False)) | keywords
        names: dict[str, Value | Operand] = {key: self.value(argument) for key, argument in given.items()}
        for parameter in function.parameters:
            if parameter.name.text not in given and parameter.default is not None:
                names[parameter.name.text] = self.scope.within(callee, functools.partial(self.value, parameter.default))
        callee.names = names
        return inline(self.scope, tree, callee, self._run_block)
