"""Element values as C++ loops over a thread's lanes.

An operation on all lanes at once, such as a block's maximum, ends one loop, and its result is read in the next. Values
that a later loop needs are carried there in arrays.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from optgen.emit.native.expressions import Statements, identifier
from optgen.emit.render import Names
from optgen.emit.statements import temporary
from optgen.ir.labels import Labels
from optgen.ir.node import Level, Node, in_order
from optgen.ir.noise import is_part_of_normal
from optgen.ir.ops import Type

# On the CPU a function of the C library needs a loop of its own, so that every lane takes its vector form.
LIBRARY_FUNCTIONS = frozenset({"exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "atan2", "pow"})
_ON_ALL_LANES = {"block_max", *LIBRARY_FUNCTIONS}


class Source(NamedTuple):
    """How a loop reads a value."""

    text: str
    name: str  # what to call it
    is_per_block: bool = False


class Effect(NamedTuple):
    """A statement that does something with a result, such as storing it."""

    value: Node
    statement: str  # which takes the value as `{}`
    is_per_block: bool = False


class Loop(NamedTuple):
    per_block: list[str]
    per_lane: list[str]
    after: list[str]


@dataclass
class Body:
    """The body of a function that runs the rule on loaded lanes."""

    arrays: list[str] = field(default_factory=list)  # their declarations
    loops: list[Loop] = field(default_factory=list)


class BodyWriter:
    def __init__(
        self,
        dtype: str,
        is_cuda: bool,
        is_quick: bool,
        names: Names,
        labels: Labels,
        scalars: Mapping[Node, str],
        sources: Mapping[Node, Source],
    ) -> None:
        """`scalars` are the names of values that are the same for all lanes, and `sources` are the loaded ones."""
        self._dtype, self._is_quick, self._names, self._labels = dtype, is_quick, names, labels
        self._scalars, self._sources = scalars, dict(sources)
        self._has_draw_functions = not is_cuda and dtype == "float32"  # see `cpu_noise.h`
        self._body = Body()

    def write_part(self, effects: Sequence[Effect], later: Sequence[Effect]) -> None:
        """Loops for these effects alone, which leave in arrays what the later ones share with them."""
        own, roots = self._unknown([effect.value for effect in effects]), [effect.value for effect in later]
        read = {*roots, *(x for node in {*self._unknown(roots)}.difference(own) for x in node.arguments)}
        arrays = {node: self._array(node, "WIDTH") for node in own if node in read}
        self.write([*effects, *(Effect(node, f"{name}[lane] = {{}};") for node, name in arrays.items())])
        self._sources |= {node: Source(f"{name}[lane]", temporary(node, self._labels)) for node, name in arrays.items()}

    def write(self, effects: Sequence[Effect], checks: Sequence[Effect] = ()) -> Body:
        """Prints the loops that carry out the effects. The checks are made for each block, before any effect."""
        per_lane = [effect for effect in effects if not effect.is_per_block]
        per_block = [effect for effect in effects if effect.is_per_block]
        maxima = [x for x in self._unknown([each.value for each in (*checks, *per_block)]) if x.op == "block_max"]
        nodes = self._unknown([*maxima, *(effect.value for effect in per_lane)])
        tests = _needed_only_if(nodes, {*maxima, *(effect.value for effect in effects)}, self._scalars)
        loop_of: dict[Node, int] = {}  # an operation on all lanes counts towards the loop that reads it
        for node in nodes:
            loop_of[node] = max((loop_of.get(x, 0) for x in node.arguments), default=0) + (node.op in _ON_ALL_LANES)
        last = max(loop_of.values(), default=0)
        uses = sorted(((loop_of[x] - (x.op in _ON_ALL_LANES), x) for x in nodes), key=lambda use: use[0])
        last_use = {argument: loop for loop, node in uses for argument in node.arguments}
        last_use |= {effect.value: last for effect in per_lane}
        # What is the same for a whole block is cheaper to compute again than to carry.
        varying = {node for node, source in self._sources.items() if not source.is_per_block}
        for node in nodes:
            if node.op != "block_max" and (node.op in _ON_ALL_LANES or not varying.isdisjoint(node.arguments)):
                varying.add(node)

        for loop in range(last):
            joint = [node for node in nodes if loop_of[node] == loop + 1 and node.op in _ON_ALL_LANES]
            here = (node for node in nodes if loop_of[node] == loop and node.op not in _ON_ALL_LANES)
            self._carry([node for node in here if last_use[node] > loop and node in varying], joint, tests)
        for each in (checks, per_lane, per_block):
            if each:
                self._apply(each)
        return self._body

    def _unknown(self, roots: Sequence[Node]) -> list[Node]:
        """Lists in order what has to be computed on the way to the roots."""
        known = {*self._scalars, *self._sources}
        return [node for node in in_order(roots, known.__contains__) if node not in known and node.op != "const"]

    def _compute(self, roots: Sequence[Node]) -> tuple[Statements, int]:
        """Returns the statements of one loop, and how many at their start are the same for a whole block."""
        statements, nodes = Statements(self._dtype, self._names, self._labels, self._is_quick), self._unknown(roots)
        for node, name in self._scalars.items():
            statements.bind(node, name)
        # Every lane is read before any is written, since on the CPU both go straight to the arrays.
        needed = {*roots, *(argument for node in nodes for argument in node.arguments)}
        sources = [(node, source) for node, source in self._sources.items() if node in needed]
        for node, source in sources:
            (statements.fix if source.is_per_block else statements.declare)(node, source.text, source.name)
        statements.compute(roots)
        return statements, sum(source.is_per_block for _, source in sources)

    def _apply(self, effects: Sequence[Effect]) -> None:
        statements, shared = self._compute([effect.value for effect in effects])
        lines = statements.lines + [effect.statement.format(statements.text(effect.value)) for effect in effects]
        split = len(lines) if effects[0].is_per_block else shared
        self._body.loops.append(Loop(lines[:split], lines[split:], []))

    def _carry(self, carried: Sequence[Node], joint: Sequence[Node], tests: Mapping[Node, frozenset[str]]) -> None:
        """Adds a loop that leaves the `carried` values in arrays, and after it the `joint` operations on all lanes."""
        statements, shared = self._compute([*carried, *(x for node in joint for x in node.arguments)])

        def kept(node: Node) -> str:
            name = self._array(node, "WIDTH")
            statements.lines.append(f"{name}[lane] = {statements.text(node)};")
            return name

        def mapped(node: Node, name: str) -> str:
            if _may_be_root(node):
                return f"raise_lanes({name}, {statements.text(node.arguments[1])}, at.count);"
            second, arguments = (kept(node.arguments[1]), "x, y") if len(node.arguments) == 2 else (name, "x")
            function = node.op + "_of_draw" * (self._has_draw_functions and is_part_of_normal(node))
            return f"map_lanes({name}, {second}, at.count, [](real x, real y) {{ return {function}({arguments}); }});"

        after = []
        for node in (*carried, *joint):
            name, is_per_block = kept(node.arguments[0] if node in joint else node), node.op == "block_max"
            if is_per_block:
                lanes, name = name, self._array(node, "(WIDTH + BLOCK - 1) / BLOCK")
                after.append(f"block_max({name}, {lanes}, at.count);")
            elif node in joint:
                after.append(f"if ({' && '.join(sorted(tests[node]))}) " * bool(tests[node]) + mapped(node, name))
            text = f"{name}[{'block' if is_per_block else 'lane'}]"
            self._sources[node] = Source(text, temporary(node, self._labels), is_per_block)
        self._body.loops.append(Loop(statements.lines[:shared], statements.lines[shared:], after))

    def _array(self, node: Node, length: str) -> str:
        name = identifier(self._names, f"carried {temporary(node, self._labels)}")
        # Booleans as words too: a loop over lanes of one byte would not vectorise with the rest.
        self._body.arrays.append(f"{'real' if node.type is Type.REAL else 'u32'} {name}[{length}];")
        return name


def _needed_only_if(nodes: Sequence[Node], roots: set[Node], scalars: Mapping[Node, str]) -> dict[Node, frozenset[str]]:
    """Finds for each node the tests, the same for all lanes, that must all pass for any root to depend on it."""
    tests = dict.fromkeys(roots, frozenset[str]())
    for node in reversed(nodes):
        condition = scalars.get(node.arguments[0]) if node.op == "select" else None
        sides = [(), (condition,), (f"!{condition}",)] if condition else [()] * len(node.arguments)
        for argument, side in zip(node.arguments, sides, strict=True):
            needed = tests[node].union(side)
            tests[argument] = tests.get(argument, needed) & needed
    return tests


def _may_be_root(node: Node) -> bool:
    """Whether it is a power whose exponent is the same for all lanes, and is or could be a half."""
    exponent = node.arguments[-1]
    is_steady = abs(exponent.attribute) == 0.5 if exponent.op == "const" else exponent.level.within(Level.TENSOR)
    return node.op == "pow" and is_steady
