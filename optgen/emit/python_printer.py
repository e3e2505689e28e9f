"""Prints IR as the body of a Python function over whole arrays, for NumPy or for jax.numpy."""

from __future__ import annotations

import builtins
import itertools
import keyword
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from optgen.emit.python_expressions import ExpressionPrinter
from optgen.emit.python_leaves import FOLLOWS_PARAM
from optgen.emit.render import Names
from optgen.emit.statements import Loop, Statement, described, in_spec_order, lay_out, rolled, temporary, variables
from optgen.ir.branches import ALWAYS, When, grouped_by_need, needed_when
from optgen.ir.labels import Labels
from optgen.ir.node import Level, Node, Operand, find, in_order
from optgen.ir.ops import BLOCK, COSTLY_OPS, REDUCTIONS

_MODULE_NAMES = """math np jnp computed_once f32 f64 u32 tensor model batch rows columns shape name hypers axis_length
named positions repeated block_max product sum_of sum_squares_of amax_of amin_of touched rounded keeping_nan
whole_shape shard_of across_shards eigh qr svd solve_triangular diagonal argsort take eye places only_if branch
real view into_blocks from_blocks"""
RESERVED = frozenset([*keyword.kwlist, *dir(builtins), *_MODULE_NAMES.split()])
_WIDEST_LINE = 112


def _split_values(roots: Sequence[Node]) -> set[Node]:
    """Finds the values that a codec spreads over two arrays.

    XLA would compute each twice, and might round them apart.
    """
    scaled = in_order(
        (node for node in in_order(roots) if node.op == "block_max"), stop=lambda node: node.op == "pattern"
    )
    patterns = [node for node in in_order(roots) if node.op == "pattern" and node.arguments[0].arguments]
    return {node.arguments[0] for node in patterns if node in roots or node.arguments[0] in roots or node in scaled}


def _reduced_extremes(roots: Sequence[Node]) -> frozenset[Node]:
    """Finds each `min` and `max` of arrays that XLA may fuse into a reduction or a product, where it drops NaNs."""
    extremes = find(find(roots, [*REDUCTIONS, *COSTLY_OPS]), ["min", "max"])
    return frozenset(node for node in extremes if not node.level.within(Level.TENSOR))


def _side_by_side(reads: Iterable[Statement]) -> list[str]:
    """Joins assignments that do not depend on each other, as many to a line as fit."""

    def joined(row: Sequence[Statement]) -> str:
        return f"{', '.join(each.variable for each in row)} = {', '.join(each.text for each in row)}"

    rows: list[list[Statement]] = []
    for read in (each for each in reads if each.variable != each.text):
        if not rows or len(joined([*rows[-1], read])) > _WIDEST_LINE:
            rows.append([])
        rows[-1].append(read)
    return list(map(joined, rows))


def _lines(steps: Iterable[Statement | Loop]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Loop):
            yield from [f"for _ in range({step.rounds}):", *(f"    {line}" for line in _lines(step.body))]
        else:
            yield from [f"# {step.quote}"] * bool(step.quote)
            yield f"{step.variable} = {step.text}"


class Body(NamedTuple):
    lines: list[str]
    results: list[str]


