"""Takes a program's costly branches out of it. The host makes their tests first, and runs the program that is left.

So an ordinary step of a rule with a periodic refresh holds nothing of the refresh: no product, no select and no copy.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from optgen.ir.branches import ALWAYS, needed_when
from optgen.ir.node import TRUE, Level, Node, Operand, apply, const, fact, find, in_order
from optgen.ir.ops import OPS, Type
from optgen.ir.program import Program

_LOGIC = ("and", "or", "not")


def is_known_to_host(node: Node) -> bool:
    """Says whether a value follows from hypers, the shape, and single-number states such as the count of steps."""
    return all(
        x.level.within(Level.TENSOR)
        and (x.op in OPS or x.op in ("const", "hyper", "fact") or (x.op == "load" and x.attribute.role == "state"))
        for x in in_order([node])
    )


@functools.lru_cache(maxsize=512)
def next_tests(program: Program) -> tuple[Node, ...]:
    """Returns the conditions to settle first: those that the host can, or else those that wait for no other."""
    if not program.has_products:
        return ()
    needs = needed_when(program.roots)
    conditions = [test.condition for when in needs.values() for case in when for test in case]
    # The first value of a matrix would otherwise be made, and selected away, on every step.
    conditions += [x.arguments[0] for x in needs if x.op == "select" and x.level.has_own_shape and _is_start(x)]
    tests = dict.fromkeys(_terms(conditions))
    known = tuple(filter(is_known_to_host, tests))
    free = [test for test in tests if tests.keys().isdisjoint(in_order(test.arguments))]
    return known or tuple(test for test in free if needs[test] == ALWAYS) or tuple(free)


def tested_states(program: Program) -> dict[Node, Node]:
    """Returns the next value of each state that the host's tests read, now or through other states later."""
    updates: dict[Node, Node] = {}
    pending = find(next_tests(program), ["load"])
    for state in pending:
        if state not in updates:
            updates[state] = program.stores.get(state.attribute, state)
            pending += find([updates[state]], ["load"]) if is_known_to_host(updates[state]) else []
    return updates


@functools.lru_cache(maxsize=512)
def taking(program: Program, outcomes: tuple[bool, ...]) -> Program:
    """Returns the program that is left when its `next_tests` have these outcomes, or all of it for no outcomes."""
    if not outcomes:
        return program
    settled = program.substituted({x: const(y, Type.BOOL) for x, y in zip(next_tests(program), outcomes, strict=True)})
    # All variants of a step must spell what belongs to the model alike, whichever way each has gone.
    stores = {o: program.stores[o] if o.level == Level.MODEL else value for o, value in settled.stores.items()}
    reports = {n: _per_tensor(settled.reports[n]) if x.level == Level.TENSOR else x for n, x in program.reports.items()}
    left = replace(settled, stores=stores, applied=program.applied, reports=reports)
    # Outcomes that differ only in a test within a branch that is not taken share one program, and so one compilation.
    return _programs_left(program).setdefault(tuple(left.roots), left)


@functools.lru_cache(maxsize=512)
def _programs_left(program: Program) -> dict[tuple[Node, ...], Program]:
    """Returns the table, by their roots, of the programs that `taking` has made of this one."""
    return {}


@functools.lru_cache(maxsize=512)
def probe(program: Program) -> Program:
    """Returns a program that changes nothing, and stores the outcome of each next test to its `outcome_operand`."""
    stores = {outcome_operand(index): apply("number", test) for index, test in enumerate(next_tests(program))}
    return replace(program, stores=stores, applied=TRUE, reports={}, prelude=None)


def outcome_operand(index: int) -> Operand:
    return Operand("state", f"outcome.{index}", Level.TENSOR, "float64")


def _per_tensor(value: Node) -> Node:
    """Keeps a report at the tensor level even if it has become constant, since the level says each tensor has one."""
    return value if value.level == Level.TENSOR else apply("sub", value, apply("mul", 0, fact("ndim")))


def _is_start(select: Node) -> bool:
    """Says whether the select picks between a state's stored value and its first value."""
    loads = find(select.arguments[:1], ["load"])
    return bool(loads) and all(x.attribute.kind == "flag" for x in loads) and is_known_to_host(select.arguments[0])


def _terms(conditions: Iterable[Node]) -> Iterator[Node]:
    """Splits logic that the host cannot settle, so that `step % 10 == 0 and drift > 1` is seldom asked of a kernel."""

    def is_term(node: Node) -> bool:
        return node.op not in _LOGIC or (node.op != "not" and is_known_to_host(node))

    return filter(is_term, in_order(conditions, stop=is_term))
