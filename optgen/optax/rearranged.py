"""Shows a rule its leaves with their axes in another order, or merged. The state is kept in that form too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optgen.optax.leaves import flatten
from optgen.optax.shards import refuse_moved_shards
from optgen.optax.transformation import Transformation, bundle


class Arrangement(NamedTuple):
    """How one leaf's axes are reordered and merged."""

    shape: tuple[int, ...]
    order: Sequence[int]
    merged: tuple[int, ...]  # the shape that the rule sees

    def of(self, x: Any) -> Any:
        """Arranges an array that has the leaf's axes."""
        if isinstance(x, jax.ShapeDtypeStruct):
            return jax.eval_shape(self.of, x)
        if getattr(x, "ndim", None) != len(self.shape):  # The rule refuses such a gradient by name.
            return x
        moved = jnp.transpose(x, self.order)
        return moved.reshape(self.merged) if x.shape == self.shape else moved

    def undone(self, x: Any) -> Any:
        return x.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order).tolist())


# Maps a leaf's index and shape to its arrangement, or to None if it stays as it is.
Arrange = Callable[[int, tuple[int, ...]], Arrangement | None]


def rearranged(prepare: Callable[[Any], tuple[Transformation, Arrange]]) -> Transformation:
    """Makes a transformation that arranges its arguments for an inner one, and arranges the results back.

    `prepare` gets the params, and returns the inner transformation and the function that arranges each leaf.
    """

    def prepared(params: Any) -> tuple[Transformation, Callable[..., Any]]:
        (inner, arrange), (_, leaves, structure) = prepare(params), flatten(params)
        refuse_moved_shards(inner.partition_specs, params, lambda index, shape: arrange(index, shape) is not None)
        arrangements = [arrange(index, leaf.shape) for index, leaf in enumerate(leaves)]

        def moved(tree: Any, method: Callable[[Arrangement, Any], Any] = Arrangement.of) -> Any:
            return jax.tree.map(
                lambda index, x: x if (each := arrangements[index]) is None else method(each, x),
                structure.unflatten(range(len(leaves))),
                tree,
            )

        return inner, moved

    def init(params: Any) -> Any:
        inner, moved = prepared(params)
        return inner.init(moved(params))

    def stepping(method: str) -> Callable[..., tuple[Any, Any]]:
        def call(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
            inner, moved = prepared(grads if params is None else params)
            given = None if params is None else moved(params)
            result, state = getattr(inner, method)(moved(grads), state, given, **extra)
            return moved(result, Arrangement.undone), state

        return call

    def eval_params(state: Any, params: Any) -> Any:
        inner, moved = prepared(params)
        return moved(inner.eval_params(state, moved(params)), Arrangement.undone)

    def convert_state(state: Any, params: Any) -> Any:
        inner, moved = prepared(params)
        return inner.convert_state(state, moved(params))

    def laid_out(tree: Any, params: Any) -> Any:
        return prepared(params)[1](tree)

    return bundle(init, stepping("update"), stepping("step"), eval_params, convert_state, laid_out=laid_out)
