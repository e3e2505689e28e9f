"""Prints the IR as text, for `optgen explain` and for comments in emitted code."""

from collections.abc import Mapping

from optgen.ir.node import Node, apply, in_order
from optgen.ir.ops import REDUCTIONS
from optgen.ir.program import Access, Program

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_SYMBOLS |= {"and": "and", "or": "or"}


def describe_leaf(node: Node) -> str:
    if node.op == "const":
        return f"{node.attribute:g}" if float(f"{node.attribute:g}") == node.attribute else repr(node.attribute)
    if node.op == "load":
        return str(node.attribute.name)
    if node.op == "hyper":
        return str(node.attribute.name) + "".join(f"[{index}]" for index in node.attribute.path)
    if node.op == "fact":
        return f"shape[{node.attribute.axis}]" if node.attribute.kind == "extent" else str(node.attribute.kind)
    if node.op == "named":
        return f"named({list(node.attribute)})"
    if node.op == "gather":
        return f"{node.attribute.combine} at {'.'.join(map(str, node.attribute.site))}"
    return "" if node.attribute is None else repr(node.attribute)


def format_condition(condition: Node, holds: bool) -> str:
    """Prints a condition, or its negation unless it `holds`, on one line."""
    if condition.op == "not":
        return format_condition(condition.arguments[0], not holds)
    texts: dict[Node, str] = {}
    for node in in_order([condition]):
        parts = [texts[argument] for argument in node.arguments]
        if node.op in _SYMBOLS:
            texts[node] = f"({parts[0]} {_SYMBOLS[node.op]} {parts[1]})"
        else:
            texts[node] = f"{node.op}({', '.join(parts)})" if parts else describe_leaf(node) or node.op
        texts[node] = texts[node] if len(texts[node]) < 200 else "..."
    return texts[condition] if holds else f"not {texts[condition]}"


def settled(guards: Mapping[Node, bool | None]) -> list[Node]:
    """Lists the conditions that hold for a variant, given its guards."""
    return list(dict.fromkeys(g if holds else apply("not", g) for g, holds in guards.items() if holds is not None))


def format_case(program: Program) -> str:
    """Says in words which tensors this variant is for."""
    tests = ((x.arguments[0], False) if x.op == "not" else (x, True) for x in settled(program.guards))
    cases = [format_condition(x, holds) for x, holds in tests]
    cases = [case[1:-1] if case.count("(") == 1 and case[0] == "(" else case for case in cases]
    cases += ["the gradient is sparse"] * (program.access is not Access.DENSE)
    return " and ".join(cases + ["state has 8 bits"] * any(operand.block > 1 for operand in program.stores))


def format_program(program: Program) -> str:
    names: dict[Node, str] = {}
    lines = [f"program {program.name} ({program.dtype})"]
    for node in in_order([*program.guards, *(program.view or ()), *program.roots, *program.contributions]):
        if node.op == "const":
            names[node] = describe_leaf(node)
            continue
        names[node] = f"%{len(lines)}"
        operands = ", ".join(names[argument] for argument in node.arguments) or describe_leaf(node)
        source = f" over {node.attribute}" if node.op in REDUCTIONS else ""
        line = f"  {names[node]:>4} {node.level!s:<7} = {node.op} {operands}{source}"
        lines.append(f"{line:<56} # {program.labels[node].name}" if node in program.labels else line)
    lines += [f"  guard {names[guard]} is {outcome}" for guard, outcome in program.guards.items()]
    if program.view is not None:
        lines.append(f"  view ({', '.join(names[length] for length in program.view)})")
    lines += [f"  contribute {names[share]} to {names[gather]}" for gather, share in program.contributions.items()]
    lines += [f"  report {name} = {names[value]}" for name, value in program.reports.items()]
    if program.applied.op != "const" or not program.applied.attribute:
        lines.append(f"  apply if {names[program.applied]}")
    lines += [f"  store {o.name}: {o.dtype} per {o.level} = {names[value]}" for o, value in program.stores.items()]
    return "\n".join(lines)
