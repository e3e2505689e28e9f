"""Lays a step out for a caller that owns the buffers and moves them: as words, and the buffer that each points into.

The call's results are scratch, whether the step applied, `numbers` and `written`. Its arguments are `read`, and then
the last two again, in place.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optgen.emit.native.tables import SparseArrays
from optgen.ir.node import Hyper, Level, Operand
from optgen.plan.binding import Member
from optgen.plan.geometry import ceil_div
from optgen.plan.step import ROWS_VALID, Step
from optgen.rows import Sparse
from optgen.runtime.native.blueprint import WORD, Blueprint
from optgen.runtime.native.filler import PRESENT, Filler
from optgen.runtime.native.launches import actions_of, setup_launches
from optgen.runtime.sparse_gradients import sparse_arrays

_BLOCK, _SCRATCH, _APPLIED, _NUMBERS, _WRITTEN = range(5)
_OFFSET_BITS = 44


class Use(NamedTuple):
    position: int | None  # of the member; None for the model
    operand: Operand
    part: str = "values"  # of a sparse gradient


def _address(buffer: int, offset: int = 0) -> int:
    """Returns a stand-in for an address, which says what buffer the real one will lie in."""
    return (buffer + 1) << _OFFSET_BITS | offset


class CallLayout:
    def __init__(self, step: Step, sparse: Mapping[int, Sparse]) -> None:
        """The members are of one group, with no shards or products. `sparse` has gradients' layouts, by position."""
        blueprint = Blueprint(step)
        self.schedule, self.elements = blueprint.schedule, blueprint.elements
        # Every float64 scalar that the kernels read or write lies in one buffer, starting with both rows of hypers.
        self.numbers: list[Hyper | Use | float] = [
            1.0 if x == ROWS_VALID else x for x in 2 * [*blueprint.tables.hypers]
        ]
        self.written: dict[Use, int] = {}
        self.read: list[Use] = []

        setup = setup_launches(blueprint)
        self.setup_count = len(setup)
        self.launches = setup + [
            launch for action in actions_of(blueprint, step.runs) if isinstance(action, list) for launch in action
        ]

        # The block keeps what lasts from step to step. The rest is the caller's scratch, aligned as it would have been.
        self.block_words = 2 * ceil_div(blueprint.scratch_at, 2)
        self.scratch_bytes = WORD * max(blueprint.size - self.block_words, 1)

        filler = Filler(blueprint, _address(_BLOCK))
        table = filler.table(self._locate)
        is_address = table != Filler(blueprint, 0).table(lambda *_: [0])
        self._put_arguments(blueprint, filler, sparse)
        header = filler.step
        header["hypers"], header["hyper_sources"], header["updated"] = _address(_NUMBERS), 0, _address(_APPLIED)
        self.reports: dict[str, int | list[int]] = {}  # each one's place among the numbers, or one for each member
        for name, slot in blueprint.tables.reports.items():
            first, header["reports"][slot] = len(self.numbers), self._number(0.0)
            self.reports[name] = first
            if name not in self.schedule.unit.reports:
                self.numbers += [0.0] * (len(blueprint.rows) - 1)
                self.reports[name] = [first + index for _, index in sorted(blueprint.rows_of_members.items())]
        if blueprint.tables.is_sparse:  # Nothing reads this word, so a bad id just skips the step.
            header["status"] = self._number(0.0)
        header, live = header.reshape(1).view(np.int64), filler.live
        self.step_words = len(header)
        self.words = np.concatenate([header, live, table])
        (places,) = np.nonzero(np.concatenate([header >> _OFFSET_BITS, live >> _OFFSET_BITS, is_address]))
        buffers, offsets = np.divmod(self.words[places] - _address(0), 1 << _OFFSET_BITS)
        is_scratch = (buffers == _BLOCK) & (offsets >= WORD * self.block_words)
        self.words[places] = offsets - is_scratch * WORD * self.block_words
        self.relocations = np.column_stack([places, np.where(is_scratch, _SCRATCH, buffers)]).astype(np.int64)

    def _number(self, source: Use | float) -> int:
        self.numbers.append(source)
        return _address(_NUMBERS, WORD * (len(self.numbers) - 1))

    def _locate(self, operand: Operand, members: Sequence[Member]) -> list[int]:
        def address(member: Member) -> int:
            use = Use(member.position, operand)
            if operand.level == Level.TENSOR and operand.dtype == "float64":
                return self._number(use)
            if not math.prod(member.binding.shape_of(operand)):
                return 0
            return _address(_WRITTEN + self.written.setdefault(use, len(self.written)))

        return list(map(address, members)) or [self._number(Use(None, operand))]

    def _argument(self, use: Use, shape: tuple[int, ...]) -> int:
        if 0 in shape:
            return PRESENT
        self.read.append(use)
        return _address(_WRITTEN + len(self.written) + len(self.read) - 1)

    def _put_arguments(self, blueprint: Blueprint, filler: Filler, sparse: Mapping[int, Sparse]) -> None:
        arrays: dict[str, list[int]] = defaultdict(lambda: [PRESENT] * (1 + blueprint.step.members[-1].position))
        others: dict[int, SparseArrays] = {}
        for position, _, binding in blueprint.step.members:
            for operand in blueprint.tables.variants[blueprint.step.variant_of(binding)].arrays:
                if operand.role == "grad" and (layouts := sparse.get(position)):
                    parts = zip(layouts._fields, layouts, strict=True)
                    addresses = type(layouts)(
                        *(x and self._argument(Use(position, operand, k), x.shape) for k, x in parts)
                    )
                    address, others[position] = addresses.values, sparse_arrays(addresses, layouts)
                else:
                    address = self._argument(Use(position, operand), binding.shape_of(operand))
                arrays[operand.name][position] = address
        filler.put_arrays(arrays["grad"], arrays, others)
