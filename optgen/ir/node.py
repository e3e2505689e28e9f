"""The one node type. Nodes are interned, so building a graph already merges its common subexpressions.

Beside the operations of `ops.py` there are:

| op | attribute | value |
| --- | --- | --- |
| `const` | the value | |
| `load` | `Operand` | an array's contents before the step |
| `hyper` | `Hyper` | one number of a setting: the group's at the tensor level, everyone's at the model level |
| `fact` | `Fact` | a number known from the tensor's shape or place |
| `named` | patterns | whether the tensor's name matches; in guards only |
| `position` | 0 or 1 | the low or high 32 bits of the element's row-major index in the whole tensor |
| a reduction | its source `Level` | the argument, broadcast to the source level and reduced to the node's own |
| `gather` | `Gather` | every tensor's contribution (`Program.contributions`), combined |
| `all_reduce` | the combining op | the argument, combined over the tensor's shards |
| `block_max` | | the largest of the `BLOCK` consecutive elements around this one |
| `matmul` | both arguments' `Level`s | the product of the arguments, each broadcast to its level |
| `transpose` | the argument's `Level` | the argument, broadcast to that level, with its last two axes swapped |
| `rounded` | the argument's `Level` | the argument, broadcast to that level and rounded as a product's factors are |
| `recast` | the argument's `Level` | the argument as it is, at a level whose lengths are the same for this tensor |
| `eye` | | ones on the diagonal |
| `place` | | the low 32 bits of the row-major index in the whole stack of such matrices |
| `eigh`, `qr`, `svd` | the argument's `Level` | the factors, which only `part` reads; the level is (1, their rank) |
| `part` | an index | that factor of a decomposition |
| `triu`, `diagonal`, `argsort` | the argument's `Level` | as in the language |
| `solve_triangular`, `solve_transposed` | both arguments' `Level`s | the solution for a triangle or its transpose |
| `take_rows`, `take_columns` | both arguments' `Level`s | the first argument, in the order that the second gives |
| `into_blocks` | the argument's `Level` | the blocks of each of its matrices that the node's `Partition` names |
| `from_blocks` | the arguments' `Level`s | the matrices that have these blocks, with an argument for each `Partition` |
| `length` | "rows" or "columns" | that of the tensor as the rule views it; in levels only |
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from optgen.ir.ops import ARITHMETIC_SYMBOLS, OPS, Type

BATCH_AXIS, ROW_AXIS, COLUMN_AXIS = 1, 2, 4  # A tensor is seen as (batch, rows, columns).


class Partition(NamedTuple):
    """Those blocks of a matrix that have one shape: the whole ones, or the shorter ones at an edge or in the corner."""

    height: int  # of a whole block; 0 if the rows are not divided
    width: int
    is_bottom: bool
    is_right: bool

    @property
    def down(self) -> Node:
        return _divided(ROWS, self.height, self.is_bottom)[1]

    @property
    def across(self) -> Node:
        return _divided(COLUMNS, self.width, self.is_right)[1]

    @property
    def number(self) -> Node:
        """The number of such blocks in each matrix."""
        down, across = _divided(ROWS, self.height, self.is_bottom)[0], _divided(COLUMNS, self.width, self.is_right)[0]
        return across if down is ONE else down if across is ONE else apply("mul", down, across)


def _divided(side: Node, size: int, is_rest: bool) -> tuple[Node, Node]:
    """Returns how many pieces a side has, and their length: its whole blocks, or with `is_rest` its shorter end."""
    if not size or is_rest:
        return ONE, apply("mod", side, size) if size else side
    return apply("max", apply("floor", apply("div", side, size)), 1), apply("min", side, size)


@dataclass(frozen=True, eq=False, repr=False)
class Level:
    """A value's symbolic shape, whose lengths are nodes over `ROWS` and `COLUMNS`. Levels are interned."""

    depth: int  # 0 for a constant, then one value for the model, for each tensor, and for each matrix of its stack
    down: Node | None = None  # the length of the axis before the last, or None if the value is the same along it
    across: Node | None = None  # and that of the last axis
    partition: Partition | None = None  # if there is a value for each of these blocks, along an axis before those two

    CONSTANT: ClassVar[Level]
    MODEL: ClassVar[Level]
    TENSOR: ClassVar[Level]
    MATRIX: ClassVar[Level]
    ROW: ClassVar[Level]
    COLUMN: ClassVar[Level]
    ELEMENT: ClassVar[Level]

    @staticmethod
    def matrix(down: Node | None, across: Node | None, /) -> Level:
        return Level.of_blocks(down, across, None)

    @staticmethod
    @functools.cache
    def of_blocks(down: Node | None, across: Node | None, partition: Partition | None, /) -> Level:
        return Level(3, down, across, partition)

    def within(self, other: Level) -> bool:
        """Says whether a value of this level broadcasts to the other."""
        if self.depth < 3 or other.depth < 3:
            return self.depth <= other.depth
        fits = self.down in (None, other.down) and self.across in (None, other.across)
        return fits and self.partition == other.partition

    def __or__(self, other: Level) -> Level:
        """Returns the level that both broadcast to. Their lengths must agree."""
        if self.depth != other.depth or self is other:
            return self if self.depth > other.depth else other
        return Level.of_blocks(self.down or other.down, self.across or other.across, self.partition)

    def reduced(self, per: Level) -> Level:
        """Returns the level that is left after a reduction that keeps the axes which `per` has."""
        if min(self.depth, per.depth) < 3:
            return self if self.depth < per.depth else per
        return Level.of_blocks(per.down and self.down, per.across and self.across, self.partition)

    def __and__(self, axes: int) -> int:
        """Returns those of the `axes` that the value lies along, so that a shard along them has only part of it."""
        inner = 0 if self.has_own_shape else ROW_AXIS * bool(self.down) | COLUMN_AXIS * bool(self.across)
        return axes & (BATCH_AXIS * (self.depth == 3) | inner)

    def __invert__(self) -> int:
        return ~(self & -1)

    @property
    def has_own_shape(self) -> bool:
        """Says whether the level is a matrix of other lengths than the tensor's, such as `(rows, rows)`."""
        return not self.within(Level.ELEMENT)

    @property
    def axes(self) -> tuple[Node | None, ...]:
        """The lengths of the level's axes that come after those of the tensor's stack."""
        return (self.partition.number, self.down, self.across) if self.partition else (self.down, self.across)

    @property
    def edges(self) -> tuple[bool, bool]:
        """Whether the level's blocks lie at the bottom edge of each matrix, and whether they lie at its right edge."""
        return (self.partition.is_bottom, self.partition.is_right) if self.partition else (False, False)

    @property
    def is_scalar(self) -> bool:
        """Says whether the level has at most one number for a whole matrix or block."""
        return self.down is None and self.across is None

    @property
    def is_fine(self) -> bool:
        """Says whether the level has a whole matrix of values, which have the working dtype instead of float64."""
        return not {None, ONE} & {self.down, self.across}

    @property
    def name(self) -> str:
        return str(self).upper()

    @property
    def lengths(self) -> str:
        lengths = f"({length_text(self.down)}, {length_text(self.across)})"
        return f"{lengths} for each block" if self.partition else lengths

    def __repr__(self) -> str:
        return _NAMES.get(self) or self.lengths


