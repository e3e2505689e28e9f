"""Judges a decomposition, a solution or an order by its defining properties, since several results can be right."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from optgen.check.intervals import Array, Grid, Interval

_UNITS = 8  # units of rounding that are allowed for each row or column of the longer side, and for four more
_NEARLY_LARGEST = 0.999  # Of the entries that are at least this share of a vector's largest, the first is positive.


def of_matrices(op: str, stacks: list[Array], grid: Grid) -> Iterator[str]:
    """Yields the faults of a decomposition or a solve. `stacks` has its arguments and then its results, in float64."""
    for matrices in zip(*stacks, strict=True):
        if all(matrix.size for matrix in matrices):
            judge = _Judge(grid, max(max(matrix.shape) for matrix in matrices))
            if op.startswith("solve"):
                yield from judge.solution(*matrices, is_transposed=op == "solve_transposed")
            elif np.isfinite(matrices[0]).all():
                yield from _DECOMPOSITIONS[op](judge, *matrices)
            elif not all(np.isnan(result).all() for result in matrices[1:]):
                yield "a matrix that is not finite must give NaN throughout"


def of_order(keys: Interval, orders: Array) -> Iterator[str]:
    """Yields the faults of `orders` as a stable, ascending argsort of `keys`."""
    for low, high, may_be_nan, order in zip(*(x.reshape(len(x), -1) for x in (*keys, orders) if x.size), strict=True):
        if not np.array_equal(np.sort(order), np.arange(len(order))):
            yield "it does not have each index once"
            return
        low, high, may_be_nan = (x[order.astype(int)] for x in (low, high, may_be_nan))
        is_nan, is_point = np.isnan(low), (low == high) & ~may_be_nan
        if ((np.fmax.accumulate(low) > high) | np.logical_or.accumulate(is_nan))[~may_be_nan].any():
            yield "it is not ascending, with NaNs last"
        are_tied = (is_point[:-1] & is_point[1:] & (low[:-1] == low[1:])) | (is_nan[:-1] & is_nan[1:])
        if (are_tied & (order[:-1] > order[1:])).any():
            yield "it is not stable"


class _Judge:
    """Yields the faults of one matrix's results, allowing for the rounding of a matrix of its size."""

    def __init__(self, grid: Grid, length: int) -> None:
        self._grid, self._length = grid, length
        self._share = _UNITS * (length + 4) * grid.eps

    def eigh(self, a: Array, values: Array, vectors: Array) -> Iterator[str]:
        a = a / 2 + a.T / 2
        yield from self._basis("Q", vectors)
        yield from self._signs("Q", vectors)
        if not (values[0, :-1] >= values[0, 1:]).all():
            yield "the eigenvalues do not have the largest first"
        yield from self._vanishes("A @ Q - Q * values", a @ vectors - vectors * values, a)

    def qr(self, a: Array, q: Array, r: Array) -> Iterator[str]:
        yield from self._basis("Q", q)
        if np.tril(r, -1).any() or not (np.diagonal(r) >= 0).all():
            yield "R is not upper triangular with no negative number on its diagonal"
        yield from self._vanishes("Q @ R - A", q @ r - a, a)

    def svd(self, a: Array, u: Array, s: Array, v: Array) -> Iterator[str]:
        yield from self._basis("U", u)
        yield from self._basis("V", v)
        yield from self._signs("U", u)
        yield from self._vanishes("A @ V - U * S", a @ v - u * s, a)
        yield from self._vanishes("transpose(A) @ U - V * S", a.T @ u - v * s, a)
        yield from self._vanishes("S, less the largest singular values,", s - np.linalg.svdvals(a)[: s.size], a)

    def solution(self, u: Array, b: Array, x: Array, *, is_transposed: bool) -> Iterator[str]:
        grid, t = self._grid, np.triu(u).T if is_transposed else np.triu(u)
        smallest = np.abs(np.diagonal(t)).min()
        if not np.isfinite(t).all() or smallest == 0:
            if not np.isnan(x).all():
                yield "a triangle that is singular or not finite must give NaN throughout"
        elif smallest > grid.tiny and np.abs(t).max() * grid.tiny < grid.eps and np.isfinite(b).all():
            # This bounds the solution however it is rounded, and so shows where nothing can have overflowed.
            bound, size = np.zeros_like(b), np.abs(t).sum(1).max()
            for row in range(len(t)) if is_transposed else reversed(range(len(t))):
                bound[row] = (np.abs(b[row]) + np.abs(t[row]) @ bound) / abs(t[row, row])
            is_in_range = bound.max(0) * max(size, 1) < grid.largest / 2
            allowed = self._share * size * np.abs(x).max(0) + self._length * grid.tiny * (1 + size + np.abs(x).max(0))
            if not (np.isfinite(x) & (np.abs(t @ x - b) <= allowed))[:, is_in_range].all():
                yield f"U @ X - B is up to {np.abs(t @ x - b)[:, is_in_range].max():.3g}, more than rounding explains"

    def _basis(self, name: str, vectors: Array) -> Iterator[str]:
        error = np.abs(vectors.T @ vectors - np.eye(vectors.shape[1])).max()
        if not error <= self._share:
            yield f"{name} misses being orthonormal by {error:.3g}, where rounding explains {self._share:.3g}"

    def _signs(self, name: str, vectors: Array) -> Iterator[str]:
        shares = vectors / np.abs(vectors).max(0)
        is_surely_large = np.abs(shares) > _NEARLY_LARGEST + 4 * self._grid.eps
        may_be_first = np.cumsum(is_surely_large, 0) - is_surely_large == 0
        if not (may_be_first & (shares > _NEARLY_LARGEST - 4 * self._grid.eps)).any(0).all():
            yield f"the largest entry of a column of {name} is not positive"

    def _vanishes(self, what: str, residual: Array, a: Array) -> Iterator[str]:
        largest = np.abs(a).max()
        if largest < self._grid.largest / (2 * self._length):  # Beyond that, a result may overflow.
            error = np.abs(residual).max()
            allowed = self._share * np.linalg.norm(a, 2) + self._length**2 * self._grid.tiny
            if not error <= allowed:
                yield f"{what} is up to {error:.3g}, where rounding explains {allowed:.3g}"


_DECOMPOSITIONS: dict[str, Callable[..., Iterator[str]]] = {"eigh": _Judge.eigh, "qr": _Judge.qr, "svd": _Judge.svd}
