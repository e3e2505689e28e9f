# mypy: allow-untyped-calls
"""Steps tensors that are alike under one `vmap`, so that each matrix operation is compiled and launched once."""

import contextvars
from collections.abc import Hashable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp

from .core import Array, Arrays, Function, Tensor

AXIS = "optgen_batch"
MOST_BYTES = 512 * 2**20  # of the arrays that one batch stacks
LARGEST_ON_CPU = 128 * 128  # elements; stacking larger matrices costs a CPU more than batching saves
_is_in_batch = contextvars.ContextVar("is_in_batch", default=False)


def batches(tensors: list[Tensor]) -> Iterator[list[int]]:
    """Yields the places in the list of each batch's tensors.

    Nothing is batched where a tensor may be sharded, which a trace need not show: XLA would give all of a batch one
    sharding.
    """
    alike: dict[Hashable, list[int]] = {}
    may_be_sharded = jax.device_count() > 1 or bool(jax.sharding.get_abstract_mesh().manual_axes)
    for place, tensor in enumerate(tensors):
        key: Hashable = place
        if tensor.variant.is_batched and isinstance(size := tensor.param.size, int) and not may_be_sharded:
            arrays, structure = jax.tree.flatten(replace(tensor, index=0))
            if size <= LARGEST_ON_CPU or jax.default_backend() != "cpu":
                key = structure, *map(jax.typeof, arrays)
        alike.setdefault(key, []).append(place)
    for places in alike.values():
        arrays = list(tensors[places[0]].arrays.values()) if len(places) > 1 else []
        most = max(MOST_BYTES // max(sum(x.size * x.dtype.itemsize for x in arrays), 1), 1)
        yield from (places[start : start + most] for start in range(0, len(places), most))


def together(apply: Function, tensors: list[Tensor]) -> list[Arrays]:
    """Returns what `apply` gives for each tensor."""
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *(replace(tensor, index=0) for tensor in tensors))
    indices = jnp.array([tensor.index for tensor in tensors])
    outside = _is_in_batch.set(True)
    try:
        results = jax.vmap(lambda tensor, index: apply(replace(tensor, index=index)), axis_name=AXIS)(stacked, indices)
    finally:
        _is_in_batch.reset(outside)
    return [{name: array[place] for name, array in results.items()} for place in range(len(tensors))]


def for_any_tensor(condition: Array) -> Array:
    """Whether a condition holds for any tensor of the batch. `vmap` would run both sides of a tensor's own branch."""
    return jax.lax.pmax(jnp.int32(condition), AXIS) > 0 if _is_in_batch.get() else condition

# optgen replaces this file only while it is unedited: a6074380a119db37
