"""What each of the host library's calls does, in NumPy and CuPy."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from optgen.dtypes import numpy_dtype
from optgen.emit.support import linalg
from optgen.errors import BackendError
from optgen.ir.ops import IDENTITIES, OPS, REDUCTIONS
from optgen.plan.geometry import ceil_div
from optgen.plan.tensors import HOST
from optgen.runtime.libraries.base import Array, Library

_BAND_ALIGNMENT = 64  # rows
# The array API's names, where they are not those of the NumPy functions that define the operations.
_RENAMED = {"abs": "abs", "pow": "pow", "atan2": "atan2", "select": "where"}


class Algebra:
    """Matrix work in NumPy or CuPy. They lack bfloat16 arithmetic, so such values are rounded and held in float32."""

    def __init__(self, namespace: Any, like: Array) -> None:
        self.xp, self._like, self._is_on_host = namespace, like, str(like.device) == HOST
        self._failure: type[Exception] = np.linalg.LinAlgError
        self._placement: dict[str, Any] = {}  # of a new array; `context` sees to that for CuPy

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with np.errstate(all="ignore"), contextlib.nullcontext() if self.xp is np else self._like.device:
            yield

    def cast(self, dtype: str, value: Array | float) -> Array:
        array = self.xp.asarray(value).astype(numpy_dtype(dtype), copy=False)
        return array.astype(np.float32) if dtype == "bfloat16" else array

    def stacked(self, dtype: str, arrays: Sequence[Array], shape: tuple[int, ...]) -> Array:
        """Stacks the arrays into this shape, without a copy if there is just one."""
        if len(arrays) == 1:
            return arrays[0].reshape(shape)
        return self.xp.stack(arrays).reshape(shape) if arrays else self.eye(dtype, shape, 0.0)

    def eye(self, dtype: str, shape: tuple[int, ...], value: float) -> Array:
        matrix = self.xp.eye(*shape[-2:], dtype=self.cast(dtype, value).dtype, **self._placement)
        return self.xp.broadcast_to(matrix * value, shape)

    def plus_diagonal(self, dtype: str, matrices: Array, scale: Array | float) -> Array:
        *batch, rows, columns = matrices.shape
        flat = (matrices * 1).reshape((*batch, 1, rows * columns))  # a copy, in every library
        diagonal = flat[..., : min(rows, columns) * (columns + 1) : columns + 1]
        diagonal[...] = self.cast(dtype, self.cast("float64", diagonal) + scale)
        return flat.reshape(matrices.shape)

    def decompose(self, op: str, rank: int, parts: Collection[int], matrices: Array) -> list[Array]:
        """Runs a decomposition, of whose results only these `parts` are read.

        What does not converge is tried again in float64, and then gives NaN.
        """
        function = functools.partial(getattr(linalg, op), self.xp, **({"rank": rank} if op == "svd" else {}))
        short, long = sorted(matrices.shape[-2:])
        if (
            op == "svd"
            and 0 not in matrices.shape
            and 2 * short <= long
            and (0 if matrices.shape[-2] == long else 2) not in parts
        ):
            function = functools.partial(linalg.decomposed, self.xp, functools.partial(self._short_side, rank))
        with contextlib.suppress(self._failure):
            return list(function(matrices))
        try:
            return [self.xp.astype(part, matrices.dtype) for part in function(self.cast("float64", matrices))]
        except self._failure:
            return list(function(matrices * math.nan))

    def solve(self, is_transposed: bool, triangles: Array, right: Array) -> Array:
        return linalg.solved(self.xp, functools.partial(self._substitute, is_transposed), triangles, right)

    def elementwise(self, op: str) -> Callable[..., Array]:
        function: Callable[..., Array] = getattr(self.xp, _RENAMED.get(op) or OPS[op].evaluate.__name__)
        return function

    def reduce(self, op: str, shape: tuple[int, ...], value: Array) -> Array:
        if 0 in value.shape:
            return self.xp.broadcast_to(self.cast("float64", IDENTITIES[REDUCTIONS[op]]), shape)
        axes = tuple(axis for axis, length in enumerate(shape) if value.shape[axis] != length)
        wide = self.cast("float64", value)
        wide = wide * wide if op == "sum_squares" else wide
        return getattr(self.xp, op.removesuffix("_squares"))(wide, axis=axes, keepdims=True) if axes else wide

    def product(self, dtype: str, target: Array, left: Array, right: Array, *terms: Any) -> Array:
        """Computes `left @ right`, rounded once to `dtype`. The terms make it `beta * addend + alpha * left @ right`.

        `target` is None, or an array that the result may be written to.
        """
        wide = "float64" if dtype == "float64" else "float32"
        result = self._wide_product(left, right, target if dtype == wide else None)
        if terms:
            addend, alpha, beta = terms
            result = self.cast(wide, result)
            result *= alpha
            result += beta * self.cast(wide, addend)
        return self.cast(dtype, result)

    def symmetric_product(self, dtype: str, target: Array, left: Array, right: Array, *terms: Any) -> Array:
        """Computes a symmetric `product`. A large one goes in bands from the diagonal down, and is mirrored."""
        length = left.shape[-2]
        if (count := self._band_count(left, right)) < 2:
            return self.product(dtype, target, left, right, *terms)
        if target is None:
            target = self.xp.empty((*left.shape[:-1], length), dtype=self.cast(dtype, 0.0).dtype, **self._placement)
        width = ceil_div(length, count * _BAND_ALIGNMENT) * _BAND_ALIGNMENT
        for start in range(0, length, width):
            columns, end = slice(start, start + width), start + width
            band, scaled = target[..., start:, columns], (terms[0][..., start:, columns], *terms[1:]) if terms else ()
            # A CPU mirrors a dense band several times faster than one whose rows lie a power of two apart.
            place = None if self._is_on_host else band
            if (result := self.product(dtype, place, left[..., start:, :], right[..., columns], *scaled)) is not band:
                band[...] = result
            target[..., columns, end:] = result[..., width:, :].mT
        return target

    def _short_side(self, rank: int, matrices: Array, scale: Array) -> list[Array]:
        """Computes an oblong matrix's `svd` without the costly vectors of its long side. The short side's stand in."""
        is_tall = matrices.shape[-2] > matrices.shape[-1]
        _, values, rows = self.xp.linalg.svd(self._triangle(matrices if is_tall else matrices.mT), full_matrices=False)
        vectors = rows.mT[..., :rank]
        signs = linalg.column_signs(self.xp, matrices @ vectors if is_tall else vectors)
        vectors = self.xp.where(signs < 0, -vectors, vectors)
        return [vectors, values[..., None, :rank] * scale, vectors]

    def _triangle(self, matrices: Array) -> Array:
        """Returns the triangle of a `qr`, without computing its other factor."""
        return np.linalg.qr(matrices, mode="r")  # NumPy hands CuPy's arrays on to it.

    def _band_count(self, left: Array, right: Array) -> int:
        """Chooses the number of bands.

        More save arithmetic, but each must fill the processors and outweigh its copy.
        """
        *_, length, inner = left.shape
        is_narrow = left.dtype.itemsize < 4
        if not self._is_on_host:
            return 0 if is_narrow or inner < 512 else min(length // 768, 4)
        if is_narrow:
            return min(length // 128, 4) if inner >= 512 else 0
        return min(length // 64, 8) if min(length, inner) >= 256 else 0

    def _substitute(self, is_transposed: bool, triangles: Array, right: Array) -> Array:
        return linalg.eliminated(self.xp, triangles, right, is_transposed)

    def _wide_product(self, left: Array, right: Array, target: Array) -> Array:
        """Multiplies in float32 or wider."""
        if left.dtype.itemsize < 4 or right.dtype.itemsize < 4:
            left, right = self.cast("float32", left), self.cast("float32", right)
        return self.xp.matmul(left, right, out=target if target is not None and target.dtype == left.dtype else None)


def algebra_for(library: Library, like: Array) -> Algebra:
    if library.name == "PyCUDA":
        raise BackendError("PyCUDA has no matrix products: give this rule CuPy or torch arrays")
    if library.name == "torch":
        from optgen.runtime.native.torch_algebra import TorchAlgebra

        return TorchAlgebra(like)
    return Algebra(np if library.name == "NumPy" else importlib.import_module("array_api_compat.cupy"), like)
