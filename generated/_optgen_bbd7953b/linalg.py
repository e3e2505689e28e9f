"""Decompositions and their kin, for each matrix of a stack. `xp` is `numpy`, `jax.numpy` or another such namespace.

None of them raises. A matrix that holds an infinity or a NaN gives NaN throughout, and leaves the others alone.
"""

import math
from typing import Any

from .core import Array, Function, Shape

NEARLY_LARGEST = 0.999


def validity(xp: Any, a: Array) -> Array:
    """Returns 1 for each finite matrix, and NaN for any other. On a CPU this is far faster than testing each number."""
    return 1 + xp.sum(a * 0, axis=(-2, -1), keepdims=True)


def decomposed(xp: Any, decompose: Function, a: Array) -> list[Array]:
    """Calls `decompose` with finite matrices, divided by a scale that keeps their squares in range, and that scale."""
    one_or_nan = validity(xp, a)
    a = xp.where(one_or_nan == 1, a, 0)
    largest = (xp.sum if 0 in a.shape else xp.max)(xp.abs(a), axis=(-2, -1), keepdims=True)
    scale = xp.where(largest > 2.0**40, 2.0**64, xp.where(largest < 2.0**-40, 2.0**-64, xp.ones_like(largest)))
    return [part * one_or_nan for part in decompose(a / scale, scale)]


def column_signs(xp: Any, vectors: Array) -> Array:
    """Returns the signs that make each column's largest entry positive. Of nearly equal entries, the first counts."""
    if 0 in vectors.shape:
        return 1
    sizes = xp.abs(vectors)
    is_large = sizes >= NEARLY_LARGEST * xp.max(sizes, axis=-2, keepdims=True)
    # JAX cannot compile an argmax that was traced with 64-bit numbers into a caller that has none.
    is_first = is_large & (xp.cumulative_sum(xp.astype(is_large, vectors.dtype), axis=-2) == 1)
    return xp.sign(xp.sum(xp.where(is_first, vectors, 0), axis=-2, keepdims=True))


def eigh(xp: Any, a: Array) -> list[Array]:
    """Returns the symmetric part's eigenvalues, as a row with the largest first, and its eigenvectors as columns."""

    def decompose(a: Array, scale: Array) -> list[Array]:
        # MKL often gives NaN for a float32 matrix with rows of zeros. A shift far below rounding prevents that.
        shift = xp.finfo(a.dtype).eps ** 2 * xp.sum(xp.abs(diagonal(xp, a)), axis=-1, keepdims=True)
        shifted = (a + a.mT) / 2 + shift * xp.triu(xp.tril(xp.ones_like(a)))
        values, vectors = (xp.flip(part, axis=-1) for part in xp.linalg.eigh(shifted))
        return [values[..., None, :] * scale, vectors * column_signs(xp, vectors)]

    return decomposed(xp, decompose, a)


def qr(xp: Any, a: Array) -> list[Array]:
    """Returns the reduced decomposition, with no negative number on the triangle's diagonal."""

    def decompose(a: Array, scale: Array) -> list[Array]:
        q, r = xp.linalg.qr(a)
        signs = 1 - 2 * xp.astype(diagonal(xp, r) < 0, r.dtype)
        return [q * signs, r * (signs.mT * scale)]

    return decomposed(xp, decompose, a)


def svd(xp: Any, a: Array, rank: int) -> list[Array]:
    """Returns the largest singular values as a row, between the left and the right vectors as columns."""

    def decompose(a: Array, scale: Array) -> list[Array]:
        u, s, vt = xp.linalg.svd(a, full_matrices=False)
        signs = column_signs(xp, u[..., :rank])
        return [u[..., :rank] * signs, s[..., None, :rank] * scale, vt.mT[..., :rank] * signs]

    return decomposed(xp, decompose, a)


def solved(xp: Any, solve: Function, u: Array, b: Array) -> Array:
    """Returns `solve(triu(u), b)`, or NaN where that triangle is singular or not finite."""
    u = xp.triu(u)
    return solve(u, b) * _regularity(xp, u)


