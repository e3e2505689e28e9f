"""Finds the shorter form of a pass for the steps on which a periodic branch leaves its state alone.

Lookahead reads and writes its slow weights on one step in five. On the others a kernel runs this form instead.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from optgen.ir.cut import Sweep
from optgen.ir.node import FALSE, TRUE, Level, Node, find, load, substitute


class Quiet(NamedTuple):
    """The shorter form of a sweep, for the steps that take no periodic branch."""

    outcomes: Mapping[Node, bool]  # It stands in for the sweep when these conditions have these outcomes.
    sweep: Sweep  # with its reductions in the same order
    values: Mapping[Node, Node]  # what each node of the whole sweep has become


def quiet_form(sweep: Sweep) -> Quiet | None:
    """Returns the sweep's shorter form, or None if it has no periodic branch that can be left out."""
    outcomes: dict[Node, bool] = {}
    for operand, value in sweep.stores.items():
        path = _path_to(load(operand), value) if operand.role == "state" else None
        if path and find(path, ["mod"]) and all(outcomes.get(test, holds) is holds for test, holds in path.items()):
            outcomes |= path
    if not outcomes:
        return None
    handed = {node: node for node in sweep.nodes() if node.level != Level.ELEMENT or node in sweep.reloads}
    settled = {test: TRUE if holds else FALSE for test, holds in outcomes.items()}
    values = substitute([*sweep.reductions, *sweep.stores.values()], handed | settled)
    stores = {operand: values[value] for operand, value in sweep.stores.items() if values[value] is not load(operand)}
    quiet = Sweep(tuple(values[reduction] for reduction in sweep.reductions), stores, sweep.reloads)
    # Without a branch, an element's value may have become the tensor's, which no earlier pass has worked out.
    is_handed = all(node in handed or node.level in (Level.ELEMENT, Level.CONSTANT) for node in quiet.nodes())
    return Quiet(outcomes, quiet, values) if is_handed else None


def _path_to(stored: Node, value: Node) -> dict[Node, bool] | None:
    """Returns the outcomes of tensor-level conditions under which the value is the one already stored, or None."""
    pending, seen = [(value, dict[Node, bool]())], {value}
    for node, path in pending:
        if node is stored:
            return path
        if node.op == "select" and (test := node.arguments[0]).level.within(Level.TENSOR):
            for side, holds in zip(node.arguments[1:], (True, False), strict=True):
                if side not in seen and path.get(test, holds) is holds:
                    seen.add(side)
                    pending.append((side, path | {test: holds}))
    return None
