"""Lowers `view blocks(m, n)`, which runs the rest of a def on each block of each matrix.

The blocks at a matrix's edges may be shorter, so they come in up to four shapes. The body is lowered once for each, as
if such a block were the tensor. Its nodes are then moved to levels that have one matrix for each of those blocks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from optgen.ir.labels import Label
from optgen.ir.node import (
    COLUMNS,
    ROWS,
    TRUE,
    Level,
    Node,
    Operand,
    Partition,
    apply,
    const,
    in_order,
    load,
    make,
    substitute,
)
from optgen.ir.ops import OPS, Type
from optgen.ir.shapes import whole_length
from optgen.language.diagnostics import fault
from optgen.language.syntax import Span
from optgen.lowering.scope import Scope
from optgen.lowering.shapes import bare
from optgen.lowering.values import Unusable, Value, number

# What the names of their states start with, by whether the blocks lie at the bottom edge and at the right one.
_PREFIXES = {(False, False): "", (False, True): "last_columns.", (True, False): "last_rows.", (True, True): "corner."}


def for_each_block(
    scope: Scope, height: int, width: int, body: Callable[[], Value], labels: dict[Node, Label], span: Span
) -> Value:
    """Lowers the body for each shape of block, and joins what it returns into the tensor's shape."""
    scope.use_matrices()
    scope.tensor_used = True
    edges = [_edges(scope, ROWS, height), _edges(scope, COLUMNS, width)]
    results = []
    for index, at_edges in enumerate(itertools.product(*edges)):
        blocks = _Blocks(scope, Partition(height, width, *at_edges), (*scope.frame.site, -1 - index))
        named_before = len(labels)
        results.append(blocks.run(body, span))
        for inner in list(labels)[named_before:]:
            label = labels.pop(inner)
            labels.setdefault(blocks.node(inner), label)
        scope.origins |= {new: scope.origins[old] for old, new in blocks.moved.items() if old in scope.origins}
    return _joined(scope, results, span)


def _edges(scope: Scope, side: Node, size: int) -> list[bool]:
    """Lists the kinds of blocks along a side: False for whole ones, and True for any shorter ones at its end."""
    if not size:
        return [False]
    length = whole_length(scope.view, side)
    has_rest = apply("and", apply("lt", size, length), apply("lt", 0, apply("mod", length, size)))
    return [False, True] if scope.settle(has_rest) is TRUE else [False]


def _joined(scope: Scope, results: Sequence[Value], span: Span) -> Value:
    first = results[0]
    if isinstance(first, tuple) and all(isinstance(each, tuple) and len(each) == len(first) for each in results):
        return tuple(_joined(scope, items, span) for items in zip(*results, strict=True))
    parts = [number(each, span) for each in results]
    joined = make("from_blocks", tuple(map(bare, parts)), tuple(part.level for part in parts), Level.ELEMENT)
    scope.origins[joined] = span
    return joined


class _Blocks:
    """The blocks of one shape. Within the body, a stand-in takes the place of each value from outside."""

    def __init__(self, scope: Scope, partition: Partition, site: tuple[int, ...]) -> None:
        self._scope, self._partition, self._site = scope, partition, site
        self.moved: dict[Node, Node] = {}  # each node of the body, as it is outside

    def run(self, body: Callable[[], Value], span: Span) -> Value:
        """Lowers the body as if one block were the tensor, and returns its result for all of these blocks."""
        scope, partition = self._scope, self._partition
        view, views, current, weights = scope.view, scope.matrix_views, scope.current, set(scope.weights)
        arguments = {name: value for name, value in scope.frame.names.items() if not isinstance(value, Operand)}
        names: dict[str, Value | Operand] = {name: self._inside(value, span) for name, value in arguments.items()}
        prefix = scope.frame.prefix + _PREFIXES[partition.is_bottom, partition.is_right]
        stand_ins = {each: self._stand_in(bare(scope.read(each)), span) for each in (scope.param, scope.grad)}
        scope.view = whole_length(view, partition.down), whole_length(view, partition.across)
        scope.matrix_views, scope.current, scope.blocks = [scope.view], dict(stand_ins), self
        result = scope.within(replace(scope.frame, names=names, prefix=prefix, site=self._site), body)
        result = self._returned(result, span)
        states = {self.operand(o): self.node(value) for o, value in scope.current.items() if o not in stand_ins}
        scope.view, scope.matrix_views, scope.current, scope.blocks = view, views, current | states, None
        scope.weights = weights | set(map(self.node, scope.weights - weights))
        return result

    def operand(self, operand: Operand) -> Operand:
        return replace(operand, level=self._level(operand.level))

    def node(self, root: Node) -> Node:
        for node in in_order([root], stop=lambda node: node in self.moved or node.level.within(Level.TENSOR)):
            if node not in self.moved:
                self.moved[node] = node if node.level.within(Level.TENSOR) else self._rebuilt(node)
        return self.moved[root]

    def _inside(self, value: Value, span: Span) -> Value:
        """Returns one of the def's arguments as the body sees it."""
        if isinstance(value, tuple):
            items = tuple(self._inside(item, span) for item in value)
            return next((item for item in items if isinstance(item, Unusable)), items)
        if not isinstance(value, Node) or value.level.within(Level.TENSOR):
            return value
        if value.level != Level.ELEMENT:
            return Unusable(f"it is a {value.level.lengths} matrix, and only the tensor's own shape is cut into blocks")
        stand_in = self._stand_in(bare(number(value, span)), span)
        return apply("ne", stand_in, 0) if value.type is Type.BOOL else stand_in

    def _stand_in(self, value: Node, span: Span) -> Node:
        stand_in = load(Operand("input", f"blocks {self._site} {len(self.moved)}", Level.ELEMENT, self._scope.dtype))
        self.moved[stand_in] = make("into_blocks", (value,), Level.ELEMENT, self._level(Level.ELEMENT))
        self._scope.origins[stand_in] = span
        for values in (self._scope.weights, self._scope.gradients):
            if value in values:
                values.add(stand_in)
        return stand_in

    def _returned(self, value: Value, span: Span) -> Value:
        if isinstance(value, tuple):
            return tuple(self._returned(item, span) for item in value)
        x = number(value, span)
        clash = f"a def that runs on blocks returns their shape, and not a {x.level.lengths} matrix"
        x = self._scope.fitted(x, Level.ELEMENT, clash)
        if not x.level.within(Level.ELEMENT):
            raise fault("bad-view", clash, span)
        return make("broadcast", (self.node(bare(x)),), None, self._level(Level.ELEMENT))

    def _level(self, level: Level) -> Level:
        """Returns the level that one of the body's has outside, with a matrix for each block."""
        if level.within(Level.TENSOR):
            return level
        sides = {ROWS: self._partition.down, COLUMNS: self._partition.across}
        down, across = (x and substitute([x], sides)[x] for x in (level.down, level.across))
        return Level.of_blocks(down, across, self._partition)

    def _rebuilt(self, node: Node) -> Node:
        arguments, attribute = tuple(map(self.moved.__getitem__, node.arguments)), node.attribute
        if node.op in OPS:
            return apply(node.op, *arguments)
        if node.op == "load":
            return load(self.operand(attribute))
        if node.op == "position":  # Noise is keyed as that of any other matrix with a shape of its own.
            return const(0, Type.BITS) if attribute else make("place", (), None, self._level(node.level), Type.BITS)
        if isinstance(attribute, Level | tuple):
            attribute = self._level(attribute) if isinstance(attribute, Level) else tuple(map(self._level, attribute))
        return make(node.op, arguments, attribute, self._level(node.level), node.type)
