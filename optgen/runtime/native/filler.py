"""Puts addresses into a blueprint's tables, for the engine and for XLA's custom call alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from optgen.emit.native.tables import SparseArrays
from optgen.ir.node import Operand
from optgen.ir.program import Access
from optgen.plan.binding import Member
from optgen.plan.sorting import SortBytes
from optgen.runtime.native.blueprint import WORD, Blueprint

Words = npt.NDArray[np.int64]
# Gives an operand's address for each of the members, or without members the address of a state of the model.
Locate = Callable[[Operand, Sequence[Member]], Sequence[int]]
PRESENT = 16  # stands for the address of an empty gradient, which may be null but still counts as a step
_POINTERS = ("layouts", "buffers", *SortBytes._fields)  # fields that lead into the block


class Filler:
    """The host's copy of the kernels' `Step`, and of the start of a block at the address `base`."""

    def __init__(self, blueprint: Blueprint, base: int) -> None:
        self._blueprint, self._base = blueprint, base
        self.step: npt.NDArray[Any] = np.zeros((), blueprint.tables.step)
        self.step["tensor_count"], self.step["group_count"] = len(blueprint.rows), blueprint.group_count
        for name in ("hypers", "hyper_sources", "arrays", "tensors", "owners", "model_values"):
            self.step[name] = base + WORD * getattr(blueprint, f"{name}_at")
        self.live = np.zeros(blueprint.tensors_at, np.int64)  # the words that can change with every step
        self._arrays = self.live[blueprint.arrays_at :].reshape(len(blueprint.rows), -1)
        self._positions = np.array([row.member.position for row in blueprint.rows])
        self._sparse = [index for index, row in enumerate(blueprint.rows) if row.program.access is not Access.DENSE]
        self._gradients: Sequence[int] | None = None

    def table(self, locate: Locate) -> Words:
        """Returns the table of tensors and their layouts, which go into the block at `tensors_at`."""
        blueprint, tensors = self._blueprint, self._blueprint.tensors.copy()
        for name in set(_POINTERS).intersection(tensors.dtype.names or ()):
            tensors[name] += self._base * (tensors[name] != 0)
        for slots, indices in zip(blueprint.tables.variants, blueprint.rows_of_variants, strict=True):
            members = [blueprint.rows[index].member for index in indices]
            for operand, slot in slots.operands.items() if indices else ():
                tensors["operands"][indices, slot] = locate(operand, members)
        for operand, slot in blueprint.tables.model_states.items():
            (self.step["model_states"][slot],) = locate(operand, ())
        return np.concatenate([tensors.view(np.int64), np.array(blueprint.layouts, np.int64)])

    def put_arrays(
        self, gradients: Sequence[int], inputs: Mapping[str, Sequence[int]], sparse: Mapping[int, SparseArrays]
    ) -> None:
        """Puts the addresses of the gradients and inputs into `live`. They are given by the members' positions."""
        tables, arrays = self._blueprint.tables, self._arrays
        if gradients != self._gradients:
            arrays[:, 0], self._gradients = np.array(gradients, np.int64)[self._positions], gradients
        for slots, indices in zip(tables.variants, self._blueprint.rows_of_variants, strict=True) if inputs else ():
            for operand, slot in slots.arrays.items():
                if operand.role == "input":
                    arrays[indices, slot] = np.array(inputs[operand.name], np.int64)[self._positions[indices]]
        for index in self._sparse:
            arrays[index, -len(SparseArrays._fields) :] = sparse.get(self._positions[index], 0)
