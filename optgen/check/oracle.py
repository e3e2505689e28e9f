"""Bounds all that one step may produce, from the arrays as they were before it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from optgen.check import intervals, storage
from optgen.check.arithmetic import Arithmetic
from optgen.check.interpreter import Extents, Interpreter, combine, stack_shape
from optgen.check.intervals import Array, Interval, grid_of, point
from optgen.dtypes import working_dtype
from optgen.ir.codecs import Codec
from optgen.ir.node import ROW_AXIS, Level, Node, Operand
from optgen.ir.program import Access
from optgen.lowering.lazy import lazy_program, row_starts
from optgen.plan.binding import Binding
from optgen.plan.geometry import matrices_of
from optgen.rows import PADDING_ID, Bags, Rows, Sparse


@dataclass(frozen=True)
class JudgedTensor:
    """A tensor that has a gradient, with its arrays as they were before the step."""

    binding: Binding
    arrays: storage.Arrays  # its param and state
    grad: Array | Sparse
    inputs: storage.Arrays
    shown: Mapping[Node, Interval] = field(default_factory=dict)  # what the backend decomposed, solved or sorted


def codec_of(binding: Binding, variable: Operand) -> Codec:
    return binding.specialized.codecs.get(variable, Codec(variable, variable.dtype))


def report_of(name: str, position: int) -> str:
    return f"{name} of tensor {position}"


class Oracle:
    """Bounds one step of a whole model."""

    def __init__(self, judged_tensors: Sequence[JudgedTensor], model: storage.Arrays, arithmetic: Arithmetic) -> None:
        self._gathered: dict[Node, Interval] = {}
        self.tensors = [TensorOracle(judged, model, arithmetic, self._gather) for judged in judged_tensors]

    @property
    def applied(self) -> Interval:
        decisions = _stacked([tensor.value(tensor.program.applied) for tensor in self.tensors])
        return combine("min", decisions, (0,))

    @property
    def reports(self) -> dict[str, Interval]:
        """The bounds of the reports. Those of the tensor level are left out unless the step is sure to apply."""
        found = [(tensor, name, node) for tensor in self.tensors for name, node in tensor.program.reports.items()]
        own = {name for _, name, node in found if node.level == Level.TENSOR}
        return {
            report_of(name, tensor.judged.binding.known.index) if name in own else name: tensor.value(node)
            for tensor, name, node in found
            if name not in own or self.applied.low.item()
        }

    def _gather(self, node: Node) -> Interval:
        if node not in self._gathered:
            shares = [t.value(t.program.contributions[node]) for t in self.tensors if node in t.program.contributions]
            self._gathered[node] = combine(node.attribute.combine, _stacked(shares), (0,))
        return self._gathered[node]


def _stacked(scalars: Sequence[Interval]) -> Interval:
    return Interval(*(np.array([part.item() for part in parts]) for parts in zip(*scalars, strict=True)))


class TensorOracle:
    """Bounds one tensor's step. A sparse gradient is made dense, or if lazy gets a table of just its own rows."""

    def __init__(
        self, judged: JudgedTensor, model: storage.Arrays, arithmetic: Arithmetic, gather: Callable[[Node], Interval]
    ) -> None:
        self.judged, self._arithmetic, self._gather = judged, arithmetic, gather
        binding, grad = judged.binding, judged.grad
        runtime = binding.specialized.program
        program = lazy_program(binding.lowered, runtime.access) if runtime.access.is_lazy else binding.lowered.program
        self.program = replace(program, matmul_dtype=runtime.matmul_dtype)
        self.extents = _extents(binding)
        self._loads: dict[Operand, Interval] = {}
        for operand in self.program.operands:
            if operand.role != "grad":
                own = judged.inputs if operand.role == "input" else judged.arrays
                arrays = model if operand.level == Level.MODEL else own
                value = arithmetic.read(codec_of(binding, operand), arrays, binding.shape_of(operand))
                self._loads[operand] = _reshaped(value, stack_shape(operand.level, self.extents))

        self.rows: Array | None = None  # the ids that a lazy step runs on, in order
        grad_grid = grid_of(working_dtype(binding.grad.dtype))
        if isinstance(grad, Bags):
            grad = _unpooled(grad, working_dtype(binding.param.dtype))
        if not isinstance(grad, Rows):
            self._grad = _reshaped(arithmetic.cast(point(grad), grad_grid), self.extents)
        else:
            ids = grad.indices.ravel()
            values = point(grad.values.reshape(1, len(ids), math.prod(binding.param.shape[1:])))
            ids, values = ids[ids != PADDING_ID], arithmetic.cast(_rows(values, ids != PADDING_ID), grad_grid)
            if runtime.access is Access.REPEATED:
                self.rows, self._grad = ids, values
            elif runtime.access is Access.LAZY:
                self.rows = np.unique(ids)
                self._grad = self._summed(ids, values, self.rows)
            else:
                self._grad = _reshaped(self._summed(ids, values, np.arange(binding.param.shape[0])), self.extents)
        self._starts = {} if self.rows is None else self._initialize()
        self._interpreter = self._interpret(self.rows, self._own_rows(self._loads), self._starts)
        self.value = self._interpreter.value

    def results(self) -> dict[Operand, Interval]:
        """Bounds each variable after a step that applies, before it is rounded to its format."""
        results = self._results(self._interpreter)
        if self.rows is None:
            return results
        # Each round settles one more occurrence of every repeated id.
        earlier = np.array([max(np.flatnonzero(self.rows[:i] == row), default=-1) for i, row in enumerate(self.rows)])
        first = self._own_rows(self._loads)
        by_row = [operand for operand in results if operand.level & ROW_AXIS]
        for _ in range(np.bincount(self.rows).max(initial=1) - 1):
            loads = dict(first)
            for operand in by_row:
                carried = _rows(self._stored(operand, results[operand]), earlier)
                loads[operand] = intervals.where((earlier >= 0)[:, None], carried, first[operand])
            results = self._results(self._interpret(self.rows, loads, self._starts))
        source = np.full(self.extents[1], -1)
        for occurrence, row in enumerate(self.rows):
            source[row] = occurrence
        for operand in by_row:
            before = self._loads[operand]
            after = _rows(results[operand], source) if len(self.rows) else before
            results[operand] = intervals.where((source >= 0)[:, None], after, before)
        return results

    def _results(self, interpreter: Interpreter) -> dict[Operand, Interval]:
        extents = self._extents_for(self.rows)
        stores = self.program.stores.items()
        return {
            o: self._converted(o, interpreter.value(node)).broadcast(stack_shape(o.level, extents))
            for o, node in stores
        }

    def _initialize(self) -> dict[Node, Operand]:
        """Gives every row its first value, as the runtime does before a lazy step."""
        binding = self.judged.binding
        values, preset = row_starts(binding.lowered, binding.specialized.program.access)
        whole = self._interpret(None, dict(self._loads), {})
        for operand, start in values.items():
            value = self._converted(operand, whole.value(start)).broadcast(stack_shape(operand.level, self.extents))
            self._loads[operand] = self._stored(operand, value)
        return dict(preset)

    def _converted(self, operand: Operand, value: Interval) -> Interval:
        """Rounds a value as loading or storing does: all formats but float64 go through float32, which may flush it."""
        return self._arithmetic.cast(value, grid_of(working_dtype(codec_of(self.judged.binding, operand).dtype)))

    def _stored(self, operand: Operand, value: Interval) -> Interval:
        return self._arithmetic.stored(codec_of(self.judged.binding, operand), value)

    def _summed(self, ids: Array, values: Interval, rows: Array) -> Interval:
        values = self._arithmetic.cast(values, grid_of(self.program.dtype))
        sums = point(np.zeros((1, len(rows), values.low.shape[2]))).map(np.copy)
        for index in np.flatnonzero(np.isin(rows, ids)):
            row = self._arithmetic.total_of_repeats(_rows(values, ids == rows[index]), self.program.dtype)
            for target, part in zip(sums, row, strict=True):
                target[:, index] = part[:, 0]
        return sums

    def _own_rows(self, loads: Mapping[Operand, Interval]) -> dict[Operand, Interval]:
        rows = self.rows
        return {
            o: _rows(value, rows) if rows is not None and o.level & ROW_AXIS else value for o, value in loads.items()
        }

    def _extents_for(self, rows: Array | None) -> Extents:
        return self.extents if rows is None else (1, len(rows), self.extents[2])

    def _interpret(
        self, rows: Array | None, loads: Mapping[Operand, Interval], starts: Mapping[Node, Operand]
    ) -> Interpreter:
        def given(node: Node) -> Any:
            if node.op == "load":
                operand = node.attribute
                return self._grad if operand.role == "grad" else self._converted(operand, loads[operand])
            if node in self.judged.shown:
                return self.judged.shown[node]
            if node.op == "gather":
                return self._gather(node)
            if node.op == "position":
                positions = np.arange(math.prod(self.extents)).reshape(self.extents)
                if rows is not None:  # Each repeat of an id counts in the top 16 bits, and so has noise of its own.
                    repeats = np.tril(rows[:, None] == rows, -1).sum(1, keepdims=True)
                    positions = positions[:, rows] + (repeats << 48)
                return (positions >> 32 * node.attribute).astype(np.uint32)
            if node in starts:
                return self._converted(starts[node], loads[starts[node]])
            return None if node.arguments else point(self.judged.binding.known.value(node))

        return Interpreter(self.program, self._extents_for(rows), self._arithmetic, given)


def _extents(binding: Binding) -> Extents:
    if binding.specialized.program.access.is_lazy:
        return 1, binding.param.shape[0], math.prod(binding.param.shape[1:])
    return matrices_of(binding.viewed)


def _reshaped(value: Interval, shape: tuple[int, ...]) -> Interval:
    return value.map(lambda part: part.reshape(shape))


def _unpooled(bags: Bags, dtype: str) -> Rows:
    """Gives each id its own copy of its bag's gradient, times its weight in the working dtype."""
    ids, offsets, values, weights = bags
    lengths = ids.shape[1] if offsets is None else np.diff(offsets[: len(values)], append=ids.size)
    values = np.repeat(values, lengths, axis=0)
    if weights is not None:
        values = (values.astype(dtype).T * weights.astype(dtype).ravel()).T
    return Rows(ids.ravel(), values)


def _rows(value: Interval, rows: Array) -> Interval:
    return value.map(lambda part: part[:, rows])
