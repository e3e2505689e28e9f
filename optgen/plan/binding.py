"""Decides how one tensor is stepped: its program, its buffers, the order of its elements, and its share of a view."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from optgen.dtypes import FLOATS, FLOATS_IN_WORDS, itemsize
from optgen.errors import ArrayError
from optgen.ir.known import Known
from optgen.ir.node import BATCH_AXIS, COLUMN_AXIS, ROW_AXIS, Level, Operand
from optgen.ir.program import Access, Program
from optgen.ir.shapes import level_shape, operand_shape, own_shape
from optgen.lowering.access import sparse_access
from optgen.lowering.lower import Lowered
from optgen.lowering.weight_average import EXCEPT_EMA, averaging_every_row
from optgen.plan.settings import RuntimeSettings
from optgen.plan.sorting import MAX_TABLE_ROWS
from optgen.plan.specialize import Specialized, Storage, has_blocks, own_byte_levels, specialize
from optgen.plan.tensors import HOST, Layout, Ranks, RowsSignature, Shard, TensorType, dense_strides, row_major


class Buffer(NamedTuple):
    """A state of one tensor, as a host has to allocate it."""

    operand: Operand
    layout: Layout
    order: tuple[int, ...]  # its axes from the slowest to the fastest, or none for row-major

    @property
    def size(self) -> int:
        return math.prod(self.layout.shape) * itemsize(self.layout.dtype)


@dataclass(frozen=True, eq=False)
class Binding:
    """How a tensor is stepped. All tensors that are alike in shape, layout and settings share one."""

    lowered: Lowered
    specialized: Specialized
    program: Program  # the specialized one that this step runs
    known: Known  # answers for the whole tensor, not for this process's shard
    param: Layout
    grad: Layout | RowsSignature
    inputs: Mapping[str, Layout]
    viewed: tuple[int, ...]  # this process's part of the tensor, in the rule's view
    order: tuple[int, ...]  # the axes from the slowest to the fastest; element-level state is laid out so
    shard: Shard | None
    whole: tuple[int, ...]  # all of the tensor, in the rule's view

    def shape_of(self, operand: Operand) -> tuple[int, ...]:
        if operand.level.has_own_shape:
            return own_shape(operand, self.held) if self.is_owner else (0,)
        return operand_shape(operand, self.param.shape, self.viewed)

    def axis_bit(self, axis: int) -> int:
        """Says whether an axis of the view belongs to the batch, the rows or the columns."""
        return {1: COLUMN_AXIS, 2: ROW_AXIS}.get(len(self.viewed) - axis, BATCH_AXIS)

    @functools.cached_property
    def buffers(self) -> list[Buffer]:
        buffers = []
        for operand in self.program.tensor_states:
            shape = self.shape_of(operand)
            order = self.order if operand.level == Level.ELEMENT and operand.block == 1 else ()
            layout = Layout(shape, dense_strides(shape, order), operand.dtype, self.param.device)
            buffers.append(Buffer(operand, layout, order))
        return buffers

    @property
    def has_unit_matrices(self) -> bool:
        """Says whether it is a stack of 1 x 1 matrices, for a rule to which that matters."""
        is_unit = self.lowered.program.is_tiled and len(self.whole) > 2 and self.whole[-2:] == (1, 1)
        return is_unit and not self.sharded_axes & ~BATCH_AXIS

    @functools.cached_property
    def sharded_axes(self) -> int:
        return sum({self.axis_bit(axis) for axis, _ in self.shard.splits}) if self.shard else 0

    @functools.cached_property
    def matrix_splits(self) -> list[tuple[int, Ranks]]:
        """The splits that cut through the tensor's matrices, as opposed to those between the matrices of a stack."""
        return [split for split in self.shard.splits if self.axis_bit(split[0]) != BATCH_AXIS] if self.shard else []

    @property
    def owner(self) -> int:
        """The rank that works on the tensor's whole matrices, and keeps its states of other shapes."""
        return self.shard.turn % self.matrix_splits[0][1].size if self.shard and self.matrix_splits else 0

    @property
    def is_owner(self) -> bool:
        return not self.matrix_splits or self.matrix_splits[0][1].rank == self.owner

    @property
    def held(self) -> tuple[int, ...]:
        """The shape that the owner works on: this process's part of the stack, with whole matrices."""
        return (*self.viewed[:-2], *self.whole[-2:])

    def in_frame(self, frame: Level) -> Binding:
        """Returns the binding for kernels that go over values of another shape, as if that were the tensor's."""
        if frame == Level.ELEMENT:
            return self
        shape, whole = level_shape(frame, self.held), level_shape(frame, self.whole)
        layout, shard = row_major(shape, self.program.dtype, self.param.device), self.shard
        if shard is not None:
            splits = tuple(split for split in shard.splits if split not in self.matrix_splits)
            offset = tuple(shard.offset[axis] if axis in dict(splits) else 0 for axis in range(len(shape)))
            shard = Shard(whole, offset, splits)
        order = tuple(range(len(shape)))
        return replace(self, param=layout, grad=layout, viewed=shape, order=order, shard=shard, whole=whole)

    def walked_shape(self, program: Program) -> tuple[int, ...]:
        """Returns the shape that the kernels go over. A sparse tensor is a matrix, with a row for each id if lazy."""
        if program.access is Access.DENSE:
            return self.viewed
        assert isinstance(self.grad, RowsSignature)
        return self.grad.capacity if program.access.is_lazy else self.param.shape[0], math.prod(self.param.shape[1:])


