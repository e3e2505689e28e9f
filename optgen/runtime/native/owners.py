"""Brings each sharded matrix of a batch together on one rank, and its results back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from optgen.errors import ArrayError
from optgen.ir.node import BATCH_AXIS, Level, Operand, find
from optgen.ir.ops import REDUCTIONS
from optgen.plan.geometry import ceil_div
from optgen.plan.tensors import Ranks
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.native.algebra import Algebra
from optgen.runtime.native.waves import Batch


class Owners:
    """Of a batch whose matrices are not split, so that this process works on those that it holds."""

    def __init__(self, count: int, viewed: tuple[int, ...]) -> None:
        self.count, self.viewed = count, viewed

    def gather(self, operand: Operand, local: Array) -> Array:
        return local

    def scatter(self, operand: Operand, whole: Array, local: Array) -> None:
        local[...] = whole

    @staticmethod
    def of_batches(library: Library, like: Array, algebra: Algebra, batches: Sequence[Batch]) -> list[Owners]:
        owners: list[Owners] = []
        dealt: Counter[Ranks] = Counter()
        for batch in batches:
            first = batch.members[0]
            splits = _splits_to_undo(batch)
            if len(splits) > 1:
                raise ArrayError(f"{first.tensor.label} is sharded more than once; matrix products allow one split")
            if splits:
                owners.append(_SharedOwners(library, like, algebra, batch, splits[0], dealt[splits[0][1]]))
                dealt[splits[0][1]] += len(batch.members)
            else:
                owners.append(Owners(len(batch.members), first.binding.viewed))
        return owners


def _splits_to_undo(batch: Batch) -> list[tuple[int, Ranks]]:
    """A stack that is split between its matrices can stay so, unless the products reduce across it."""
    binding, products = batch.members[0].binding, batch.program.products
    assert products is not None
    spans_stack = any(node.level == Level.TENSOR for node in find(products.outputs.values(), REDUCTIONS))
    splits = binding.shard.splits if binding.shard else ()
    return [(axis, ranks) for axis, ranks in splits if spans_stack or binding.axis_bit(axis) != BATCH_AXIS]


class _SharedOwners(Owners):
    def __init__(
        self, library: Library, like: Array, algebra: Algebra, batch: Batch, split: tuple[int, Ranks], dealt: int
    ) -> None:
        """Matrices are dealt to the ranks in turn, going on from the `dealt` of earlier batches."""
        binding = batch.members[0].binding
        axis, self._ranks = split
        size, rank = self._ranks.size, self._ranks.rank
        self._library, self._like, self._algebra = library, like, algebra
        self._shares = [slice((other - dealt) % size, None, size) for other in range(size)]
        self._bit, self._axis = binding.axis_bit(axis), axis - len(binding.viewed)
        whole = binding.known.viewed(batch.program)[axis]
        viewed = (*binding.viewed[:axis], whole, *binding.viewed[axis + 1 :])
        super().__init__(len(batch.members[self._shares[rank]]), viewed)
        most = ceil_div(whole, size)
        self._lengths = [min(max(whole - other * most, 0), most) for other in range(size)]
        if self._lengths[rank] != binding.viewed[axis]:
            raise ArrayError(f"{batch.members[0].tensor.label} is not split as torch.chunk would, which products need")

    def gather(self, operand: Operand, local: Array) -> Array:
        mine = local[self._shares[self._ranks.rank]]
        if not operand.level & self._bit:
            return mine
        parts = [
            self._library.full(self._like, self._resized(mine, length), operand.dtype, None) for length in self._lengths
        ]
        self._ranks.all_to_all([local[share] for share in self._shares], parts)
        return self._algebra.xp.concat(parts, axis=self._axis)

    def scatter(self, operand: Operand, whole: Array, local: Array) -> None:
        parts = [self._algebra.cast(operand.dtype, whole)] * self._ranks.size
        if operand.level & self._bit:
            after = (slice(None),) * (-self._axis - 1)
            ends = np.cumsum(self._lengths).tolist()
            parts = [parts[0][..., slice(end - n, end), *after] for n, end in zip(self._lengths, ends, strict=True)]
        self._ranks.all_to_all(parts, [local[share] for share in self._shares])

    def _resized(self, array: Array, length: int) -> tuple[int, ...]:
        shape = list(array.shape)
        shape[self._axis] = length
        return tuple(shape)