Level.CONSTANT, Level.MODEL, Level.TENSOR, Level.MATRIX = Level(0), Level(1), Level(2), Level.matrix(None, None)


def length_text(length: Node | None) -> str:
    if length is None or not length.arguments:
        return "1" if length is None else str(length.attribute).removesuffix(".0")
    if length.op not in ARITHMETIC_SYMBOLS:
        is_chain = length.op in ("min", "max") and length.arguments[0].op == length.op
        first, *others = map(length_text, length.arguments)
        return ", ".join([first[:-1] if is_chain else f"{length.op}({first}", *others]) + ")"
    sides = (f"({length_text(x)})" if x.op in ARITHMETIC_SYMBOLS else length_text(x) for x in length.arguments)
    return f" {ARITHMETIC_SYMBOLS[length.op]} ".join(sides)


def join(levels: Iterable[Level]) -> Level:
    return functools.reduce(operator.or_, levels, Level.CONSTANT)


@dataclass(frozen=True)
class Operand:
    """An array that a step reads or writes.

    A flag says whether a state with a computed first value has got it. A scale belongs to a block of 8-bit state. A
    master makes a 16-bit weight an exact float32.
    """

    kind: Literal["param", "grad", "input", "state", "flag", "scale", "master", "scratch", "report"]
    name: str
    level: Level
    dtype: str
    fill: float = 0.0  # what newly allocated state holds
    block: int = 1  # elements to each stored value
    stage: int = 0  # for scratch, which run of the host library reads or writes it
    of: str = ""  # for a flag or a scale, the name of its state; for a report, the name that users see

    @property
    def role(self) -> str:
        """The operand's kind, but "state" for flags, scales and masters too, which are kept and saved as state is."""
        return "state" if self.kind in ("flag", "scale", "master") else self.kind

    @property
    def type(self) -> Type:
        """The type of a load. Integers are extended on loading and truncated on storing; floats round to nearest."""
        return Type.BITS if "int" in self.dtype else Type.REAL


