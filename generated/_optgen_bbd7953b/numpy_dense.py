"""A step in NumPy, which updates the arrays in place."""

from typing import Any

import numpy as np

from .core import Array, Arrays, Model, Rule, Tensor, Variant, stored
from .linalg import eliminated, solved

f32, f64, u32 = np.float32, np.float64, np.uint32


def sum_of(x: Array, axis: Any = None) -> Array:
    return np.sum(x, axis, f64, keepdims=axis is not None)


def sum_squares_of(x: Array, axis: Any = None) -> Array:
    return sum_of(np.square(f64(x)), axis)


def amax_of(x: Array, axis: Any = None) -> Array:
    return f64(np.max(x, axis, keepdims=axis is not None, initial=-np.inf))


def amin_of(x: Array, axis: Any = None) -> Array:
    return f64(np.min(x, axis, keepdims=axis is not None, initial=np.inf))


def rounded(x: Array, dtype: str) -> Array:
    return x.astype(dtype)


def product(a: Array, b: Array, dtype: str) -> Array:
    wide: Any = f64 if np.dtype(dtype) == np.float64 else f32
    return wide(rounded(a, dtype)) @ wide(rounded(b, dtype))


def solve_triangular(u: Array, b: Array, transposed: bool = False) -> Array:
    return solved(np, lambda u, b: eliminated(np, u, b, transposed), u, b)


def commit(arrays: Arrays, values: Arrays) -> None:
    for name, value in stored(np, values, arrays).items():
        arrays[name][...] = value


class Dense(Variant):
    def apply(self, tensor: Tensor, part: Tensor, model: Model) -> None:
        commit(tensor.arrays, self.update(part, model))


class NumPyRule(Rule):
    @np.errstate(all="ignore")
    def run(self, tensors: list[Tensor], hypers: dict[str, Any], state: Arrays) -> tuple[bool, Arrays]:
        """Takes a step in place, with the model's hypers and state. Returns whether it applied, and its reports."""
        tensors = self.with_reports(np, tensors)
        parts = [tensor.variant.reached(tensor) for tensor in tensors]
        model = self.gather(parts, hypers, state)
        applied, reports, new_state = self.decide(model)
        if applied:
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.variant.apply(tensor, part, model)
            commit(state, new_state)
        return bool(applied), reports | self.take_reports([tensor.state for tensor in tensors])

# optgen replaces this file only while it is unedited: 8cfd91d33f1f2796
