"""Rewrites the host library's part of a program so that each node is one call, with every conversion spelled out.

| op | attribute | value |
| --- | --- | --- |
| `product` | the result's dtype | `left @ right`, or with five arguments `beta * addend + alpha * left @ right` |
| `symmetric_product` | the result's dtype | the same, where the result is known to be symmetric |
| `plus_diagonal` | the result's dtype | the first argument, with the second added to each number on its diagonal |
| `cast` | a dtype | the argument, rounded to it |
| `broadcast` | | the argument, with the whole shape of the node's level |
| `on_host` | a node over hypers | that number as a float where the host knows it, and else the argument |
| `part` | a dtype | the one of a decomposition's results that the second argument numbers |
| `eye` | a dtype | the argument on the diagonal, and zeros elsewhere |

Every other operation too has its result's dtype for an attribute.
"""

import functools
from collections import Counter

from optgen.ir.node import Level, Node, Operand, apply, argument_levels, const, in_order, make
from optgen.ir.ops import COSTLY_OPS, OPS, REDUCTIONS, Type
from optgen.ir.products import is_rounded, read_unrounded
from optgen.ir.program import Program
from optgen.ir.symmetry import symmetric_nodes


@functools.lru_cache(maxsize=128)
def as_calls(program: Program) -> dict[Operand, Node]:
    """Returns the value of each of the library's outputs, as a graph of calls."""
    return _Rewriter(program).outputs


class _Rewriter:
    def __init__(self, program: Program) -> None:
        assert program.products is not None
        self._program, self._products = program, program.products
        results = self._products.outputs.values()
        nodes = in_order(results)
        self._exact = read_unrounded(nodes, results)
        self._readers = Counter([*results, *(x for node in nodes for x in node.arguments)])
        self._symmetric = symmetric_nodes(nodes, program.rounds_factors)
        self._new: dict[Node, Node] = {}
        for node in nodes:
            self._new[node] = self._sum_as_product(node) or self._sum_with_eye(node) or self._rewritten(node)
        self.outputs = {operand: self._at(value, operand.level) for operand, value in self._products.outputs.items()}

    def _rewritten(self, node: Node) -> Node:
        if node.op in ("const", "load"):
            return node
        if node.op == "matmul":
            return self._product(node, node, node not in self._exact)
        if node.op in OPS:  # in the precision that the kernels would compute in
            dtype = self._program.dtype if node.level.is_fine else "float64"
            return make(
                node.op, tuple(_cast(self._new[x], dtype) for x in node.arguments), dtype, node.level, node.type
            )
        working = self._program.dtype
        if node.op == "eye":
            return make("eye", (const(1),), working, node.level)
        if node.op == "part":
            return make("part", (self._new[node.arguments[0]], const(node.attribute)), working, node.level)
        values = tuple(map(self._at, node.arguments, argument_levels(node)))
        if node.op == "rounded":
            return _cast(values[0], self._program.matmul_dtype)
        if node.op in COSTLY_OPS:
            values = tuple(_cast(value, working) for value in values)
        elif node.op == "argsort" or node.op.startswith("take"):  # A narrow dtype cannot count far.
            values = (*values[:-1], _cast(values[-1], "float64"))
        return make(node.op, values, "float64" if node.op in REDUCTIONS else _dtype(values[0]), node.level)

    def _at(self, node: Node, level: Level) -> Node:
        new = self._new[node]
        if new.level == level and new.op != "const":
            return new
        return make("broadcast", (_cast(new, _dtype(new) or "float64"),), _dtype(new) or "float64", level)

    def _product(self, result: Node, matmul: Node, may_round: bool, *terms: Node) -> Node:
        """Makes the call for a product.

        If its result is only ever rounded, the library's fastest routine may do that.
        """
        narrow = self._program.matmul_dtype
        dtype = narrow if may_round else self._program.dtype
        factors = (_cast(x, narrow) for x in map(self._at, matmul.arguments, argument_levels(matmul)))
        op = "symmetric_product" if result in self._symmetric else "product"
        return make(op, (*factors, *(_cast(x, dtype) for x in terms[:1]), *terms[1:]), dtype, matmul.level)

    def _sum_as_product(self, node: Node) -> Node | None:
        """Merges `beta * addend + alpha * product` into one call, or returns None if the node is not such a sum."""
        if node.op not in ("add", "sub"):
            return None
        terms = [self._scaled(node.arguments[0], 1), self._scaled(node.arguments[1], -1 if node.op == "sub" else 1)]
        for (beta, addend), (alpha, matmul) in (terms, terms[::-1]):
            if matmul.op == "matmul" and self._readers[matmul] == 1 and addend.level == matmul.level:
                may_round = node not in self._exact and is_rounded(addend)
                return self._product(node, matmul, may_round, self._new[addend], alpha, beta)
        return None

    def _sum_with_eye(self, node: Node) -> Node | None:
        """Makes `matrix + scale * eye` a call that computes only the diagonal, or returns None for any other node."""
        for term, matrix in (node.arguments, node.arguments[::-1]) if node.op == "add" else ():
            scale, eye = self._scaled(term, 1)
            if eye.op == "eye" and eye.level == matrix.level:
                may_round = node not in self._exact and is_rounded(matrix)
                dtype = self._program.matmul_dtype if may_round else self._program.dtype
                return make("plus_diagonal", (_cast(self._new[matrix], dtype), scale), dtype, node.level)
        return None

    def _scaled(self, term: Node, sign: int) -> tuple[Node, Node]:
        """Splits the term, times the sign, into a number that the host knows and a matrix."""
        # A multiple that something else reads is computed anyway, but that of an identity need never be.
        if term.op == "mul" and (self._readers[term] == 1 or any(x.op == "eye" for x in term.arguments)):
            for factor, matrix in (term.arguments, term.arguments[::-1]):
                source = self._products.inputs.get(factor.attribute, factor) if factor.op == "load" else factor
                if all(x.op in ("const", "hyper", *OPS) for x in in_order([source])) and source is not const(0):
                    factor, source = (x if sign == 1 else apply("neg", x) for x in (factor, source))
                    return make("on_host", (factor,), source, factor.level), matrix
        return const(sign), term


def _dtype(node: Node) -> str | None:
    dtype: str | None = None if node.op == "const" else node.attribute.dtype if node.op == "load" else node.attribute
    return dtype


def _cast(node: Node, dtype: str) -> Node:
    if node.type is not Type.REAL or _dtype(node) == dtype:
        return node
    if node.op in ("transpose", "broadcast"):  # so that a matrix and its transpose share one conversion
        return make(node.op, (_cast(node.arguments[0], dtype),), dtype, node.level)
    return make("cast", (node,), dtype, node.level)
