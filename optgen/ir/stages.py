"""The stages that a schedule is made of: passes of kernels, all-reduces, and runs of the matrix library.

An element pass streams the tensors. A pass of any other level folds the partial results that finer passes left,
computes its own values in float64, and exports those that another level reads.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from optgen.ir.cut import Sweep, bytes_per_element
from optgen.ir.link import Unit
from optgen.ir.node import TRUE, Level, Node, Operand, any_of, in_order
from optgen.ir.ops import REDUCTIONS
from optgen.ir.periodic import quiet_form

MODEL = -1  # in place of a variant's index, for what belongs to no tensor


@dataclass(frozen=True)
class Fold:
    """One variant's work in one pass of a level coarser than the element."""

    level: Level
    exports: tuple[Node, ...]
    reductions: tuple[Node, ...]  # those whose arguments are at this level
    stores: Mapping[Operand, Node]
    outputs: Mapping[str | None, Node] = field(default_factory=dict)  # the reports, and for None the decision
    applied: Node = TRUE  # the condition on its stores to state

    @property
    def roots(self) -> list[Node]:
        arguments = (reduction.arguments[0] for reduction in self.reductions)
        return [*self.exports, *arguments, *self.stores.values(), *self.outputs.values(), self.applied]

    def nodes(self) -> list[Node]:
        """Lists the nodes that the fold computes, in order, after the values that it starts from."""
        return nodes_of_pass(self.roots, self.level)

    def loads(self) -> dict[Node, Operand]:
        return {node: node.attribute for node in self.nodes() if node.op == "load" and node.level == self.level}

    @property
    def links(self) -> tuple[Fold]:
        return (self,)


@dataclass(frozen=True)
class Chain:
    """Sweeps and folds that each chunk of elements runs one after another, in one pass: see `fuse.py`."""

    links: tuple[Sweep | Fold, ...]

    @property
    def stores(self) -> dict[Operand, Node]:
        return {operand: value for link in self.links for operand, value in link.stores.items()}


Work = Sweep | Fold | Chain


def element_traffic(work: Work, is_quiet: bool = False) -> tuple[list[Operand], list[Operand]]:
    """Lists the element-level arrays that the work reads from memory, and those that it writes.

    An array that an earlier link of a chain has touched is in the cache, and is not counted again.
    """
    reads: list[Operand] = []
    writes: list[Operand] = []
    for whole in (link for link in work.links if isinstance(link, Sweep)):
        sweep = quiet.sweep if is_quiet and (quiet := quiet_form(whole)) else whole
        reads += [operand for operand in sweep.loads().values() if operand not in (*reads, *writes)]
        writes += sweep.stores
    return reads, writes


@dataclass(frozen=True)
class Pass:
    """One launch over the values of one level."""

    level: Level
    work: dict[int, Work]  # by variant

    @property
    def reads(self) -> set[Operand]:
        links = (link for work in self.work.values() for link in work.links)
        return {operand for link in links for operand in link.loads().values()}

    @property
    def writes(self) -> set[Operand]:
        return {operand for work in self.work.values() for operand in work.stores}


@dataclass(frozen=True)
class AllReduce:
    """A stage that combines partial results across the shards of each tensor."""

    nodes: Mapping[int, tuple[Node, ...]]  # by variant; each combines its argument's export in place


@dataclass(frozen=True)
class MatrixProducts:
    """The host library runs one stage of every variant's `Program.products`."""

    stage: int


Stage = Pass | AllReduce | MatrixProducts


@dataclass(frozen=True, eq=False)
class Schedule:
    """A unit's stages in order, with all else that the CPU's or CUDA's kernels are built for."""

    unit: Unit
    stages: tuple[Stage, ...]
    chunk_levels: tuple[Level, ...]  # for each variant, the coarsest level of which its chunks hold whole values
    has_layouts: bool  # whether arrays may be strided: the code for that costs a GPU registers even when unused
    columns: tuple[int, ...]  # for each variant, the length of its rows if the kernels are built for just one; or 0

    @property
    def passes(self) -> list[Pass]:
        return [stage for stage in self.stages if isinstance(stage, Pass)]

    def when(self, stage: Stage) -> Node:
        """Returns the condition on a tensor without which the stage has nothing to do for it."""
        if not isinstance(stage, Pass) or MODEL in stage.work:
            return TRUE
        return any_of(self.unit.variants[variant].when for variant in stage.work)

    def work_of(self, variant: int) -> list[Sweep | Fold]:
        return [link for stage in self.passes if variant in stage.work for link in stage.work[variant].links]

    def bytes_per_element(self, variant: int, is_quiet: bool = False) -> float:
        """Returns the bytes that element passes move for each element. A quiet step takes no periodic branch."""
        work = (stage.work[variant] for stage in self.passes if variant in stage.work)
        traffic = (operands for each in work for operands in element_traffic(each, is_quiet))
        return sum(map(bytes_per_element, itertools.chain.from_iterable(traffic)))


def nodes_of_pass(roots: Iterable[Node], level: Level) -> list[Node]:
    """Lists what a pass of this level computes for the roots, down to reductions and values of other levels."""
    return in_order(roots, stop=lambda node: node.level != level or node.op in (*REDUCTIONS, "all_reduce"))
