"""Specializes element values for the usual case, in which every `seldom` is 0.

A kernel runs that shorter form first, and the whole one only for elements where it finds the guess wrong.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from optgen.ir.node import Node, apply, const, rewrite
from optgen.ir.ops import Type

_ZERO = const(0, Type.BITS)


class Guess(NamedTuple):
    values: dict[Node, Node]  # each node's shorter form
    doubt: Node  # 0 for a block where the guess is right


def guess(roots: Iterable[Node], leaves: Iterable[Node]) -> Guess | None:
    """Returns the shorter form of the roots, or None if they have no `seldom`. The leaves are left alone."""
    doubts: list[Node] = []

    def rule(node: Node) -> Node:
        if node.op == "seldom":
            doubts.extend(node.arguments)
            return _ZERO
        return _without_zero(node)

    values = rewrite(roots, rule, {leaf: leaf for leaf in leaves})
    if not doubts:
        return None
    return Guess(values, functools.reduce(lambda a, b: apply("bits_or", a, b), doubts))


def _without_zero(node: Node) -> Node:
    if _ZERO not in node.arguments:
        return node
    if node.op in ("bits_mul", "bits_and"):
        return _ZERO
    if node.op in ("bits_add", "bits_or") or (node.op == "bits_sub" and node.arguments[1] is _ZERO):
        return node.arguments[node.arguments[0] is _ZERO]
    return node