@dataclass(frozen=True, kw_only=True)
class Printer(ExpressionPrinter):
    labels: Labels = field(default_factory=dict)

    def body(self, roots: Sequence[Node]) -> Body:
        """Prints the statements that compute the roots, and an expression for each root."""
        printer = replace(self, needs=needed_when(roots, self.given.__contains__))
        if self.xp == "jnp":
            return replace(printer, extremes=_reduced_extremes(roots))._body(roots, _split_values(roots))
        return printer._body(roots, set())

    def _body(self, roots: Sequence[Node], split: set[Node]) -> Body:
        needs, is_leaf = self.needs, self.given.__contains__
        tests = {node: [test.condition for case in when for test in case] for node, when in needs.items()}
        apart = {node for node, when in needs.items() if when != ALWAYS}
        nodes = grouped_by_need(needs) if apart else in_spec_order(roots, self.labels, is_leaf)
        crossing = {x for node in nodes if not is_leaf(node) for x in node.arguments if needs[x] != needs[node]}
        listing = lay_out(nodes, roots, self.labels, is_leaf, split | crossing, tests)
        arguments = {node: name for node in listing.nodes if node not in apart and (name := self._argument(node))}
        names = variables(listing, self._wanted_name, Names(self._reserved()).fresh, arguments, apart)

        def statement(node: Node) -> Statement:
            text = self._definition(node, names).text
            text = f"{self.use('computed_once')}({text})" if node in split else text
            return Statement(listing.quotes.get(node), names[node], text)

        lines, end = [], 0
        for when, run in itertools.groupby(listing.nodes, needs.__getitem__):
            block = list(run)
            end += len(block)
            leaves = list(itertools.takewhile(lambda node: is_leaf(node) or not node.arguments, block))
            kinds = [[x for x in leaves if (x.op == "hyper") == is_hyper] for is_hyper in (True, False)]
            body = [line for kind in kinds for line in _side_by_side(map(statement, kind))]
            body += _lines(rolled(map(statement, block[len(leaves) :])))
            lines += self._under(when, body, [names[node] for node in block if listing.last_use[node] >= end], names)
        return Body(lines, [self._code(root, names).text for root in roots])

    def _reserved(self) -> Collection[str]:
        return {*RESERVED, *self.given.values(), *["reduced"] * self.on_host}  # Only the host's tests call `reduced`.

    def _argument(self, node: Node) -> str | None:
        """Returns the variable that already holds this leaf, if one does."""
        return self.given.get(node) if self.on_host else None

    def _under(self, when: When, lines: list[str], results: list[str], variables: Mapping[Node, str]) -> list[str]:
        """Puts the lines under the condition on which they are needed. Later lines read the variables in `results`."""
        if when == ALWAYS:
            return lines
        negation, both, either = ("not ", " and ", " or ") if self.xp == "np" else ("~", " & ", " | ")
        cases = (both.join(negation * (not test.outcome) + variables[test.condition] for test in case) for case in when)
        condition, indented, names = either.join(cases), [f"    {line}" for line in lines], ", ".join(results)
        if self.xp == "np":
            return [f"if {condition}:", *indented]
        call = f"{names} = {self.use('only_if')}({condition}, branch)"
        return ["", "def branch():", *indented, f"    return {names}", "", call]

    def stored(self, operand: Operand, value: Node, text: str) -> str:
        """Returns the text of a value to store: a scalar, or an array with as many elements as the operand."""
        if value.level.within(Level.TENSOR):
            return text
        text = self._spread(text, value.level, operand.level)
        if operand.block > 1 and operand.level.has_own_shape:
            return f"({text})[..., ::{BLOCK}]"
        return f"({text}).reshape(tensor.param.size // {BLOCK}, {BLOCK})[:, 0]" if operand.block > 1 else text

    def _wanted_name(self, node: Node) -> str:
        if node in self.labels:
            return self.labels[node].name
        if node.op in ("load", "fact"):
            return described(node, {})
        if node.op == "hyper":
            return "_".join([node.attribute.name, *map(str, node.attribute.path)])
        if node in self.given:
            return "total"
        return "position" if node.op == "position" else temporary(node, {})

    def axes_of(self, view: str) -> list[str]:
        """Returns the line that names the axes, if the code printed since the last call needs them."""
        return [f"*batch, rows, columns = (1, 1)[len({view}):] + {view}"] * self.took("batch")

    def dtype_of(self, param: str) -> list[str]:
        """Returns the line that names the working dtype, if the code printed since the last call needs it."""
        line = f"{FOLLOWS_PARAM} = {self.xp}.float64 if {param}.dtype == np.float64 else {self.xp}.float32"
        return [line] * self.took(FOLLOWS_PARAM)

    def view_lines(self, view: Sequence[Node]) -> list[str]:
        lines, lengths = self.body(view)
        return [*lines, f"view = tuple(map(int, [{', '.join(lengths)}]))"]
