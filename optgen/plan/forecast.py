"""Says which of its costly branches a rule takes on which steps of a fresh run, without running it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from optgen.ir.alternatives import is_known_to_host, next_tests, taking, tested_states
from optgen.ir.evaluate import evaluate
from optgen.ir.node import Node
from optgen.ir.program import Program
from optgen.plan.binding import Binding

STEPS = 2000  # how far a forecast looks ahead


class Alternative(NamedTuple):
    """One program that is left once the costly branches are settled, and the steps that run it."""

    program: Program
    steps: list[int]  # those that may take it, counted from 1
    assumed: dict[Node, bool]  # the outcomes of the tests that only the run itself can make


def forecast(binding: Binding) -> list[Alternative]:
    """Lists a binding's alternatives over the first `STEPS` steps, starting with the one that most steps take."""
    program, tests = binding.program, next_tests(binding.program)
    if not tests or not is_known_to_host(tests[0]):
        return list(_alternatives(program, [None] * len(tests), list(range(1, STEPS + 1)), {}))
    updates = tested_states(program)
    values: dict[Node, Any] = {state: state.attribute.fill for state in updates}
    followed = {state: update for state, update in updates.items() if is_known_to_host(update)}
    steps: dict[tuple[Any, ...], list[int]] = defaultdict(list)

    def leaf(node: Node) -> Any:
        return values.get(node) if node.op == "load" else binding.known.leaf(node)

    for step in range(1, STEPS + 1):
        results = evaluate([*tests, *followed.values()], leaf)
        steps[tuple(results[: len(tests)])].append(step)
        values = dict(zip(followed, results[len(tests) :], strict=True))
    merged: dict[tuple[Node, ...], Alternative] = {}
    for outcomes, each in steps.items():
        for found in _alternatives(program, outcomes, each, {}):
            earlier = merged.get(key := tuple(found.program.roots), found)
            shared = {test: holds for test, holds in found.assumed.items() if earlier.assumed.get(test) is holds}
            merged[key] = Alternative(found.program, sorted({*earlier.steps, *found.steps}), shared)
    return sorted(merged.values(), key=lambda alternative: -len(alternative.steps))


def period(binding: Binding, longest: int) -> int:
    """Returns the steps from one refresh to the next once a run has settled, or 1 if that is more than `longest`."""
    refreshes = ([step for step in each.steps if step <= 2 * longest] for each in forecast(binding)[1:])
    gaps = (steps[-1] - steps[-2] for steps in refreshes if len(steps) > 1)
    return max((gap for gap in gaps if gap <= longest), default=1)


def _alternatives(
    program: Program, outcomes: Sequence[Any], steps: list[int], assumed: dict[Node, bool]
) -> Iterator[Alternative]:
    """Yields the programs left by these outcomes. Unknown ones (None) are taken as all false, and then all true."""
    unknown = [test for test, outcome in zip(next_tests(program), outcomes, strict=True) if outcome is None]
    for guess in (False, True)[: 1 + bool(unknown)]:
        left = taking(program, tuple(guess if outcome is None else bool(outcome) for outcome in outcomes))
        guesses = assumed | dict.fromkeys(unknown, guess)
        if tests := next_tests(left):
            yield from _alternatives(left, [None] * len(tests), steps, guesses)
        else:
            yield Alternative(left, steps, guesses)
