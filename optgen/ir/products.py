"""Splits a simplified program's matrix products off for the host library.

All that lies between two products goes with them. What comes before is stored to scratch operands, and what comes
after loads from others, so the fused passes on either side are the usual ones.
A scratch matrix is in `matmul_dtype` only where the rule rounds it anyway.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from optgen.ir.codecs import HALF, Codec
from optgen.ir.node import Level, Node, Operand, apply, in_order, load, rewrite
from optgen.ir.ops import PRODUCT_OPS, REDUCTIONS, Type
from optgen.ir.program import Products, Program

_REARRANGEMENTS = ("transpose", "square")


def split_products(program: Program) -> Program:
    if not program.has_products:
        return program
    nodes = in_order(program.roots)
    hosted = _hosted(nodes)
    read_by_host = [x for node in nodes if node in hosted for x in node.arguments]
    read_by_kernels = [*(x for node in nodes if node not in hosted for x in node.arguments), *program.roots]
    given = [x for x in read_by_host if x not in hosted and x.op != "const"]
    results = [x for x in read_by_kernels if x in hosted]
    exact = read_unrounded([node for node in nodes if node in hosted], results)
    inputs = _scratch("factor", given, lambda node: node not in exact, program)
    outputs = _scratch("product", results, is_rounded, program)

    on_host = rewrite(outputs, lambda node: node, {node: _loaded(node, operand) for node, operand in inputs.items()})
    products = Products(
        program.matmul_dtype,
        {operand: _as_number(node) for node, operand in inputs.items()},
        {operand: _as_number(on_host[node]) for node, operand in outputs.items()},
    )
    stores = {o: Codec(o, o.dtype).encode(value, HALF)[0] for o, value in products.inputs.items()}
    program = program.substituted({node: _loaded(node, operand) for node, operand in outputs.items()})
    return replace(program, stores={**stores, **program.stores}, products=products)


def read_unrounded(nodes: Sequence[Node], results: Iterable[Node]) -> set[Node]:
    """The results, and what these nodes, which are in order, read other than to round it."""
    exact = set(results)
    for node in reversed(nodes):
        if node.op not in PRODUCT_OPS or (node.op in _REARRANGEMENTS and node in exact):
            exact.update(node.arguments)
    return exact


def is_rounded(node: Node) -> bool:
    """Whether the value loses nothing in `matmul_dtype`."""
    while node.op in _REARRANGEMENTS:
        node = node.arguments[0]
    return node.op == "rounded"


def _is_foreign(node: Node) -> bool:
    """Whether no pass over the tensor's own elements can compute it."""
    shapes = (node.level, node.attribute) if node.op in REDUCTIONS else (node.level,)
    return node.op in PRODUCT_OPS or not all(level.within(Level.ELEMENT) for level in shapes)


def _hosted(nodes: list[Node]) -> set[Node]:
    before = set(in_order(node for node in nodes if _is_foreign(node)))
    hosted: set[Node] = set()
    at_hand: set[Node] = set()  # what the library computes or is given
    for node in nodes:
        # The library adds a scaled matrix to a product for free, which leaves one matrix less to pass.
        matrices = [_unscaled(term) for term in node.arguments] if node.op in ("add", "sub") else []
        if any(x.op == "matmul" for x in matrices) and at_hand.issuperset(matrices):
            hosted.update([node, *(term for term in node.arguments if term not in matrices)])
        elif _is_foreign(node) or (node in before and not hosted.isdisjoint(node.arguments)):
            hosted.add(node)
        if node in hosted:
            at_hand.update([node, *node.arguments])
    return hosted


def _unscaled(term: Node) -> Node:
    if term.op != "mul":
        return term
    matrices = [x for x in term.arguments if not x.level.within(Level.TENSOR)]
    return matrices[0] if len(matrices) == 1 else term


def _scratch(
    prefix: str, nodes: list[Node], may_round: Callable[[Node], bool], program: Program
) -> dict[Node, Operand]:
    narrowest = program.matmul_dtype if program.rounds_factors else program.dtype
    return {
        node: Operand(
            "scratch",
            f"{prefix}.{index}",
            Level(node.level | Level.TENSOR),
            narrowest if node.level == Level.ELEMENT and may_round(node) else program.dtype,
        )
        for index, node in enumerate(dict.fromkeys(nodes))
    }


def _as_number(node: Node) -> Node:
    return apply("number", node) if node.type is Type.BOOL else node


def _loaded(node: Node, operand: Operand) -> Node:
    return apply("ne", load(operand), 0) if node.type is Type.BOOL else load(operand)
