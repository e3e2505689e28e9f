"""Tells a state that waits for its computed first value from one that the user has filled in.

To a pure function, as in optax and the exports, an edit shows only in the numbers. So `init` fills such a state, and
its flag, with a placeholder. While the flag is below 1, an element that still equals the flag takes its first value,
and any other is kept. A state of all zeros with a flag of zero, which is what `zeros_like` makes, therefore waits too.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from optgen.ir.codecs import SCALE_SUFFIX, Blocks
from optgen.ir.node import Node, Operand, apply, load
from optgen.ir.ops import Type
from optgen.ir.program import FLAG_SUFFIX, Program, companions
from optgen.plan.specialize import Specialized

PLACEHOLDER = 2.0**-100  # nobody fills a state with it, and every format but float16 holds it exactly


def flag_names(states: Collection[Operand]) -> set[str]:
    return companions([state.name for state in states], FLAG_SUFFIX)


def first_fill(operand: Operand, states: Collection[Operand]) -> float:
    """What `init` fills the operand with. `states` are all that the rule has."""
    flags = flag_names(states)
    name = operand.name.removesuffix(SCALE_SUFFIX if operand.block > 1 else FLAG_SUFFIX * (operand.name in flags))
    if name + FLAG_SUFFIX not in flags or any((state.name, state.dtype) == (name, "float16") for state in states):
        return operand.fill
    if operand.type is Type.BITS:
        codes, scales = Blocks(replace(operand, fill=PLACEHOLDER), operand.dtype).operands
        return scales.fill if operand.block > 1 else codes.fill
    return PLACEHOLDER


def keeping_edits(program: Program, specialized: Specialized) -> Program:
    """One of the specialized programs, with each test of a flag replaced by that of the placeholder."""
    states = specialized.program.states
    values = {o.name: load(o) for o in states} | {o.name: codec.decode() for o, codec in specialized.codecs.items()}

    def has_value(flag: Node) -> Node:
        value = values[flag.attribute.name.removesuffix(FLAG_SUFFIX)]
        return apply("or", apply("le", 1, flag), apply("ne", value, flag))

    names = flag_names(states)
    flags = [load(state) for state in program.states if state.name in names]
    return program.substituted({apply("ne", flag, 0): has_value(flag) for flag in flags})
