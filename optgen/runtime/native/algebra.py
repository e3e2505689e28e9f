"""What each of the host library's calls does, in NumPy, CuPy and torch."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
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
_LEAST_SINGLE_WORK = 128**3  # multiplications, from which a CPU is faster with one matrix at a time
# The array API's names, where they are not those of the NumPy functions that define the operations.
_RENAMED = {"abs": "abs", "pow": "pow", "atan2": "atan2", "select": "where"}


class Algebra:
    """NumPy and CuPy. They have no bfloat16 arithmetic, so such values are rounded and then held in float32."""

    def __init__(self, namespace: Any, like: Array) -> None:
        self.xp, self._like = namespace, like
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
        """In this shape, without a copy if there is just one."""
        if len(arrays) == 1:
            return arrays[0].reshape(shape)
        return self.xp.stack(arrays).reshape(shape) if arrays else self.eye(dtype, shape, 0.0)

    def eye(self, dtype: str, shape: tuple[int, ...], value: float) -> Array:
        matrix = self.xp.eye(*shape[-2:], dtype=self.cast(dtype, value).dtype, **self._placement)
        return self.xp.broadcast_to(matrix * value, shape)

    def decompose(self, op: str, rank: int, matrices: Array) -> list[Array]:
        """An iteration that does not converge is tried again in float64, and then gives NaN."""
        function = functools.partial(getattr(linalg, op), self.xp, **({"rank": rank} if op == "svd" else {}))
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
        """`left @ right`, rounded once to `dtype`. The terms make it `beta * addend + alpha * left @ right`.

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
        """As `product`. A large one is computed in bands of rows from the diagonal on, and the rest is copied."""
        length = left.shape[-2]
        if (count := self._band_count(left, right)) < 2:
            return self.product(dtype, target, left, right, *terms)
        if target is None:
            target = self.xp.empty((*left.shape[:-1], length), dtype=self.cast(dtype, 0.0).dtype, **self._placement)
        height = ceil_div(length, count * _BAND_ALIGNMENT) * _BAND_ALIGNMENT
        for start in range(0, length, height):
            rows, end = slice(start, start + height), start + height
            band, scaled = target[..., rows, start:], (terms[0][..., rows, start:], *terms[1:]) if terms else ()
            if (result := self.product(dtype, band, left[..., rows, :], right[..., start:], *scaled)) is not band:
                band[...] = result
            target[..., end:, rows] = target[..., rows, end:].mT
        return target

    def _band_count(self, left: Array, right: Array) -> int:
        """More bands save more arithmetic, but each must keep the processors busy, and outweigh its copy."""
        *_, length, inner = left.shape
        is_narrow = left.dtype.itemsize < 4
        if str(self._like.device) != HOST:
            return 0 if is_narrow or inner < 512 else min(length // 768, 4)
        if is_narrow:
            return min(length // 128, 4) if inner >= 1024 else 0
        return min(length // 64, 8) if min(length, inner) >= 256 else 0

    def _substitute(self, is_transposed: bool, triangles: Array, right: Array) -> Array:
        return linalg.eliminated(self.xp, triangles, right, is_transposed)

    def _wide_product(self, left: Array, right: Array, target: Array) -> Array:
        """In float32 or wider."""
        if left.dtype.itemsize < 4 or right.dtype.itemsize < 4:
            left, right = self.cast("float32", left), self.cast("float32", right)
        return self.xp.matmul(left, right, out=target if target is not None and target.dtype == left.dtype else None)


class TorchAlgebra(Algebra):
    def __init__(self, namespace: Any, like: Array) -> None:
        super().__init__(namespace, like)
        self._failure, self._placement = namespace.linalg.LinAlgError, {"device": like.device}
        # On AMD's processors torch's BLAS, which is MKL, leaves AVX-512 unused. oneDNN, which torch also has, does not.
        cpu = namespace.cpu.get_capabilities()
        is_amd = cpu.get("sse4a") and cpu.get("avx512_f")
        self._has_slow_blas = bool(like.is_cpu and is_amd and namespace.backends.mkldnn.is_available())

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with self.xp.no_grad(), self.xp.autocast(self._like.device.type, enabled=False):
            yield

    def cast(self, dtype: str, value: Array | float) -> Array:
        kind = getattr(self.xp, dtype)
        return self._like.new_full((), value, dtype=kind) if isinstance(value, float) else value.to(kind)

    def product(self, dtype: str, target: Array, left: Array, right: Array, *terms: Any) -> Array:
        if left.dtype is not getattr(self.xp, dtype) or not all(isinstance(scale, float) for scale in terms[1:]):
            return super().product(dtype, target, left, right, *terms)
        if left.ndim > 3:
            flat = (x.flatten(end_dim=-3) if hasattr(x, "ndim") else x for x in (target, left, right, *terms))
            result = self.product(dtype, *flat)
            return result.view((*left.shape[:-1], right.shape[-1])) if target is None else target
        if left.is_cpu and len(left) and left.shape[1] * left.shape[2] * right.shape[2] >= _LEAST_SINGLE_WORK:
            return self._one_at_a_time(target, left, right, *terms)
        if not terms:
            return self.xp.bmm(left, right, out=target)
        addend, alpha, beta = terms
        return self.xp.baddbmm(addend, left, right, alpha=alpha, beta=beta, out=target)

    def _band_count(self, left: Array, right: Array) -> int:
        if not self._uses_onednn(left):
            return super()._band_count(left, right)
        # oneDNN takes only dense arrays, so bands of columns would be copied.
        is_dense = left.is_contiguous() and right.mT.is_contiguous()
        return min(left.shape[-2] // 128, 8) if is_dense and left.shape[-1] >= 512 else 0

    def _uses_onednn(self, left: Array) -> bool:
        return self._has_slow_blas and left.dtype is self.xp.float32 and self.xp.backends.mkldnn.enabled

    def _one_at_a_time(self, target: Array, left: Array, right: Array, *terms: Any) -> Array:
        if target is None and len(left) == 1:
            return self._single(None, left[0], right[0], *(terms and (terms[0][0], *terms[1:])))[None]
        target = left.new_empty((*left.shape[:-1], right.shape[-1])) if target is None else target
        for index, each in enumerate(target):
            self._single(each, left[index], right[index], *(terms and (terms[0][index], *terms[1:])))
        return target

    def _single(self, target: Array, left: Array, right: Array, *terms: Any) -> Array:
        torch = self.xp
        addend, alpha, beta = terms or (None, 1, 0)
        if not self._uses_onednn(left):
            if addend is None:
                return torch.mm(left, right, out=target)
            return torch.addmm(addend, left, right, alpha=alpha, beta=beta, out=target)
        if not (right.is_contiguous() or right.mT.is_contiguous()):  # oneDNN has only a plain loop for other layouts.
            right = right.mT.contiguous().mT if right.stride(0) == 1 else right.contiguous()
        result = torch.ops.mkldnn._linear_pointwise(left, right.mT, None, "none", [], "")  # as torch.compile calls it
        if addend is None:
            return result if target is None else target.copy_(result)
        result = result if alpha == 1 else result.mul_(alpha)
        return torch.add(result, addend, alpha=beta, out=result if target is None else target)

    def _substitute(self, is_transposed: bool, triangles: Array, right: Array) -> Array:
        return self.xp.linalg.solve_triangular(
            triangles.mT if is_transposed else triangles, right, upper=not is_transposed
        )

    def _wide_product(self, left: Array, right: Array, target: Array) -> Array:
        if left.dtype is not self.xp.bfloat16 or not left.is_cuda:
            return super()._wide_product(left, right, target)
        # Only on a GPU can torch multiply bfloat16 matrices into a float32 one.
        product = self.xp.bmm(left.flatten(end_dim=-3), right.flatten(end_dim=-3), out_dtype=self.xp.float32)
        return product.view((*left.shape[:-1], right.shape[-1]))


def algebra_for(library: Library, like: Array) -> Algebra:
    if library.name == "PyCUDA":
        raise BackendError("PyCUDA has no matrix products: give this rule CuPy or torch arrays")
    if library.name == "torch":
        return TorchAlgebra(importlib.import_module("array_api_compat.torch"), like)
    return Algebra(np if library.name == "NumPy" else importlib.import_module("array_api_compat.cupy"), like)
