"""`@` and what goes with it. A level gives the last two axes: a row value is (rows, 1), a column one (1, columns)."""

from optgen.ir.node import ACROSS, COLUMN_AXIS, COLUMNS_DOWN, DOWN, ROW_AXIS, ROWS_ACROSS, Level, Node, make
from optgen.lowering.scope import Scope
from optgen.lowering.shapes import bare, broadcast
from optgen.lowering.values import fault

_SWAPPED = {ROW_AXIS: ROWS_ACROSS, ROWS_ACROSS: ROW_AXIS, COLUMN_AXIS: COLUMNS_DOWN, COLUMNS_DOWN: COLUMN_AXIS, 0: 0}
_LENGTHS = {ROW_AXIS: "rows", ROWS_ACROSS: "rows", COLUMN_AXIS: "columns", COLUMNS_DOWN: "columns", 0: "1"}


def transpose(scope: Scope, x: Node) -> Node:
    if x.level.within(Level.MATRIX):
        return x
    if x.op == "transpose":
        return broadcast(x.arguments[0], x.attribute)
    level = Level(Level.MATRIX | _SWAPPED[x.level & DOWN] | _SWAPPED[x.level & ACROSS])
    node = make("transpose", (bare(x),), x.level, level)
    scope.origins[node] = scope.span
    return node


def matmul(scope: Scope, left: Node, right: Node) -> Node:
    inner = {_LENGTHS[left.level & ACROSS], _LENGTHS[right.level & DOWN]}
    if left.level.within(Level.TENSOR) or right.level.within(Level.TENSOR) or ("1" in inner and len(inner) > 1):
        message = f"cannot multiply a {_shape(left)} matrix by a {_shape(right)} one"
        raise fault("bad-product", message, scope.span, "`*` multiplies elementwise")
    if len(inner) > 1:
        scope.require_square()
    level = Level(Level.MATRIX | left.level & DOWN | right.level & ACROSS)
    node = make("matmul", (bare(left), bare(right)), (left.level, right.level), level)
    scope.origins[node] = scope.span
    return rounded(scope, node) if scope.language == 1 else node  # version 1 rounded the result too


def rounded(scope: Scope, x: Node) -> Node:
    if x.level.within(Level.TENSOR):
        raise fault("bad-product", "`rounded` takes a factor of a product, but this is one number", scope.span)
    node = make("rounded", (bare(x),), x.level, x.level)
    scope.origins[node] = scope.span
    return node


def _shape(x: Node) -> str:
    return f"({_LENGTHS[x.level & DOWN]}, {_LENGTHS[x.level & ACROSS]})"
