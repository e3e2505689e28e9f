"""Chooses the nodes that the host library computes.

Those are the matrix operations, and such work between two of them as is too little to be worth a stage of kernels.
"""

import graphlib
import math
from collections.abc import Iterator, Sequence

from optgen.ir.node import BATCH_AXIS, Level, Node, in_order
from optgen.ir.ops import MATRIX_OPS, REDUCTIONS, Type
from optgen.ir.program import Program

_CALLS_PER_STAGE = 3  # A stage moves as much memory as this many of the library's elementwise calls.
_CALLS_PER_REDUCTION = 3  # The library widens and squares a matrix before it reduces it.
_MOST_FUSED_STAGES = 8  # Each stage has its own scratch and its own kernel to compile.


def in_step_order(program: Program) -> dict[Node, Sequence[Node]]:
    """Returns each node with those that it waits for, in order. A gather waits for this tensor's contribution."""
    sources: dict[Node, Sequence[Node]] = {node: node.arguments for node in in_order(program.roots)}
    sources |= {gather: (share,) for gather, share in program.contributions.items()}
    return {node: sources[node] for node in graphlib.TopologicalSorter(sources).static_order()}


def hosted_nodes(program: Program, sharded_axes: int) -> set[Node]:
    """Returns the nodes of the program that the library computes."""
    order = in_step_order(program)
    required = _hosted(order, set())
    feeding = (node for node in in_order(required) if node not in required and _can_host(node, sharded_axes))
    between = _hosted(order, set(feeding)) - required
    clusters = [(cluster, sum(map(_calls, cluster))) for cluster in _clusters(between)]
    # The clusters that cost the library most are the first to get a stage.
    for most in sorted({_CALLS_PER_STAGE, math.inf, *(calls for _, calls in clusters if calls > _CALLS_PER_STAGE)}):
        hosted = _hosted(order, {node for cluster, calls in clusters if calls <= most for node in cluster})
        if _stage_count(order, hosted) <= _MOST_FUSED_STAGES:
            break
    return hosted


def _can_host(node: Node, sharded_axes: int) -> bool:
    """Says whether the library can compute a node: it has no integer arithmetic, and sees only its own shard."""
    spans_shards = node.op in REDUCTIONS and node.level == Level.TENSOR and sharded_axes & BATCH_AXIS
    return not spans_shards and all(x.type is not Type.BITS for x in (node, *node.arguments))


def _calls(node: Node) -> int:
    """Estimates the node's cost in the library, as a number of elementwise calls over a whole matrix."""
    return _CALLS_PER_REDUCTION * node.attribute.is_fine if node.op in REDUCTIONS else int(node.level.is_fine)


def _clusters(nodes: set[Node]) -> Iterator[set[Node]]:
    """Yields the connected parts of the graph of these nodes."""
    neighbours: dict[Node, set[Node]] = {node: nodes.intersection(node.arguments) for node in nodes}
    for node in nodes:
        for argument in nodes.intersection(node.arguments):
            neighbours[argument].add(node)
    while neighbours:
        cluster, pending = set(), [next(iter(neighbours))]
        for node in pending:
            cluster.add(node)
            pending += neighbours.pop(node, ())
        yield cluster


def _stage_count(order: dict[Node, Sequence[Node]], hosted: set[Node]) -> int:
    stages: dict[Node, int] = {}
    for node, sources in order.items():
        # A kernel can read a stage's result only once that stage has ended.
        stages[node] = max((stages[x] + (x in hosted and node not in hosted) for x in sources), default=0)
    return 1 + max((stages[node] for node in hosted), default=0)


def _hosted(order: dict[Node, Sequence[Node]], kept: set[Node]) -> set[Node]:
    """Returns the nodes that only the library can compute, and those of the `kept` ones that read its results."""
    hosted: set[Node] = set()
    at_hand: set[Node] = set()  # what the library computes or is given
    for node in order:
        # The library adds a scaled matrix to a product for free, which leaves one matrix less to pass.
        matrices = [_unscaled(term) for term in node.arguments] if node.op in ("add", "sub") else []
        if any(x.op == "matmul" for x in matrices) and at_hand.issuperset(matrices):
            hosted.update([node, *(term for term in node.arguments if term not in matrices)])
        elif (node.op in MATRIX_OPS and node.op != "place") or (node in kept and not hosted.isdisjoint(node.arguments)):
            hosted.add(node)
        if node in hosted:
            at_hand.update([node, *node.arguments])
    return hosted


def _unscaled(term: Node) -> Node:
    if term.op != "mul":
        return term
    matrices = [x for x in term.arguments if not x.level.within(Level.TENSOR)]
    return matrices[0] if len(matrices) == 1 else term
