"""Says what a rule needs to know of a tensor beyond the element at hand, which a shard by itself does not show."""

from optgen.ir.node import Node, find
from optgen.ir.ops import REDUCTIONS
from optgen.lowering.lower import Lowered


def _reads_axes(lowered: Lowered) -> bool:
    """Says whether the rule tells a tensor's axes apart, or reads their lengths."""
    is_extent = (node.attribute.kind == "extent" for node in find(_all_roots(lowered), ["fact"]))
    return lowered.program.is_tiled or lowered.program.has_products or any(is_extent)


def reads_shape(lowered: Lowered) -> bool:
    """Says whether the rule would treat a tensor otherwise if its elements were laid out in other axes."""
    is_ndim = (node.attribute.kind == "ndim" for node in find(_all_roots(lowered), ["fact"]))
    return _reads_axes(lowered) or any(is_ndim)


def reads_whole_tensor(lowered: Lowered) -> bool:
    """Says whether the rule would treat a part of a tensor otherwise if it were given that part alone."""
    nodes = find(_all_roots(lowered), [*REDUCTIONS, "gather", "position", "fact"])
    return _reads_axes(lowered) or any(node.op != "fact" or node.attribute.kind == "numel" for node in nodes)


def _all_roots(lowered: Lowered) -> list[Node]:
    program = lowered.program
    return [*program.roots, *program.guards, *(program.view or ()), *(x.condition for x in lowered.requirements)]