class Hyper(NamedTuple):
    name: str
    path: tuple[int, ...] = ()  # where the number is in a tuple


class Fact(NamedTuple):
    kind: Literal["ndim", "numel", "extent", "index"]  # of the whole tensor, before any view or sharding
    axis: int = 0  # an absent axis has extent 1


class Gather(NamedTuple):
    combine: str
    site: tuple[int, ...]  # the same in every variant that reaches this reduction


@dataclass(frozen=True, eq=False, repr=False, slots=True, weakref_slot=True)
class Node:
    op: str
    arguments: tuple[Node, ...]
    attribute: Any
    level: Level
    type: Type

    def __repr__(self) -> str:
        return f"<{self.op} {'' if self.attribute is None else self.attribute} per {self.level}>"


_interned: weakref.WeakValueDictionary[tuple[object, ...], Node] = weakref.WeakValueDictionary()


def make(op: str, arguments: tuple[Node, ...], attribute: object, level: Level, type: Type = Type.REAL) -> Node:
    """Returns the one node with these fields, creating it if there is none yet."""
    # repr tells -0.0 from 0.0, and makes one NaN equal another.
    key = (op, arguments, repr(attribute) if op in ("const", "load") else attribute, level, type)
    return _interned.setdefault(key, Node(op, arguments, attribute, level, type))


ROWS, COLUMNS = (make("length", (), name, Level.TENSOR) for name in ("rows", "columns"))
Level.ROW, Level.COLUMN = Level.matrix(ROWS, None), Level.matrix(None, COLUMNS)
Level.ELEMENT = Level.matrix(ROWS, COLUMNS)
LEVELS = {name.lower(): level for name, level in vars(Level).items() if isinstance(level, Level)}
_NAMES = {level: name for name, level in LEVELS.items()}
_PYTHON_TYPES = {Type.REAL: float, Type.BOOL: bool, Type.BITS: int}


def const(value: float, type: Type = Type.REAL) -> Node:
    return make("const", (), _PYTHON_TYPES[type](value), Level.CONSTANT, type)


def scalar(node: Node) -> Any:
    """Returns a constant's value, typed so that NumPy computes with it as the IR does."""
    return {Type.REAL: np.float64, Type.BOOL: np.bool_, Type.BITS: np.uint32}[node.type](node.attribute)


TRUE, FALSE = const(True, Type.BOOL), const(False, Type.BOOL)
ONE = const(1)  # A length of ONE broadcasts as an absent axis does, but a state keeps that axis.


