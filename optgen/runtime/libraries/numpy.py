"""NumPy arrays."""

import ctypes
import operator
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from optgen.dtypes import numpy_dtype
from optgen.runtime.libraries.base import Array, Library

_read_word = ctypes.c_size_t.from_address
_WORD = ctypes.sizeof(ctypes.c_size_t)
# NumPy's C ABI puts these after an object's header, a word each. The ints `ndim` and `flags` fill half of theirs.
_DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(
    object.__basicsize__, object.__basicsize__ + 7 * _WORD, _WORD
)
# All of the address space as an array of 32-bit items, so that one call reads the fields of many arrays. Only its
# `take` has a name, since a debugger that printed the array would read memory that is not there.
_ADDRESS_SPACE = {"shape": (sys.maxsize // 8,), "typestr": "=u4", "data": (4, True), "version": 3}
_read_items = np.asarray(SimpleNamespace(__array_interface__=_ADDRESS_SPACE)).take


def _indices(addresses: npt.NDArray[np.intp]) -> npt.NDArray[np.intp]:
    """Returns the indices at which `_read_items` finds the words with these addresses."""
    return (addresses[..., None] // 4 - 1 + np.arange(_WORD // 4)).ravel()


class NumPyLibrary(Library):
    name = "NumPy"
    array_type = np.ndarray

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        # This is ten times faster than `array.ctypes.data`, which would be most of a step on small tensors.
        return [_read_word(id(array) + _DATA).value for array in arrays]

    def watcher(self, arrays: Sequence[Array]) -> Callable[[Sequence[Any]], object]:
        # Comparing the arrays' own fields is ten times faster than asking each array for them.
        headers = np.fromiter(map(id, arrays), np.intp)[:, None]
        fields = _indices(headers + np.array([_DATA, _NDIM, _SHAPE, _STRIDES, _DTYPE, _FLAGS]))
        tables = _read_items(_indices(headers + np.array([_SHAPE, _STRIDES]))).view(np.intp).reshape(-1, 2)
        ranks = np.array([array.ndim for array in arrays], np.intp)
        owners, numbers = np.nonzero(np.arange(ranks.max(initial=0)) < ranks[:, None])  # of all axes
        axes = _indices(tables[owners] + _WORD * numbers[:, None])
        before = [_read_items(each).tobytes() for each in (fields, axes)]
        dtypes = [array.dtype for array in arrays]  # They are kept, so that no other dtype can take their addresses.

        def watch(others: Sequence[Any], _alive: object = dtypes) -> object:
            # The order matters: the tables of lengths and strides exist only while the fields still point at them.
            return (
                all(map(operator.is_, others, arrays))
                and _read_items(fields).tobytes() == before[0]
                and _read_items(axes).tobytes() == before[1]
            ) or None

        return watch

    def full(
        self, like: Array, shape: tuple[int, ...], dtype: str, fill: float | None, order: Sequence[int] = ()
    ) -> Array:
        order = order or range(len(shape))
        array = np.zeros([shape[axis] for axis in order], numpy_dtype(dtype))
        if fill is not None and (fill != 0 or np.signbit(fill)):
            array.fill(fill)
        return array.transpose([order.index(axis) for axis in range(len(shape))])

    def to_numpy(self, array: Array) -> npt.NDArray[Any]:
        return np.asarray(array)

    def assign(self, target: Array, source: Array) -> Array:
        target[...] = source
        return target

    def as_gradient(self, value: object) -> Any:
        # Arithmetic on a 0-dimensional array gives a scalar.
        return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None

    def is_addressable(self, value: object) -> bool:
        return isinstance(value, np.ndarray) and value.flags.writeable


LIBRARY = NumPyLibrary()
