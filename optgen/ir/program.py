"""A `Program` is one step of one variant of a rule: pure values, and the operands that they are stored to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from optgen.dtypes import itemsize
from optgen.ir.labels import Labels, relabelled
from optgen.ir.node import TRUE, Level, Node, Operand, find, in_order, rewrite
from optgen.ir.ops import MATRIX_OPS, REDUCTIONS

STEP = Operand("state", "step", Level.TENSOR, "float64")  # the updates applied so far
MODEL_STEP = replace(STEP, level=Level.MODEL)
FLAG_SUFFIX = ".initialized"  # a state `x` whose first value is not a constant has a state `x.initialized`


def companions(names: Collection[str], suffix: str) -> set[str]:
    """Returns the stored names that are another of them with this suffix, as a flag's or a scale's name is.

    The suffix alone does not tell, since a state called `scale` in a function `f` is stored as `f.scale`.
    """
    return {name + suffix for name in names}.intersection(names)


class Access(Enum):
    """How the gradient arrives, and which rows (slices of axis 0) the rule runs on."""

    DENSE = "dense"
    SCATTERED = "scattered"  # sparse; every row, with zeros for the absent ones
    LAZY = "lazy"  # sparse; each touched row, with its gradients summed
    REPEATED = "repeated"  # sparse; once for each id, in order

    @property
    def is_lazy(self) -> bool:
        return self in (Access.LAZY, Access.REPEATED)


@dataclass(frozen=True, eq=False)
class Products:
    """The part of a rule that kernels over the tensor's own shape cannot run. Its operands have their true levels."""

    inputs: Mapping[Operand, Node]  # the scratch that kernels give the host library, and what they store to each
    outputs: Mapping[Operand, Node]  # the library's results, from loads of the inputs and of arrays as they lie
    frames: Sequence[Program]  # the kernels' work on other shapes


@dataclass(frozen=True, eq=False)
class Program:
    """One step of one variant of a rule."""

    name: str
    dtype: str  # of element-level arithmetic
    stores: Mapping[Operand, Node]  # the param and every state; they happen only if `applied`
    applied: Node = TRUE
    reports: Mapping[str, Node] = field(default_factory=dict)  # model- and tensor-level values for the caller
    contributions: Mapping[Node, Node] = field(default_factory=dict)  # each `gather`, and this tensor's share of it
    view: tuple[Node, ...] | None = None
    guards: Mapping[Node, bool | None] = field(default_factory=dict)  # the conditions that select this variant
    labels: Labels = field(default_factory=dict)
    access: Access = Access.DENSE
    matmul_dtype: str = "float32"  # that products round their factors to
    products: Products | None = None  # once they are split off for the host library
    frame: Level = Level.ELEMENT  # the true shape of what this program takes for the tensor's elements
    # For lazy access: a dense program over the whole table. It runs once the step is known to apply, before any store.
    prelude: Program | None = None
    is_prelude: bool = False
    when: Node = TRUE  # a prelude is run only for the tensors where this holds

    @property
    def roots(self) -> list[Node]:
        own = [self.applied, self.when, *self.contributions.values(), *self.reports.values(), *self.stores.values()]
        return own + self.prelude.roots if self.prelude else own

    @property
    def is_main(self) -> bool:
        """Says whether it is a tensor's own program, and neither its prelude nor the work on another shape."""
        return not self.is_prelude and self.frame == Level.ELEMENT

    @property
    def states(self) -> list[Operand]:
        return [operand for operand in self.operands if operand.role == "state"]

    @functools.cached_property
    def tensor_states(self) -> list[Operand]:
        """The states that each tensor has its own of."""
        return [operand for operand in self.states if operand.level != Level.MODEL]

    @functools.cached_property
    def model_effects(self) -> frozenset[object]:
        """All that the program stores, reports and decides for the whole model."""
        stores = (store for store in self.stores.items() if store[0].level == Level.MODEL)
        reports = (report for report in self.reports.items() if report[1].level != Level.TENSOR)
        return frozenset([*stores, *reports, *{self.applied} - {TRUE}])

    @functools.cached_property
    def has_products(self) -> bool:
        """Says whether it has matrix operations, or matrices of another shape than the tensor."""
        nodes = in_order(self.roots)
        levels = [node.attribute if node.op in REDUCTIONS else node.level for node in nodes]
        levels += [operand.level for operand in self.stores]
        return any(node.op in MATRIX_OPS for node in nodes) or any(level.has_own_shape for level in levels)

    @property
    def has_blocks(self) -> bool:
        return any(operand.block > 1 for operand in self.operands)

    @property
    def rounds_factors(self) -> bool:
        return itemsize(self.matmul_dtype) < itemsize(self.dtype)

    @functools.cached_property
    def operands(self) -> list[Operand]:
        return list(dict.fromkeys([*self.stores, *(node.attribute for node in find(self.roots, ["load"]))]))

    @functools.cached_property
    def is_tiled(self) -> bool:
        """Says whether any value is per row, column or matrix, so that a pass has to know where an element lies."""
        levels = {node.level for node in in_order(self.roots)} | {operand.level for operand in self.stores}
        levels |= {node.attribute for node in find(self.roots, REDUCTIONS)}
        return bool(levels & {Level.MATRIX, Level.ROW, Level.COLUMN})

    def substituted(self, replacements: Mapping[Node, Node]) -> Program:
        return self.rewritten(lambda node: node, replacements)

    def rewritten(self, rule: Callable[[Node], Node], replacements: Mapping[Node, Node] | None = None) -> Program:
        """Returns the program with `rewrite` applied to all of its values."""
        new = rewrite(self.roots, rule, replacements)
        return replace(
            self,
            stores={operand: new[value] for operand, value in self.stores.items()},
            applied=new[self.applied],
            when=new[self.when],
            prelude=self.prelude and self.prelude.substituted(new),
            reports={name: new[value] for name, value in self.reports.items()},
            contributions={gather: new[share] for gather, share in self.contributions.items()},
            labels=relabelled(self.labels, new),
        )
