"""Tells a state that waits for its computed first value from one that the user has filled in.

To a pure function, as in optax and the exports, an edit shows only in the numbers. So `init` fills such a state, and
its flag, with a placeholder. While the flag is below 1, an element that still equals the flag takes its first value,
and any other is kept. A state of all zeros with a flag of zero, which is what `zeros_like` makes, therefore waits too.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import replace

from optgen.ir.codecs import ByteBlocks
from optgen.ir.node import Node, Operand, apply, find, load
from optgen.ir.ops import COSTLY_OPS, Type
from optgen.ir.program import Program
from optgen.plan.specialize import Specialized

PLACEHOLDER = 2.0**-100  # nobody fills a state with it, and every format but float16 holds it exactly


def flags_of(states: Iterable[Operand]) -> dict[str, str]:
    """Returns the name of each flag, by that of its state."""
    return {state.of: state.name for state in states if state.kind == "flag"}


def first_fill(operand: Operand, states: Collection[Operand]) -> float:
    """Returns what `init` fills the operand with. `states` are all that the rule has."""
    name = operand.of or operand.name
    if name not in flags_of(states) or any((state.name, state.dtype) == (name, "float16") for state in states):
        return operand.fill
    if operand.type is Type.BITS:
        codes, scales = ByteBlocks(replace(operand, fill=PLACEHOLDER), operand.dtype).operands
        return scales.fill if operand.kind == "scale" else codes.fill
    return PLACEHOLDER


@functools.lru_cache(maxsize=512)
def keeping_edits(program: Program, specialized: Specialized) -> Program:
    """Replaces each test of a flag with a test for the placeholder, in one of the programs of `specialized`."""
    states = specialized.program.states
    values = {o.name: load(o) for o in states} | {o.name: codec.decode() for o, codec in specialized.codecs.items()}

    def has_value(node: Node) -> Node:
        if node not in tests:
            return node
        flag = node.arguments[0]
        return apply("or", apply("le", 1, flag), apply("ne", values[flag.attribute.of], flag))

    def spared(node: Node) -> Node:
        """Keeps a first value that takes a product or a decomposition from being computed once its flag is set."""
        if node.op != "select" or node.arguments[0] not in tests or not find(node.arguments[2:], COSTLY_OPS):
            return node
        test, value, _ = node.arguments
        return apply("select", apply("le", 1, test.arguments[0]), value, node)

    tests = {apply("ne", load(state), 0) for state in program.states if state.kind == "flag"}
    return program.rewritten(spared).rewritten(has_value)
