"""Lays a step out in one block of memory. No address is known yet.

The block holds, in order: the words that can change with every step (hypers, then gradients' addresses), the table of
tensors, the layouts of strided arrays, and scratch.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from optgen.dtypes import itemsize
from optgen.emit.native.tables import tables_of
from optgen.ir.node import Node, Operand
from optgen.ir.program import Access
from optgen.ir.stages import AllReduce
from optgen.plan.binding import Binding
from optgen.plan.geometry import CHUNKED, FOLDED, Geometry, ceil_div
from optgen.plan.sorting import sort_bytes
from optgen.plan.step import Run, Step
from optgen.plan.strides import strided_axes
from optgen.plan.tensors import Ranks, RowsSignature, dense_strides

WORD = 8


class Exchange(NamedTuple):
    """Words of the block to combine across shards."""

    start: int
    end: int
    combine: str
    among: tuple[Ranks, ...]


@dataclass(frozen=True)
class _Shape:
    """What the table's rows for one binding have in common."""

    record: npt.NDArray[Any]  # of the kernels' `Tensor`
    chunks: tuple[int, ...]
    sizes: list[tuple[str, int | None, int]]  # each field, and index in it, that needs scratch; and how many bytes


class Blueprint:
    def __init__(self, step: Step) -> None:
        self.step, self.schedule, self.is_cuda = step, step.schedule, step.target == "cuda"
        self.tables, self.rows = tables_of(step.schedule), step.rows
        self.group_count = 1 + max(member.tensor.group for member in step.members)
        self.rows_of_variants = [
            [index for index, row in enumerate(self.rows) if row.variant == each] for each in step.variants.values()
        ]

        hypers = (self.group_count + 1) * len(self.tables.hypers)
        self.hypers_at, self.hyper_sources_at, self.arrays_at = 0, hypers, 2 * hypers
        self.tensors_at = self.arrays_at + len(self.rows) * self.tables.arrays_per_tensor
        self.tensors: npt.NDArray[Any] = np.zeros(len(self.rows), self.tables.tensor)
        self.layouts: list[int] = []
        shape = functools.cache(self._shape)
        shapes = [shape(row.member.binding, row.variant, row.geometry) for row in self.rows]
        self.tensors.view(np.int64)[:] = np.concatenate([each.record.view(np.int64) for each in shapes])
        self.tensors["group"] = [row.member.tensor.group for row in self.rows]
        self._fill_indices()
        # One row more than there are tensors: the last has the totals.
        self.first_chunks = np.cumsum([(0,) * len(CHUNKED), *(each.chunks for each in shapes)], axis=0)
        self.tensors["first_chunk"] = self.first_chunks[:-1]

        self.size = self._layouts_at + len(self.layouts)
        self.model_values_at = self._reserve(WORD * len(self.tables.model_values))
        self.owners_at = self._reserve(4 * int(self.first_chunks[-1, 0]) * self.is_cuda)
        self.scratch_at = self.size
        self.exchanges = {run: [*self._reserve_exchanges(run)] for run in step.runs if isinstance(run.stage, AllReduce)}
        for index, each in enumerate(shapes):
            for name, slot, size in each.sizes:
                place = index if slot is None else (index, slot)
                self.tensors[name][place] = self.tensors[name][place] or WORD * self._reserve(size)

    @property
    def rows_of_members(self) -> dict[int, int]:
        """Maps each member's position to its main row. A prelude and each other frame have further rows."""
        return {row.member.position: index for index, row in enumerate(self.rows) if row.program.is_main}

    @property
    def elements(self) -> int:
        """Counts the elements of all the table's rows. In a lazy step, only those of the batch count."""
        return sum(row.elements for row in self.rows)

    @property
    def elements_once_started(self) -> int:
        """Counts the elements of the table's rows, apart from the preludes, which go over whole tables."""
        return sum(row.elements for row in self.rows if not row.program.is_prelude)

    @property
    def _layouts_at(self) -> int:
        return self.tensors_at + self.tensors.nbytes // WORD

    def _reserve(self, size: int) -> int:
        """Reserves this many bytes, aligned for 16-byte vectors, and returns their offset in words."""
        start = self.size + self.size % 2
        self.size = start + ceil_div(size, WORD)
        return start

    def _shape(self, binding: Binding, variant: int, geometry: Geometry) -> _Shape:
        slots = self.tables.variants[variant]
        record: npt.NDArray[Any] = np.zeros(1, self.tensors.dtype)
        record["variant"] = variant
        for name in Geometry._fields[1:]:
            record[name] = getattr(geometry, name)
        record["teams"] = [geometry.team(level) for level in FOLDED]
        for node, slot in slots.facts.items():
            record["facts"][0, slot] = binding.known.value(node)
        for operand, slot in slots.layouts.items():
            record["layouts"][0, slot] = self._layout(binding, operand)
        if binding.shard is not None:
            record["first_position"] = np.dot(binding.shard.offset, dense_strides(binding.shard.shape))
        sizes: list[tuple[str, int | None, int]] = []
        for slot, buffer in enumerate(slots.buffers):
            parts = geometry.parts(buffer.node.attribute, buffer.node.level) if buffer.is_partial else 1
            record["parts"][0, slot] = parts
            if not (buffer.is_partial and buffer.node in slots.locals):
                sizes.append(("buffers", slot, parts * geometry.items(buffer.node.level) * itemsize(buffer.dtype)))
        program = self.schedule.unit.variants[variant]
        if program.access is not Access.DENSE:
            assert isinstance(binding.grad, RowsSignature)
            record["id_bytes"], record["table_rows"] = itemsize(binding.grad.index_dtype), binding.param.shape[0]
            row_bytes = geometry.columns * itemsize(program.dtype)
            scratch = sort_bytes(self.is_cuda, program.access, binding.grad.capacity, binding.param.shape[0], row_bytes)
            for name, size in scratch._asdict().items():
                if name in ("keys", "order"):
                    sizes += [(name, 0, size), (name, 1, size)]
                elif size:
                    sizes.append((name, None, size))
        return _Shape(record, tuple(geometry.chunks(level) for level in CHUNKED), sizes)

    def _layout(self, binding: Binding, operand: Operand) -> int:
        """Adds an array's layout and returns its offset in bytes, or 0 if the elements are visited as they lie."""
        axes = strided_axes(binding, operand)
        if not axes:
            return 0
        start = self._layouts_at + len(self.layouts)
        self.layouts += [len(axes), *itertools.chain(*axes)]
        return WORD * start

    def _fill_indices(self) -> None:
        """Fills in each tensor's index, which is the one fact that tensors of the same shape do not share."""
        for slots, indices in zip(self.tables.variants, self.rows_of_variants, strict=True):
            for node, slot in slots.facts.items():
                if node.attribute.kind == "index":
                    self.tensors["facts"][indices, slot] = [self.rows[index].member.tensor.index for index in indices]

    def _reserve_exchanges(self, run: Run) -> Iterator[Exchange]:
        """Reserves an all-reduce's buffers. Those that are combined alike lie together, so that they take one call."""
        assert isinstance(run.stage, AllReduce)
        batches: dict[tuple[str, tuple[Ranks, ...]], list[tuple[int, Node]]] = {}
        # In the tensors' own order: that of the table follows the shards' shapes, and so differs between ranks.
        for index in sorted(run.rows, key=lambda index: self.rows[index].member.position):
            row = self.rows[index]
            for node in run.stage.nodes.get(row.variant, ()):
                batches.setdefault((node.attribute, _among(row.member.binding, node)), []).append((index, node))
        for (combine, among), batch in batches.items():
            start = self._reserve(0)
            for index, node in batch:
                row = self.rows[index]
                slot = self.tables.variants[row.variant].exports[node.arguments[0]]
                self.tensors["buffers"][index, slot] = WORD * self._reserve(WORD * row.geometry.items(node.level))
            yield Exchange(start, self.size, combine, among)


def _among(binding: Binding, all_reduce: Node) -> tuple[Ranks, ...]:
    assert binding.shard is not None
    reduced = all_reduce.arguments[0].attribute & ~all_reduce.level
    return tuple(ranks for axis, ranks in binding.shard.splits if binding.axis_bit(axis) & reduced)
