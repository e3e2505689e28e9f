"""Gives every row of a lazily updated table its state's first value, in the first step that applies.

Until a step is known to have applied, each is preceded by a trial that only decides, and by a dense pass that acts on
that decision. Later steps pay nothing, unless that pass also keeps the average of `ema_decay`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from optgen.ir.node import Hyper, Level, apply, load, make
from optgen.ir.program import Program
from optgen.runtime.runner import Backend, Call, Member
from optgen.runtime.tensor import State

_DECISION = Hyper("trial.applied")


Start = tuple[int, Program]  # a tensor's position, and the program that gives its rows their first values


def starts_of(members: Sequence[Member]) -> set[Start]:
    return {(m.position, program) for m in members if (program := m.binding.specialized.initialization) is not None}


class FirstValues:
    def __init__(self, backend: Backend, members: Sequence[Member], waiting: set[Start], model_state: State) -> None:
        self.waiting = waiting
        self.always_present = set(waiting)  # so an applied step has reached them, whichever it was
        self.is_permanent = any(member.binding.lowered.every_row for member in members)
        programs = dict(waiting)
        starts = [replace(m, program=_on_decision(programs[m.position])) for m in members if m.position in programs]
        self._trial = backend.prepare([replace(m, program=_trial(m.program)) for m in members], model_state)
        self._start = backend.prepare(starts, model_state)

    def __call__(self, call: Call) -> None:
        self.always_present -= {start for start in self.waiting if call.grads.items[start[0]] is None}
        decision = self._trial(call).updated
        numbers = {**call.model_numbers, _DECISION: float(decision) if isinstance(decision, bool) else decision}
        self._start(replace(call, model_numbers=numbers))


@functools.lru_cache(maxsize=128)
def _trial(program: Program) -> Program:
    return replace(program, stores={o: load(o) for o in program.stores if o.role == "param"}, reports={})


@functools.lru_cache(maxsize=128)
def _on_decision(program: Program) -> Program:
    return replace(program, applied=apply("ne", make("hyper", (), _DECISION, Level.MODEL), 0))
