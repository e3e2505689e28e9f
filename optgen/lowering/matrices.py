"""Lowers `@` and the functions that make, decompose and reorder matrices. Each treats a stack matrix by matrix.

A level gives the last two axes: a row value is (rows, 1), a column one (1, columns).
"""

from collections.abc import Callable

from optgen.ir.node import COLUMNS, FALSE, ONE, TRUE, Level, Node, const, factors, make
from optgen.language.diagnostics import fault
from optgen.language.syntax import Span
from optgen.lowering.scope import Scope
from optgen.lowering.shapes import bare, broadcast
from optgen.lowering.sizes import length_of, shaped, shortest
from optgen.lowering.values import Value, number, truth

Argument = tuple[Value, Span]


def transpose(scope: Scope, x: Node) -> Node:
    if x.level.within(Level.MATRIX):
        return x
    if x.op == "transpose":
        return broadcast(x.arguments[0], x.attribute)
    return _operation(scope, "transpose", Level.matrix(x.level.across, x.level.down), x)


def matmul(scope: Scope, left: Node, right: Node) -> Node:
    inner = left.level.across, right.level.down
    message = f"cannot multiply a {left.level.lengths} matrix by a {right.level.lengths} one"
    is_number = left.level.within(Level.TENSOR) or right.level.within(Level.TENSOR)
    if is_number or (None in inner and set(inner) - {None, ONE}):
        raise fault("bad-product", message, scope.span, "`*` multiplies elementwise")
    scope.require_equal(*inner, message)
    node = _operation(scope, "matmul", Level.matrix(left.level.down, right.level.across), left, right)
    return rounded(scope, node) if scope.language == 1 else node  # version 1 rounded the result too


def rounded(scope: Scope, x: Node) -> Node:
    if x.level.within(Level.TENSOR):
        raise fault("bad-product", "`rounded` takes a factor of a product, but this is one number", scope.span)
    return _operation(scope, "rounded", x.level, x)


def _operation(scope: Scope, op: str, level: Level, *arguments: Node) -> Node:
    scope.use_matrices()
    levels = tuple(x.level for x in arguments)
    node = make(op, tuple(map(bare, arguments)), levels[0] if len(levels) == 1 else levels, level)
    scope.origins[node] = scope.span
    return node


def _zeros(scope: Scope, m: Argument, n: Argument) -> Node:
    return broadcast(const(0), shaped(scope, m, n))


def _eye(scope: Scope, m: Argument, n: Argument) -> Node:
    node = make("eye", (), None, shaped(scope, m, m if n[0] is None else n))
    scope.origins[node] = scope.span
    return node


def _eigh(scope: Scope, argument: Argument) -> Value:
    a, m, n = _matrix("eigh", argument)
    scope.require_equal(m, n, f"`eigh` cannot take a {a.level.lengths} matrix")
    return factors(_operation(scope, "eigh", Level.matrix(ONE, n), a))


def _qr(scope: Scope, argument: Argument) -> Value:
    a, m, n = _matrix("qr", argument)
    return factors(_operation(scope, "qr", Level.matrix(ONE, shortest(m, n)), a))


def _svd(scope: Scope, argument: Argument, rank: Argument) -> Value:
    a, m, n = _matrix("svd", argument)
    k = shortest(m, n) if rank[0] is None else shortest(m, n, length_of(scope, *rank, COLUMNS))
    return factors(_operation(scope, "svd", Level.matrix(ONE, k), a))


def _solve_triangular(scope: Scope, triangle: Argument, right: Argument, transposed: Argument) -> Node:
    (u, m, n), (b, height, width) = (_matrix("solve_triangular", argument) for argument in (triangle, right))
    scope.require_equal(m, n, f"the triangle cannot be a {u.level.lengths} matrix")
    scope.require_equal(n, height, f"a {u.level.lengths} triangle cannot be solved for a {b.level.lengths} matrix")
    choice = bare(scope.settle(truth(transposed[0])))
    if choice not in (TRUE, FALSE):
        raise fault("not-static", "`transposed` can depend only on options and shapes", transposed[1])
    op = "solve_transposed" if choice is TRUE else "solve_triangular"
    return _operation(scope, op, Level.matrix(height, width), u, b)


def _triu(scope: Scope, argument: Argument) -> Node:
    a, *_ = _matrix("triu", argument)
    return _operation(scope, "triu", a.level, a)


def _diagonal(scope: Scope, argument: Argument) -> Node:
    a, m, n = _matrix("diagonal", argument)
    return _operation(scope, "diagonal", Level.matrix(ONE, shortest(m, n)), a)


def _argsort(scope: Scope, argument: Argument) -> Node:
    x, *_ = _line("`argsort` takes", argument)
    return _operation(scope, "argsort", x.level, x)


def _take(scope: Scope, argument: Argument, indices: Argument) -> Node:
    (a, m, n), (order, down, across) = _matrix("take", argument), _line("an order is", indices)
    if down is across:  # An order of one number, which fits either axis, leaves it as it is.
        if ONE not in (m, n):
            scope.require_equal(shortest(m, n), ONE, f"a (1, 1) order does not fit a {a.level.lengths} matrix")
        return a
    clash = f"a {order.level.lengths} order does not fit a {a.level.lengths} matrix"
    scope.require_equal(*((n, across) if down is ONE else (m, down)), clash)
    return _operation(scope, "take_columns" if down is ONE else "take_rows", Level.matrix(m, n), a, order)


def _matrix(function: str, argument: Argument) -> tuple[Node, Node, Node]:
    """Returns the argument and its two lengths, and raises if it is one number."""
    a = number(*argument)
    if a.level.within(Level.TENSOR):
        raise fault("bad-matrix", f"`{function}` takes a matrix, but this is one number", argument[1])
    return a, a.level.down or ONE, a.level.across or ONE


def _line(subject: str, argument: Argument) -> tuple[Node, Node, Node]:
    """Returns the argument and its two lengths, and raises unless it is a single row or column."""
    x = number(*argument)
    down, across = x.level.down or ONE, x.level.across or ONE
    if x.level.within(Level.TENSOR) or ONE not in (down, across):
        found = "one number" if x.level.within(Level.TENSOR) else f"a {x.level.lengths} matrix"
        message = f"{subject} one number for each row or for each column, but this is {found}"
        raise fault("bad-matrix", message, argument[1], "reduce it first, as in `sum(x, per=column)`")
    return x, down, across


MATRIX_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "zeros": _zeros,
    "eye": _eye,
    "eigh": _eigh,
    "qr": _qr,
    "svd": _svd,
    "solve_triangular": _solve_triangular,
    "triu": _triu,
    "diagonal": _diagonal,
    "argsort": _argsort,
    "take": _take,
}
