"""What a rule's functions are given, and the helpers that NumPy and JAX share. `xp` is `numpy` or `jax.numpy`."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

Array = Any
Arrays = dict[str, Array]
Shape = tuple[int, ...]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Tensor:
    variant: Any
    index: int  # its place in the model, which keys its noise
    shape: Shape
    view: Shape  # the shape that the rule sees
    param: Array
    grad: Array
    state: Arrays
    hypers: dict[str, Any]
    inputs: Arrays
    mesh_axes: tuple[tuple[str, ...], ...] = ()  # for a shard: the mesh axes that split each of its axes

    @property
    def arrays(self) -> Arrays:
        return {"param": self.param, **self.state}


class Model(NamedTuple):
    hypers: dict[str, Any]
    state: Arrays
    totals: list[Array]


@dataclass(frozen=True, eq=False)
class Variant:
    """The rule, for one kind of tensor."""

    update: Function
    shares: list[Function | None]  # the tensor's part of each of the model's totals

    def reached(self, tensor: Tensor) -> Tensor:
        """Returns the part of the tensor that the rule runs on, with a dense gradient of that size."""
        return tensor


@dataclass(frozen=True, eq=False)
class Rule:
    variants: list[Variant]
    decide: Function = lambda model: (True, {}, {})
    gathers: Sequence[tuple[Function, float]] = ()  # for each of the model's totals: how shares combine, and from what
    tensor_reports: tuple[str, ...] = ()  # `update` stores each as it does a state, under "report NAME"

    def with_reports(self, xp: Any, tensors: list[Tensor]) -> list[Tensor]:
        """Gives each tensor a place for its reports, which stay NaN if the step is skipped."""
        names = [f"report {name}" for name in self.tensor_reports]
        return [replace(t, state=t.state | {name: xp.full((), np.nan, float) for name in names}) for t in tensors]

    def take_reports(self, states: list[Arrays]) -> dict[str, list[Array]]:
        return {name: [state.pop(f"report {name}") for state in states] for name in self.tensor_reports}

    def gather(self, tensors: list[Tensor], hypers: dict[str, Any], state: Arrays) -> Model:
        model = Model(hypers, state, [])
        for site, (combine, identity) in enumerate(self.gathers):
            shares = [share(tensor, model) for tensor in tensors if (share := tensor.variant.shares[site])]
            model.totals.append(functools.reduce(combine, shares, np.float64(identity)))
        return model


def stored(xp: Any, values: Arrays, arrays: Arrays) -> Arrays:
    """Copies each value into the shape and dtype of the array that it replaces."""
    return {
        name: (xp.reshape if xp.ndim(x) else xp.broadcast_to)(x, arrays[name].shape).astype(arrays[name].dtype)
        for name, x in values.items()
    }


def axis_length(shape: Shape, axis: int) -> int:
    return shape[axis] if -len(shape) <= axis < len(shape) else 1


def named(name: str | None, patterns: list[str]) -> np.bool_:
    if name is None:
        raise ValueError(f"the name patterns {patterns} need tensors with names: give a dict of parameters")
    return np.bool_(any(re.search(each, name) for each in patterns))


def positions(xp: Any, tensor: Tensor, half: int, shape: Shape, ids: Array = None, shard: Array = ()) -> Array:
    """Returns the low or high 32 bits of each element's row-major index in a whole tensor of this shape.

    The arrays may hold only the rows `ids`, or only the shard with this number along each axis.
    """
    numel: Any = math.prod(shape)  # It is symbolic in an export for any shape.
    is_long = not isinstance(numel, int) or numel >= 2**32
    index = xp.zeros(tensor.param.shape, xp.int64 if is_long else xp.uint32)  # IREE cannot make a length unsigned.
    if half and not is_long:
        return index
    along = [xp.arange(length, dtype=index.dtype) for length in index.shape]
    if ids is not None:
        along[0] = ids.astype(index.dtype)
    for axis, number in enumerate(shard):
        along[axis] += xp.asarray(number, index.dtype) * tensor.shape[axis]
    for axis, length in enumerate(shape):
        index = index * length + xp.expand_dims(along[axis], tuple(range(1, index.ndim - axis)))
    return xp.uint32(index >> 32 if half else index)


def block_max(x: Array, block: int) -> Array:
    return x.reshape(x.size // block, block).max(axis=1).repeat(block).reshape(x.shape)

# optgen replaces this file only while it is unedited: fa64769b87b0b32a
