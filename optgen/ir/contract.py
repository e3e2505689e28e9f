"""Turns `k * x + y` into one fused multiply-add, for element values `x` and a number `k` that is the same for all.

The result is rounded once, not twice. Products of two element values are left alone, since a rule may rely on such
products cancelling exactly.
"""

from collections.abc import Iterable

from optgen.ir.node import Level, Node, apply, make, rewrite


def contract(roots: Iterable[Node], leaves: Iterable[Node]) -> dict[Node, Node]:
    """Returns each node's replacement. The leaves, and what they depend on, are left alone."""
    kept = {leaf: leaf for leaf in leaves}

    def is_scaled(term: Node) -> bool:
        return term.op == "mul" and term not in kept and any(x.level != Level.ELEMENT for x in term.arguments)

    def rule(node: Node) -> Node:
        if node.op not in ("add", "sub") or not any(map(is_scaled, node.arguments)):
            return node
        left, right = node.arguments
        if is_scaled(left):
            arguments = (*left.arguments, apply("neg", right) if node.op == "sub" else right)
        else:
            first, second = right.arguments
            arguments = (apply("neg", first) if node.op == "sub" else first, second, left)
        return make("multiply_add", arguments, None, Level.ELEMENT)

    return rewrite(roots, rule, kept)
