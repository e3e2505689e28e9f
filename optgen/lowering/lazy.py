"""Decides whether a rule runs on the touched rows of a table alone, and prepares it to or says why it cannot."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from optgen.errors import SettingError
from optgen.ir.evaluate import Known
from optgen.ir.node import (
    ROW_AXIS,
    TRUE,
    Hyper,
    Level,
    Node,
    Operand,
    apply,
    const,
    fact,
    find,
    in_order,
    load,
    make,
    rewrite,
)
from optgen.ir.ops import MATRIX_OPS, REDUCTIONS
from optgen.ir.program import FLAG_SUFFIX, Access, Program
from optgen.language.diagnostics import SpecError, fault
from optgen.lowering.lower import Lowered

EXCEPT_EMA = "except_ema"  # a value of `lazy`: the touched rows are stepped, and every row is averaged

_ACCUMULATE = "set use_gradient_accumulation=True"


class RowStarts(NamedTuple):
    """How the states that have a computed first value get it under lazy access."""

    values: Mapping[Operand, Node]  # what a pass over the whole table stores, before the step
    preset: Mapping[Node, Operand]  # the nodes of the step that read this result instead of computing their own


def sparse_access(lowered: Lowered, known: Known, lazy: bool | str | None, accumulates: bool) -> tuple[Lowered, Access]:
    """Chooses the rows that a sparse gradient updates. With `lazy=None`, it is lazy where that changes no result.

    That choice depends on hypers, so the rule comes back with a guard for each question that was asked about them.
    """
    if lazy is None:
        guards = dict(lowered.program.guards)

        def holds(condition: Node) -> bool:
            return bool(guards.setdefault(condition, known.decide(condition)))

        quiet = _without_tensor_reports(lowered)
        lazy = _refusal(quiet, Access.LAZY) is None and _ignores_untouched_rows(quiet, holds)
        lowered = replace(lowered, program=replace(lowered.program, guards=guards))
    if accumulates:
        return lowered, Access.LAZY if lazy else Access.SCATTERED
    if not lazy:
        raise SettingError("use_gradient_accumulation=False applies ids one by one, which needs lazy=True")
    return lowered, Access.REPEATED


@functools.lru_cache(maxsize=128)
def averaging_every_row(lowered: Lowered) -> Lowered:
    """For a lazy step, with the average of `ema_decay` split in two parts that add up to its usual update.

    A pass over the table moves it towards the old weights, and the step adds a share of each touched row's change.
    """
    stores = lowered.program.stores
    share = apply("sub", 1, make("hyper", (), Hyper("ema_decay"), Level.TENSOR))
    if share not in in_order(stores.values()):  # `ema_decay` is not set
        return lowered
    average = next(state for state in lowered.starts if state.name == "param_ema")
    param = next(operand for operand in stores if operand.role == "param")

    def moved(value: Node, new: Node, old: Node) -> dict[Operand, Node]:
        return {average: apply("add", value, apply("mul", share, apply("sub", new, old)))}

    start = lowered.starts[average]
    program = replace(lowered.program, stores={**stores, **moved(load(average), stores[param], load(param))})
    return replace(lowered, program=program, every_row=moved(start, load(param), start))


def split_lazy(lowered: Lowered, access: Access) -> tuple[Program, Program | None]:
    """The step for the touched rows, and the dense program that gives every row's state its first value."""
    if (refusal := _refusal(_without_tensor_reports(lowered), access)) is not None:
        raise refusal
    program, (values, preset) = lazy_program(lowered, access), row_starts(lowered, access)
    initialization = replace(program, stores=values, applied=TRUE, reports={}, contributions={}) if values else None
    return program.substituted({start: load(state) for start, state in preset.items()}), initialization


def lazy_program(lowered: Lowered, access: Access) -> Program:
    """With NaN for each tensor's reports that the touched rows alone do not give. A report never changes a step."""
    quiet = _without_tensor_reports(lowered)

    def is_change(node: Node) -> bool:
        term = node.arguments[0] if _spans_rows(node) and REDUCTIONS[node.op] == "add" else node
        return term is not node and term.op == "sub" and lowered.weights.issuperset(term.arguments)

    def known(name: str, value: Node) -> Node:
        # The weights of the other rows do not change, so they add nothing to a sum of changes.
        changes = filter(is_change, in_order([value])) if access is Access.LAZY else ()
        rest = rewrite([value], lambda node: node, dict.fromkeys(changes, const(0)))[value]
        alone = replace(quiet, program=replace(quiet.program, reports={name: rest}))
        return value if _refusal(alone, access) is None else apply("mul", fact("ndim"), math.nan)

    return replace(
        lowered.program, reports={name: known(name, value) for name, value in lowered.program.reports.items()}
    )


