"""`@` and what goes with it. A level gives the last two axes: a row value is (rows, 1), a column one (1, columns)."""

from optgen.ir.node import ONE, Level, Node, make
from optgen.language.diagnostics import fault
from optgen.lowering.scope import Scope
from optgen.lowering.shapes import bare, broadcast


def transpose(scope: Scope, x: Node) -> Node:
    if x.level.within(Level.MATRIX):
        return x
    if x.op == "transpose":
        return broadcast(x.arguments[0], x.attribute)
    return operation(scope, "transpose", Level.matrix(x.level.across, x.level.down), x)


def matmul(scope: Scope, left: Node, right: Node) -> Node:
    inner = left.level.across, right.level.down
    message = f"cannot multiply a {left.level.lengths} matrix by a {right.level.lengths} one"
    is_number = left.level.within(Level.TENSOR) or right.level.within(Level.TENSOR)
    if is_number or (None in inner and set(inner) - {None, ONE}):
        raise fault("bad-product", message, scope.span, "`*` multiplies elementwise")
    scope.require_equal(*inner, message)
    node = operation(scope, "matmul", Level.matrix(left.level.down, right.level.across), left, right)
    return rounded(scope, node) if scope.language == 1 else node  # version 1 rounded the result too


def rounded(scope: Scope, x: Node) -> Node:
    if x.level.within(Level.TENSOR):
        raise fault("bad-product", "`rounded` takes a factor of a product, but this is one number", scope.span)
    return operation(scope, "rounded", x.level, x)


def operation(scope: Scope, op: str, level: Level, *arguments: Node) -> Node:
    levels = tuple(x.level for x in arguments)
    node = make(op, tuple(map(bare, arguments)), levels[0] if len(levels) == 1 else levels, level)
    scope.origins[node] = scope.span
    return node
