"""Makes the tests that follow from hypers and from states that are single numbers, such as the count of steps.

Reading those states from a GPU would wait for all its work. So the host keeps a copy, and steps it as the kernels do.
It reads them again whenever their library says that one was written to, another runner has taken a step, or it cannot
tell what a step did.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from optgen.errors import UsageError
from optgen.ir.alternatives import is_known_to_host, next_tests, tested_states
from optgen.ir.evaluate import evaluate
from optgen.ir.node import Level, Node, find
from optgen.ir.program import Program
from optgen.plan.binding import Member
from optgen.plan.tensors import HOST
from optgen.runtime.libraries import to_numpy
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.runner import Call, Outcome

Numbers = npt.NDArray[np.float64]


class _Alike(NamedTuple):
    """Members with one program and one group, whose tests are made together."""

    rows: list[int]  # among the step's members
    positions: list[int]
    group: int
    tests: tuple[Node, ...]
    updates: dict[Node, Node]  # the `tested_states`
    places: dict[Node, slice]  # where the members' values of each state lie among all the numbers
    facts: dict[Node, Numbers]


class Counts:
    def __init__(self, library: Library, like: Array, members: Sequence[Member]) -> None:
        self._library, self._is_on_host, self._size = library, library.layout(like).device == HOST, len(members)
        alike: dict[tuple[Program, int], list[int]] = {}
        for row, member in enumerate(members):
            if any(map(is_known_to_host, next_tests(member.program))):
                alike.setdefault((member.program, member.tensor.group), []).append(row)
        self._states: list[tuple[int | None, str]] = []  # the position of each one's tensor, or None for the model
        self._sets = [self._set_of(rows, [members[row] for row in rows]) for rows in alike.values()]
        self._can_advance = all(is_known_to_host(x) for each in self._sets for x in each.updates.values())
        self._numbers: Numbers = np.zeros(0)
        self._stamp: object = None  # identifies the version of the states that `_numbers` was copied from
        self._arrivals: collections.deque[tuple[Callable[[], Numbers | None], Numbers]] = collections.deque()

    def outcomes(self, call: Call) -> tuple[tuple[bool, ...], ...]:
        """Returns the outcomes of each member's `next_tests`, or an empty tuple where the host cannot make them."""
        self._check_earlier_copies(call)
        arrays = self._arrays(call)
        if self._is_on_host:
            self._numbers = np.array(list(map(float, arrays)))
        elif arrays and (self._stamp is None or self._stamp != self._stamp_of(call.earlier_steps, arrays)):
            self._refuse_capture(call)
            self._numbers = self._library.read(arrays)
            self._arrivals.clear()
        elif call.is_captured:
            if not np.array_equal(self._advanced(call), self._numbers):
                self._refuse_capture(call)
        elif arrays:
            self._arrivals.append((self._library.read_later(arrays), self._numbers))
        outcomes: list[tuple[bool, ...]] = [()] * self._size
        for each in self._sets:
            columns = (np.broadcast_to(x, len(each.rows)).tolist() for x in self._evaluate(each.tests, each, call))
            for row, outcome in zip(each.rows, zip(*columns, strict=True), strict=True):
                outcomes[row] = outcome
        return tuple(outcomes)

    def advance(self, call: Call, outcome: Outcome) -> None:
        """Brings the host's copy of the states up to date after a step on a GPU."""
        if self._is_on_host or call.is_captured:
            return
        arrays, self._stamp = self._arrays(call), None
        self._library.mark_written(arrays)  # Other optimizers that share these states must drop their copies.
        if self._can_advance and outcome.updated is True:
            self._numbers, self._stamp = self._advanced(call), self._stamp_of(call.earlier_steps + 1, arrays)

    def _set_of(self, rows: list[int], members: Sequence[Member]) -> _Alike:
        program, positions = members[0].program, [member.position for member in members]
        tests, updates, places = next_tests(program), tested_states(program), {}
        for state in updates:
            owners: Sequence[int | None] = [None] if state.level == Level.MODEL else positions
            places[state] = slice(len(self._states), len(self._states) + len(owners))
            self._states += [(owner, state.attribute.name) for owner in owners]
        knowns = [replace(member.binding.known, index=member.tensor.index) for member in members]
        facts = {x: np.array([known.value(x) for known in knowns]) for x in find([*tests, *updates.values()], ["fact"])}
        return _Alike(rows, positions, members[0].tensor.group, tests, updates, places, facts)

    def _arrays(self, call: Call) -> list[Array]:
        memory = call.memory
        return [(memory.model if at is None else memory.tensors[at]).get(name) for at, name in self._states]

    def _stamp_of(self, steps: int, arrays: Sequence[Array]) -> object:
        versions = self._library.versions(arrays)
        return versions and (steps, versions, list(map(id, arrays)), self._library.addresses(arrays))

    def _advanced(self, call: Call) -> Numbers:
        """Returns the numbers as they will be after this step."""
        numbers, signatures = self._numbers.copy(), call.grads.signatures
        for each in self._sets:
            is_stepped = call.grads.is_complete or [signatures[position] is not None for position in each.positions]
            values = self._evaluate(list(each.updates.values()), each, call)
            for (state, place), value in zip(each.places.items(), values, strict=True):
                numbers[place] = np.where(state.level == Level.MODEL or is_stepped, value, numbers[place])
        return numbers

    def _evaluate(self, roots: Sequence[Node], each: _Alike, call: Call) -> list[Any]:
        def leaf(node: Node) -> Any:
            if node.op != "hyper":
                return self._numbers[each.places[node]] if node.op == "load" else each.facts[node]
            value = (call.model_numbers if node.level == Level.MODEL else call.groups[each.group].numbers)[
                node.attribute
            ]
            if type(value) is not float:
                self._refuse_capture(call)
                value = to_numpy(value).astype(float).item()
            return value

        return evaluate(roots, leaf)

    def _check_earlier_copies(self, call: Call) -> None:
        """Compares earlier copies with what has since come from the GPU, as a write through `.data` leaves no mark."""
        while self._arrivals and not call.is_captured and (found := self._arrivals[0][0]()) is not None:
            # A kernel's `exp` and its kind may round otherwise than NumPy's.
            if not np.allclose(found, self._arrivals.popleft()[1], rtol=1e-12, atol=0, equal_nan=True):
                self._stamp = None
                self._arrivals.clear()
                raise UsageError(
                    "a state that picks a branch of the rule, such as `step`, was changed through `.data`, so earlier "
                    "steps may have taken the wrong branch: change the tensor itself"
                )

    @staticmethod
    def _refuse_capture(call: Call) -> None:
        if call.is_captured:
            raise UsageError("the rule takes other branches on other steps, which a CUDA graph cannot do")
