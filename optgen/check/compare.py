"""Compares what a backend produced with what it may produce, and words the difference."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from optgen.check.intervals import Array, Interval
from optgen.language.diagnostics import counted

_WIDE = 2.0**-6  # An interval is wide beyond this share of its value's magnitude.
_NEGLIGIBLE = 1e-30
_MOST_WIDE = 0.5  # A check means nothing if a larger share of the params' bounds is wide.
_ODDS = 1e-15  # the chance that one comparison reports unbiased rounding as biased


class Mismatch(Exception):
    """A backend did what no rounding explains."""


def require_within(what: str, found: Array, allowed: Interval, **context: Array) -> None:
    """Raises at the first value outside its interval, and quotes the same element of each array in `context`."""
    allowed = allowed.map(lambda part: part.reshape(found.shape))
    wrong = ~allowed.holds(found)
    if wrong.any():
        at = _first(wrong)
        low, high, nan = (part[at].item() for part in allowed)
        bounds = "NaN" if np.isnan(low) else f"in [{low!r}, {high!r}]{' or NaN' * nan}"
        lines = [f"{what}{index_text(at)} is {float(found[at])!r}, but should be {bounds}", _extent(wrong)]
        lines += [f"{name} was {float(x[at])!r}" for name, x in context.items() if x.shape == found.shape]
        raise Mismatch("\n  ".join(lines))


def require_unbiased(what: str, found: Array, value: Interval, neighbours: Interval) -> None:
    """Raises unless values round up about as often as their places between their neighbours in the format imply."""
    found, gap = found.reshape(value.low.shape), neighbours.high - neighbours.low
    doubt = (value.high - value.low) / gap
    # This leaves out values that are uncertain, or that may have more than two neighbours.
    is_clear = (doubt < 2**-8) & (value.low > neighbours.low) & (value.high < neighbours.high) & np.isfinite(gap)
    is_clear &= gap <= value.magnitude / 7  # An 8-bit block's underflow has no odds.
    place, went_up = (((x - neighbours.low) / gap)[is_clear] for x in (value.low, found))
    # Hoeffding's bound, and the resolution of the noise.
    bound = np.sqrt(place.size * np.log(2 / _ODDS) / 2) + place.size * 2**-7
    for way, weights in {"up": 1, "outwards": np.sign(found[is_clear]), "to the nearer": np.sign(place - 0.5)}.items():
        if abs(excess := np.sum((went_up - place) * weights)) > bound:
            raise Mismatch(
                f"{what} is rounded with a bias: of {place.size:,} values, {abs(excess):,.0f} too "
                f"{'many' if excess > 0 else 'few'} went {way}, where chance explains {bound:,.0f}"
            )


def require_unchanged(what: str, before: Array, after: Array, where: Array | bool = True) -> None:
    bits = f"u{before.itemsize}"
    wrong = (before.view(bits) != after.view(bits)) & where
    if wrong.any():
        at = _first(wrong)
        change = f"went from {float(before[at])!r} to {float(after[at])!r}"
        raise Mismatch(f"{what}{index_text(at)} must not change, but {change}\n  {_extent(wrong)}")


def _first(wrong: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))


def index_text(at: Sequence[Any]) -> str:
    return str(list(map(int, at))) if at else ""


def _extent(wrong: Array) -> str:
    return f"wrong: {wrong.sum():,} of {wrong.size:,}"


class Tally:
    """Counts what has been compared, and how much of it against bounds too wide to say anything."""

    def __init__(self) -> None:
        self.steps = 0
        self.values = 0
        self.runs = 0
        self._wide_intervals: dict[str, list[float]] = defaultdict(list)
        self._wide_runs: list[bool] = []

    def add(self, name: str, value: Interval, is_ordinary: bool) -> None:
        self.values += value.low.size
        if is_ordinary and value.low.size:
            width = value.high - value.low
            is_wide = (width == np.inf) | (width > _WIDE * value.magnitude + _NEGLIGIBLE)
            self._wide_intervals[name].append(float(np.mean(is_wide)))

    def add_run(self, are_narrow: Sequence[bool]) -> None:
        """Counts a whole run, given for each param whether its bound was narrow enough to show a fault."""
        self.runs += 1
        self._wide_runs += [not is_narrow for is_narrow in are_narrow]

    def summary(self) -> str:
        by_intervals = f"{counted(self.steps, 'step')} ({counted(self.values, 'value')}) within their intervals"
        parts = [by_intervals] * bool(self.steps) + [f"{counted(self.runs, 'run')} near the float64 reference"]
        shares = {name: fmean(shares) for name, shares in self._wide_intervals.items()}
        wide = [f"`{name}` ({share:.0%})" for name, share in shares.items() if share >= 0.01]
        return ", ".join(parts) + f"; the runs decide where intervals are too wide: {', '.join(wide)}" * bool(wide)

    def complaint(self) -> str | None:
        """Says why a pass would mean nothing, if the params' bounds are too wide. A state may be all rounding error."""
        if self._wide_runs and min(fmean(self._wide_intervals.get("param", [1])), fmean(self._wide_runs)) > _MOST_WIDE:
            return (
                "the bounds for `param` are too wide to say anything: on ordinary values, rounding alone could "
                "decide where it goes. Look for a difference or a comparison of nearly equal values"
            )
        return None
