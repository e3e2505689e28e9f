"""Runs a lowered, unoptimized program on intervals. Values have three axes: batch, rows and columns."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optgen.check import intervals
from optgen.check.arithmetic import Arithmetic
from optgen.check.intervals import Array, Grid, Interval, grid_of, point
from optgen.check.sensitivity import Sensitivity
from optgen.dtypes import working_dtype
from optgen.emit.support import linalg
from optgen.ir.node import BATCH_AXIS, Level, Node, argument_levels, factors, in_order, scalar
from optgen.ir.ops import DECOMPOSITIONS, MATRIX_OPS, OPS, REDUCTIONS, WITNESSED_OPS, Type
from optgen.ir.program import Program
from optgen.ir.shapes import level_shape
from optgen.plan.geometry import matrices_of

Extents = tuple[int, int, int]
_MOVES: dict[str, Callable[[Array], Array]] = {
    "transpose": np.matrix_transpose,
    "triu": np.triu,
    "diagonal": lambda x: np.linalg.diagonal(x)[..., None, :],
}


def stack_shape(level: Level, extents: Extents) -> Extents:
    """Returns a level's shape as (batch, rows, columns). A matrix's blocks count as further matrices of the stack."""
    return matrices_of(level_shape(level, extents))


def combine(how: str, a: Interval, axes: tuple[int, ...]) -> Interval:
    return intervals.total(a, axes) if how == "add" else intervals.extreme(a, axes, how)


class Interpreter:
    """Evaluates one tensor's nodes. Noise is exact, so `Type.BITS` values are arrays; all others are intervals."""

    def __init__(
        self, program: Program, extents: Extents, arithmetic: Arithmetic, given: Callable[[Node], Any | None]
    ) -> None:
        """`given` has the value of every leaf but the constants, and may have that of other nodes."""
        self._extents, self._arithmetic, self._given = extents, arithmetic, given
        self._values: dict[Node, Any] = {}
        self._working = grid_of(program.dtype)
        self._factors = max(self._working, grid_of(program.matmul_dtype))
        self._product_sums = max(self._working, grid_of(working_dtype(program.matmul_dtype)))
        self._after_products: set[Node] = set()
        for node in in_order(program.roots) if program.has_products else ():
            if node.op in MATRIX_OPS or node.level.has_own_shape or not self._after_products.isdisjoint(node.arguments):
                self._after_products.add(node)
        is_sampled = not arithmetic.gives_points and self._factors <= grid_of("float32")
        self._sensitivity = Sensitivity(self._after_products if is_sampled else ())

    def value(self, root: Node) -> Interval:
        pending = [root]
        while pending:
            node = pending[-1]
            missing = next((x for x in self._read(node) if x not in self._values), None)
            if missing is not None and node not in self._values:
                pending.append(missing)
            elif pending.pop() not in self._values:
                self._values[node] = self._compute(node)
        result: Interval = self._values[root]
        return result

    def _read(self, node: Node) -> tuple[Node, ...]:
        """Returns the arguments to evaluate. A branch that is sure to take one side has that side in both places."""
        if node.op != "select" or not node.arguments[0].level.within(Level.TENSOR):
            return node.arguments
        condition, then, otherwise = node.arguments
        if (outcome := self._values.get(condition)) is None or outcome.low != outcome.high:
            return node.arguments
        return (condition, then, then) if outcome.low else (condition, otherwise, otherwise)

    def _compute(self, node: Node) -> Any:
        if node.op == "const":
            return scalar(node) if node.type is Type.BITS else point(node.attribute)
        if node.op == "eye":
            batch, m, n = self._shape(node.level)
            return point(np.eye(m, n)).broadcast((batch, m, n))
        if node.op == "place":
            return np.arange(math.prod(self._shape(node.level))).astype(np.uint32).reshape(self._shape(node.level))
        if (given := self._given(node)) is not None:
            return given if node.type is Type.BITS else self._arithmetic.cast(given, self._grid(node))
        arguments = [self._values[argument] for argument in self._read(node)]
        if node.op == "part":
            return arguments[0][node.attribute]
        if node.op in WITNESSED_OPS:
            return self._found(node, arguments)
        return self._sensitivity.narrowed(node, self._read(node), arguments, self._apply)

    def _shape(self, level: Level) -> tuple[int, ...]:
        return stack_shape(level, self._extents)

    def _spread(self, node: Node, arguments: list[Interval]) -> list[Interval]:
        return [x.broadcast(self._shape(level)) for x, level in zip(arguments, argument_levels(node), strict=True)]

    def _found(self, node: Node, arguments: list[Interval]) -> Any:
        """Evaluates a decomposition, a solve or a sort whose result no backend has shown."""
        shapes = [self._shape(x.level) for x in (factors(node) if node.op in DECOMPOSITIONS else [node])]
        results = self._arithmetic.found(node.op, self._spread(node, arguments), shapes, self._working)
        return results if node.op in DECOMPOSITIONS else results[0]

    def _grid(self, node: Node, level: Level | None = None) -> Grid:
        """Returns the format that a node may be rounded to.

        The matrix library may use the working dtype at any level.
        """
        is_working = (node.level if level is None else level) == Level.ELEMENT or node in self._after_products
        return self._working if is_working else grid_of("float64")

    def _apply(self, node: Node, arguments: list[Any]) -> Any:
        if node.type is Type.BITS:
            return OPS[node.op].evaluate(*(x.low if isinstance(x, Interval) else x for x in arguments))
        cast = self._arithmetic.cast
        if node.op == "from_bits":
            return cast(point(arguments[0]), self._grid(node))
        if node.op in ("matmul", "rounded"):
            grid = self._factors
        else:
            grid = self._grid(node, node.attribute if node.op in REDUCTIONS else None)
        held = {
            argument: value if argument.type is Type.BOOL or grid <= self._grid(argument) else cast(value, grid)
            for argument, value in dict(zip(node.arguments, arguments, strict=True)).items()
        }
        arguments = [held[argument] for argument in node.arguments]
        if node.op in REDUCTIONS:
            return cast(self._reduce(node, arguments[0], grid), self._grid(node))
        if node.op in MATRIX_OPS:
            return cast(self._rearrange(node, arguments), self._working)
        return self._arithmetic.apply(node.op, arguments, grid)

    def _reduce(self, node: Node, value: Interval, grid: Grid) -> Interval:
        if node.op == "sum_squares":
            value = self._arithmetic.apply("mul", [value, value], grid_of("float64"))
        kept = {-3: node.level & BATCH_AXIS, -2: node.level.down, -1: node.level.across}
        axes = tuple(axis for axis in kept if not kept[axis])
        terms, how = value.broadcast(self._shape(node.attribute)), REDUCTIONS[node.op]
        return self._arithmetic.total(terms, axes, grid) if how == "add" else combine(how, terms, axes)

    def _rearrange(self, node: Node, arguments: list[Interval]) -> Interval:
        first, *rest = self._spread(node, arguments)
        if node.op == "matmul":
            return self._arithmetic.product(first, rest[0], self._product_sums)
        if node.op in ("take_rows", "take_columns"):
            return intervals.taken(first, rest[0], -2 if node.op == "take_rows" else -1)
        if node.op == "into_blocks":
            shape = self._shape(node.level)
            blocks = first.map(lambda x: linalg.into_blocks(x, shape[-2], shape[-1], *node.level.edges))
            return blocks.map(lambda x: x.reshape(*x.shape[:-4], *shape))
        if node.op == "from_blocks":
            return Interval(*(self._from_blocks(node, parts) for parts in zip(first, *rest, strict=True)))
        return first.map(_MOVES[node.op]) if node.op in _MOVES else first

    def _from_blocks(self, node: Node, parts: Sequence[Array]) -> Array:
        samples = np.broadcast_shapes(*(part.shape[:-3] for part in parts))
        blocks = (
            np.broadcast_to(part, (*samples, *part.shape[-3:])).reshape(*samples, *level_shape(level, self._extents))
            for part, level in zip(parts, argument_levels(node), strict=True)
        )
        return np.asarray(linalg.from_blocks(np, *self._extents[1:], *blocks))
