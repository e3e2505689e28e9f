"""Makes a simplified program run on one shard of its tensor: a reduction across shards gains an `all_reduce`."""

from dataclasses import replace

from optgen.ir.node import BATCH_AXIS, Node, make
from optgen.ir.ops import REDUCTIONS
from optgen.ir.program import Program


def shard(program: Program, axes: int) -> Program:
    """Adds the all-reduces for a tensor that is split along `axes`, a mask of BATCH_AXIS, ROW_AXIS and COLUMN_AXIS."""

    def rule(node: Node) -> Node:
        if node.op in REDUCTIONS and node.attribute & ~node.level & axes:
            return make("all_reduce", (node,), REDUCTIONS[node.op], node.level)
        return node

    if (products := program.products) is not None:  # A matrix of another shape lies whole on one rank.
        frames = [shard(frame, axes & BATCH_AXIS) for frame in products.frames]
        program = replace(program, products=replace(products, frames=frames))
    return program.rewritten(rule)
