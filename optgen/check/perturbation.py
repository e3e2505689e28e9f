"""Rounds plain numbers at random, and worse than any backend, to show what rounding does to a run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from optgen.check import storage
from optgen.check.arithmetic import CORRECTLY_ROUNDED, ULPS, Arithmetic
from optgen.check.intervals import Array, Grid, Interval, grid_of, point
from optgen.emit.support import linalg
from optgen.emit.support.numpy_dense import solve_triangular
from optgen.ir.codecs import ByteBlocks, Codec
from optgen.ir.ops import OPS, SOLVES


@dataclass(frozen=True)
class Perturbed(Arithmetic):
    """Each inexact result goes to the nearest number of its format, and from there a whole unit up or down.

    That is two to four times a backend's error. Without `random`, nothing is rounded, and this is plain float64.
    """

    random: np.random.Generator | None = None
    is_consistent: bool = False  # whether equal results of an operation go the same way, so that their errors add up
    scalar_dtype: str = "float64"  # of stored scalars, which JAX narrows unless its 64-bit mode is on
    gives_points: ClassVar[bool] = True

    def cast(self, a: Interval, grid: Grid) -> Interval:
        return a if self.random is None or grid == grid_of("float64") else point(self._rounded(a.low, grid))

    def apply(self, op: str, arguments: list[Interval], grid: Grid) -> Interval:
        value = np.asarray(OPS[op].evaluate(*(x.low for x in arguments)))
        return point(self._rounded(value, grid, ULPS.get(op, 1)) if op in (*ULPS, *CORRECTLY_ROUNDED) else value)

    def total(self, terms: Interval, axes: tuple[int, ...], grid: Grid) -> Interval:
        size = np.abs(terms.low).sum(axes, keepdims=True)
        are_whole = np.all(terms.low == np.rint(terms.low), axes, keepdims=True) & (size * grid.eps < 1)
        return point(self._summed(terms.low.sum(axes, keepdims=True), np.where(are_whole, 0, size), grid))

    def total_of_repeats(self, rows: Interval, dtype: str) -> Interval:
        return self.total(rows, (1,), grid_of(dtype))

    def product(self, a: Interval, b: Interval, grid: Grid) -> Interval:
        return point(self._summed(a.low @ b.low, np.abs(a.low) @ np.abs(b.low), grid))

    def found(self, op: str, arguments: list[Interval], shapes: list[tuple[int, ...]], grid: Grid) -> list[Interval]:
        """Decomposes, solves or sorts. The matrix is first disturbed by rounding, which turns any basis not unique."""
        a, *others = (x.low for x in arguments)
        if op == "argsort":
            return [point(linalg.argsort(np, a, -1 if a.shape[-2] == 1 else -2))]
        if op in SOLVES:
            a, b = (self._summed(x, np.abs(x), grid) for x in (a, *others))
            solution = solve_triangular(a, b, op == "solve_transposed")
            return [point(self._summed(solution, np.abs(solution), grid))]
        size = np.linalg.matrix_norm(np.nan_to_num(a), ord=2, keepdims=True) if a.size else 0
        if self.random is not None:  # Signs alone would often repeat a small matrix's symmetries.
            a = a + 2 * grid.eps * (size + grid.tiny) * self.random.normal(size=a.shape)
        results = linalg.svd(np, a, shapes[0][-1]) if op == "svd" else getattr(linalg, op)(np, a)
        sizes = {"eigh": (size, 1), "qr": (1, size), "svd": (1, size, 1)}[op]
        return [point(self._summed(x, scale * (x != 0), grid)) for x, scale in zip(results, sizes, strict=True)]

    def read(self, codec: Codec, arrays: storage.Arrays, shape: tuple[int, ...]) -> Interval:
        """Reads a variable from arrays that hold plain values, whatever the codec."""
        name = codec.variable.name
        return point(arrays[name]) if name in arrays else self.stored(codec, point(np.full(shape, codec.variable.fill)))

    def stored(self, codec: Codec, value: Interval) -> Interval:
        if self.random is None:
            return value
        if codec.dtype == "float64":
            is_kept = (value.low == np.rint(value.low)) | (value.low.size > 1)
            return point(np.where(is_kept, value.low, self.cast(value, grid_of(self.scalar_dtype)).low))
        rounded = self._moved(value.low, storage.grid_for(codec), 1)
        if not isinstance(codec, ByteBlocks):
            return point(rounded)
        # Only a value that underflows its block has another end, which is what it becomes.
        low, high, _ = storage.stored(codec, point(rounded))
        return point(np.where(low == rounded, high, low))

    def _rounded(self, x: Array, grid: Grid, units: int = 1) -> Array:
        if self.random is None:
            return x
        if grid == grid_of("float64"):  # No wider result is at hand, so counts and short fractions pass for exact.
            is_exact = (x == np.rint(x)) & (np.abs(x) < 2**53) | (x == x.astype(np.float32))
            return np.where(is_exact, x, x * (1 + units * grid.eps * self._signs(x)))
        moved = self._moved(x, grid, units)
        is_subnormal = (np.abs(moved) < grid.tiny) & (moved != 0)
        return np.where(is_subnormal & (self._signs(x) > 0), 0, moved) if is_subnormal.any() else moved

    def _moved(self, x: Array, grid: Grid, units: int) -> Array:
        spacing = grid.spacing(x)
        place = np.abs(x) / spacing
        nearest = np.rint(place)
        size = np.maximum(nearest + (nearest != place) * self._signs(x) * units, 0) * spacing
        return np.asarray(np.copysign(np.where(size > grid.largest, np.inf, size), x))

    def _summed(self, exact: Array, size: Array, grid: Grid) -> Array:
        """Disturbs a sum by an error that follows the `size` of its terms, however much of them cancels."""
        if self.random is None:
            return exact
        return np.where(np.isfinite(size), exact + 2 * grid.eps * size * self._signs(exact), exact)

    def _signs(self, like: Array) -> Array:
        assert self.random is not None
        if self.is_consistent:
            hashed = np.abs(like, dtype=np.float64).view(np.uint64) * (self.random.bit_generator.random_raw() | 1)
            return np.where(hashed >> 63, 1, -1)
        return np.asarray(self.random.integers(2, size=like.shape, dtype=np.int8) * 2 - 1)
