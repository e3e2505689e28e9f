"""The values that lowering computes with, and the rule that promotes settings to the model level."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from optgen.ir.node import FALSE, TRUE, Level, Node, const, in_order, join, load, load_hyper, rewrite
from optgen.ir.ops import Type
from optgen.ir.program import MODEL_STEP, STEP
from optgen.language.diagnostics import fault
from optgen.language.settings import all_settings
from optgen.language.spec import Constant, Spec
from optgen.language.syntax import Span
from optgen.lowering.shapes import apply, bare


@dataclass(frozen=True)
class Shape:
    """The value of `shape`, whose length is known only tensor by tensor."""


@dataclass(frozen=True)
class Unusable:
    """Stands for a value that cannot be computed. Reading it is an error, and most are never read."""

    reason: str


Value = Node | str | tuple["Value", ...] | Shape | Unusable | None


def from_constant(value: Constant) -> Value:
    if isinstance(value, bool):
        return TRUE if value else FALSE
    if isinstance(value, int | float):
        return const(value)
    return tuple(map(from_constant, value)) if isinstance(value, tuple) else value


def nonnegative_hypers(spec: Spec) -> frozenset[str]:
    """Returns the names of the hypers whose declared ranges hold no negative number."""
    hypers = all_settings(spec, "hyper").values()
    return frozenset(hyper.name for hyper in hypers if hyper.bounds and hyper.bounds.lower >= 0)


def describe(value: Value) -> str:
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    return {Node: "a number", str: "a string", Shape: "the shape"}.get(type(value), "none")


def number(value: Value, span: Span) -> Node:
    if not isinstance(value, Node):
        help = "test it with `is none` first, or give it a value" if value is None else ""
        raise fault("not-a-number", f"expected a number, but this is {describe(value)}", span, help)
    return apply("number", value) if value.type is Type.BOOL else value


def truth(value: Value) -> Node:
    if isinstance(value, Node):
        return value if value.type is Type.BOOL else apply("ne", value, 0)
    return TRUE if value else FALSE


def whole_number(value: Value, span: Span, what: str) -> int:
    node = bare(number(value, span))
    if node.op != "const" or not node.attribute.is_integer():
        raise fault("not-an-integer", f"{what} must be a whole number that is a constant or an option", span)
    return int(node.attribute)


class Builder:
    """Builds nodes, and tracks what each one reads."""

    def __init__(self) -> None:
        self._reads: dict[Node, frozenset[str]] = {}

    def reads(self, root: Node) -> frozenset[str]:
        """Returns which of "hyper", "step", "shape" and "data" the value depends on."""
        for node in in_order([root], stop=self._reads.__contains__):
            if node not in self._reads:
                self._reads[node] = _own_reads(node).union(*map(self._reads.__getitem__, node.arguments))
        return self._reads[root]

    def is_static(self, node: Node) -> bool:
        """Says whether the host can work the value out, from settings and the tensor's shape."""
        return self.reads(node) <= {"hyper", "shape"}

    def promote(self, node: Node) -> Node:
        """Moves a value that is made of hypers and `step` alone to the model level, and leaves any other as it is."""
        if node.level == Level.TENSOR and self.reads(node) <= {"hyper", "step"}:
            return rewrite([node], _promote_leaf)[node]
        return node

    def apply(self, op: str, *operands: Node | float) -> Node:
        """Works like `shapes.apply`, but settings that meet a model-level value stay at the model level with it."""
        if any(isinstance(x, Node) and x.level == Level.MODEL for x in operands):
            promoted = [self.promote(x) if isinstance(x, Node) else x for x in operands]
            if join(x.level for x in promoted if isinstance(x, Node)) == Level.MODEL:
                return apply(op, *promoted)
        return apply(op, *operands)

    def all_of(self, conditions: list[Node]) -> Node:
        return functools.reduce(lambda a, b: self.apply("and", a, b), conditions, TRUE)

    def select(self, condition: Node, then: Value, otherwise: Value) -> Value:
        if isinstance(then, Node) and isinstance(otherwise, Node):
            if then is otherwise:
                return then
            if then.type is otherwise.type is Type.BOOL:
                return self._select_truth(condition, then, otherwise)
            sides = (apply("number", side) if side.type is Type.BOOL else side for side in (then, otherwise))
            return self.apply("select", condition, *sides)
        if isinstance(then, tuple) and isinstance(otherwise, tuple) and len(then) == len(otherwise):
            return tuple(self.select(condition, a, b) for a, b in zip(then, otherwise, strict=True))
        if then == otherwise or isinstance(then, Unusable):
            return then
        if isinstance(otherwise, Unusable):
            return otherwise
        return Unusable(f"it is {describe(then)} or {describe(otherwise)}, by a condition not known until the step")

    def _select_truth(self, condition: Node, then: Node, otherwise: Node) -> Node:
        if otherwise is FALSE or otherwise is condition:
            return self.apply("and", condition, then)
        if then is TRUE or then is condition:
            return self.apply("or", condition, otherwise)
        return self.apply("or", self.all_of([condition, then]), self.all_of([apply("not", condition), otherwise]))


def _own_reads(node: Node) -> frozenset[str]:
    if node.op == "const" or (node.arguments and node.attribute is None):
        return frozenset()
    if node.op == "hyper" and node.level == Level.TENSOR:
        return frozenset(["hyper"])
    if node is load(STEP):
        return frozenset(["step"])
    return frozenset(["shape" if node.op in ("fact", "named") else "data"])


def _promote_leaf(node: Node) -> Node:
    if node.op == "hyper":
        return load_hyper(node.attribute, Level.MODEL)
    return load(MODEL_STEP) if node is load(STEP) else node
