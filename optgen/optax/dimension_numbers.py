"""optax's `muon_weight_dimension_numbers`, which say of each leaf which axes are its inputs and which its outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from optax.contrib import MuonDimensionNumbers

from optgen.errors import SettingError
from optgen.optax.leaves import flatten
from optgen.optax.rule import Mask
from optgen.optax.shards import refuse_moved_shards
from optgen.optax.transformation import Transformation, bundle

ARGUMENT = "muon_weight_dimension_numbers"


class _Matrices(NamedTuple):
    """How one leaf becomes a stack of (inputs, outputs) matrices."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    stacked: tuple[int, ...]

    @property
    def moves(self) -> bool:
        return self.stacked != self.shape or list(self.order) != sorted(self.order)

    def of(self, x: Any) -> Any:
        if isinstance(x, jax.ShapeDtypeStruct):
            return jax.eval_shape(self.of, x)
        # A gradient of another shape is left for the rule to refuse by name.
        return jnp.transpose(x, self.order).reshape(self.stacked) if getattr(x, "shape", None) == self.shape else x

    def undone(self, x: Any) -> Any:
        return x.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order).tolist())


def with_dimension_numbers(
    make: Callable[[Sequence[Mask]], Transformation], masks: Sequence[Mask], numbers: Any
) -> Transformation:
    """`make` gives the rule with these masks. It sees each leaf that has numbers as a stack, and keeps its state so."""

    def prepared(params: Any) -> tuple[Transformation, Callable[..., Any]]:
        names, leaves, structure = flatten(params)
        pairs = zip(names, leaves, _for_each_leaf(numbers, params), strict=True)
        views = [None if axes is None else _matrices(name, leaf.shape, axes) for name, leaf, axes in pairs]

        def moved(tree: Any, method: Callable[[_Matrices, Any], Any] = _Matrices.of) -> Any:
            return jax.tree.map(
                lambda index, x: x if (view := views[index]) is None else method(view, x),
                structure.unflatten(range(len(views))),
                tree,
            )

        # A mask that is a function must see the shapes that the user knows.
        settled = [mask._replace(tree=structure.unflatten(mask.leaves(params))) for mask in masks]
        chosen = Mask(ARGUMENT, structure.unflatten([view is not None for view in views]), {"use_muon": False})
        inner = make([*settled, chosen])
        refuse_moved_shards(inner.partition_specs, params, lambda i, _: (view := views[i]) is not None and view.moves)
        return inner, moved

    def init(params: Any) -> Any:
        inner, moved = prepared(params)
        return inner.init(moved(params))

    def stepping(method: str) -> Callable[..., tuple[Any, Any]]:
        def call(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
            inner, moved = prepared(grads if params is None else params)
            result, state = getattr(inner, method)(
                moved(grads), state, None if params is None else moved(params), **extra
            )
            return moved(result, _Matrices.undone), state

        return call

    def eval_params(state: Any, params: Any) -> Any:
        inner, moved = prepared(params)
        return moved(inner.eval_params(state, moved(params)), _Matrices.undone)

    def convert_state(state: Any, params: Any) -> Any:
        inner, moved = prepared(params)
        return inner.convert_state(state, moved(params))

    def laid_out(tree: Any, params: Any) -> Any:
        return prepared(params)[1](tree)

    return bundle(init, stepping("update"), stepping("step"), eval_params, convert_state, laid_out=laid_out)


def _for_each_leaf(numbers: Any, params: Any) -> list[Any]:
    """From a prefix of the params' structure, or a function that gives one."""
    found: list[Any] = []
    try:
        jax.tree.map(
            lambda axes, subtree: found.extend([axes] * len(jax.tree.leaves(subtree))),
            numbers(params) if callable(numbers) else numbers,
            params,
            is_leaf=lambda node: node is None or isinstance(node, MuonDimensionNumbers),
        )
    except ValueError as error:
        raise SettingError(f"`{ARGUMENT}` must have the params' structure: {error}") from None
    return found


def _matrices(name: str, shape: tuple[int, ...], numbers: Any) -> _Matrices:
    if not isinstance(numbers, MuonDimensionNumbers):
        raise SettingError(f"`{ARGUMENT}` must hold MuonDimensionNumbers or None, but has {numbers!r} for {name!r}")
    given = [np.atleast_1d(axes).tolist() for axes in numbers]
    inputs, outputs = ([axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape)] for axes in given)
    if len(shape) < 2 or len({*inputs, *outputs}) != sum(map(len, given)):
        raise SettingError(f"`{ARGUMENT}` must name different axes of {name!r}, of shape {shape}, but has {numbers}")
    batch = [axis for axis in range(len(shape)) if axis not in (*inputs, *outputs)]
    matrix = (math.prod(shape[axis] for axis in axes) for axes in (inputs, outputs))
    return _Matrices(shape, (*batch, *inputs, *outputs), (*(shape[axis] for axis in batch), *matrix))
