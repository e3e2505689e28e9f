"""Interprets the IR: with NumPy for guards, views and stored formats, and with any array library for matrix work."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from optgen.ir.node import Node, Operand, in_order, scalar
from optgen.ir.ops import BLOCK, OPS, Type

Meaning = Callable[[Node], Callable[..., Any]]  # gives the function that computes a node from its arguments' values


class Call(NamedTuple):
    result: Node
    function: Callable[..., Any]
    spent: Sequence[Node]  # the arguments that nothing reads after it


def calls_of(nodes: Sequence[Node], kept: Collection[Node], meaning: Meaning) -> list[Call]:
    """Lists the calls that compute these ordered nodes. Each value that is not `kept` is freed at its last use."""
    last_use = {argument: node for node in nodes for argument in node.arguments if argument not in kept}
    return [Call(node, meaning(node), [x for x in set(node.arguments) if last_use.get(x) is node]) for node in nodes]


def run(calls: Sequence[Call], values: dict[Node, Any]) -> None:
    """Adds the calls' results to `values`, which must hold what they start from."""
    for result, function, spent in calls:
        values[result] = function(*map(values.__getitem__, result.arguments))
        for node in spent:
            del values[node]


def evaluate(roots: Sequence[Node], leaf: Callable[[Node], Any]) -> list[Any]:
    """Computes the roots with NumPy. `leaf` gives the values of loads, hypers and facts, or None if unknown."""
    leaves, calls = _numpy_calls(tuple(roots))
    values = {node: scalar(node) if node.op == "const" else leaf(node) for node in leaves}
    with np.errstate(all="ignore"):
        run(calls, values)
    return [values[root] for root in roots]


@functools.lru_cache(maxsize=1024)
def _numpy_calls(roots: tuple[Node, ...]) -> tuple[list[Node], list[Call]]:
    nodes = in_order(roots)
    calls = calls_of([node for node in nodes if node.arguments], roots, lambda x: functools.partial(_operation, x.op))
    return [node for node in nodes if not node.arguments], calls


def evaluate_elements(roots: Sequence[Node], arrays: Mapping[Operand, npt.NDArray[Any]]) -> list[npt.NDArray[Any]]:
    """Computes a codec's nodes as flat arrays, with each operand holding what `arrays` gives for it."""
    loaded = {
        operand: array.astype(np.uint32 if operand.type is Type.BITS else np.float32).ravel().repeat(operand.block)
        for operand, array in arrays.items()
    }
    return evaluate(roots, lambda node: loaded[node.attribute])


def _operation(op: str, *arguments: Any) -> Any:
    if op == "block_max":
        return arguments[0].reshape(-1, BLOCK).max(axis=1).repeat(BLOCK)
    known = [argument for argument in arguments if argument is not None]
    if len(known) == len(arguments):
        return OPS[op].evaluate(*arguments)
    if op in ("and", "or") and known and bool(known[0]) is (op == "or"):
        return known[0]
    return None
