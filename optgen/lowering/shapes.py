"""Keeps a value's shape when the value varies along fewer axes than it has, as a state that was assigned 0 does.

Such a value is a `broadcast` node around what is computed. Operations move that node outwards, so it is only ever the
outermost one. Whatever puts a value into the program takes it off with `bare`, and no pass or backend sees one.
"""

from optgen.ir import node
from optgen.ir.node import Level, Node, join, make
from optgen.ir.ops import Type


def bare(value: Node) -> Node:
    return value.arguments[0] if value.op == "broadcast" else value


def broadcast(value: Node, level: Level) -> Node:
    inner, level = bare(value), join([value.level, level])
    return inner if level == inner.level else make("broadcast", (inner,), None, level, inner.type)


def recast(value: Node, level: Level) -> Node:
    """Moves the value to a level that has the same lengths, however they are written."""
    if value.type is Type.BOOL:
        return apply("ne", recast(apply("number", value), level), 0)
    inner = bare(value)
    target = level.reduced(inner.level)
    return broadcast(inner if target == inner.level else make("recast", (inner,), inner.level, target), level)


def apply(op: str, *operands: Node | float) -> Node:
    """Works like `node.apply`, but the result has its operands' shape even where constants settle it."""
    result = node.apply(op, *(bare(x) if isinstance(x, Node) else x for x in operands))
    shaped = [x for x in operands if isinstance(x, Node) and (x.op == "broadcast" or not x.level.within(Level.TENSOR))]
    return broadcast(result, join(x.level for x in shaped))