class Member(NamedTuple):
    """A tensor in a step."""

    position: int  # among the tensors that were planned for
    tensor: TensorType
    binding: Binding

    @property
    def program(self) -> Program:
        return self.binding.program


def bind(lowered: Lowered, runtime: RuntimeSettings, known: Known, tensor: TensorType) -> Binding:
    """Chooses a tensor's storage and access. Raises if one of its arrays does not fit the rule."""
    param, grad, inputs, shard, label = tensor.param, tensor.grad, dict(tensor.inputs), tensor.shard, tensor.label
    program = lowered.program
    whole = known.shape if tensor.is_generic else known.viewed(program)
    viewed = _local_view(whole, known.shape, param.shape, shard, label)
    guarded, access = lowered, Access.DENSE
    if isinstance(grad, RowsSignature):
        if runtime.lazy == EXCEPT_EMA:
            lowered = averaging_every_row(lowered)
        guarded, access = sparse_access(lowered, known, runtime.lazy, runtime.use_gradient_accumulation)
    _check_array(f"the gradient of {label}", grad, param.shape, param.device)
    for operand in program.operands:
        if operand.role == "input" and operand.name in inputs:
            wanted = operand_shape(operand, param.shape, viewed)
            _check_array(f"`{operand.name}` for {label}", inputs[operand.name], wanted, param.device)
    if access is not Access.DENSE:
        _check_table(label, param.shape, viewed if program.is_tiled else None, shard)

    matmul = runtime.matmul_dtype or ("bfloat16" if param.device != HOST and param.dtype != "float64" else None)
    is_split_inside = shard is not None and any(axis > 0 for axis, _ in shard.splits)
    storage = Storage(
        param.dtype,
        grad.dtype,
        runtime.state_dtype,
        runtime.master_weights,
        runtime.state_dtype == "int8" and has_blocks(program, known.shape, whole) and not is_split_inside,
        matmul if program.has_products and matmul != "full" else None,
        tuple((name, layout.dtype) for name, layout in inputs.items()),
        own_byte_levels(program, whole) if runtime.state_dtype == "int8" else frozenset(),
    )
    order = tuple(range(len(param.shape)))
    if access is Access.DENSE and not (program.is_tiled or storage.has_blocks or program.has_products):
        order = param.order
    specialized = specialize(lowered, storage, access)
    return Binding(guarded, specialized, specialized.program, known, param, grad, inputs, viewed, order, shard, whole)


def _check_array(what: str, given: Layout | RowsSignature, shape: tuple[int, ...], device: str) -> None:
    if isinstance(given, Layout) and given.shape != shape:
        raise ArrayError(f"{what} has shape {given.shape}, but should have {shape}")
    if given.dtype not in FLOATS:
        raise ArrayError(f"{what} is {given.dtype}, but should be {FLOATS_IN_WORDS}")
    if given.device != device:
        raise ArrayError(f"{what} is on {given.device}, but the parameter is on {device}")


def _check_table(label: str, shape: tuple[int, ...], tiled: tuple[int, ...] | None, shard: Shard | None) -> None:
    if shard is not None:
        raise ArrayError(f"{label} is sharded, and a sharded tensor takes dense gradients only")
    if shape[0] > MAX_TABLE_ROWS:
        raise ArrayError(f"{label} has {shape[0]:,} rows; a table with sparse gradients can have {MAX_TABLE_ROWS:,}")
    if tiled is not None and (len(tiled) != 2 or tiled[0] != shape[0]):
        raise ArrayError(
            f"the rule has values per row, column or matrix, so a sparse {label} must be a matrix, not {tiled}"
        )


def _local_view(
    viewed: tuple[int, ...], whole: tuple[int, ...], local: tuple[int, ...], shard: Shard | None, label: str
) -> tuple[int, ...]:
    """Returns this process's part of the tensor in the rule's view, and raises if the view cuts across shards."""
    if shard is None or not shard.splits:
        return viewed
    if viewed == whole:
        return local
    if viewed[:1] != whole[:1] or any(axis > 0 for axis, _ in shard.splits):
        raise ArrayError(f"the rule views {label} as {viewed}; a sharded view must keep axis 0 and be split along it")
    return (local[0], *viewed[1:])
