"""The body of `choose_branch`: the rule's conditions on a tensor's shape and name, and what it requires of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from optgen.emit.c_api import text
from optgen.emit.c_api.patterns import posix_pattern
from optgen.emit.native.expressions import Statements
from optgen.emit.render import Names
from optgen.errors import ExportError
from optgen.ir.node import Hyper, Node, apply, find
from optgen.plan.every_shape import Branch


class Refusal(NamedTuple):
    condition: Node  # under which a tensor is refused
    message: str
    only_sparse: bool = False


def fact_text(node: Node) -> str:
    kind, axis = node.attribute
    return f"{{Fact::{kind.upper()}{f', {axis}' * (kind == 'extent')}}}"


def patterns_of(branches: Sequence[Branch]) -> dict[Node, str]:
    """Returns one POSIX pattern for each test of a tensor's name."""
    tests = find([guard for branch in branches for guard in branch.guards], ["named"])
    if len(tests) > 64:
        raise ExportError("the C API can put at most 64 questions to a tensor's name")
    return {test: "|".join(f"({posix_pattern(pattern)})" for pattern in test.attribute) for test in tests}


def choice_lines(branches: Sequence[Branch], places: Mapping[Hyper, str]) -> list[str]:
    tests = [[g if holds else apply("not", g) for g, holds in branch.guards.items()] for branch in branches]
    refusals = list(map(_refusals, branches))
    views = [branch.lowered.program.view for branch in branches]
    roots = [*(test for each in tests for test in each), *(length for view in views for length in view or ())]
    roots = [*dict.fromkeys([*roots, *(refusal.condition for each in refusals for refusal in each)])]
    statements = Statements("float64", Names(["tensor", "hypers"]), {})
    for bit, test in enumerate(patterns_of(branches)):
        statements.bind(test, f"bool(tensor.matches >> {bit} & 1)")
    for node in find(roots, ["hyper", "fact"]):
        statements.bind(node, f"tensor[{fact_text(node)}]" if node.op == "fact" else f"hypers.{places[node.attribute]}")
    statements.compute(roots)

    def joined(conditions: Sequence[str]) -> str:
        return " && ".join(f"({each})" if " " in each and conditions[1:] else each for each in conditions)

    def refusing(refusal: Refusal) -> str:
        provisos = ["checks_hypers"] * bool(find([refusal.condition], ["hyper"]))
        provisos += ["tensor.is_sparse"] * refusal.only_sparse
        condition = joined([*provisos, statements.text(refusal.condition)])
        return f"if ({condition}) return {{{text.string(refusal.message)}}};"

    common = [refusal for refusal in refusals[0] if all(refusal in each for each in refusals)]
    lines = [*statements.lines, *map(refusing, common)]
    for number, (branch, view) in enumerate(zip(branches, views, strict=True)):
        opening = f"{number}, {str(branch.lowered.program.is_tiled).lower()}"
        if view is None:
            taken = f"take({opening}, tensor)"
        else:
            taken = f"take_view({opening}, {text.braced(*map(statements.text, view))})"
        body = [*(refusing(refusal) for refusal in refusals[number] if refusal not in common), f"return {taken};"]
        inputs = ["tensor.has_inputs" if branch.has_inputs else "!tensor.has_inputs"]
        condition = joined([*inputs * any(b.has_inputs for b in branches), *map(statements.text, tests[number])])
        if not condition:
            return lines + body
        if len(body) == 1:
            lines.append(f"if ({condition}) {body[0]}")
        else:
            lines += [f"if ({condition}) {{", *(f"    {line}" for line in body), "}"]
    return [*lines, 'return {"the rule takes no tensor of this shape, or none with these inputs"};']


def _refusals(branch: Branch) -> list[Refusal]:
    refusals = [Refusal(apply("not", each.condition), each.message) for each in branch.lowered.requirements]
    for assumption in branch.assumptions:
        names = dict.fromkeys(f"`{node.attribute.name}`" for node in find([assumption.condition], ["hyper"]))
        message = f"the package was compiled for another kind of {' and '.join(names)}: compile it again with --set"
        refusals.append(Refusal(apply("not", assumption.condition), message, assumption.only_sparse))
    return refusals
