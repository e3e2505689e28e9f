"""Cuts localized programs into the fewest passes over the elements, and then moves the fewest bytes in them.

Between passes an element value is recomputed, never stored for its own sake. The choices are the pass in which each
reduction is taken, and the pass in which each operand is stored: later passes can load that instead of its sources.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from optgen.dtypes import itemsize
from optgen.errors import SettingError
from optgen.ir.link import Unit
from optgen.ir.node import Level, Node, Operand, find, in_order, load
from optgen.ir.ops import REDUCTIONS
from optgen.ir.program import Access, Program

MAX_PASSES = 64
_MAX_TRIALS = 100  # keeps compile time linear in a rule's length

Choice = Mapping[Node | Operand, int]  # the pass of each reduction and of each stored operand


@dataclass(frozen=True)
class Sweep:
    """One variant's work in one pass over its elements."""

    reductions: tuple[Node, ...]
    stores: Mapping[Operand, Node]
    reloads: Mapping[Node, Operand]  # values that an earlier pass stored

    @property
    def links(self) -> tuple[Sweep]:
        return (self,)

    def nodes(self) -> list[Node]:
        """Lists the nodes that the sweep computes, in order, after the loads and coarser values that it starts from."""
        roots = [*(reduction.arguments[0] for reduction in self.reductions), *self.stores.values()]
        return in_order(roots, stop=lambda node: node.level != Level.ELEMENT or node in self.reloads)

    def loads(self) -> dict[Node, Operand]:
        elements = (node for node in self.nodes() if node.level == Level.ELEMENT)
        return {x: self.reloads.get(x, x.attribute) for x in elements if x.op == "load" or x in self.reloads}


def bytes_per_element(operand: Operand) -> float:
    return itemsize(operand.dtype) / operand.block


def is_element_reduction(node: Node) -> bool:
    return node.op in REDUCTIONS and node.attribute == Level.ELEMENT


def is_product(node: Node) -> bool:
    return node.op == "load" and node.attribute.role == "scratch"


def decides_first(unit: Unit) -> bool:
    """Says whether a step that may be skipped can find that out before any products, which can then run in waves."""
    pending = find([unit.applied, *unit.reports.values()], ["gather"])
    for gather in pending:
        nodes = in_order(p.contributions[gather] for p in unit.variants if gather in p.contributions)
        if any(map(is_product, nodes)):
            return False
        pending += [node for node in nodes if node.op == "gather" and node not in pending]
    return unit.applied.op != "const"


def cut(unit: Unit) -> list[list[Sweep]]:
    """Returns the sweeps of each variant. All variants have the same number, of which some may be empty."""
    timing = _Timing(unit)
    return [_Search(program, timing).best() for program in unit.variants]


