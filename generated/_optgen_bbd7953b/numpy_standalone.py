"""What `reference.py` needs of NumPy."""

import functools
from typing import Any

import numpy as np

from .core import Array, Arrays, Function, Tensor
from .standalone import Library


def full(like: Any, fill: Array, dtype: str) -> Array:
    return np.full(like if isinstance(like, tuple) else like.shape, fill, dtype)


def flatten(params: Any) -> tuple[list[Any], list[Array], Function]:
    if isinstance(params, dict):
        keys = list(params)
        return list(map(str, keys)), list(map(np.asarray, params.values())), lambda x: dict(zip(keys, x, strict=True))
    return [None] * len(params), list(map(np.asarray, params)), list


def leaves_like(params: Any, tree: Any) -> list[Any]:
    if len(tree) != len(params) or (isinstance(params, dict) and set(tree) != set(params)):
        raise ValueError("the gradients, the state and the inputs must have the structure of the params")
    return [tree[key] for key in params] if isinstance(params, dict) else list(tree)


def run(rule: Any, tensors: list[Tensor], hypers: dict[str, Any], state: Arrays) -> tuple[Any, ...]:
    applied, reports = rule.run(tensors, hypers, state)
    return [tensor.arrays for tensor in tensors], state, applied, reports


NUMPY = Library(np.asarray, functools.partial(np.array, order="C"), full, flatten, leaves_like, run)

# optgen replaces this file only while it is unedited: 267422b81c665c36
