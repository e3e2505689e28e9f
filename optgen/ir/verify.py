"""Checks the invariants that every pass keeps, for the tests. A failure is a bug in the compiler, not in a spec."""

from optgen.ir.node import Level, Node, argument_levels, in_order, join
from optgen.ir.ops import MATRIX_OPS, OPS, REDUCTIONS, Type
from optgen.ir.program import Program

_LEAVES = ("const", "load", "hyper", "fact", "position", "gather")


class InvalidProgram(Exception):
    pass


def verify(program: Program) -> None:
    for node in in_order(program.roots):
        _expect(_is_well_formed(node), f"{node} has the wrong types or level for its arguments {node.arguments}")
        is_fed = node in program.contributions or program.frame != Level.ELEMENT  # Only the tensor's frame contributes.
        _expect(node.op != "gather" or is_fed, f"{node} has no contribution")
    for operand, value in program.stores.items():
        _expect(operand.role in ("param", "state", "scratch", "report"), f"{operand.name} is read-only")
        _expect(value.type is operand.type and value.level.within(operand.level), f"{value} does not fit {operand}")
    _expect(program.applied.level.within(Level.MODEL), "the decision to apply is finer than the model")
    _expect(program.applied.type is Type.BOOL, "the decision to apply is not a boolean")
    for value in (*program.contributions.values(), *program.reports.values()):
        _expect(value.level.within(Level.TENSOR), f"the contribution or report {value} is finer than the tensor")


def _is_well_formed(node: Node) -> bool:
    types = tuple(argument.type for argument in node.arguments)
    if node.op in MATRIX_OPS:
        pairs = zip(node.arguments, argument_levels(node), strict=True)
        return all(x.type is Type.REAL and x.level.within(level) for x, level in pairs)
    level = join(argument.level for argument in node.arguments)
    if node.op in OPS:
        fits = all(argument.level.within(level) for argument in node.arguments)
        return fits and (types, node.type, node.level) == (OPS[node.op].arguments, OPS[node.op].result, level)
    if node.op in REDUCTIONS:
        source = node.attribute
        return types == (Type.REAL,) and level.within(source) and node.level.within(source) and node.level != source
    if node.op in ("all_reduce", "block_max"):
        return types == (node.type,) and node.level == level
    return node.op in _LEAVES and not node.arguments


def _expect(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidProgram(message)