class _Timing:
    """Works out the depths that all variants share. A value's depth is how many passes must end before it is known."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._shared: dict[Node | int, int | None] = {}
        self._decides_first = decides_first(unit)
        self.decision = 0 if unit.applied.op == "const" else self._deepest([unit.applied, *unit.reports.values()])
        depths = self.depths(unit.roots, {})
        assert depths is not None
        stored = [depths[v] for p in unit.variants for o, v in p.stores.items() if o.level == Level.ELEMENT]
        self.passes = max(self.decision + 1, *(depth + 1 for depth in stored), *depths.values())
        if self.passes > MAX_PASSES:  # each recomputes what the earlier ones did
            raise SettingError(f"the rule's reductions need {self.passes:,} passes in a row; the most is {MAX_PASSES}")

    def depths(self, roots: list[Node], choice: Choice) -> dict[Node, int] | None:
        """Returns each node's depth, or None if `choice` takes a reduction too early.

        A reduction that `choice` leaves out is taken as early as it can be.
        """
        depths: dict[Node, int] = {}
        for node in in_order(roots):
            depth = max((depths[argument] for argument in node.arguments), default=0)
            if is_element_reduction(node):
                if choice.get(node, depth) < depth:
                    return None
                depth = choice.get(node, depth) + 1
            elif node.op == "gather" or is_product(node):
                depth = self.shared(node if node.op == "gather" else node.attribute.stage)
            depths[node] = depth
        return depths

    def shared(self, source: Node | int) -> int:
        """Returns the depth of a gather, or of the matrix products in the stage with this number."""
        if source not in self._shared:
            self._shared[source] = None
            variants = self._unit.variants
            if isinstance(source, Node):
                depth = self._deepest([p.contributions[source] for p in variants if source in p.contributions])
            else:
                stores = (each for program in variants for each in program.stores.items())
                depth = 1 + self._deepest([v for o, v in stores if o.role == "scratch" and o.stage == source])
                depth = max(depth, 1 + self.decision) if self._decides_first else depth
            self._shared[source] = depth
        known = self._shared[source]
        if known is None:
            raise SettingError(
                "some tensors' matrix products wait for a model-level reduction of other tensors' products, "
                'which needs backend="numpy" or "xla"'
            )
        return known

    def _deepest(self, roots: list[Node]) -> int:
        return max((self.depths(roots, {}) or {}).values(), default=0)


class _Search:
    """Searches one variant's choices for the fewest bytes, by changing one pass number at a time."""

    def __init__(self, program: Program, timing: _Timing) -> None:
        self._program, self._timing = program, timing
        self._stores = {o: v for o, v in program.stores.items() if o.level == Level.ELEMENT and v is not load(o)}
        self._reductions = [node for node in in_order(program.roots) if is_element_reduction(node)]
        # With repeated ids the whole rule has to end for one occurrence before it starts for the next.
        self._movable = [o for o in self._stores if o.role != "scratch" and program.access is not Access.REPEATED]
        self._trials = 0

    def best(self) -> list[Sweep]:
        timing = self._timing
        depths = timing.depths(self._program.roots, {})
        assert depths is not None
        late: dict[Node | Operand, int] = {reduction: depths[reduction] - 1 for reduction in self._reductions}
        for operand in self._stores:
            late[operand] = (timing.shared(operand.stage) if operand.role == "scratch" else timing.passes) - 1
        # Two states that read the same gradient save nothing until both are stored early: start from both ends.
        starts = (late, self._stored_early(late))
        return self._sweeps(min(map(self._descend, starts), key=self._cost))

    def _stored_early(self, choice: Choice) -> Choice:
        for operand in self._movable * 2:
            earlier = ({**choice, operand: index} for index in range(choice[operand]) if self._may_try())
            choice = next((candidate for candidate in earlier if self._cost(candidate) < np.inf), choice)
        return choice

    def _descend(self, choice: Choice) -> Choice:
        while True:
            cost = self._cost(choice)
            better = next((candidate for candidate in self._neighbours(choice) if self._cost(candidate) < cost), None)
            if better is None:
                return choice
            choice = better

    def _neighbours(self, choice: Choice) -> Iterator[Choice]:
        items: list[Node | Operand] = [*self._reductions, *self._movable]
        for item in items:
            for index in range(self._timing.passes):
                if index != choice[item] and self._may_try():
                    yield {**choice, item: index}

    def _may_try(self) -> bool:
        self._trials += 1
        return self._trials <= _MAX_TRIALS

    def _sweeps(self, choice: Choice) -> list[Sweep]:
        exact = (o for o in self._stores if o.role != "scratch" and o.dtype == self._program.dtype)
        reloadable = {o: x for o in exact if (x := self._stores[o]).level == Level.ELEMENT and x.arguments}
        return [
            Sweep(
                tuple(reduction for reduction in self._reductions if choice[reduction] == index),
                {operand: value for operand, value in self._stores.items() if choice[operand] == index},
                {value: operand for operand, value in reloadable.items() if choice[operand] < index},
            )
            for index in range(self._timing.passes)
        ]

    def _cost(self, choice: Choice) -> float:
        """Returns the bytes moved per element, or infinity if a value is read before it exists or once replaced."""
        program, timing = self._program, self._timing
        depths = timing.depths(program.roots, choice)
        if depths is None or any(depths[share] > timing.shared(g) for g, share in program.contributions.items()):
            return np.inf
        for operand, value in program.stores.items():
            if operand.role == "scratch":
                if depths[value] >= timing.shared(operand.stage):
                    return np.inf
            elif operand in self._stores and choice[operand] < max(depths[value], timing.decision):
                return np.inf
        cost = 0.0
        for index, sweep in enumerate(self._sweeps(choice)):
            loads = sweep.loads()
            if any(node.op == "load" and choice.get(operand, index) < index for node, operand in loads.items()):
                return np.inf
            cost += sum(map(bytes_per_element, [*loads.values(), *sweep.stores]))
        return cost
