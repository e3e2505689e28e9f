"""Runs a rule that has costly branches. Each tensor's tests are made first, and a runner does the work that is left."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from optgen.errors import UsageError
from optgen.ir.alternatives import next_tests, outcome_operand, probe, taking
from optgen.ir.program import Program
from optgen.plan.step import Step
from optgen.runtime.libraries.base import Array
from optgen.runtime.native.algebra import algebra_for
from optgen.runtime.native.counts import Counts
from optgen.runtime.runner import Backend, Call, Chooser, Outcome, Runner

_KEPT_RUNNERS = 32  # Tensors at different counts of steps refresh in turns, and each turn has a runner.

Programs = tuple[Program, ...]  # one for each member


class BranchingRunner(Chooser):
    def __init__(self, backend: Backend, step: Step, build: Callable[[Step, Mapping[str, Array]], Runner]) -> None:
        """`build` makes a runner of kernels, given the vectors where a probe leaves its outcomes."""
        self._backend, self._step, self._build = backend, step, build
        algebra_for(backend.library, backend.like)  # It refuses a library that has no matrix work.
        self._counts = Counts(backend.library, backend.like, step.members)
        self._left = functools.lru_cache(_KEPT_RUNNERS)(functools.partial(_left, step))
        self._runners: dict[Programs, Runner] = {}  # the one that ran last comes last
        self._outcomes: dict[str, Array] = {}  # by its operand's name, each probed test's outcome for each position

    def choose(self, call: Call) -> Runner:
        programs, is_settled = self._left(self._counts.outcomes(call))
        while not is_settled:
            programs = self._probed(programs, call)
            is_settled = not any(map(next_tests, programs))
        runner = self._runner(programs, call)

        def run(call: Call) -> Outcome:
            outcome = runner(call)
            self._counts.advance(call, outcome)
            return outcome

        return run

    def _probed(self, programs: Programs, call: Call) -> Programs:
        """Runs the tests that need kernels, and returns the programs that are left. It changes no state."""
        if call.is_captured:
            raise UsageError("the rule picks a branch by the tensors' values, which a CUDA graph cannot do")
        library, positions = self._backend.library, [member.position for member in self._step.members]
        names = [outcome_operand(index).name for index in range(max(map(len, map(next_tests, programs))))]
        for name in set(names) - self._outcomes.keys():
            self._outcomes[name] = library.full(self._backend.like, (1 + max(positions),), "float64", 0.0)
        self._runner(tuple(map(probe, programs)), call)(call)
        rows = library.read([self._outcomes[name] for name in names]).T[positions].astype(bool).tolist()
        return tuple(
            taking(each, tuple(row[: len(next_tests(each))])) for each, row in zip(programs, rows, strict=True)
        )

    def _runner(self, programs: Programs, call: Call) -> Runner:
        if (runner := self._runners.pop(programs, None)) is None:
            if call.is_captured:
                raise UsageError("the rule's first step differs from the rest: take two before capturing a CUDA graph")
            runner = self._build(self._step.running(programs), self._outcomes)
        if len(self._runners) == _KEPT_RUNNERS:
            del self._runners[next(iter(self._runners))]
        return self._runners.setdefault(programs, runner)


def _left(step: Step, outcomes: Sequence[tuple[bool, ...]]) -> tuple[Programs, bool]:
    """Returns the programs that are left after the host's own tests, and whether no test remains."""
    programs = tuple(taking(member.program, each) for member, each in zip(step.members, outcomes, strict=True))
    return programs, not any(map(next_tests, programs))
