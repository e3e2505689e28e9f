"""How far a backend's result of one operation may lie from the exact one."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from optgen.check import intervals
from optgen.check.intervals import Array, Interval

# Units in the last place. Division and roots may be approximate, or become products with a reciprocal.
_ULPS = {
    **dict.fromkeys(("div", "sqrt"), 2),
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "atan2", "pow"), 5),
}
_CORRECTLY_ROUNDED = ("add", "sub", "mul", "mod")


class Grid(NamedTuple):
    """The numbers of a floating-point format."""

    eps: float
    tiny: float  # the smallest normal one
    largest: float

    def down(self, x: Array) -> Array:
        spacing = np.maximum(np.ldexp(self.eps / 2, np.frexp(x)[1]), self.eps * self.tiny)
        rounded = np.floor(x / spacing) * spacing
        return np.where(rounded < -self.largest, -np.inf, np.where(x < np.inf, np.minimum(rounded, self.largest), x))

    def outward(self, a: Interval) -> Interval:
        """Holds every value both as it is and as any rounding leaves it, so more precision is never a fault."""
        return a if self == grid_of("float64") else Interval(self.down(a.low), -self.down(-a.high), a.nan)


@functools.cache
def grid_of(dtype: str) -> Grid:
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return Grid(float(limits.eps), float(limits.tiny), float(limits.max))


@dataclass(frozen=True)
class Arithmetic:
    """What one backend is allowed beyond IEEE 754."""

    flushes: bool = False  # whether subnormal numbers may become zero
    float32_terms: int = 0  # how many float32 terms a reduction may add in float32, before they join its float64 total

    @classmethod
    def of(cls, backend: str) -> Arithmetic:
        return cls(flushes=backend == "xla", float32_terms=32 if backend in ("cuda", "emulated") else 0)

    def total(self, terms: Interval, axes: tuple[int, ...], grid: Grid) -> Interval:
        """A reduction's sum, of terms that were computed in this grid."""
        exact = intervals.total(terms, axes)
        if not self.float32_terms or grid == grid_of("float64"):
            return exact
        # A term is rounded at most n times by u, squaring included, which changes it by nu / (1 - nu) at most.
        roundings = np.minimum(np.count_nonzero(terms.magnitude, axes, keepdims=True), self.float32_terms)
        share = roundings * grid_of("float32").eps / 2
        low, high = (
            np.nan_to_num(share / (1 - share) * np.abs(x).sum(axes, keepdims=True), posinf=0) for x in terms[:2]
        )
        return Interval(exact.low - low, exact.high + high, exact.nan)

    def cast(self, a: Interval, grid: Grid) -> Interval:
        low, high, nan = grid.outward(a)
        if self.flushes:
            low, high = (
                np.where((low > 0) & (low <= grid.tiny), 0, low),
                np.where((high < 0) & (high >= -grid.tiny), 0, high),
            )
        return Interval(low, high, nan)

    def round(self, op: str, exact: Interval, arguments: list[Interval], grid: Grid) -> Interval:
        if op in _ULPS:
            return self.cast(_widened(exact, _ULPS[op], grid), grid)
        if op in ("add", "sub", "mul") and grid == grid_of("float64"):
            # Fusing a product, or folding `(1 - x) - 1`, keeps bits that the interval's own arithmetic has lost.
            exact = _widened(exact, np.where(_is_exact(op, *arguments), 0, 1), grid)
        return self.cast(exact, grid) if op in _CORRECTLY_ROUNDED else exact


def _is_exact(op: str, a: Interval, b: Interval) -> Array:
    """In float64. Counts stay points this way, so that `step % k == 0` is decided."""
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
