"""Does interval arithmetic over the extended reals and NaN, with exact results: `arithmetic.py` adds the rounding.

A condition is an interval within [0, 1]. A zero has either sign.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
_EPS = float(np.finfo(np.float64).eps)


class Interval(NamedTuple):
    """The numbers from `low` to `high`, and NaN if `nan`. Where the value can only be NaN, so are its bounds."""

    low: Array
    high: Array
    nan: Array

    def map(self, function: Callable[[Array], Array]) -> Interval:
        """Rearranges the elements, by applying the function to both bounds and to `nan`."""
        return Interval(*map(function, np.broadcast_arrays(*self)))

    def broadcast(self, shape: tuple[int, ...]) -> Interval:
        """Broadcasts the last axes to the shape, and keeps any axes that come before them."""
        return self.map(lambda part: np.broadcast_to(part, (*part.shape[: -len(shape)], *shape)))

    def holds(self, x: Array | float) -> Array:
        return np.asarray(((self.low <= x) & (x <= self.high)) | (self.nan & np.isnan(x)))

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.maximum(np.abs(self.low), np.abs(self.high)))

    @property
    def has_finite(self) -> Array:
        return (self.low < np.inf) & (self.high > -np.inf)

    @property
    def has_infinite(self) -> Array:
        return np.isinf(self.magnitude)


ANYTHING = Interval(np.array(-np.inf), np.array(np.inf), np.array(True))


class Grid(NamedTuple):
    """The numbers of a floating-point format."""

    eps: float
    tiny: float  # the smallest normal one
    largest: float

    def spacing(self, x: Array) -> Array:
        """Returns the unit in the last place of each number."""
        return np.asarray(np.maximum(np.ldexp(self.eps / 2, np.frexp(x)[1]), self.eps * self.tiny))

    def down(self, x: Array) -> Array:
        spacing = self.spacing(x)
        rounded = np.floor(x / spacing) * spacing
        return np.where(rounded < -self.largest, -np.inf, np.where(x < np.inf, np.minimum(rounded, self.largest), x))

    def outward(self, a: Interval) -> Interval:
        """Widens an interval to hold each value both as it is and as rounded, so more precision is never a fault."""
        return a if self == grid_of("float64") else Interval(self.down(a.low), -self.down(-a.high), a.nan)


@functools.cache
def grid_of(dtype: str) -> Grid:
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return Grid(float(limits.eps), float(limits.tiny), float(limits.max))


def point(x: npt.ArrayLike) -> Interval:
    value = np.asarray(x).astype(np.float64)
    return Interval(value, value, np.isnan(value))


def where(mask: Array, a: Interval, b: Interval) -> Interval:
    return Interval(*(np.where(mask, x, y) for x, y in zip(a, b, strict=True)))


def hull(nan: Array, *values: Array) -> Interval:
    """Returns the smallest interval that holds those of the values that are not NaN."""
    low = functools.reduce(np.fmin, values)
    return Interval(low, functools.reduce(np.fmax, values), nan | np.isnan(low))


def _only(mask: Array, x: Array | float) -> Array:
    return np.where(mask, x, np.nan)


def _corners(function: Callable[[Array, Array], Array], a: Interval, b: Interval) -> list[Array]:
    return [function(x, y) for x in a[:2] for y in b[:2]]


def _condition(may_hold: Array, may_fail: Array) -> Interval:
    return Interval(np.where(may_fail, 0.0, 1.0), np.where(may_hold, 1.0, 0.0), np.zeros((), bool))


def _increasing(function: Callable[[Array], Array], start: float = -np.inf) -> Callable[[Interval], Interval]:
    """Lifts a function that never falls, and that gives NaN below `start`, to intervals."""

    def apply(a: Interval) -> Interval:
        low, high = (function(_only(a.high >= start, x)) for x in (np.maximum(a.low, start), a.high))
        return Interval(low, high, a.nan | (a.low < start))

    return apply


def _wave(function: Callable[[Array], Array]) -> Callable[[Interval], Interval]:
    """Lifts a function whose values and slope are both within [-1, 1] to intervals."""

    def apply(a: Interval) -> Interval:
        center, radius = (function(a.low) + function(a.high)) / 2, (a.high - a.low) / 2
        bounds = np.fmax(center - radius, -1), np.fmin(center + radius, 1)
        return hull(a.nan | a.has_infinite, *(_only(a.has_finite, x) for x in bounds))

    return apply


def negative(a: Interval) -> Interval:
    return Interval(-a.high, -a.low, a.nan)


def absolute(a: Interval) -> Interval:
    return Interval(np.maximum(np.maximum(a.low, -a.high), 0), a.magnitude, a.nan)


def square(a: Interval) -> Interval:
    return _increasing(np.square)(absolute(a))


def add(a: Interval, b: Interval) -> Interval:
    corners = _corners(np.add, a, b)
    return hull(a.nan | b.nan | np.isnan(corners[1]) | np.isnan(corners[2]), *corners)


def multiply(a: Interval, b: Interval) -> Interval:
    a_zero, b_zero = a.holds(0), b.holds(0)
    nan = a.nan | b.nan | (a_zero & b.has_infinite) | (b_zero & a.has_infinite)
    return hull(nan, *_corners(np.multiply, a, b), _only((a_zero & b.has_finite) | (b_zero & a.has_finite), 0))


def divide(a: Interval, b: Interval) -> Interval:
    nan = a.nan | b.nan | (a.holds(0) & b.holds(0)) | (a.has_infinite & b.has_infinite)
    pole = _only(b.holds(0) & (a.magnitude > 0), np.inf)
    return hull(nan, *_corners(np.divide, a, b), pole, -pole, _only(a.has_finite & b.has_infinite, 0))


def remainder(a: Interval, b: Interval) -> Interval:
    first, *others = _corners(np.floor_divide, a, b)
    is_one_tooth = (np.abs(first) < 2**50) & functools.reduce(np.logical_and, (x == first for x in others))
    is_known = (is_one_tooth & ~b.holds(0)) | ((a.low == a.high) & (b.low == b.high))
    nan = a.nan | b.nan | a.has_infinite | b.holds(0)
    anywhere = hull(nan, *(_only(a.has_finite, x) for x in (np.minimum(b.low, 0), np.maximum(b.high, 0))))
    return where(is_known, hull(nan, *_corners(np.remainder, a, b)), anywhere)


def power(a: Interval, b: Interval) -> Interval:
    def powers(base: Interval) -> Interval:
        part = _increasing(np.abs, 0)(base)
        return hull(base.nan, *(_only(base.high >= 0, x) for x in _corners(np.power, part, b)))

    may_be_even = 2 * np.floor(b.high / 2) >= b.low
    may_be_odd = 2 * np.floor((b.high - 1) / 2) + 1 >= b.low
    may_be_fraction = (b.low < b.high) | (np.floor(b.low) < b.low)
    mirrored = powers(negative(a))[:2]
    # To a fraction, -inf gives what inf does by C's rules, and NaN in libraries that take a root.
    return hull(
        a.nan | b.nan | ((a.low < 0) & may_be_fraction),
        *powers(a)[:2],
        *(_only(may_be_even | (may_be_fraction & (a.low == -np.inf)), x) for x in mirrored),
        *(_only(may_be_odd, -x) for x in mirrored),
        _only((a.nan & b.holds(0)) | (b.nan & a.holds(1)), 1),
    )


def angle(y: Interval, x: Interval) -> Interval:
    cut = _only(y.holds(0) & (x.low <= 0), np.pi)
    return hull(y.nan | x.nan, *_corners(np.arctan2, y, x), cut, -cut)


def _both_bounds(function: Callable[[Array, Array], Array]) -> Callable[[Interval, Interval], Interval]:
    return lambda a, b: Interval(function(a.low, b.low), function(a.high, b.high), a.nan | b.nan)


def _equal(a: Interval, b: Interval) -> Interval:
    return _condition((a.low <= b.high) & (b.low <= a.high), a.nan | b.nan | (a.low < b.high) | (b.low < a.high))


def _opposite(a: Interval) -> Interval:
    return Interval(1 - a.high, 1 - a.low, a.nan)


def select(condition: Interval, a: Interval, b: Interval) -> Interval:
    may_hold, may_fail = condition.high == 1, condition.low == 0
    bounds = [_only(mask, x) for mask, side in ((may_hold, a), (may_fail, b)) for x in side[:2]]
    return hull((may_hold & a.nan) | (may_fail & b.nan), *bounds)


OPERATIONS: dict[str, Callable[..., Interval]] = {
    **{name: _increasing(getattr(np, name)) for name in ("sign", "floor", "ceil", "exp", "expm1", "tanh")},
    "sqrt": _increasing(np.sqrt, 0),
    "log": _increasing(np.log, 0),
    "log1p": _increasing(np.log1p, -1),
    "sin": _wave(np.sin),
    "cos": _wave(np.cos),
    "neg": negative,
    "abs": absolute,
    "add": add,
    "sub": lambda a, b: add(a, negative(b)),
    "mul": multiply,
    "div": divide,
    "mod": remainder,
    "pow": power,
    "atan2": angle,
    **dict.fromkeys(("min", "and"), _both_bounds(np.minimum)),
    **dict.fromkeys(("max", "or"), _both_bounds(np.maximum)),
    "lt": lambda a, b: _condition(a.low < b.high, a.nan | b.nan | (a.high >= b.low)),
    "le": lambda a, b: _condition(a.low <= b.high, a.nan | b.nan | (a.high > b.low)),
    "eq": _equal,
    "ne": lambda a, b: _opposite(_equal(a, b)),
    "isfinite": lambda a: _condition(a.has_finite, a.nan | a.has_infinite),
    "not": _opposite,
    "number": lambda a: a,
    "select": select,
}


def _any(mask: Array, axes: tuple[int, ...]) -> Array:
    return np.asarray(mask.any(axes, keepdims=True))


def extreme(a: Interval, axes: tuple[int, ...], combine: str) -> Interval:
    function, initial = (np.max, -np.inf) if combine == "max" else (np.min, np.inf)
    low, high = (function(x, axes, keepdims=True, initial=initial) for x in a[:2])
    return Interval(low, high, _any(a.nan, axes))


def total(a: Interval, axes: tuple[int, ...], dtype: str = "float64") -> Interval:
    """Bounds a sum taken in any order. Unlike the other operations, it includes rounding, of each sum to `dtype`."""
    grid = grid_of(dtype)

    def upper_bound(x: Array) -> tuple[Array, Array]:
        finite = np.where(np.isfinite(x), x, 0)
        gains, losses = (np.maximum(part, 0).sum(axes, keepdims=True) for part in (finite, -finite))
        additions = np.maximum(np.count_nonzero(a.magnitude, axes, keepdims=True) - 1, 0)
        slack = additions * (grid.eps + 2 * _EPS) / 2
        bound = gains * (1 + slack) - np.minimum(losses, grid.largest) * (1 - slack)
        bound += additions * grid.tiny * ((gains > 0) & (losses > 0))  # a partial sum may be flushed
        may_overflow = (gains * (1 + slack) > grid.largest) | _any(x == np.inf, axes)
        bound = np.where(_any(x == -np.inf, axes), -np.inf, np.where(may_overflow, np.inf, bound))
        return _only(~_any(np.isnan(x), axes), bound), may_overflow

    (high, may_rise), (negated_low, may_fall) = upper_bound(a.high), upper_bound(-a.low)
    low = -negated_low
    nan = _any(a.nan, axes) | (may_rise & may_fall)
    return Interval(_only(low <= high, low), _only(low <= high, high), nan)


def product(a: Interval, b: Interval, grid: Grid) -> Interval:
    """Bounds a matrix product, with the rounding of adding it up in any order in this format."""
    a_radius, b_radius = ((x.high - x.low) / 2 for x in (a, b))
    a_center, b_center = a.low + a_radius, b.low + b_radius
    length, scale = a.low.shape[-1], a.magnitude @ b.magnitude
    radius = a_radius @ b.magnitude + np.abs(a_center) @ b_radius + (length + 2) * (grid.eps / 2 + _EPS) * scale
    radius = radius + length * grid.tiny * ((a.magnitude > 0) @ (b.magnitude > 0))
    center = a_center @ b_center
    is_known = (scale + radius < grid.largest) & ~a.nan.any(-1, keepdims=True) & ~b.nan.any(-2, keepdims=True)
    return Interval(
        np.where(is_known, center - radius, -np.inf), np.where(is_known, center + radius, np.inf), ~is_known
    )


def taken(a: Interval, order: Interval, axis: int) -> Interval:
    """Reorders values along an axis. Where an index is in doubt, the result may be any of that axis's values."""
    low, high = (np.clip(np.nan_to_num(x), 0, max(a.low.shape[axis] - 1, 0)).astype(int) for x in order[:2])
    shape = np.broadcast_shapes(a.low.shape, low.shape)
    chosen = a.map(lambda part: np.take_along_axis(np.broadcast_to(part, shape), np.broadcast_to(low, shape), axis))
    least, most = (f.reduce(x, axis, keepdims=True, initial=np.nan) for f, x in ((np.fmin, a.low), (np.fmax, a.high)))
    return where((low == high) & (~order.nan | (high == 0)), chosen, Interval(least, most, _any(a.nan, (axis,))))