def _without_tensor_reports(lowered: Lowered) -> Lowered:
    reports = {name: value for name, value in lowered.program.reports.items() if value.level != Level.TENSOR}
    return replace(lowered, program=replace(lowered.program, reports=reports))


def row_starts(lowered: Lowered, access: Access) -> RowStarts:
    """An untouched row's weight is not decayed or otherwise changed, so its state starts from the stored weight."""
    starts = {state: start for state, start in lowered.starts.items() if not state.level.within(Level.TENSOR)}
    stored = next(load(operand) for operand in lowered.program.stores if operand.role == "param")
    changed = (weight for weight in lowered.weights if stored in find([weight], ["load"]))
    untouched = rewrite(starts.values(), lambda node: node, dict.fromkeys(changed, stored))
    # A touched row starts as it would in a dense step, except where the step runs again for each repeat of its id.
    preset = {start: state for state, start in starts.items()} if access is Access.REPEATED else {}
    return RowStarts({**{state: untouched[start] for state, start in starts.items()}, **lowered.every_row}, preset)


def _refusal(lowered: Lowered, access: Access) -> SpecError | None:
    """The error to raise if the rule has no meaning on some rows alone."""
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
        if _spans_rows(node):
            parts = in_order(node.arguments, stop=lambda part: not part.level & ROW_AXIS)
            loads = [part.attribute for part in parts if part.op == "load" and part.level & ROW_AXIS]
            if {operand.role for operand in loads} != {"grad"}:
                return refuse(node, "it reduces something other than the gradient across rows")
        elif node.op in REDUCTIONS and node.level & ROW_AXIS and access is Access.REPEATED:
            return refuse(node, "it reduces a row, so repeated ids must be summed", _ACCUMULATE)
    return None


def _spans_rows(node: Node) -> bool:
    return node.op in REDUCTIONS and bool(node.attribute & ~node.level & ROW_AXIS)


def _ignores_untouched_rows(lowered: Lowered, holds: Callable[[Node], bool]) -> bool:
    """Whether a row whose gradient is zero keeps its weights and its state, and adds nothing to any reduction."""
    program = lowered.program
    totals = list(filter(_spans_rows, in_order(program.roots)))
    if any(REDUCTIONS[total.op] != "add" for total in totals):
        return False
    firsts = row_starts(lowered, Access.LAZY).values
    pairs = [(value, firsts.get(o, load(o))) for o, value in program.stores.items() if o.level & ROW_AXIS]
    terms = [total.arguments[0] for total in totals]
    roots = [*terms, *(node for pair in pairs for node in pair)]
    # A total also covers the touched rows, so it stays an unknown number.
    folded = rewrite(roots, lambda node: _without_gradient(node, holds), {total: total for total in totals})
    return all(_equals(folded[term], 0) for term in terms) and all(folded[new] is folded[old] for new, old in pairs)


def _without_gradient(node: Node, holds: Callable[[Node], bool]) -> Node:
    """Simplifies a node for a row whose gradient is zero, taking every other value to be finite."""
    zero = const(0)
    match node.op, node.arguments:
        case "load", _ if node.attribute.role == "grad":
            return zero
        # A warm-up starts from a rate of zero, which should not compile a kernel of its own.
        case "hyper", _ if node.attribute.name != "lr" and holds(apply("eq", node, 0)):
            return zero
        case "mul" | "div", (a, _) if _equals(a, 0):
            return zero
        case "mul", (_, a) if _equals(a, 0):
            return zero
        case "add" | "sub" | "mul" | "div", (x, a) if _equals(a, float(node.op in ("mul", "div"))):
            return x
        case "add" | "mul", (a, x) if _equals(a, float(node.op == "mul")):
            return x
        case "max", (a, limit) if _equals(a, 0) and limit.op == "hyper" and holds(apply("le", limit, 0)):
            return zero
        case "min", (a, limit) if _equals(a, 0) and limit.op == "hyper" and holds(apply("le", 0, limit)):
            return zero
        case op, (a,) if op in REDUCTIONS and _equals(a, 0):
            return zero
    return zero if _equals(node, 0) and node.type is zero.type else node  # so that -0 and 0 are one node


def _equals(node: Node, number: float) -> bool:
    return node.op == "const" and node.attribute == number
