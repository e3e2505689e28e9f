"""Describes the arrays whose elements a kernel cannot visit in the order that they lie in."""

import functools

from optgen.ir.node import Level, Operand, find
from optgen.ir.program import Program
from optgen.plan.binding import Binding
from optgen.plan.tensors import Layout, RowsSignature, dense_strides

POSITION = Operand("input", "position", Level.ELEMENT, "int64")  # has a layout but no memory


@functools.lru_cache(maxsize=512)
def laid_out(program: Program) -> list[Operand]:
    """Lists the operands whose strides are the user's choice."""
    positions = [POSITION] if find(program.roots, ["position"]) else []
    return [*(operand for operand in program.operands if operand.role in ("param", "grad", "input")), *positions]


def strided_axes(binding: Binding, operand: Operand) -> list[list[int]]:
    """Lists an array's lengths and strides from the fastest axis, merged where possible, or none if it is dense."""
    given: Layout | RowsSignature | None
    if operand == POSITION:
        given = binding.param._replace(strides=dense_strides((binding.shard or binding.param).shape))
    else:
        given = {"param": binding.param, "grad": binding.grad}.get(operand.role) or binding.inputs.get(operand.name)
    if not isinstance(given, Layout) or 0 in given.shape:
        return []
    axes: list[list[int]] = []
    for axis in reversed(binding.order if operand.level == Level.ELEMENT else range(len(given.shape))):
        length, stride = given.shape[axis], given.strides[axis]
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1][0] *= length
        elif length > 1:
            axes.append([length, stride])
    return [] if len(axes) == 1 and axes[0][1] == 1 else axes


def has_layouts(binding: Binding, program: Program) -> bool:
    return any(strided_axes(binding, operand) for operand in laid_out(program))
