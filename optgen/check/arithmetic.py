"""Bounds what a backend may make of each operation: the exact result, widened by all that its rounding can do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from optgen.check import intervals, storage
from optgen.check.intervals import OPERATIONS, Array, Grid, Interval, grid_of
from optgen.ir.codecs import Codec

# The error allowed, in units in the last place. Division and roots may be approximate, or use a reciprocal.
ULPS = {
    **dict.fromkeys(("div", "sqrt"), 2),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "atan2", "pow"), 5),
}
CORRECTLY_ROUNDED = ("add", "sub", "mul", "mod")


@dataclass(frozen=True)
class Arithmetic:
    """Arithmetic on intervals with one backend's rounding. The fields say what it may do beyond IEEE 754."""

    flushes: bool = False  # whether subnormal numbers may become zero
    float32_roundings: int = 0  # how many additions in float32 a term may go through before it joins a float64 total
    gives_points: ClassVar[bool] = False  # whether each result is one number, and not a range

    @staticmethod
    def of(backend: str) -> Arithmetic:
        # The CUDA kernels add 8 lanes, then 32 rows, then across a warp in 5 rounds.
        return Arithmetic(flushes=backend == "xla", float32_roundings=45 if backend in ("cuda", "emulated") else 0)

    def cast(self, a: Interval, grid: Grid) -> Interval:
        low, high, nan = grid.outward(a)
        if self.flushes:
            low, high = (
                np.where((low > 0) & (low <= grid.tiny), 0, low),
                np.where((high < 0) & (high >= -grid.tiny), 0, high),
            )
        return Interval(low, high, nan)

    def apply(self, op: str, arguments: list[Interval], grid: Grid) -> Interval:
        """Bounds an elementwise operation. One interval that is given twice stands for one value."""
        is_square = op == "mul" and arguments[0] is arguments[1]
        exact = intervals.square(arguments[0]) if is_square else OPERATIONS[op](*arguments)
        if op in ("mul", "div") and grid == grid_of("float64"):
            exact = _short_of_overflow(exact, arguments[0].has_finite & arguments[1].has_finite, grid)
        if op in ULPS:
            return self.cast(_widened(exact, ULPS[op], grid), grid)
        if op in ("add", "sub", "mul") and grid == grid_of("float64"):
            # Fusing a product, or folding `(1 - x) - 1`, keeps bits that the interval's own arithmetic has lost.
            exact = _widened(exact, np.where(_is_exact(op, *arguments), 0, 1), grid)
        return self.cast(exact, grid) if op in CORRECTLY_ROUNDED else exact

    def total(self, terms: Interval, axes: tuple[int, ...], grid: Grid) -> Interval:
        """Bounds a reduction's sum, whose terms were computed in this grid."""
        exact = intervals.total(terms, axes)
        if not self.float32_roundings or grid == grid_of("float64"):
            return exact
        # A term is rounded at most n times by u, squaring included, which changes it by nu / (1 - nu) at most.
        roundings = np.minimum(np.count_nonzero(terms.magnitude, axes, keepdims=True), self.float32_roundings)
        share = roundings * grid_of("float32").eps / 2
        low, high = (
            np.nan_to_num(share / (1 - share) * np.abs(x).sum(axes, keepdims=True), posinf=0) for x in terms[:2]
        )
        return Interval(exact.low - low, exact.high + high, exact.nan)

    def total_of_repeats(self, rows: Interval, dtype: str) -> Interval:
        """Bounds the sum of one id's gradients, which lie along axis 1."""
        return intervals.total(rows, (1,), dtype)

    def product(self, a: Interval, b: Interval, grid: Grid) -> Interval:
        """Bounds a matrix product that is added up in this grid."""
        return intervals.product(a, b, grid)

    def found(self, op: str, arguments: list[Interval], shapes: list[tuple[int, ...]], grid: Grid) -> list[Interval]:
        """Allows any result of a decomposition, a solve or a sort. Intervals cannot bound those: see `witness.py`."""
        return [intervals.ANYTHING.broadcast(shape) for shape in shapes]

    def read(self, codec: Codec, arrays: storage.Arrays, shape: tuple[int, ...]) -> Interval:
        return storage.read(codec, arrays, shape)

    def stored(self, codec: Codec, value: Interval) -> Interval:
        return storage.stored(codec, value)


def _short_of_overflow(result: Interval, has_finite_factors: Array, grid: Grid) -> Interval:
    """Allows a product not to overflow, as it may when fused into a sum. Narrower grids allow that already."""
    low = np.where(has_finite_factors, np.minimum(result.low, grid.largest), result.low)
    high = np.where(has_finite_factors, np.maximum(result.high, -grid.largest), result.high)
    return Interval(low, high, result.nan)


def _is_exact(op: str, a: Interval, b: Interval) -> Array:
    """Marks where float64 does not round, so that counts stay single numbers and `step % k == 0` is decided."""
    x, y = a.low, -b.low if op == "sub" else b.low
    if op == "mul":
        loses_nothing = (x == x.astype(np.float32)) & (y == y.astype(np.float32))
    else:
        loses_nothing = (x + y - x == y) & (x + y - y == x)
    return np.asarray((a.low == a.high) & (b.low == b.high) & loses_nothing)


def _widened(a: Interval, ulps: Array | int, grid: Grid) -> Interval:
    def down(x: Array) -> Array:
        moved = x - ulps * grid.eps * np.maximum(np.abs(x), grid.tiny)
        return np.where(np.isfinite(x) & (x != 0), np.where(x > 0, np.maximum(moved, 0), moved), x)

    return Interval(down(a.low), -down(-a.high), a.nan)
