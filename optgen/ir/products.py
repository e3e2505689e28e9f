"""Splits a simplified program's matrix products off for the host library.

What comes before the products is stored to scratch operands, and what comes after loads from others, so the fused
passes on either side are the usual ones. The library works in stages, with more such passes between them. Work
between two products stays with the library only when there is too little of it to be worth a stage.
A scratch matrix is in `matmul_dtype` only where the rule rounds it anyway.
"""

import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from optgen.ir.codecs import HALF, Codec
from optgen.ir.node import Level, Node, Operand, apply, in_order, load, rewrite
from optgen.ir.ops import PRODUCT_OPS, REDUCTIONS, Type
from optgen.ir.program import Products, Program

_REARRANGEMENTS = ("transpose", "recast")
_OPERATIONS_PER_STAGE = 3  # A stage moves as much memory as this many of the library's elementwise calls.
_MOST_FUSED_STAGES = 8  # Each stage has its own scratch and its own kernel to compile.


def split_products(program: Program) -> Program:
    if not program.has_products:
        return program
    nodes = in_order(program.roots)
    stages = _cheaper_stages(nodes, program)
    hosted = [node for node in nodes if node in stages]
    read_by_kernels = [*(x for node in nodes if node not in stages for x in node.arguments), *program.roots]
    results = {x: stages[x] for x in read_by_kernels if x in stages}
    exact = read_unrounded(hosted, results)
    inputs = _scratch("factor", _given(results, stages), lambda node: node not in exact, program)
    outputs = _scratch("product", results, is_rounded, program)

    on_host = rewrite(outputs, lambda node: node, {node: _loaded(node, operand) for node, operand in inputs.items()})
    products = Products(
        {operand: _as_number(node) for node, operand in inputs.items()},
        {operand: _as_number(on_host[node]) for node, operand in outputs.items()},
    )
    stores = {o: Codec(o, o.dtype).encode(value, HALF)[0] for o, value in products.inputs.items()}
    program = replace(program, stores={**stores, **program.stores}, products=products)
    return program.substituted({node: _loaded(node, operand) for node, operand in outputs.items()})


def first_stages(
    results: Iterable[tuple[Node, int]], stop: Callable[[Node], bool] = lambda _: False
) -> dict[Node, int]:
    """The first stage that needs each node, given the stage of each result. A node where `stop` holds is a leaf."""
    needed: dict[Node, int] = {}
    for result, stage in sorted(results, key=lambda each: each[1]):
        needed |= {node: stage for node in in_order([result], stop) if node not in needed}
    return needed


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


def _cheaper_stages(nodes: list[Node], program: Program) -> dict[Node, int]:
    """The nodes that the library computes, and the stage of each."""
    between = set(in_order(node for node in nodes if _is_foreign(node)))
    unfused, fused = (_stages(nodes, _hosted(nodes, kept), program) for kept in (between, set()))
    spared = sum(node.level == Level.ELEMENT for node in unfused.keys() - fused.keys())
    fewer, more = (1 + max(stages.values()) for stages in (unfused, fused))
    return fused if more <= _MOST_FUSED_STAGES and spared > _OPERATIONS_PER_STAGE * (more - fewer) else unfused


def _stages(nodes: list[Node], hosted: set[Node], program: Program) -> dict[Node, int]:
    """Each hosted node runs in the first stage that has its arguments."""
    sources = {node: node.arguments for node in nodes} | {g: (share,) for g, share in program.contributions.items()}
    earliest: dict[Node, int] = {}
    for node in graphlib.TopologicalSorter(sources).static_order():
        # A kernel can read a stage's result only once that stage has ended.
        earliest[node] = max((earliest[x] + (x in hosted and node not in hosted) for x in sources[node]), default=0)
    return {node: earliest[node] for node in hosted}


def _given(results: Mapping[Node, int], stages: Mapping[Node, int]) -> dict[Node, int]:
    """What the kernels hand to the library, and the first stage that reads each."""
    needed = first_stages(results.items(), stop=lambda node: node not in stages)
    return {node: stage for node, stage in needed.items() if node not in stages and node.op != "const"}


def _hosted(nodes: list[Node], kept: set[Node]) -> set[Node]:
    """What only the library can compute, and those of the `kept` nodes that read its results."""
    hosted: set[Node] = set()
    at_hand: set[Node] = set()  # what the library computes or is given
    for node in nodes:
        # The library adds a scaled matrix to a product for free, which leaves one matrix less to pass.
        matrices = [_unscaled(term) for term in node.arguments] if node.op in ("add", "sub") else []
        if any(x.op == "matmul" for x in matrices) and at_hand.issuperset(matrices):
            hosted.update([node, *(term for term in node.arguments if term not in matrices)])
        elif _is_foreign(node) or (node in kept and not hosted.isdisjoint(node.arguments)):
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
    prefix: str, stages: Mapping[Node, int], may_round: Callable[[Node], bool], program: Program
) -> dict[Node, Operand]:
    narrowest = program.matmul_dtype if program.rounds_factors else program.dtype
    return {
        node: Operand(
            "scratch",
            f"{prefix}.{index}",
            node.level | Level.TENSOR,
            narrowest if node.level == Level.ELEMENT and may_round(node) else program.dtype,
            stage=stage,
        )
        for index, (node, stage) in enumerate(stages.items())
    }


def _as_number(node: Node) -> Node:
    return apply("number", node) if node.type is Type.BOOL else node


def _loaded(node: Node, operand: Operand) -> Node:
    return apply("ne", load(operand), 0) if node.type is Type.BOOL else load(operand)
