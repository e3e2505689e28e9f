"""Makes a case's arrays: their values, and their places in a buffer that has spare memory all around them."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from optgen.check.intervals import Array, grid_of
from optgen.errors import BackendError
from optgen.plan.tensors import dense_strides
from optgen.rows import PADDING_ID
from optgen.runtime.libraries import library_of, to_numpy

ORDINARY_VALUES = ("normal", "positive", "small", "large", "spread")
VALUES = (*ORDINARY_VALUES, "constant", "some zeros", "zeros", "tiny", "huge", "extremes", "nonfinite")
PARAM_LAYOUTS = ("contiguous", "transposed", "channels last", "strided", "padded", "reversed", "misaligned")
LAYOUTS = (*PARAM_LAYOUTS, "broadcast")

_MARGIN = 64  # elements before and after an array; it keeps the buffer's alignment
_FILLER = 7.0


def draw_values(kind: str, shape: tuple[int, ...], dtype: str, random: np.random.Generator) -> Array:
    eps, tiny, largest = grid_of(dtype)
    x = random.standard_normal(shape)

    def sprinkled(share: float, *specials: float) -> Array:
        return np.where(random.random(shape) < share, random.choice(specials, shape), x)

    # Huge values have squares that overflow the dtype, and tiny ones squares that underflow.
    kinds: dict[str, Callable[[], Any]] = {
        "normal": lambda: x,
        "positive": lambda: np.abs(x),
        "small": lambda: x * 1e-3,
        "large": lambda: x * 100,
        "spread": lambda: x * 10 ** random.uniform(-4, 2, shape),
        "constant": lambda: np.full(shape, random.choice([1, -1, 0.5, 3])),
        "some zeros": lambda: sprinkled(0.5, 0.0, -0.0),
        "zeros": lambda: np.zeros(shape),
        "tiny": lambda: x * tiny ** random.uniform(0.5, 1.1),
        "huge": lambda: x * largest**0.53,
        "extremes": lambda: sprinkled(0.2, largest, -largest, tiny, -tiny, eps * tiny),
        "nonfinite": lambda: sprinkled(min(0.5, 3 / max(math.prod(shape), 1)), np.inf, -np.inf, np.nan),
    }
    return np.asarray(kinds[kind]()).astype(dtype)


def draw_ids(table: tuple[int, ...], dtype: str, batch: int, random: np.random.Generator) -> Array:
    """Draws unsorted row ids, with repeats. The number `batch` picks their shape, and whether some are padding."""
    rows, longest = table[0], 70 if math.prod(table[1:]) < 300 else 6
    shapes = [(5,), (1,), (2,), (0,), (2, 3), (9,), (17,), (longest,)] if rows else [(0,)]
    shape = shapes[batch % len(shapes)]
    candidates = random.integers(max(rows, 1), size=random.integers(1, 12))
    others = [max(rows - 1, 0), PADDING_ID] if batch % 3 == 2 else [max(rows - 1, 0)]
    return np.asarray(random.choice(np.append(candidates, others), shape)).astype(dtype)


def draw_offsets(count: int, dtype: str, random: np.random.Generator) -> Array:
    """Draws the offsets of bags for so many ids, with some bags empty and a last offset for the end."""
    return np.array([0, *np.sort(random.integers(count + 1, size=random.integers(6))), count], dtype)


def draw_weights(shape: tuple[int, ...], dtype: str, random: np.random.Generator) -> Array:
    """Draws powers of two, so that a weighted gradient is exact."""
    return np.asarray(random.choice([1, -1, 0.5, -0.25], shape)).astype(dtype)


class Placed:
    """Values in a layout. `array`, which the optimizer is given, is a view of `buffer` on the host or the GPU."""

    def __init__(self, values: Array, layout: str, on_gpu: bool) -> None:
        library = gpu_library() if on_gpu else np
        self._shape, self._strides = values.shape, _strides(values.shape, layout)
        if library.__name__ == "torch":  # it has no negative strides
            self._strides = tuple(map(abs, self._strides))
        reaches = [stride * max(length - 1, 0) for stride, length in zip(self._strides, values.shape, strict=True)]
        self._offset = (
            _MARGIN - sum(min(reach, 0) for reach in reaches) + (layout == "misaligned") * (1 + values.size % 3)
        )
        host = np.full(sum(map(abs, reaches)) + 2 * _MARGIN + 4, _FILLER, values.dtype)
        self.view(host)[...] = values
        self.buffer: Any = host
        self.array: Any = self.view(host)
        if on_gpu:
            like = library.empty(0, device="cuda") if library.__name__ == "torch" else library.empty(0)
            adapter = library_of(like)
            assert adapter is not None
            self.buffer = adapter.assign(adapter.full(like, host.shape, host.dtype.name, None), host)
            if library.__name__ == "torch":
                self.array = self.buffer.as_strided(self._shape, self._strides, self._offset)
            else:
                start = self.buffer.data + self._offset * host.itemsize
                self.array = library.ndarray(self._shape, host.dtype, start, self.view(host).strides)

    def snapshot(self) -> Array:
        """Copies the whole buffer to the host."""
        return to_numpy(self.buffer).copy()

    def view(self, snapshot: Array) -> Array:
        size = snapshot.itemsize
        strides = [stride * size for stride in self._strides]
        return np.ndarray(self._shape, snapshot.dtype, snapshot, self._offset * size, strides)

    def surroundings(self, snapshot: Array) -> Array:
        blanked = snapshot.copy()
        self.view(blanked)[...] = 0
        return blanked


def as_laid_out(values: Array, layout: str) -> Array:
    """Returns the values that an array of this layout can hold: a broadcast one repeats some."""
    return Placed(values, layout, on_gpu=False).array.copy() if layout == "broadcast" else values


def _strides(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    axes = list(range(len(shape)))
    if layout in ("transposed", "channels last"):
        return dense_strides(shape, axes[::-1] if layout == "transposed" else axes[:1] + axes[2:] + axes[1:2])
    if layout == "padded":
        return dense_strides([length + 3 * (axis > 0) for axis, length in enumerate(shape)])
    scales = {"strided": [2] * len(axes), "reversed": [-1] * len(axes), "broadcast": [axis % 2 for axis in axes]}
    return tuple(a * b for a, b in zip(dense_strides(shape), scales.get(layout, [1] * len(axes)), strict=True))


def gpu_library() -> Any:
    """Returns torch or CuPy, whichever is installed and sees a GPU."""
    for name in ("torch", "cupy"):
        with contextlib.suppress(ImportError, RuntimeError):  # CuPy raises where the driver is too old
            library = importlib.import_module(name)
            if library.cuda.is_available():
                return library
    raise BackendError("there is no GPU that torch or CuPy can reach")
