"""The numbers that a floating-point format holds."""

from __future__ import annotations

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from optgen.check.intervals import Array, Interval


class Grid(NamedTuple):
    """The numbers of a floating-point format."""

    eps: float
    tiny: float  # the smallest normal one
    largest: float

    def spacing(self, x: Array) -> Array:
        """The unit in the last place."""
        return np.asarray(np.maximum(np.ldexp(self.eps / 2, np.frexp(x)[1]), self.eps * self.tiny))

    def down(self, x: Array) -> Array:
        spacing = self.spacing(x)
        rounded = np.floor(x / spacing) * spacing
        return np.where(rounded < -self.largest, -np.inf, np.where(x < np.inf, np.minimum(rounded, self.largest), x))

    def outward(self, a: Interval) -> Interval:
        """Holds every value both as it is and as any rounding leaves it, so more precision is never a fault."""
        return a if self == grid_of("float64") else Interval(self.down(a.low), -self.down(-a.high), a.nan)


@functools.cache
def grid_of(dtype: str) -> Grid:
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return Grid(float(limits.eps), float(limits.tiny), float(limits.max))
