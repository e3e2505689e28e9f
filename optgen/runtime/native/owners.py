"""Brings each sharded matrix of a batch together on the rank that owns it, and its results back. Only torch shards."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from optgen.errors import ArrayError
from optgen.plan.binding import Binding
from optgen.plan.geometry import ceil_div
from optgen.runtime.libraries.base import Array


class Owners:
    """Moves one value of each tensor of a batch. Its arrays stack them, in the order of their owners."""

    def __init__(self, bindings: Sequence[Binding], label: str, shape: tuple[int, ...] | None) -> None:
        """`shape` is the whole value's, which is split as the tensors are. It is None if each rank has all of it."""
        binding, owners = bindings[0], [each.owner for each in bindings]
        if len(binding.matrix_splits) > 1:
            raise ArrayError(f"{label} is sharded more than once; matrix products allow one split")
        ((self.axis, self._ranks),) = binding.matrix_splits
        size, rank = self._ranks.size, self._ranks.rank
        if _chunks(binding.whole[self.axis], size)[rank] != binding.viewed[self.axis]:
            raise ArrayError(f"{label} is not split as torch.chunk would, which products need")
        self.axis += len(binding.whole) == 1  # A vector is one row.
        self._shares = _consecutive([owners.count(other) for other in range(size)])  # the tensors that each rank owns
        self._lengths = None if shape is None else _chunks(shape[self.axis], size)

    def local_shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        assert self._lengths is not None
        return (*whole[: self.axis], self._lengths[self._ranks.rank], *whole[self.axis + 1 :])

    def gather(self, local: Array, shape: tuple[int, ...]) -> Array:
        """Collects the whole values of the tensors that this rank owns, into an array of this shape."""
        if self._lengths is None:
            return local[self._shares[self._ranks.rank]]
        whole = local.new_empty(shape)
        self._ranks.all_to_all([local[share] for share in self._shares], whole.split(self._lengths, 1 + self.axis))
        return whole

    def scatter(self, whole: Array, local: Array) -> None:
        """Sends each rank its shards of the values that this rank owns, and fills `local` with its own."""
        whole = whole.to(local.dtype)
        parts = [whole] * self._ranks.size if self._lengths is None else whole.split(self._lengths, 1 + self.axis)
        self._ranks.all_to_all(parts, [local[share] for share in self._shares])


def _chunks(length: int, count: int) -> list[int]:
    most = ceil_div(length, count)
    return [min(max(length - index * most, 0), most) for index in range(count)]


def _consecutive(lengths: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(lengths, initial=0))))
