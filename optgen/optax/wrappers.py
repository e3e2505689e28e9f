"""The parts of optax's rules that lie outside the language."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optgen.optax.rearranged import Arrangement, rearranged
from optgen.optax.shards import refuse_moved_shards
from optgen.optax.transformation import Transformation, bundle


def with_longest_axes_last(inner: Transformation, shortest: int) -> Transformation:
    """Shows `inner` each tensor with its two longest axes last, if both have at least this length."""

    def arrange(_: int, shape: tuple[int, ...]) -> Arrangement | None:
        longest = sorted(np.argsort(shape)[-2:].tolist())
        order = [axis for axis in range(len(shape)) if axis not in longest] + longest
        if order == sorted(order) or min(shape[axis] for axis in longest) < shortest:
            return None
        return Arrangement(shape, order, tuple(shape[axis] for axis in order))

    return rearranged(lambda _: (inner, arrange))


def with_loss_as_value(inner: Transformation) -> Transformation:
    """Lets the input `loss` also be given as `value`, which is optax's name for it."""

    def around(method: Callable[..., tuple[Any, Any]]) -> Callable[..., tuple[Any, Any]]:
        def call(grads: Any, state: Any, params: Any = None, *, value: Any = None, **extra: Any) -> tuple[Any, Any]:
            return method(grads, state, params, **{"loss": value, **extra})

        return call

    return bundle(inner.init, around(inner.update), around(inner.step), inner.eval_params, inner.convert_state)


def with_shared_bounds(inner: Transformation) -> Transformation:
    """Loosens SM3's bounds after each step, from those of each matrix to one for each slice along each axis."""

    def shared(x: Any, axes: Iterable[int]) -> Any:
        bounds = (jnp.max(x, [other for other in range(x.ndim) if other != axis], keepdims=True) for axis in axes)
        return jnp.broadcast_to(functools.reduce(jnp.minimum, bounds), x.shape) if x.ndim > 2 else x

    def around(method: Callable[..., tuple[Any, Any]]) -> Callable[..., tuple[Any, Any]]:
        def call(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
            refuse_moved_shards(inner.partition_specs, grads if params is None else params, lambda _, s: len(s) > 2)
            result, state = method(grads, state, params, **extra)
            bounds = {
                "row_max": jax.tree.map(lambda x: shared(x, range(x.ndim - 1)), state.tensors["row_max"]),
                "column_max": jax.tree.map(lambda x: shared(x, [x.ndim - 1]), state.tensors["column_max"]),
            }
            return result, state._replace(tensors=state.tensors | bounds)

        return call

    return bundle(inner.init, around(inner.update), around(inner.step), inner.eval_params, inner.convert_state)


def with_hessian_estimates(inner: Transformation, estimator: Any, interval: Any) -> Transformation:
    """Gives `inner` the input `hessian`, from an optax transformation that runs once in each interval."""
    estimator = optax.with_extra_args_support(estimator)

    def around(method: Callable[..., tuple[Any, Any]]) -> Callable[..., tuple[Any, Any]]:
        def call(grads: Any, state: Any, params: Any = None, *, update_signal: Any = None, **extra: Any) -> Any:
            own, estimating = state

            def estimate() -> tuple[Any, Any]:
                hessian, advanced = estimator.update(grads, estimating, params=params, **extra)
                return optax.tree.cast_like(hessian, params), advanced

            is_due = own.model["step"] % interval == 0
            hessian, estimating = jax.lax.cond(is_due, estimate, lambda: (optax.tree.zeros_like(params), estimating))
            result, own = method(grads, own, params, hessian=hessian, update_signal=update_signal)
            return result, (own, estimating)

        return call

    return bundle(
        lambda params: (inner.init(params), estimator.init(params)),
        around(inner.update),
        around(inner.step),
        lambda state, params: inner.eval_params(state[0], params),
        lambda state, params: (inner.convert_state(state[0], params), state[1]),
    )
