"""What the runtime needs from an array library."""

from __future__ import annotations

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from optgen.errors import ArrayError
from optgen.plan.tensors import HOST, Layout, dense_strides

_signature = operator.attrgetter("shape", "strides", "dtype")
Array = Any
Locator = Callable[[Sequence[Any]], list[int] | None]


@functools.lru_cache(maxsize=4096)
def byte_layout(shape: Sequence[int], byte_strides: Sequence[int], dtype: np.dtype[Any], device: str) -> Layout:
    if any(stride % dtype.itemsize for stride, length in zip(byte_strides, shape, strict=True) if length > 1):
        raise ArrayError(f"an array's strides {tuple(byte_strides)} are not whole {dtype} elements: copy it first")
    name = dtype.name if dtype.isnative else dtype.str
    return Layout(tuple(shape), tuple(stride // dtype.itemsize for stride in byte_strides), name, device)


def same_bits(values: npt.NDArray[Any], number: float) -> npt.NDArray[np.bool_]:
    """Marks the elements that equal this number, and have its sign if it is zero."""
    bits = f"u{values.dtype.itemsize}"
    return np.asarray(values.view(bits) == np.array(number).astype(values.dtype).view(bits))


def refuse_freed(library: Library, arrays: Sequence[Array], label: Callable[[int], str]) -> None:
    for index in library.freed(arrays):
        raise ArrayError(f"the memory of {label(index)} has been freed, as offloading does: bring it back first")


class Library(ABC):
    name: str
    array_type: Any
    device = HOST  # for a library whose arrays do not name theirs
    is_mutable = True
    has_graph_memory = False  # whether temporaries made in a CUDA graph stay reserved for it
    takes_stream = False  # whether the caller names the stream, for want of a current one

    def signatures(self, arrays: Sequence[Array]) -> list[Hashable]:
        """Returns what `layout_from` needs of each dense array. It runs at every step, so it must be cheap."""
        return list(map(_signature, arrays))

    def layout_from(self, signature: Any) -> Layout:
        return byte_layout(*signature, self.device)

    @abstractmethod
    def addresses(self, arrays: Sequence[Array]) -> list[int]: ...

    @abstractmethod
    def full(
        self, like: Array, shape: tuple[int, ...], dtype: str, fill: float | None, order: Sequence[int] = ()
    ) -> Array:
        """Makes an array on the device of `like`, laid out in `order`. Without a fill its contents are arbitrary."""

    @abstractmethod
    def to_numpy(self, array: Array) -> npt.NDArray[Any]:
        """Returns a view if the array is on the host, or else a copy."""

    @abstractmethod
    def assign(self, target: Array, source: Array) -> Array:
        """Copies an array of this library, or a NumPy one, into the target; returns the array that holds the result."""

    def locator(self, arrays: Sequence[Array]) -> Locator | None:
        """Returns a quick function from other arrays to their addresses, or to None if their signatures differ."""
        return None

    def watcher(self, arrays: Sequence[Array]) -> Callable[[Sequence[Any]], object]:
        """Returns a quick test of other arrays, which gives None unless they have the layouts that these have now.

        Otherwise it gives a value that stays equal for as long as their addresses do.
        """
        kinds, marks = list(map(type, arrays)), self.marks(arrays)
        return lambda others: (list(map(type, others)) == kinds and self.marks(others) == marks) or None

    def marks(self, arrays: Sequence[Array]) -> object:
        """Returns all that can change about the arrays, apart from their values."""
        return self.signatures(arrays), self.addresses(arrays)

    def freed(self, arrays: Sequence[Array]) -> list[int]:
        """Lists the indices of the arrays whose memory has been freed."""
        return []

    def is_addressable(self, value: object) -> bool:
        """Whether it is an array whose elements a kernel may read and write where they lie."""
        return isinstance(value, self.array_type)

    def is_reachable(self, value: object) -> bool:
        """Whether it is addressable, and still has its memory."""
        return self.is_addressable(value) and not self.freed([value])

    def is_sparse(self, array: Array) -> bool:
        return False

    def is_shared(self, array: Array) -> bool:
        """Whether other processes are meant to see its memory."""
        return False

    def holds_only(self, array: Array, number: float) -> bool:
        return bool(same_bits(self.to_numpy(array), number).all())

    def brought_to(self, like: Array, scalar: Array) -> Array:
        """Returns the scalar on the device of `like` if it can get there without a sync, or else as it is."""
        return scalar

    def layout(self, array: Array) -> Layout:
        return self.layout_from(self.signatures([array])[0])

    def layouts(self, arrays: Sequence[Array]) -> list[Layout]:
        return list(map(self.layout_from, self.signatures(arrays)))

    def copy(self, array: Array, order: Sequence[int] = ()) -> Array:
        layout = self.layout(array)
        return self.assign(self.full(array, layout.shape, layout.dtype, None, order), array)

    def is_as_made(self, array: Array, like: Array, shape: tuple[int, ...], dtype: str, order: Sequence[int]) -> bool:
        """Whether the array could have come from `full` with these arguments."""
        if not self.is_addressable(array):
            return False
        found = self.layout(array)
        axes = zip(shape, found.strides, dense_strides(shape, order), strict=False)
        is_dense = 0 in shape or all(length == 1 or stride == wanted for length, stride, wanted in axes)
        return is_dense and (found.shape, found.dtype, found.device) == (shape, dtype, self.layout(like).device)

    def are_dense(self, values: Sequence[object]) -> bool:
        """Whether all are dense arrays of this library, which `as_gradient` would return as they are."""
        return set(map(type, values)) == {self.array_type}

    def as_gradient(self, value: object) -> Any:
        """Returns the value as a dense array of this library, as `Rows` or as `Bags`, or None if it is none of them."""
        return value if isinstance(value, self.array_type) else None

    def check_param(self, array: Array, label: str) -> None:
        """Raises if the array cannot be updated."""
        if not self.is_addressable(array):
            raise ArrayError(f"{label} is read-only")

    def pin(self, arrays: Sequence[Array]) -> object:
        """Returns an object that keeps the arrays' present memory alive."""
        return list(arrays)

    def mark_written(self, arrays: Sequence[Array]) -> None:  # noqa: B027
        """Tells the library of writes through raw addresses."""

    def read(self, arrays: Sequence[Array]) -> npt.NDArray[Any]:
        """Stacks arrays of one shape on the host. From a GPU this waits for its work once."""
        return self.to_numpy(np.stack(arrays))

    def versions(self, arrays: Sequence[Array]) -> list[int] | None:
        """Counts the writes to each array, if the library keeps count. Such a library also has `read_later`."""
        return None

    def read_later(self, arrays: Sequence[Array]) -> Callable[[], npt.NDArray[Any] | None]:
        """Starts a `read` without waiting. The function that it returns gives None until the values have arrived."""
        raise NotImplementedError

    def record_stream(self, arrays: Sequence[Array]) -> None:  # noqa: B027
        """Tells the library's allocator that work on the current stream uses these arrays."""

    def threads(self) -> int:
        """Returns how many CPU threads to use, or 0 to leave that to OpenMP."""
        return 0

    def stream(self, device: int) -> int:
        """Returns the handle of the current CUDA stream."""
        return 0
