"""What planning knows of a tensor and its arrays: shapes, dtypes and strides, but no values and no addresses."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

HOST = "cpu"
GPU = "cuda:0"
_TYPICAL_SHAPE = (4096, 4096)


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
    """Returns strides without gaps.

    `order` lists the axes from the slowest to the fastest, and is row-major if empty.
    """
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return tuple(strides)


class RowsSignature(NamedTuple):
    """What planning knows of a sparse gradient."""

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
        """Combines a flat float64 array across the ranks, in place. `combine` is "add", "max" or "min"."""


@dataclass(frozen=True)
class Shard:
    """Where a local array lies in the whole tensor."""

    shape: tuple[int, ...]
    offset: tuple[int, ...]
    splits: tuple[tuple[int, Ranks], ...]  # each split axis, and among whom
    turn: int = 0  # Whole matrices are dealt to the ranks in turn, and this says which rank works on the tensor's.


class TensorType(NamedTuple):
    """One parameter, with the arrays that a step is given for it."""

    param: Layout
    grad: Layout | RowsSignature
    inputs: tuple[tuple[str, Layout], ...] = ()  # those finer than the model, by name
    name: str | None = None
    index: int = 0  # type: ignore[assignment]  # its place among the optimizer's tensors, which keys its noise
    group: int = 0
    shard: Shard | None = None
    is_generic: bool = False  # It stands for tensors of every shape and name, and has the shape of a typical one.

    @property
    def label(self) -> str:
        return label_of(self.name, self.index)

    @property
    def likeness(self) -> Hashable:
        """All that decides how the tensor is stepped, apart from its name."""
        return self.param, self.grad, self.inputs, self.group, self.shard, self.is_generic


def label_of(name: str | None, index: int) -> str:
    return f"parameter {repr(name) if name else index}"


def row_major(shape: tuple[int, ...], dtype: str, device: str = HOST) -> Layout:
    return Layout(shape, dense_strides(shape), dtype, device)


def typical_tensor(
    dtype: str,
    shape: tuple[int, ...] | None = None,
    name: str | None = None,
    device: str = HOST,
    is_sparse: bool = False,
) -> TensorType:
    """Returns a row-major tensor with a gradient of its own dtype. Without a shape it is generic."""
    param = row_major(_TYPICAL_SHAPE if shape is None else shape, dtype, device)
    grad = RowsSignature(_TYPICAL_SHAPE[0], "int64", dtype, device) if is_sparse else param
    return TensorType(param, grad, name=name, is_generic=shape is None)
