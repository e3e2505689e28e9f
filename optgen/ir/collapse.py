"""Makes a rule with rows and columns elementwise for a stack of 1 x 1 matrices, such as a pointwise convolution's.

Each row and column is then one element, so their passes and scratch would be as large as the tensor. The program
becomes a float64 one, since that is the precision that such values have.
"""

from dataclasses import replace

from optgen.ir.node import COLUMNS, ONE, ROWS, Level, Node, Operand, apply, load, make
from optgen.ir.ops import REDUCTIONS
from optgen.ir.program import Program
from optgen.ir.shapes import whole_length


def collapse(program: Program) -> Program:
    """Moves every row, column and matrix value to the element level. It runs before `simplify`, without products."""

    def flat(operand: Operand) -> Operand:
        return operand if operand.level.within(Level.TENSOR) else replace(operand, level=Level.ELEMENT)

    def rule(node: Node) -> Node:
        if node.op in REDUCTIONS and node.level != Level.TENSOR:
            (value,) = node.arguments
            return apply("mul", value, value) if node.op == "sum_squares" else value
        if node.op in REDUCTIONS:
            return make(node.op, node.arguments, Level.ELEMENT, node.level)
        return load(flat(node.attribute)) if node.op == "load" else node

    lengths = (whole_length(program.view, length) for length in (ROWS, COLUMNS))
    program = program.rewritten(rule, dict.fromkeys(lengths, ONE))
    return replace(program, dtype="float64", stores={flat(operand): value for operand, value in program.stores.items()})
