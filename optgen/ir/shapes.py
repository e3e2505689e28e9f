"""Turns a level's symbolic lengths into values of a program, or into the shape that they have for one tensor."""

from __future__ import annotations

import functools
import math

from optgen.ir.evaluate import evaluate
from optgen.ir.node import BATCH_AXIS, COLUMNS, ROWS, Level, Node, Operand, apply, const, fact, substitute


def whole_length(view: tuple[Node, ...] | None, length: Node | None) -> Node:
    """Returns one of a level's lengths as a value of the program, for the whole tensor and not a shard."""
    if length is None:
        return const(1)
    return substitute([length], {ROWS: _from_end(view, -2), COLUMNS: _from_end(view, -1)})[length]


def _from_end(view: tuple[Node, ...] | None, index: int) -> Node:
    if view is None:
        return fact("extent", index)
    return view[index] if len(view) >= -index else const(1)


def elements_per_value(view: tuple[Node, ...] | None, source: Level, target: Level) -> Node:
    """Returns how many values of the source level lie behind each value of the target level."""
    if (source, target) == (Level.ELEMENT, Level.TENSOR):
        return fact("numel")
    area = apply("mul", _from_end(view, -2), _from_end(view, -1))
    lengths = [apply("div", fact("numel"), apply("max", area, 1))] if source & ~target & BATCH_AXIS else []
    pairs = ((source.down, target.down), (source.across, target.across))
    lengths += [whole_length(view, length) for length, kept in pairs if length and not kept]
    return functools.reduce(lambda a, b: b if a is const(1) else apply("mul", a, b), lengths, const(1))


def level_shape(level: Level, viewed: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of a tensor's values at a level. It has two axes or more, and reduced ones have length 1."""
    *batch, rows, columns = (1,) * (2 - len(viewed)) + viewed
    known = {None: 1, ROWS: rows, COLUMNS: columns}

    def evaluated(length: Node | None) -> int:
        return known[length] if length is None or length in known else int(evaluate([length], known.get)[0])

    return (*(length if level & BATCH_AXIS else 1 for length in batch), *map(evaluated, level.axes))


def operand_shape(operand: Operand, shape: tuple[int, ...], viewed: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of an operand's array, for a tensor of this shape and view. Reduced axes have length 1."""
    level = operand.level
    if level.has_own_shape:
        return own_shape(operand, viewed)
    if level == Level.ELEMENT:
        return stored_shape(operand, shape)
    if level.within(Level.TENSOR):
        return ()
    return level_shape(level, viewed)[max(2 - len(viewed), 0) :]


def own_shape(operand: Operand, viewed: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape of an operand whose level has a shape of its own."""
    return stored_shape(operand, level_shape(operand.level, viewed))


def stored_shape(operand: Operand, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the operand's shape for a variable of this shape. They differ only for the scales of 8-bit blocks."""
    if operand.block == 1:
        return shape
    kept = len(shape) - 1 if operand.level.has_own_shape else 1
    return (*shape[:kept], math.prod(shape[kept:]) // operand.block)
