"""PyCUDA arrays. They name neither a device nor a stream: the current context and `step(stream=)` do."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.lib.stride_tricks import as_strided
from pycuda import driver, gpuarray, tools

from optgen.dtypes import numpy_dtype
from optgen.plan.tensors import dense_strides
from optgen.runtime.libraries.base import Array, Library


class PyCudaLibrary(Library):
    name = "PyCUDA"
    array_type = gpuarray.GPUArray
    device = "cuda"  # whichever is current
    takes_stream = True

    def __init__(self) -> None:
        self._pools: dict[int, Any] = {}

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return [int(array.gpudata or 0) for array in arrays]  # An empty array has no allocation.

    def full(
        self, like: Array, shape: tuple[int, ...], dtype: str, fill: float | None, order: Sequence[int] = ()
    ) -> Array:
        kind = numpy_dtype(dtype)
        strides = tuple(stride * kind.itemsize for stride in dense_strides(shape, order))
        allocator = self._pool(like).allocate if not shape and fill is None else like.allocator
        array = gpuarray.GPUArray(shape, kind, allocator, strides=strides)
        if fill is not None and array.size:
            # PyCUDA's own `fill` needs nvcc.
            value = np.array(fill, kind)
            if value.tobytes().count(0) == kind.itemsize:
                driver.memset_d8(int(array.gpudata), 0, array.nbytes)
            else:
                driver.memcpy_htod(int(array.gpudata), np.full(array.size, value).view(np.uint8))
            driver.Context.synchronize()  # The step may run on a stream that does not wait for the default one.
        return array

    def to_numpy(self, array: Array) -> npt.NDArray[Any]:
        return self._download(array)[2]

    def assign(self, target: Array, source: Array) -> Array:
        if not target.size:
            return target
        layout = self.layout(target)
        is_packed = layout.strides == dense_strides(layout.shape, layout.order)  # It has no gaps, in any order of axes.
        if is_packed and isinstance(source, gpuarray.GPUArray) and self.layout(source) == layout:
            driver.Context.synchronize()
            driver.memcpy_dtod(int(target.gpudata), int(source.gpudata), target.nbytes)
        else:
            start, span, view = self._download(target)
            view[...] = source if isinstance(source, np.ndarray) else self.to_numpy(source)
            driver.memcpy_htod(start, span)
        driver.Context.synchronize()
        return target

    def _pool(self, like: Array) -> Any:
        """Returns a memory pool for each step's results, since freeing device memory waits for the device.

        Optimizers may run on different streams, so none shares a pool with another.
        """
        if id(like) not in self._pools:
            self._pools[id(like)] = tools.DeviceMemoryPool()
            weakref.finalize(like, self._pools.pop, id(like))
        return self._pools[id(like)]

    def _download(self, array: Array) -> tuple[int, npt.NDArray[np.uint8], npt.NDArray[Any]]:
        """Copies all that an array spans to the host, since PyCUDA copies few strided forms.

        Returns the address of the span, its bytes, and the array's view of them.
        """
        if not array.size:
            return 0, np.empty(0, np.uint8), np.empty(array.shape, array.dtype)
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
        behind = -sum(reach for reach in reaches if reach < 0)
        span = np.empty(sum(map(abs, reaches)) + array.dtype.itemsize, np.uint8)
        driver.Context.synchronize()
        driver.memcpy_dtoh(span, int(array.gpudata) - behind)
        view = as_strided(span[behind:].view(f"u{array.dtype.itemsize}"), array.shape, array.strides)
        return int(array.gpudata) - behind, span, view.view(array.dtype)


LIBRARY = PyCudaLibrary()
