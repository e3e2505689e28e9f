"""Finds arrays that share memory, from their addresses and layouts alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from optgen.dtypes import itemsize
from optgen.errors import ArrayError
from optgen.plan.tensors import Layout

_SEARCH_LIMIT = 100_000  # The exact question is NP-complete, so past this much work arrays count as shared.


class Region(NamedTuple):
    address: int
    layout: Layout

    def phantom(self) -> npt.NDArray[Any]:
        """Returns an array over the region, for NumPy to reason about. Never read it, since it may be on a device."""
        size = itemsize(self.layout.dtype)
        strides = tuple(stride * size for stride in self.layout.strides)
        interface = {"shape": self.layout.shape, "strides": strides, "typestr": f"<u{size}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (self.address, True)}))


@functools.lru_cache(maxsize=4096)
def reach(layout: Layout) -> tuple[int, int]:
    """Returns the range of bytes that an array spans, relative to its address, or (0, 0) if it is empty."""
    if 0 in layout.shape:
        return 0, 0
    size = itemsize(layout.dtype)
    steps = [(length - 1) * stride * size for length, stride in zip(layout.shape, layout.strides, strict=True)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0) + size


def reaches_of(layouts: Iterable[Layout | None]) -> npt.NDArray[np.int64]:
    """Returns the starts and the ends of the layouts' reaches, as two rows. None spans nothing."""
    reaches = [(0, 0) if layout is None else reach(layout) for layout in layouts]
    return np.array(reaches, np.int64).reshape(-1, 2).T.copy()


@functools.lru_cache(maxsize=4096)
def overlaps_itself(layout: Layout) -> bool:
    covered = 1
    for stride, length in sorted((abs(s), n) for s, n in zip(layout.strides, layout.shape, strict=True) if n > 1):
        if stride < covered:
            return 0 not in layout.shape
        covered += (length - 1) * stride
    return False


def _share(a: Region, b: Region) -> bool:
    try:
        return bool(np.shares_memory(a.phantom(), b.phantom(), max_work=_SEARCH_LIMIT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


class Occupied:
    """The memory that a step writes."""

    def __init__(self, addresses: Sequence[int], layouts: Sequence[Layout], reaches: npt.NDArray[np.int64]) -> None:
        """`reaches` is `reaches_of(layouts)`, which lasts while addresses change."""
        self._addresses, self._layouts = addresses, layouts
        starts, ends = reaches + np.array(addresses, np.int64)
        order = np.argsort(starts, kind="stable")
        self._indices = order[reaches[1, order] != 0]
        self._starts, self._ends = starts[self._indices], ends[self._indices]
        # Item n is the furthest end among the first n regions.
        self._furthest = np.concatenate([[0], np.maximum.accumulate(self._ends)])

    def refuse_overlap(self, label: Callable[[int], str]) -> None:
        """Raises if two regions share memory. `label` names a region by its index."""
        for place in np.flatnonzero(self._furthest[:-1] > self._starts):
            index = int(self._indices[place])
            for other in self._indices[:place][self._ends[:place] > self._starts[place]]:
                if _share(self._region(other), self._region(index)):
                    pair = " and ".join(map(label, sorted([int(other), index])))
                    raise ArrayError(f"{pair} share memory: give tied weights once, and copy anything else")

    def near(self, starts: npt.NDArray[np.int64], ends: npt.NDArray[np.int64]) -> Iterable[int]:
        """Returns the indices of the spans that reach into that of some region, and so may share its memory."""
        return np.flatnonzero(self._furthest[self._starts.searchsorted(ends)] > starts).tolist()

    def touches(self, region: Region) -> bool:
        low, high = (region.address + offset for offset in reach(region.layout))
        candidates = self._indices[(self._starts < high) & (self._ends > low)]
        return any(_share(self._region(index), region) for index in candidates)

    def _region(self, index: int) -> Region:
        return Region(self._addresses[index], self._layouts[index])
