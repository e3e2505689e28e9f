"""Prepares a rule to run on the touched rows of a table alone, or says why it cannot."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from optgen.ir.node import ROW_AXIS, TRUE, Level, Node, Operand, apply, const, fact, find, in_order, load, substitute
from optgen.ir.ops import MATRIX_OPS, REDUCTIONS
from optgen.ir.program import FLAG_SUFFIX, Access, Program
from optgen.language.diagnostics import SpecError, fault
from optgen.lowering.lower import Lowered

_ACCUMULATE = "set use_gradient_accumulation=True"


class RowStarts(NamedTuple):
    """How the states that have a computed first value get it under lazy access."""

    values: Mapping[Operand, Node]  # what a pass over the whole table stores, before the step
    preset: Mapping[Node, Operand]  # the nodes of the step that read this result instead of computing their own


def split_lazy(lowered: Lowered, access: Access) -> tuple[Program, Program | None]:
    """Returns the step for the touched rows, and the dense program that gives every row's state its first value."""
    if (refusal := lazy_refusal(without_tensor_reports(lowered), access)) is not None:
        raise refusal
    program, (values, preset) = lazy_program(lowered, access), row_starts(lowered, access)
    initialization = replace(program, stores=values, applied=TRUE, reports={}, contributions={}) if values else None
    return program.substituted({start: load(state) for start, state in preset.items()}), initialization


def lazy_program(lowered: Lowered, access: Access) -> Program:
    """Returns the program with NaN for each tensor's report that the touched rows alone cannot give.

    Refusing to be lazy instead would let a report change the step.
    """
    quiet = without_tensor_reports(lowered)

    def is_change(node: Node) -> bool:
        term = node.arguments[0] if spans_rows(node) and REDUCTIONS[node.op] == "add" else node
        return term is not node and term.op == "sub" and lowered.weights.issuperset(term.arguments)

    def known(name: str, value: Node) -> Node:
        # The weights of the other rows do not change, so they add nothing to a sum of changes.
        changes = filter(is_change, in_order([value])) if access is Access.LAZY else ()
        rest = substitute([value], dict.fromkeys(changes, const(0)))[value]
        alone = replace(quiet, program=replace(quiet.program, reports={name: rest}))
        return value if lazy_refusal(alone, access) is None else apply("mul", fact("ndim"), math.nan)

    return replace(
        lowered.program, reports={name: known(name, value) for name, value in lowered.program.reports.items()}
    )


def without_tensor_reports(lowered: Lowered) -> Lowered:
    reports = {name: value for name, value in lowered.program.reports.items() if value.level != Level.TENSOR}
    return replace(lowered, program=replace(lowered.program, reports=reports))


def row_starts(lowered: Lowered, access: Access) -> RowStarts:
    """Returns the first values for a whole table. They read the stored weights, as an untouched row's never change."""
    starts = {state: start for state, start in lowered.starts.items() if not state.level.within(Level.TENSOR)}
    stored = next(load(operand) for operand in lowered.program.stores if operand.role == "param")
    changed = (weight for weight in lowered.weights if stored in find([weight], ["load"]))
    untouched = substitute(starts.values(), dict.fromkeys(changed, stored))
    # A touched row starts as it would in a dense step, except where the step runs again for each repeat of its id.
    preset = {start: state for state, start in starts.items()} if access is Access.REPEATED else {}
    return RowStarts({**{state: untouched[start] for state, start in starts.items()}, **lowered.every_row}, preset)


def lazy_refusal(lowered: Lowered, access: Access) -> SpecError | None:
    """Returns the error to raise if the rule has no meaning on some rows alone, and else None."""
    program = lowered.program
    conditional = {state.name for state, value in program.stores.items() if value.op != "const"}

    def refuse(node: Node, reason: str, help: str = "pass lazy=False to update every row") -> SpecError:
        return fault("not-lazy", f"{program.name} cannot update rows lazily: {reason}", lowered.origins[node], help)

    for state, start in lowered.starts.items():
        reads_gradient = any(node.attribute.role in ("grad", "input") for node in find([start], ["load"]))
        if not state.level.within(Level.TENSOR) and (reads_gradient or find([start], ["gather"])):
            return refuse(start, f"the first value of `{state.name}` reads the gradient")
    for state, value in program.stores.items():
        if state.name + FLAG_SUFFIX in conditional and not state.level.within(Level.TENSOR):
            return refuse(load(state), f"whether `{state.name}` is reached depends on a schedule or a device scalar")
        if state.level.has_own_shape:
            return refuse(load(state), f"`{state.name}` is a {state.level} matrix, not a row for each of the table's")
        if access is Access.REPEATED and state.level == Level.ROW and value is not load(state):
            return refuse(load(state), "it has state for each row, so repeated ids must be summed", _ACCUMULATE)
    for node in in_order(program.roots):
        is_whole = node.op in MATRIX_OPS or (node.op in REDUCTIONS and node.attribute.has_own_shape)
        if is_whole and node in lowered.origins:
            return refuse(node, "it works on whole matrices, as a matrix product does")
        if spans_rows(node):
            parts = in_order(node.arguments, stop=lambda part: not part.level & ROW_AXIS)
            loads = [part.attribute for part in parts if part.op == "load" and part.level & ROW_AXIS]
            if {operand.role for operand in loads} != {"grad"}:
                return refuse(node, "it reduces something other than the gradient across rows")
        elif node.op in REDUCTIONS and node.level & ROW_AXIS and access is Access.REPEATED:
            return refuse(node, "it reduces a row, so repeated ids must be summed", _ACCUMULATE)
    return None


def spans_rows(node: Node) -> bool:
    """Says whether the node is a reduction that combines different rows."""
    return node.op in REDUCTIONS and bool(node.attribute & ~node.level & ROW_AXIS)
