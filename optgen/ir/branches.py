"""Finds when each value is needed, so that a product or a decomposition in a branch runs only if that is taken.

A branch is a `select`, an `and` or an `or` whose condition is at the tensor level or coarser. Every reader of a value
that was not computed either is not computed itself, or is such a branch and takes its other side.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from optgen.ir.node import Level, Node, all_of, any_of, apply, in_order
from optgen.ir.ops import COSTLY_OPS


class Test(NamedTuple):
    """A condition, and the outcome that it must have."""

    condition: Node
    outcome: bool


# A `When` holds if all the tests of any one of its cases pass. A test can be made once those before it have passed.
When = tuple[tuple[Test, ...], ...]
ALWAYS: When = ((),)
_MOST_CASES = 16  # A value that is needed in more cases than this is always computed.
_MOST_TESTS = 16  # A case ignores any conditions beyond this many.


def needed_when(roots: Sequence[Node], stop: Callable[[Node], bool] = lambda _: False) -> dict[Node, When]:
    """Returns when each node behind the roots is needed. Each comes after its arguments and its tests' conditions."""
    nodes = in_order(roots, stop)
    costly: set[Node] = set()
    for node in nodes:
        if not stop(node) and (node.op in COSTLY_OPS or not costly.isdisjoint(node.arguments)):
            costly.add(node)
    tested = {test.condition for node in costly for test in _tests(node) if test}
    if not tested:
        return dict.fromkeys(nodes, ALWAYS)
    conditions = sorted((node for node in nodes if node in tested), key=costly.__contains__)
    needs = _needs(roots, conditions, stop)
    # A branch that spares only elementwise work stays a plain select.
    sparing = {test.condition for node in costly if node.op in COSTLY_OPS for case in needs[node] for test in case}
    return _needs(roots, [condition for condition in conditions if condition in sparing], stop)


def grouped_by_need(needs: Mapping[Node, When]) -> list[Node]:
    """Orders the nodes so that those of one `When` stay together, with each as late as its readers allow."""
    lateness = dict.fromkeys(needs, 0)  # how many groups must follow
    for node in reversed(lateness):
        for source in (*node.arguments, *(test.condition for case in needs[node] for test in case)):
            if source in needs:
                lateness[source] = max(lateness[source], lateness[node] + (needs[source] != needs[node]))
    ranks = {when: rank for rank, when in enumerate(dict.fromkeys(needs.values()))}
    return sorted(needs, key=lambda node: (-lateness[node], ranks[needs[node]], bool(node.arguments)))


def as_condition(when: When) -> Node:
    def passes(test: Test) -> Node:
        return test.condition if test.outcome else apply("not", test.condition)

    return any_of(all_of(map(passes, case)) for case in when)


def _tests(node: Node) -> list[Test | None]:
    """Returns, for each argument, the test that must pass for the node to read it."""
    if node.op not in ("select", "and", "or") or not node.arguments[0].level.within(Level.TENSOR):
        return [None] * len(node.arguments)
    condition, outcome = node.arguments[0], node.op != "or"
    if condition.op == "not":
        condition, outcome = condition.arguments[0], not outcome
    return [None, Test(condition, outcome), Test(condition, not outcome)][: len(node.arguments)]


def _needs(roots: Sequence[Node], conditions: Collection[Node], stop: Callable[[Node], bool]) -> dict[Node, When]:
    places = {node: place for place, node in enumerate(in_order([*conditions, *roots], stop))}
    cases: dict[Node, set[frozenset[Test]]] = {node: set() for node in places} | {x: {frozenset()} for x in roots}
    chosen, needs = set(conditions), {}
    for node in reversed(places):
        # A node cannot wait for a condition that is computed after it.
        own = _simplified(frozenset(t for t in case if places[t.condition] < places[node]) for case in cases[node])
        ordered = sorted(sorted((places[test.condition], test.outcome, test) for test in case) for case in own)
        needs[node] = tuple(tuple(test for *_, test in case) for case in ordered)
        for argument, test in () if stop(node) else zip(node.arguments, _tests(node), strict=True):
            added = {test} if test and test.condition in chosen else set()
            cases[argument] |= {case | added if len(case) < _MOST_TESTS else case for case in own}
    return dict(reversed(needs.items()))


def _simplified(given: Iterable[frozenset[Test]]) -> set[frozenset[Test]]:
    """Joins cases that differ in one outcome, and drops those that another includes."""

    def flipped(case: frozenset[Test], test: Test) -> frozenset[Test]:
        return case ^ {test, Test(test.condition, not test.outcome)}

    cases = set(given)
    if frozenset() in cases or len(cases) > 4 * _MOST_CASES:
        return {frozenset()}
    while joined := {case - {test} for case in cases for test in case if flipped(case, test) in cases} - cases:
        cases |= joined
    cases = {case for case in cases if not any(other < case for other in cases)}
    return cases if len(cases) <= _MOST_CASES else {frozenset()}
