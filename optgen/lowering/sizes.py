"""Turns the sizes that a rule writes, as in `zeros(rank, columns)`, into the lengths of a level."""

import functools

from optgen.ir.node import COLUMNS, ONE, ROWS, TRUE, Level, Node, apply, const, fact, in_order, length_text, rewrite
from optgen.ir.shapes import whole_length
from optgen.language.diagnostics import fault
from optgen.language.syntax import Span
from optgen.lowering.scope import Requirement, Scope
from optgen.lowering.shapes import bare
from optgen.lowering.values import Value, number

_SIZE_OPS = ("const", "length", "add", "sub", "mul", "div", "mod", "min", "max", "floor", "ceil", "sqrt")
_MOST_TERMS = 100  # in one size, once it is written out
LONGEST = 2**31 - 1


def shaped(scope: Scope, down: tuple[Value, Span], across: tuple[Value, Span]) -> Level:
    """Returns the level of a new matrix with these two sizes."""
    scope.tensor_used = True
    scope.use_matrices()
    return Level.matrix(length_of(scope, *down, ROWS), length_of(scope, *across, COLUMNS))


def length_of(scope: Scope, value: Value, span: Span, preferred: Node) -> Node:
    """Returns a size as a length. If a view makes the rows and the columns equal, it is taken as the `preferred`."""
    size = bare(number(value, span))
    if size is ONE:
        return size
    if scope.reads(size) - {"shape"}:
        help = "a `hyper` may change between steps, so declare it as an `option`" * ("hyper" in scope.reads(size))
        raise fault("bad-size", "a size can depend only on `rows`, `columns` and options", span, help)
    sides = _sides(scope, size) | {whole_length(scope.view, side): side for side in (ROWS, COLUMNS, preferred)}
    given = {node: side for node, side in sides.items() if node is size or node.op != "const"}
    _check_terms(size, given, span)
    length = rewrite([size], lambda node: shortest(*node.arguments) if node.op == "min" else node, given)[size]
    if length.op == "const" and not (length.attribute.is_integer() and 1 <= length.attribute <= LONGEST):
        message = f"a size must be a whole number from 1 to {LONGEST:,}, but this is {length_text(length)}"
        raise fault("bad-size", message, span)
    if not all(map(_keeps_whole, in_order([length]))):
        is_whole = apply("eq", size, apply("min", apply("abs", apply("floor", size)), LONGEST))
        steps = (node for node in in_order([size]) if node.op in ("div", "mod", "sqrt"))
        is_whole = scope.all_of([is_whole, *(apply("isfinite", node) for node in steps)])
        message = f"a size must be a whole number that is not negative, and {length_text(length)} is not"
        scope.requirements.append(Requirement(is_whole, message, span))
    return length


def _keeps_whole(node: Node) -> bool:
    if node.op == "const":
        return bool(node.attribute.is_integer() and node.attribute >= 0)
    return node.op in ("length", "add", "mul", "min", "max")


def shortest(*lengths: Node) -> Node:
    """Returns the `min` of lengths, spelled one way however it was nested, so equal lengths are mostly one node."""
    terms = {node for node in in_order(lengths, stop=lambda node: node.op != "min") if node.op != "min"}
    numbers = [term.attribute for term in terms if term.op == "const"]
    ordered = sorted((term for term in terms if term.op != "const"), key=length_text, reverse=True)
    return functools.reduce(lambda a, b: apply("min", a, b), ordered + ([const(min(numbers))] if numbers else []))


def _sides(scope: Scope, size: Node) -> dict[Node, Node]:
    """Finds the facts in a size that are `rows` and `columns` under another name, as `shape[0]` is for a matrix."""
    found = {}
    for node in (node for node in in_order([size]) if node.op == "fact"):
        kind, axis = node.attribute
        if kind == "numel" and not scope.is_stack():
            found[node] = apply("mul", ROWS, COLUMNS)
        elif kind == "extent" and axis >= 0 and scope.view is None:
            for side, ndim in ((ROWS, axis + 2), (COLUMNS, axis + 1)):
                if scope.settle(apply("eq", fact("ndim"), ndim)) is TRUE:
                    found[node] = side
    return found


def _check_terms(size: Node, given: dict[Node, Node], span: Span) -> None:
    terms: dict[Node, int] = {}
    for node in in_order([size], stop=given.__contains__):
        terms[node] = 1 if node in given else 1 + sum(terms[argument] for argument in node.arguments)
        if node not in given and not node.arguments and node.op != "const":
            message = "a size can depend only on `rows`, `columns` and options"
            raise fault("bad-size", message, span, "each matrix of a stack is treated by itself, after any `view`")
        if node not in given and node.op not in _SIZE_OPS:
            raise fault("bad-size", "a size is made with + - * / %, min, max, floor, ceil and sqrt only", span)
    if terms[size] > _MOST_TERMS:
        raise fault("too-large", f"a size can have at most {_MOST_TERMS} terms", span)
