"""What planning knows of a tensor and its arrays: shapes, dtypes and strides, but no values and no addresses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

HOST = "cpu"


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: str
    device: str  # HOST, "cuda:0", ...

    @property
    def order(self) -> tuple[int, ...]:
        """The axes as they lie in memory, from the slowest to the fastest."""
        return tuple(sorted(range(len(self.strides)), key=lambda axis: -abs(self.strides[axis])))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` lists the axes from the slowest to the fastest; by default, row-major."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return tuple(strides)


class RowsSignature(NamedTuple):
    capacity: int  # ids that a plan has room for, so that batches of similar size share one
    index_dtype: str
    dtype: str
    device: str


class Ranks(Protocol):
    """The processes that one axis of a tensor is split among. Equal groups must compare and hash equal."""

    size: int
    rank: int  # of this process; shards lie in the order of their ranks

    def all_to_all(self, send: Sequence[Any], receive: Sequence[Any]) -> None:
        """Fills `receive[r]` with rank r's `send[self.rank]`. The arrays have one dtype, and any shapes and strides."""

    def all_reduce(self, array: Any, combine: str) -> None:
        """In place, on a flat float64 array; `combine` is "add", "max" or "min"."""


@dataclass(frozen=True)
class Shard:
    """Where a local array lies in the whole tensor."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]
    splits: tuple[tuple[int, Ranks], ...]  # each split axis, and among whom
