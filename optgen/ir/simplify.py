"""Applies algebraic rewrites. Constants are already folded, subexpressions merged and dead code unreachable.

Results keep their NaNs, infinities and signed zeros; only roundings may differ.
"""

import functools
import math

from optgen.ir.node import Level, Node, apply, const, make
from optgen.ir.ops import IDENTITIES, REDUCTIONS
from optgen.ir.program import Program
from optgen.ir.shapes import elements_per_value


@functools.lru_cache(maxsize=512)
def simplify(program: Program) -> Program:
    def rule(node: Node) -> Node:
        if node.op == "rounded" and not program.rounds_factors:
            return node.arguments[0]
        return _narrow_reduction(node, program) if node.op in REDUCTIONS else _arithmetic(node)

    return program.rewritten(rule)


def _arithmetic(node: Node) -> Node:
    if node.op == "neg" and node.arguments[0].op == "neg":
        return node.arguments[0].arguments[0]
    if node.op == "mul" and node.arguments[0] is const(1):
        return node.arguments[1]
    if len(node.arguments) != 2 or node.arguments[1].op != "const":
        return node
    x, constant = node.arguments[0], node.arguments[1].attribute
    if (node.op in ("mul", "div", "pow") and constant == 1) or (node.op == "sub" and node.arguments[1] is const(0)):
        return x
    if node.op == "div" and math.frexp(constant)[0] == 0.5 and 2.0**-64 < constant < 2.0**64:
        return apply("mul", x, 1 / constant)
    if node.op == "pow" and constant in (-1, 2, 3, 4):
        square = apply("mul", x, x)
        powers = {-1: apply("div", 1, x), 2: square, 3: apply("mul", square, x), 4: apply("mul", square, square)}
        return powers[constant]
    return node


def _narrow_reduction(node: Node, program: Program) -> Node:
    """Reduces a value along only the axes that it varies on: each other axis just repeats it."""
    (value,) = node.arguments
    source = value.level | Level.TENSOR
    if source == node.attribute:
        return _reduction(node.op, value, source, node.level)
    target = source.reduced(node.level)
    if source != target:
        reduced = _reduction(node.op, value, source, target)
    else:
        reduced = apply("mul", value, value) if node.op == "sum_squares" else value
    repeats = elements_per_value(program.view, node.attribute, node.level | source)
    if REDUCTIONS[node.op] == "add":
        reduced = _arithmetic(apply("mul", reduced, repeats))
    return apply("select", apply("lt", 0, repeats), reduced, IDENTITIES[REDUCTIONS[node.op]])


def _reduction(op: str, value: Node, source: Level, target: Level) -> Node:
    """Makes a reduction. An element pass cannot reduce each matrix, so that goes through the matrix's rows."""
    if (source, target) == (Level.ELEMENT, Level.MATRIX):
        return make(op.removesuffix("_squares"), (make(op, (value,), source, Level.ROW),), Level.ROW, target)
    return make(op, (value,), source, target)