def load(operand: Operand) -> Node:
    return make("load", (), operand, operand.level, operand.type)


def load_hyper(hyper: Hyper, level: Level) -> Node:
    return make("hyper", (), hyper, level)


def fact(kind: Literal["ndim", "numel", "extent", "index"], axis: int = 0) -> Node:
    return make("fact", (), Fact(kind, axis), Level.TENSOR)


def apply(op: str, *operands: Node | float) -> Node:
    """Returns the node for an elementwise operation, or a simpler one where constants settle it."""
    types = OPS[op].arguments
    arguments = tuple(x if isinstance(x, Node) else const(x, type) for x, type in zip(operands, types, strict=True))
    if all(x.op == "const" for x in arguments):
        with np.errstate(all="ignore"):
            return const(OPS[op].evaluate(*map(scalar, arguments)), OPS[op].result)
    if op == "select" and (arguments[0].op == "const" or arguments[1] is arguments[2]):
        return arguments[2] if arguments[0] is FALSE else arguments[1]
    if op in ("and", "or"):
        neutral = TRUE if op == "and" else FALSE
        for this, other in (arguments, arguments[::-1]):
            if this.op == "const" or this is other:
                return other if this is neutral else this
    if op == "not" and arguments[0].op == "not":
        return arguments[0].arguments[0]
    return make(op, arguments, None, join(x.level for x in arguments), OPS[op].result)


def all_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, "and"), conditions, TRUE)


def any_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, "or"), conditions, FALSE)


def argument_levels(node: Node) -> tuple[Level, ...]:
    """Returns the level that a reduction or a matrix operation broadcasts each of its arguments to."""
    if isinstance(node.attribute, Level | tuple):
        return node.attribute if isinstance(node.attribute, tuple) else (node.attribute,)
    return tuple(x.level if node.op == "part" else node.level for x in node.arguments)


def factors(decomposition: Node) -> tuple[Node, ...]:
    """Returns a `part` node for each result of a decomposition."""
    source, k = decomposition.attribute, decomposition.level.across
    m, n = source.down or ONE, source.across or ONE
    shapes = {"eigh": [(ONE, n), (m, n)], "qr": [(m, k), (k, n)], "svd": [(m, k), (ONE, k), (n, k)]}[decomposition.op]
    levels = (Level.of_blocks(*shape, source.partition) for shape in shapes)
    return tuple(make("part", (decomposition,), index, level) for index, level in enumerate(levels))


def in_order(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Lists what the roots depend on, each node after its arguments. A node where `stop` holds counts as a leaf."""
    order: dict[Node, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, expanded = pending.pop()
        if node in order:
            continue
        if expanded or not node.arguments or stop(node):
            order[node] = None
        else:
            pending.append((node, True))
            pending.extend((argument, False) for argument in reversed(node.arguments))
    return list(order)


def find(roots: Iterable[Node], ops: Collection[str]) -> list[Node]:
    """Lists the nodes with these ops that the roots depend on, in order."""
    return [node for node in in_order(roots) if node.op in ops]


def rewrite(
    roots: Iterable[Node], rule: Callable[[Node], Node], given: Mapping[Node, Node] | None = None
) -> dict[Node, Node]:
    """Maps every node to its replacement, bottom up. `rule` sees a node whose arguments are already replaced."""
    replaced = dict(given or {})
    for node in in_order(roots, stop=replaced.__contains__):
        if node in replaced:
            continue
        arguments = tuple(replaced[argument] for argument in node.arguments)
        if arguments == node.arguments:
            rebuilt = node
        elif node.op in OPS:
            rebuilt = apply(node.op, *arguments)
        else:
            rebuilt = make(node.op, arguments, node.attribute, node.level, node.type)
        replaced[node] = rule(rebuilt)
    return replaced


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> dict[Node, Node]:
    """Maps every node to what it becomes once these nodes are replaced."""
    return rewrite(roots, lambda node: node, replacements)
