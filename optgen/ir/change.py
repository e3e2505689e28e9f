"""Takes a rule's new weights apart algebraically: into the change, and that into weight decay and the rest."""

from collections.abc import Collection

from optgen.ir.node import Level, Node, apply, const, in_order

_ZERO = const(0)


def difference(new: Node, old: Node) -> Node:
    """Returns `new - old` with `old` cancelled symbolically, since a subtraction would lose the update's low bits."""
    deltas = {old: _ZERO}  # for each value that is built on `old`, its difference from `old`
    scalings = {old: 0}  # How often `old` was multiplied on the way. A sum's least scaled term is the weights.
    finite_old = _finite(old)  # an infinite weight stays so as it decays

    def delta(node: Node) -> Node:
        return deltas[node] if node in deltas else apply("sub", node, old)

    for node in in_order([new]):
        carriers = node.arguments[: {"add": 2, "mul": 2, "sub": 1, "div": 1}.get(node.op, 0)]
        if node.op in ("select", "min", "max"):
            carriers = node.arguments[-2:]
        carrier = min((x for x in carriers if x in deltas), key=scalings.__getitem__, default=None)
        if carrier is None:
            continue
        other = node.arguments[node.arguments[0] is carrier]
        if node.op == "div" and not other.level.within(Level.TENSOR):
            continue  # the reciprocal of a small element may overflow where the quotient does not
        if node.op in ("add", "sub") and carrier is not old and other.level.within(Level.TENSOR):
            continue  # adding a large number and taking it away again is a way to round
        scalings[node] = scalings[carrier] + (node.op in ("mul", "div"))
        if node.op in ("mul", "div"):
            growth = apply("sub", other if node.op == "mul" else apply("div", 1, other), 1)
            shrinkage = apply("mul", finite_old, growth)
            scaled = _ZERO if deltas[carrier] is _ZERO else apply(node.op, deltas[carrier], other)
            deltas[node] = scaled if other is const(1) else _sum("add", scaled, shrinkage)
        elif node.op in ("add", "sub"):
            deltas[node] = _sum(node.op, deltas[carrier], other)
        else:
            deltas[node] = apply(node.op, *node.arguments[:-2], *map(delta, carriers))
    return delta(new)


def split_decay(change: Node, weights: Collection[Node], gradients: Collection[Node]) -> tuple[Node, Node]:
    """Splits a change into its decay, the terms that are one of the `weights` times a number, and the other terms.

    What has become part of one of the `gradients`, as an L2 penalty does, is no decay.
    """
    weights = {*weights, *map(_finite, weights)}
    parts: dict[Node, tuple[Node, Node]] = {}  # for the values that have a decay among their terms

    def split(node: Node) -> tuple[Node, Node]:
        return parts.get(node, (_ZERO, node))

    for node in in_order([change], stop=gradients.__contains__):
        if node in gradients or node in weights:
            continue
        if node.op in ("mul", "div"):
            for index in range(2 if node.op == "mul" else 1):
                term, factor = node.arguments[index], node.arguments[1 - index]
                if factor.level == Level.ELEMENT and factor.op != "number":  # a mask leaves a decay what it is
                    continue
                if term in weights and factor.level.within(Level.TENSOR):
                    parts[node] = node, _ZERO
                elif term in parts:
                    decay, rest = (x if x is _ZERO else apply(node.op, x, factor) for x in parts[term])
                    parts[node] = decay, rest
        elif any(argument in parts for argument in node.arguments):
            sides = zip(*map(split, node.arguments[-2:]), strict=True)
            if node.op in ("add", "sub"):
                decay, rest = (left if right is _ZERO else _sum(node.op, left, right) for left, right in sides)
            elif node.op == "neg":
                decay, rest = (x if x is _ZERO else apply("neg", x) for (x,) in sides)
            elif node.op == "select":
                decay, rest = (apply("select", node.arguments[0], *pair) for pair in sides)
            else:
                continue
            parts[node] = decay, rest
    return split(change)


def without_divisors(value: Node, nonnegative: Collection[str]) -> Node:
    """Returns a value of the same sign, without the divisors that cannot be negative.

    `nonnegative` names the hypers that cannot be.
    """
    positive: set[Node] = set()
    reduced: dict[Node, Node] = {}
    for node in in_order([value]):
        if (
            node.op in ("abs", "sqrt", "exp", "number")
            or (node.op == "const" and node.attribute >= 0)
            or (node.op == "hyper" and node.attribute.name in nonnegative)
            or (node.op in ("add", "mul", "div", "min") and positive.issuperset(node.arguments))
            or (node.op == "max" and not positive.isdisjoint(node.arguments))
            or (node.op == "pow" and node.arguments[0] in positive)
            or (node.op == "select" and positive.issuperset(node.arguments[1:]))
        ):
            positive.add(node)
        arguments = [reduced.get(argument, argument) for argument in node.arguments]
        if node.op == "div" and node.arguments[1] in positive:
            reduced[node] = arguments[0]
        elif node.op in ("mul", "div", "neg", "sign"):
            reduced[node] = apply(node.op, *arguments)
        elif node.op == "select":
            reduced[node] = apply("select", node.arguments[0], *arguments[1:])
    return reduced.get(value, value)


def _finite(weights: Node) -> Node:
    return apply("select", apply("isfinite", weights), weights, 0)


def _sum(op: str, left: Node, right: Node) -> Node:
    if left is _ZERO:
        return right if op == "add" else apply("neg", right)
    return apply(op, left, right)
