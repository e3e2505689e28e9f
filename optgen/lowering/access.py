"""Chooses the rows that a sparse gradient updates: the touched ones alone, if that is asked for or changes nothing."""

from collections.abc import Callable
from dataclasses import replace

from optgen.errors import SettingError
from optgen.ir.known import Known
from optgen.ir.node import ROW_AXIS, Node, apply, const, in_order, load, rewrite
from optgen.ir.ops import REDUCTIONS
from optgen.ir.program import Access
from optgen.lowering.lazy import lazy_refusal, row_starts, spans_rows, without_tensor_reports
from optgen.lowering.lower import Lowered


def sparse_access(lowered: Lowered, known: Known, lazy: bool | str | None, accumulates: bool) -> tuple[Lowered, Access]:
    """Chooses the rows that a sparse gradient updates. With `lazy=None`, it is lazy where that changes no result.

    That choice depends on hypers, so the rule comes back with a guard for each question that was asked about them.
    """
    if lazy is None:
        guards = dict(lowered.program.guards)

        def holds(condition: Node) -> bool:
            return bool(guards.setdefault(condition, known.decide(condition)))

        quiet = without_tensor_reports(lowered)
        lazy = lazy_refusal(quiet, Access.LAZY) is None and _ignores_untouched_rows(quiet, holds)
        lowered = replace(lowered, program=replace(lowered.program, guards=guards))
    if accumulates:
        return lowered, Access.LAZY if lazy else Access.SCATTERED
    if not lazy:
        raise SettingError("use_gradient_accumulation=False applies ids one by one, which needs lazy=True")
    return lowered, Access.REPEATED


def _ignores_untouched_rows(lowered: Lowered, holds: Callable[[Node], bool]) -> bool:
    """Says whether a row whose gradient is zero keeps its weights and state, and adds nothing to any reduction."""
    program = lowered.program
    totals = list(filter(spans_rows, in_order(program.roots)))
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
        # A warm-up starts `lr` at zero, which should not compile a kernel of its own. No result depends on this name.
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
