"""Lays values out as statements that read like the spec: in its order, under its names, with its lines and its loops.

This is the same for Python and C++. A printer gives the text of each statement.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from optgen.emit.render import comment_text
from optgen.ir.labels import Labels
from optgen.ir.node import Node, in_order
from optgen.ir.ops import Type
from optgen.ir.printer import describe_leaf

_WIDEST = 7  # names and numbers in one expression, past which a part of it gets a line of its own
_LONGEST_NAME = 40
_WORDS = {"add": "plus", "sub": "minus", "mul": "times", "div": "over", "neg": "minus", "lt": "below", "le": "at most"}
_NUMBERS = {0: "zero", 0.5: "half", 1: "one", 2: "two"}
_TEMPORARIES = {Type.REAL: "t", Type.BOOL: "holds", Type.BITS: "bits"}
_UNNAMED = "Values that the spec does not name:"
_PERIODS_TRIED = 8  # at each statement, when looking for a loop that starts there


class Listing(NamedTuple):
    """Says which values get a statement of their own, and in what order."""

    nodes: list[Node]  # those that get a statement: first the leaves, then the rest
    last_use: dict[Node, int]  # the last statement that reads each; one past the end for what the results read
    quotes: dict[Node, str]  # the spec's statement that starts at each


class Statement(NamedTuple):
    quote: str | None
    variable: str
    text: str


class Loop(NamedTuple):
    rounds: int
    body: list[Statement | Loop]


def in_spec_order(roots: Sequence[Node], labels: Labels, is_leaf: Callable[[Node], bool]) -> list[Node]:
    """Orders what the roots depend on: first the leaves, then the rest as the spec names them."""
    inner = {node for node in in_order(roots, is_leaf) if node.arguments and not is_leaf(node)}
    named = sorted((node for node in labels if node in inner), key=labels.__getitem__)
    return sorted(in_order([*named, *roots], is_leaf), key=inner.__contains__)


def lay_out(
    nodes: Sequence[Node],
    roots: Sequence[Node],
    labels: Labels,
    is_leaf: Callable[[Node], bool],
    kept: Collection[Node] = (),
    tests: Mapping[Node, Sequence[Node]] = {},
) -> Listing:
    """Gives a statement to each value that is a leaf, named by the spec, read twice, long, or among the `kept`.

    `tests` are the conditions that a node's statement stands under.
    """
    arguments = {node: () if is_leaf(node) else node.arguments for node in nodes}
    uses = Counter(itertools.chain(roots, *arguments.values(), *tests.values()))
    parts: dict[Node, list[Node]] = {}  # the variables and constants in a node's expression
    statements: list[Node] = []
    last_use: dict[Node, int] = {}
    first_reader: dict[Node, Node] = {}
    for node in nodes:
        read = [part for argument in arguments[node] for part in parts[argument]]
        is_inlined = read and uses[node] == 1 and node not in labels and len(read) <= _WIDEST and node not in kept
        parts[node] = read if is_inlined else [node]
        if not is_inlined and node.op != "const":
            last_use.update(dict.fromkeys([*read, *tests.get(node, ())], len(statements)))
            first_reader |= {part: node for part in read if part not in first_reader}
            statements.append(node)
    last_use |= {part: len(statements) for root in roots for part in parts[root]}
    quotes = _quotes([node for node in statements if arguments[node]], first_reader, labels)
    return Listing(statements, last_use, quotes)


def _quotes(statements: Sequence[Node], first_reader: Mapping[Node, Node], labels: Labels) -> dict[Node, str]:
    """Finds where each line of the spec starts. A value without a name belongs to the statement that first reads it."""
    texts: dict[Node, str] = {}
    for node in reversed(statements):
        texts[node] = labels[node].text if node in labels else texts[first_reader[node]] if node in first_reader else ""
    runs = itertools.groupby(statements, texts.__getitem__)
    return {next(nodes): comment_text(text or _UNNAMED) for index, (text, nodes) in enumerate(runs) if text or index}


def variables(
    listing: Listing,
    wanted: Callable[[Node], str],
    fresh: Callable[[str], str],
    given: Mapping[Node, str] = {},
    apart: Collection[Node] = (),
) -> dict[Node, str]:
    """Names each statement's variable. As in the spec, a name passes on once its earlier value is no longer read.

    Some nodes are `given` their names, and those that are `apart` always get a new one.
    """
    names = dict(given)
    holders: dict[tuple[str, Type], list[Node]] = {}
    for index, node in enumerate(listing.nodes):
        earlier = holders.setdefault((wanted(node), node.type), [])
        spent = next((holder for holder in earlier if listing.last_use[holder] <= index), None)
        if spent is None or node in given or node in apart:
            names[node] = names.get(node) or fresh(wanted(node))
            earlier.append(node)
        else:
            names[node], earlier[earlier.index(spent)] = names[spent], node
    return names


def temporary(node: Node, labels: Labels) -> str:
    """Returns the spec's name for a value, or else a name that tells its type."""
    return labels[node].name if node in labels else _TEMPORARIES[node.type]


def described(node: Node, labels: Labels) -> str:
    """Makes up a name for a value that is computed elsewhere, such as `one minus beta1`."""

    def words(node: Node, depth: int) -> list[str]:
        if node in labels:
            return [labels[node].name]
        if node.op == "load" and node.type is Type.BITS and node.attribute.kind == "state":
            return [f"{node.attribute.name} code"]
        if node.op in ("load", "hyper", "fact", "const"):
            return [_NUMBERS.get(node.attribute, describe_leaf(node).replace("-", " minus "))]
        if node.op == "gather" or not depth:
            return ["model total" if node.op == "gather" else "_" * _LONGEST_NAME]
        parts, word = [words(argument, depth - 1) for argument in node.arguments], _WORDS.get(node.op, node.op)
        is_infix = len(parts) == 2 and node.op not in ("min", "max")
        return [*parts[0], word, *parts[1]] if is_infix else [word, *itertools.chain(*parts)]

    name = " ".join(words(node, 5))
    if len(name) <= _LONGEST_NAME or node in labels:
        return name
    sources = (x for x in in_order([node], labels.__contains__) if x in labels or x.op in ("load", "hyper"))
    return " ".join(["from", *itertools.islice(dict.fromkeys(words(x, 0)[0] for x in sources), 3)])


def rolled(statements: Iterable[Statement]) -> list[Statement | Loop]:
    """Turns each run of statements that repeats back into a loop, since lowering has unrolled them."""
    lines, places = list(statements), dict[Statement, list[int]]()
    for index, line in reversed(list(enumerate(lines))):
        places.setdefault(line, []).append(index)

    def rounds(start: int, period: int) -> int:
        body = lines[start : start + period]
        return next(n for n in itertools.count(1) if lines[start + n * period : start + (n + 1) * period] != body)

    result: list[Statement | Loop] = []
    start = 0
    while start < len(lines):
        later = places[lines[start]]
        while later and later[-1] <= start:
            later.pop()
        loops = [(place - start, rounds(start, place - start)) for place in later[-_PERIODS_TRIED:]]
        period, count = max(loops, key=lambda loop: loop[0] * (loop[1] - 1), default=(1, 1))
        if count == 1:
            period = 1
        result.append(Loop(count, rolled(lines[start : start + period])) if count > 1 else lines[start])
        start += period * count
    return result
