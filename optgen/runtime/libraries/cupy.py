"""CuPy arrays."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any

import cupy
import numpy as np
import numpy.typing as npt

from optgen.dtypes import numpy_dtype
from optgen.plan.tensors import Layout
from optgen.runtime.libraries.base import Array, Library, byte_layout

_signature = operator.attrgetter("shape", "strides", "dtype", "data.device_id")
_address = operator.attrgetter("data.ptr")
_mark = operator.attrgetter("shape", "strides", "dtype", "data.ptr")


class CuPyLibrary(Library):
    name = "CuPy"
    array_type = cupy.ndarray

    def signatures(self, arrays: Sequence[Array]) -> list[Hashable]:
        return list(map(_signature, arrays))

    def layout_from(self, signature: Any) -> Layout:
        shape, strides, dtype, device = signature
        return byte_layout(shape, strides, dtype, f"cuda:{device}")

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return list(map(_address, arrays))

    def marks(self, arrays: Sequence[Array]) -> object:
        return list(map(_mark, arrays))

    def full(
        self, like: Array, shape: tuple[int, ...], dtype: str, fill: float | None, order: Sequence[int] = ()
    ) -> Array:
        kind = numpy_dtype(dtype)
        with like.device:
            array = cupy.empty(tuple(shape[axis] for axis in order) if order else shape, kind)
            if fill is not None:
                # CuPy can fill any dtype through its bits, and needs to compile no kernel if they are zero.
                bits = np.array(fill, kind).view(f"u{kind.itemsize}")
                array.view(bits.dtype).fill(bits[()])
        return array.transpose(np.argsort(order).tolist()) if order else array

    def to_numpy(self, array: Array) -> npt.NDArray[Any]:
        return np.asarray(array.get())

    def assign(self, target: Array, source: Array) -> Array:
        with target.device:
            target[...] = cupy.asarray(source, blocking=True)  # Otherwise it might read the host's array later.
        return target

    def stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)


LIBRARY = CuPyLibrary()
