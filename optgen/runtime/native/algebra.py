"""The few whole-array operations that matrix products need, in NumPy, CuPy and torch."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from optgen.dtypes import numpy_dtype
from optgen.errors import BackendError
from optgen.ir.ops import IDENTITIES, OPS, REDUCTIONS
from optgen.runtime.libraries.base import Array, Library


class Terms(NamedTuple):
    """Makes a product `beta * addend + alpha * product`."""

    alpha: float = 1
    beta: float = 0
    addend: Array = None


_NO_TERMS = Terms()


def _widened(dtype: str) -> str:
    return "float32" if dtype == "bfloat16" else dtype


class Algebra:
    """NumPy and CuPy. They have no bfloat16 products, so those are float32 ones of rounded factors."""

    def __init__(self, module: Any, like: Array) -> None:
        self.xp, self._like = module, like

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with np.errstate(all="ignore"), contextlib.nullcontext() if self.xp is np else self._like.device:
            yield

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(numpy_dtype(dtype), copy=False)

    def adopt(self, array: Array) -> Array:
        """As this library computes with it."""
        return self.cast(array, "float32") if array.dtype.name == "bfloat16" else array

    def broadcast(self, value: Array, shape: tuple[int, ...]) -> Array:
        array = self._array(value)
        return array if array.shape == shape else self.xp.broadcast_to(array, shape)

    def apply(self, op: str, arguments: Sequence[Array]) -> Array:
        return self.cast(arguments[0], "float32") if op == "number" else OPS[op].evaluate(*arguments)

    def reduce(self, op: str, value: Array, shape: tuple[int, ...]) -> Array:
        axes = tuple(axis for axis, length in enumerate(shape) if value.shape[axis] != length)
        wide = self.cast(value, "float64")
        wide = wide * wide if op == "sum_squares" else wide
        if 0 in value.shape:
            return self.broadcast(IDENTITIES[REDUCTIONS[op]], shape)
        return getattr(self.xp, op.removesuffix("_squares"))(wide, axis=axes, keepdims=True) if axes else wide

    def matmul(self, a: Array, b: Array, dtype: str, result: str, terms: Terms = _NO_TERMS) -> Array:
        """Of factors rounded to `dtype`. The result is at least as precise as the dtype `result`."""
        product = self._product(self.cast(a, dtype), self.cast(b, dtype), dtype)
        if terms.addend is None:
            return product
        product = self.cast(product, "float64") if result == "float64" else product
        if terms.alpha != 1:
            product *= terms.alpha
        product += terms.addend if terms.beta == 1 else terms.beta * self.cast(terms.addend, _widened(result))
        return product

    def _product(self, a: Array, b: Array, dtype: str) -> Array:
        return self.cast(a, _widened(dtype)) @ self.cast(b, _widened(dtype))

    def _array(self, value: Array) -> Array:
        return self.xp.full((), value) if isinstance(value, bool | float) else value


class TorchAlgebra(Algebra):
    _RENAMED = {"pow": "pow", "eq": "eq", "select": "where"}  # noqa: RUF012  # the rest have NumPy's names

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with self.xp.no_grad(), self.xp.autocast(self._like.device.type, enabled=False):
            yield

    def cast(self, array: Array, dtype: str) -> Array:
        return array.to(getattr(self.xp, dtype))

    def adopt(self, array: Array) -> Array:
        return array

    def apply(self, op: str, arguments: Sequence[Array]) -> Array:
        if op == "number":
            return super().apply(op, arguments)
        result = getattr(self.xp, self._RENAMED.get(op) or OPS[op].evaluate.__name__)(*map(self._array, arguments))
        return self.xp.where(arguments[0].isnan(), arguments[0], result) if op == "sign" else result

    def matmul(self, a: Array, b: Array, dtype: str, result: str, terms: Terms = _NO_TERMS) -> Array:
        if result != dtype:
            return super().matmul(a, b, dtype, result, terms)
        a, b = self.cast(a, dtype), self.cast(b, dtype)
        if terms.addend is None:
            return a @ b
        shape = (*a.shape[:-1], b.shape[-1])
        stacks = (x.flatten(end_dim=-3) for x in (self.cast(terms.addend, dtype).expand(shape), a, b))
        return self.xp.baddbmm(*stacks, alpha=terms.alpha, beta=terms.beta).reshape(shape)

    def _product(self, a: Array, b: Array, dtype: str) -> Array:
        if dtype != "bfloat16" or not a.is_cuda:
            return super()._product(a, b, dtype)
        # Only on a GPU can torch multiply bfloat16 matrices into a float32 one.
        product = self.xp.bmm(a.flatten(end_dim=-3), b.flatten(end_dim=-3), out_dtype=self.xp.float32)
        return product.reshape((*a.shape[:-1], b.shape[-1]))

    def _array(self, value: Array) -> Array:
        if not isinstance(value, bool | float):
            return value
        return self.xp.full(
            (), value, dtype=self.xp.float64 if type(value) is float else None, device=self._like.device
        )


def algebra_for(library: Library, like: Array) -> Algebra:
    if library.name == "PyCUDA":
        raise BackendError("PyCUDA has no matrix products: give this rule CuPy or torch arrays")
    kind = TorchAlgebra if library.name == "torch" else Algebra
    return kind(importlib.import_module(library.name.lower()), like)
