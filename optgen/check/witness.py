"""Has a backend show what it decomposed, solved or sorted, and what came of it.

Several results can be right, and a small change in a matrix can turn its eigenvectors far. So no interval could hold
them and still say anything. The rule is given further states that keep each such argument and result. The results are
judged by their residuals, and the rest of the step is then bounded from the results that the backend itself had.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from optgen.check import residuals, storage
from optgen.check.compare import Mismatch
from optgen.check.interpreter import stack_shape
from optgen.check.intervals import Array, Interval, grid_of, point
from optgen.check.oracle import TensorOracle
from optgen.ir.branches import as_condition, needed_when
from optgen.ir.node import ONE, Level, Node, Operand, apply, argument_levels, factors, load, make
from optgen.ir.ops import DECOMPOSITIONS, WITNESSED_OPS
from optgen.ir.program import Program
from optgen.language.spec import Spec

WITNESS_PREFIX = "the "  # No name in a spec has a space.


class Witness(NamedTuple):
    """One decomposition, solve or sort, and the added states that keep its arguments and results."""

    node: Node
    is_run: Node
    arguments: dict[Operand, tuple[Node, Level]]
    results: dict[Operand, tuple[Node, Level]]


@functools.lru_cache(maxsize=32)
def witnessed(spec: Spec) -> Spec:
    """Returns the spec with the added states."""
    return replace(spec, instrument=_with_witnesses)


@functools.lru_cache(maxsize=256)
def witnesses(program: Program) -> list[Witness]:
    """Lists a program's witnesses, which are the same before and after it has been given their states."""

    def kept(what: str, values: list[tuple[Node, Level]]) -> dict[Operand, tuple[Node, Level]]:
        states = {}
        for index, (value, level) in enumerate(values, 1):
            name = f"{WITNESS_PREFIX}{level.lengths} {what} {index}"
            states[Operand("state", name, _apart(level), program.dtype)] = value, level
        return states

    own = replace(program, stores={o: x for o, x in program.stores.items() if not o.name.startswith(WITNESS_PREFIX)})
    found: list[Witness] = []
    for node, when in needed_when(own.roots).items():
        if node.op in WITNESSED_OPS:
            name = f"{node.op}#{len(found) + 1}"
            arguments = kept(f"{name} argument", list(zip(node.arguments, argument_levels(node), strict=True)))
            results = [(x, x.level) for x in (factors(node) if node.op in DECOMPOSITIONS else [node])]
            found.append(Witness(node, as_condition(when), arguments, kept(f"{name} result", results)))
    return found


def _with_witnesses(program: Program) -> Program:
    stores = {
        operand: apply("select", each.is_run, make("recast", (value,), level, operand.level), load(operand))
        for each in witnesses(program)
        for operand, (value, level) in (each.arguments | each.results).items()
    }
    return replace(program, stores={**program.stores, **stores})


def _apart(level: Level) -> Level:
    """Respells a level as a shape of its own. Such a state is never narrowed unless it is a running average."""
    return level if level.has_own_shape else Level.matrix(apply("max", level.down or ONE, 0), level.across or ONE)


def testimony(program: Program, after: storage.Arrays) -> dict[Node, Interval]:
    """Reads the results that an applied step has left. Those of a branch that it did not take are stale, and unread."""
    results = (item for each in witnesses(program) for item in each.results.items())
    return {node: point(_stacked(after[operand.name])) for operand, (node, _) in results if operand.name in after}


def require_sound(owner: str, oracle: TensorOracle, after: storage.Arrays) -> None:
    for each in witnesses(oracle.program):
        if oracle.value(each.is_run).low.item():
            for fault in _faults(each, oracle, after):
                argument = next(iter(each.arguments)).name
                raise Mismatch(f"{owner}'s `{each.node.op}` is wrong: {fault}\n  {argument} was {after[argument]}")


def _faults(witness: Witness, oracle: TensorOracle, after: storage.Arrays) -> Iterator[str]:
    node = witness.node
    arrays = [_stacked(after[operand.name]).astype(float) for operand in (*witness.arguments, *witness.results)]
    if node.op == "argsort":  # A backend may sort numbers that are wider than its states.
        keys = oracle.value(node.arguments[0]).broadcast(stack_shape(node.level, oracle.extents))
        return residuals.of_order(keys, arrays[-1])
    return residuals.of_matrices(node.op, arrays, grid_of(oracle.program.dtype))


def _stacked(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-2]), *array.shape[-2:])