def eliminated(xp: Any, u: Array, b: Array, transposed: bool) -> Array:
    """Solves for an upper triangle, or its transpose, with a library that has only a general solver."""
    u = xp.where(_regularity(xp, u) == 1, u, xp.triu(xp.ones_like(u)))  # That solver raises for a singular matrix.
    if transposed:  # Elimination has nothing to do in an upper triangle, which this is once it is turned around.
        return xp.linalg.solve(u.mT[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]
    return xp.linalg.solve(u, b)


def diagonal(xp: Any, a: Array) -> Array:
    return xp.linalg.diagonal(a)[..., None, :]


def take(xp: Any, a: Array, order: Array, axis: int) -> Array:
    """Reorders an axis. An index that is out of range counts as the nearest that is not, and a NaN as 0."""
    indices = xp.clip(xp.where(order > 0, order, 0), 0, max(a.shape[axis] - 1, 0))
    shape = (*a.shape[:-2], 1, a.shape[-1]) if axis == -1 else (*a.shape[:-1], 1)
    return xp.take_along_axis(a, xp.broadcast_to(xp.astype(indices, xp.int64), shape), axis=axis)


def argsort(xp: Any, x: Array, axis: int) -> Array:
    return xp.astype(xp.argsort(x, axis=axis, stable=True), x.dtype)


def eye(xp: Any, shape: Shape) -> Array:
    return xp.broadcast_to(xp.eye(*shape[-2:], dtype=bool), shape)


def places(xp: Any, shape: Shape, matrices: Array = None) -> Array:
    """Returns the low 32 bits of each row-major index. For a shard, `matrices` gives each one's place in the stack."""
    *batch, m, n = shape
    if matrices is None:
        matrices = xp.arange(math.prod(batch), dtype=xp.uint32).reshape(*batch, 1, 1)
    elif matrices.ndim < len(shape):  # Each matrix has blocks.
        matrices = matrices[..., None] * batch[-1] + xp.arange(batch[-1], dtype=xp.uint32)[:, None, None]
    return (matrices * m + xp.arange(m, dtype=xp.uint32)[:, None]) * n + xp.arange(n, dtype=xp.uint32)


def into_blocks(a: Array, m: int, n: int, is_bottom: bool = False, is_right: bool = False) -> Array:
    """Stacks each matrix's (m, n) blocks on a new axis, row by row. At an edge they are its last rows or columns."""
    *batch, rows, columns = a.shape
    top, down = (rows - m, 1) if is_bottom else (0, _pieces(rows, m))
    left, across = (columns - n, 1) if is_right else (0, _pieces(columns, n))
    grid = a[..., top : top + down * m, left : left + across * n].reshape((*batch, down, m, across, n))
    return grid.swapaxes(-3, -2).reshape((*batch, down * across, m, n))


def from_blocks(xp: Any, rows: int, columns: int, *parts: Array) -> Array:
    """Matrices from their whole blocks, and then any at the right edge, at the bottom and in the corner."""

    def merged(blocks: Array, down: int, across: int) -> Array:
        *batch, _, m, n = blocks.shape
        return blocks.reshape((*batch, down, across, m, n)).swapaxes(-3, -2).reshape((*batch, down * m, across * n))

    def counts(length: int, size: int) -> list[int]:
        return [_pieces(length, size)] + [1] * (_pieces(length, size) * size < length)

    def joined(arrays: list[Array], axis: int) -> Array:
        return xp.concat(arrays, axis=axis) if len(arrays) > 1 else arrays[0]

    (m, n), remaining = parts[0].shape[-2:], iter(parts)
    bands = [[merged(next(remaining), down, across) for across in counts(columns, n)] for down in counts(rows, m)]
    return joined([joined(band, -1) for band in bands], -2)


def _regularity(xp: Any, u: Array) -> Array:
    """Returns NaN for each triangle that is not finite or has a zero on its diagonal, and 1 for any other."""
    return 1 + xp.sum(u * 0 / diagonal(xp, u), axis=(-2, -1), keepdims=True)


def _pieces(length: int, size: int) -> int:
    return length // size if size else 1

# optgen replaces this file only while it is unedited: 0a6c2b71011808a3
