"""Finds the matrices that are symmetric whatever the arrays hold, so that the library need compute only half of one.

A product is symmetric if it reads the same when transposed, as `X @ transpose(X)` and `(Q * d) @ transpose(Q)` do.
So is a polynomial in one symmetric matrix.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from optgen.ir.node import ONE, Node, argument_levels
from optgen.ir.ops import OPS

_MOST_FACTORS = 16  # A longer product counts as one matrix, which keeps the work linear in an iteration's length.


class _Factor(NamedTuple):
    node: Node
    form: Literal["plain", "transposed", "symmetric"]  # A row or a column that scales the rest is a diagonal matrix.


_TRANSPOSED: dict[str, Literal["plain", "transposed", "symmetric"]] = {
    "plain": "transposed",
    "transposed": "plain",
    "symmetric": "symmetric",
}


def symmetric_nodes(nodes: Sequence[Node], rounds_factors: bool) -> set[Node]:
    """Returns the symmetric ones among these ordered nodes.

    If factors are rounded, polynomials in one matrix no longer commute, so their products do not count.
    """
    factors: dict[Node, tuple[_Factor, ...]] = {}
    variables: dict[Node, Node] = {}  # for each symmetric node, the matrix that it is a polynomial in
    for node in nodes:
        product = _as_product(node, factors)
        matrices = [x for x in node.arguments if not x.level.is_scalar]
        if node.level.down is node.level.across and node.level.is_fine:
            shared = {variables.get(x) for x in matrices}
            if len(shared) == 1 and None not in shared and _keeps_polynomials(node, matrices, rounds_factors):
                variables[node] = variables[matrices[0]]
            elif (
                node.op == "eye"
                or product == _transposed(product)
                or (node.op in (*OPS, "rounded") and None not in shared)
            ):
                variables[node] = node
        if node in variables:
            product = (_Factor(node, "symmetric"),)
        factors[node] = product if len(product) <= _MOST_FACTORS else (_Factor(node, "plain"),)
    return set(variables)


def _as_product(node: Node, factors: dict[Node, tuple[_Factor, ...]]) -> tuple[_Factor, ...]:
    """Writes the node as a product of matrices, leaving out the numbers that scale it."""
    if node.op in ("matmul", "transpose") and tuple(x.level for x in node.arguments) != argument_levels(node):
        return (_Factor(node, "plain"),)  # It broadcasts an argument first.
    if node.op == "matmul":
        return factors[node.arguments[0]] + factors[node.arguments[1]]
    if node.op == "transpose":
        return _transposed(factors[node.arguments[0]])
    for matrix, scale in (node.arguments, node.arguments[::-1]) if node.op == "mul" else ():
        if matrix.level == node.level and node.level.is_fine and not scale.level.is_fine:
            diagonal = () if scale.level.is_scalar else (_Factor(scale, "symmetric"),)
            return factors[matrix] + diagonal if scale.level.down in (None, ONE) else diagonal + factors[matrix]
    return (_Factor(node, "plain"),)


def _transposed(product: tuple[_Factor, ...]) -> tuple[_Factor, ...]:
    return tuple(_Factor(node, _TRANSPOSED[form]) for node, form in reversed(product))


def _keeps_polynomials(node: Node, matrices: Sequence[Node], rounds_factors: bool) -> bool:
    if node.op in ("add", "sub"):
        return len(matrices) == 2
    if node.op == "matmul":
        return len(matrices) == 2 and not rounds_factors
    return node.op in ("neg", "transpose") or (node.op == "mul" and len(matrices) == 1)
