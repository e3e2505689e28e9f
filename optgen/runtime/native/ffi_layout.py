"""Lays a step out for a caller that owns the buffers and moves them: as words, and the buffer that each points into.

The call's results are scratch, whether the step applied, `numbers` and `written`. Its arguments are `read`, and then
the last two again, in place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from optgen.emit.native.tables import ROWS_VALID, dtype_of
from optgen.ir.node import Hyper, Level, Operand
from optgen.plan.geometry import ceil_div
from optgen.plan.tensors import RowsSignature
from optgen.runtime.native.blueprint import WORD, Blueprint, TableRow
from optgen.runtime.native.launches import actions_of, index_launch
from optgen.runtime.runner import Member

IDS = Operand("grad", "ids", Level.ELEMENT, "int64")  # of a sparse gradient, whose own operand stands for its values
_BLOCK, _SCRATCH, _APPLIED, _NUMBERS, _WRITTEN = range(5)
_OFFSET_BITS = 44
_PRESENT = 16  # stands for the address of an empty gradient, which still counts as a step


class Use(NamedTuple):
    position: int | None  # of the member; None for the model
    operand: Operand


def _address(buffer: int, offset: int = 0) -> int:
    """A stand-in that says where the real one will come from."""
    return (buffer + 1) << _OFFSET_BITS | offset


class CallLayout:
    def __init__(self, members: Sequence[Member], is_cuda: bool) -> None:
        """The members are of one group, with no shards or products. A sparse one has exactly `capacity` ids."""
        blueprint = self._blueprint = Blueprint(members, 1, is_cuda)
        self.schedule = blueprint.schedule
        # Every float64 scalar that the kernels read or write lies in one buffer, starting with both rows of hypers.
        self.numbers: list[Hyper | Use | float] = [
            1.0 if x == ROWS_VALID else x for x in 2 * [*blueprint.tables.hypers]
        ]
        self.written: list[Use] = []
        self.read: list[Use] = []
        self.reports: dict[str, int] = {}  # their places among the numbers

        setup = [index_launch(blueprint)] if is_cuda and index_launch(blueprint).count else []
        self.setup_count = len(setup)
        self.launches = setup + [
            launch for action in actions_of(blueprint) if isinstance(action, list) for launch in action
        ]

        # The block keeps what lasts from step to step. The rest is the caller's scratch, aligned as it would have been.
        owner_words = ceil_div(4 * int(blueprint.first_chunks[-1, 0]) * is_cuda, WORD)
        self.block_words = 2 * ceil_div(blueprint.owners_at + owner_words, 2)
        self.scratch_bytes = WORD * max(blueprint.size - self.block_words, 1)

        operands = self._operands()
        step, live = self._step(), self._live()
        table = blueprint.table_words(_address(_BLOCK), operands)
        is_address = table != blueprint.table_words(0, np.zeros_like(operands))
        self.step_words = len(step)
        self.words = np.concatenate([step, live, table])
        (places,) = np.nonzero(np.concatenate([step >> _OFFSET_BITS, live >> _OFFSET_BITS, is_address]))
        buffers, offsets = np.divmod(self.words[places] - _address(0), 1 << _OFFSET_BITS)
        is_scratch = (buffers == _BLOCK) & (offsets >= WORD * self.block_words)
        self.words[places] = offsets - is_scratch * WORD * self.block_words
        self.relocations = np.column_stack([places, np.where(is_scratch, _SCRATCH, buffers)]).astype(np.int64)

    def _number(self, source: Use | float) -> int:
        self.numbers.append(source)
        return _address(_NUMBERS, WORD * (len(self.numbers) - 1))

    def _operands(self) -> npt.NDArray[np.int64]:
        blueprint = self._blueprint
        addresses = np.zeros_like(blueprint.tensors["operands"])
        for row, entry in enumerate(blueprint.entries):
            for operand, slot in blueprint.tables.variants[entry.variant].operands.items():
                use = Use(entry.member.position, operand)
                if operand.level == Level.TENSOR and operand.dtype == "float64":
                    addresses[row, slot] = self._number(use)
                elif math.prod(entry.member.binding.shape_of(operand)):
                    addresses[row, slot] = _address(_WRITTEN + len(self.written))
                    self.written.append(use)
        return addresses

    def _argument(self, entry: TableRow, operand: Operand) -> int:
        self.read.append(Use(entry.member.position, operand))
        return _address(_WRITTEN + len(self.written) + len(self.read) - 1)

    def _live(self) -> npt.NDArray[np.int64]:
        blueprint = self._blueprint
        live = np.zeros(blueprint.tensors_at, np.int64)
        arrays = live[blueprint.arrays_at :].reshape(len(blueprint.entries), -1)
        for row, entry in enumerate(blueprint.entries):
            binding = entry.member.binding
            count = binding.grad.capacity if isinstance(binding.grad, RowsSignature) else None
            for operand, slot in blueprint.tables.variants[entry.variant].arrays.items():
                is_empty = 0 in binding.shape_of(operand) or (slot, count) == (0, 0)
                arrays[row, slot] = _PRESENT if is_empty else self._argument(entry, operand)
            if count:
                arrays[row, -2:] = self._argument(entry, IDS), count
        return live

    def _step(self) -> npt.NDArray[np.int64]:
        blueprint, tables = self._blueprint, self._blueprint.tables
        step: npt.NDArray[Any] = np.zeros(1, dtype_of(tables.step))
        step["tensor_count"], step["group_count"] = len(blueprint.entries), 1
        step["hypers"], step["updated"] = _address(_NUMBERS), _address(_APPLIED)
        for name in ("arrays", "tensors", "owners", "model_values"):
            step[name] = _address(_BLOCK, WORD * getattr(blueprint, f"{name}_at"))
        for operand, slot in tables.model_states.items():
            step["model_states"][0, slot] = self._number(Use(None, operand))
        for name, slot in tables.reports.items():
            self.reports[name] = len(self.numbers)
            step["reports"][0, slot] = self._number(0.0)
        if tables.is_sparse:  # two words that nothing reads: a bad id just skips the step
            step["status"], _ = self._number(0.0), self._number(0.0)
        return step.view(np.int64)
