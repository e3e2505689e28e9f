"""What each of the host library's calls does, in NumPy, CuPy and torch."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from optgen.dtypes import numpy_dtype
from optgen.errors import BackendError
from optgen.ir.ops import IDENTITIES, OPS, REDUCTIONS
from optgen.runtime.libraries.base import Array, Library

Scale = Any  # a float where the host knows it, and else an array
# The array API's names, where they are not those of the NumPy functions that define the operations.
_RENAMED = {"abs": "abs", "pow": "pow", "atan2": "atan2", "select": "where"}


class Algebra:
    """NumPy and CuPy. They have no bfloat16 arithmetic, so such values are rounded and then held in float32."""

    def __init__(self, namespace: Any, like: Array) -> None:
        self.xp, self._like = namespace, like

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with np.errstate(all="ignore"), contextlib.nullcontext() if self.xp is np else self._like.device:
            yield

    def cast(self, dtype: str, value: Array | float) -> Array:
        array = self.xp.asarray(value).astype(numpy_dtype(dtype), copy=False)
        return array.astype(np.float32) if dtype == "bfloat16" else array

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

    def product(
        self, dtype: str, left: Array, right: Array, addend: Array = None, alpha: Scale = 1.0, beta: Scale = 0.0
    ) -> Array:
        """`beta * addend + alpha * left @ right`, rounded once to `dtype`."""
        result = self._wide_product(left, right)
        if addend is not None:
            wide = "float64" if dtype == "float64" else "float32"
            result = self.cast(wide, result)
            result *= alpha
            result += beta * self.cast(wide, addend)
        return self.cast(dtype, result)

    def _wide_product(self, left: Array, right: Array) -> Array:
        """In float32 or wider."""
        if left.dtype.itemsize < 4 or right.dtype.itemsize < 4:
            return self.cast("float32", left) @ self.cast("float32", right)
        return left @ right


class TorchAlgebra(Algebra):
    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with self.xp.no_grad(), self.xp.autocast(self._like.device.type, enabled=False):
            yield

    def cast(self, dtype: str, value: Array | float) -> Array:
        kind = getattr(self.xp, dtype)
        return self._like.new_full((), value, dtype=kind) if isinstance(value, float) else value.to(kind)

    def product(
        self, dtype: str, left: Array, right: Array, addend: Array = None, alpha: Scale = 1.0, beta: Scale = 0.0
    ) -> Array:
        if left.dtype is not getattr(self.xp, dtype) or not (isinstance(alpha, float) and isinstance(beta, float)):
            return super().product(dtype, left, right, addend, alpha, beta)
        if addend is None:
            return left @ right
        if left.ndim == 3:
            return addend.baddbmm(left, right, alpha=alpha, beta=beta)
        stacks = (x.flatten(end_dim=-3) for x in (left, right, addend))
        return self.product(dtype, *stacks, alpha, beta).view(addend.shape)

    def _wide_product(self, left: Array, right: Array) -> Array:
        if left.dtype is not self.xp.bfloat16 or not left.is_cuda:
            return super()._wide_product(left, right)
        # Only on a GPU can torch multiply bfloat16 matrices into a float32 one.
        product = self.xp.bmm(left.flatten(end_dim=-3), right.flatten(end_dim=-3), out_dtype=self.xp.float32)
        return product.view((*left.shape[:-1], right.shape[-1]))


def algebra_for(library: Library, like: Array) -> Algebra:
    if library.name == "PyCUDA":
        raise BackendError("PyCUDA has no matrix products: give this rule CuPy or torch arrays")
    if library.name == "torch":
        return TorchAlgebra(importlib.import_module("array_api_compat.torch"), like)
    return Algebra(importlib.import_module(library.name.lower()), like)
