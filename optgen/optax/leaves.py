"""Takes pytrees apart, and describes their leaves for planning."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optgen.emit.support.jax_standalone import is_box
from optgen.errors import ArrayError, UsageError
from optgen.optax.shards import Split
from optgen.optax.tree_step import Leaf, LeafSettings
from optgen.plan.tensors import Layout, RowsSignature, Shard, TensorType, row_major
from optgen.rows import Sparse, map_arrays
from optgen.runtime.sparse_gradients import count_of_ids
from optgen.runtime.whole_array import check_ids

_BOXED = jax.tree_util.GetAttrKey("value")


def flatten(params: Any) -> tuple[list[str], list[Any], Any]:
    """Returns the leaves' names, such as "encoder/0/kernel", the leaves, and the tree's structure."""
    leaves, structure = jax.tree.flatten_with_path(params)
    paths = [path for path, _ in leaves]
    if any(path[-1:] == (_BOXED,) for path in paths):
        # nnx hands `init` its Variables and `update` their bare arrays, so a box must add nothing to a name.
        boxes = {path for path, _ in jax.tree.leaves_with_path(params, is_box)}
        paths = [path[:-1] if path[:-1] in boxes else path for path in paths]
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
    arrays = [as_array(leaf, f"parameter {name!r}") for name, (_, leaf) in zip(names, leaves, strict=True)]
    return names, arrays, structure


def leaves_like(structure: Any, tree: Any, what: str) -> list[Any]:
    try:
        return list(structure.flatten_up_to(tree))
    except (ValueError, TypeError) as error:
        raise ArrayError(f"the params and {what} differ in structure: {error}") from None


def by_leaf(structure: Any, trees: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Turns a dict of trees into a dict for each leaf."""
    columns = {name: leaves_like(structure, tree, f"`{name}`") for name, tree in trees.items()}
    return [{name: column[index] for name, column in columns.items()} for index in range(structure.num_leaves)]


def without_absent(params: Any, grads: Any) -> Any:
    """Returns the params with None wherever the gradients have None, as for the untrained parts of a model."""
    structure: Any
    leaves, structure = jax.tree.flatten(grads, lambda node: node is None)
    if all(leaf is not None for leaf in leaves):
        return params
    pairs = zip(leaves, leaves_like(structure, params, "the gradients"), strict=True)
    return structure.unflatten([None if grad is None else param for grad, param in pairs])


def has_rows(grads: Any) -> bool:
    return any(isinstance(leaf, Sparse) for leaf in jax.tree.leaves(grads, lambda node: isinstance(node, Sparse)))


def as_array(value: Any, label: str) -> Any:
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return value
    if not isinstance(value, np.ndarray | np.generic | float | int):
        raise UsageError(f"{label} is a {type(value).__name__}, not an array")
    return jnp.asarray(value)


def as_gradient(value: Any, name: str) -> Any:
    label = f"the gradient of {name!r}"
    if not isinstance(value, Sparse):
        return as_array(value, label)

    def converted(part: Any) -> Any:
        is_wide = getattr(part, "dtype", None) == np.int64  # A bad id or offset must not wrap to a good one.
        with jax.enable_x64(True) if is_wide else nullcontext():
            return as_array(part, label)

    return map_arrays(converted, value)


def describe(name: str, given: LeafSettings, param: Any, grad: Any, inputs: Mapping[str, Any], split: Split) -> Leaf:
    """Returns what planning needs to know about one leaf."""
    signature = _rows_signature(f"parameter {name!r}", param.shape, grad) if isinstance(grad, Sparse) else _layout(grad)
    layouts = tuple((key, _layout(array)) for key, array in inputs.items())
    shard = None
    # A split table counts as a table of its own, since its ids count from its own first row.
    if split.axes and isinstance(signature, Layout):
        # No processes are named, since JAX's collectives join the shards.
        splits: Any = tuple((axis, None) for axis in split.axes)
        shard = Shard(split.whole(param.shape), (), splits)
    return Leaf(TensorType(_layout(param), signature, layouts, name, shard=shard), given, split)


def _layout(array: Any) -> Layout:
    return row_major(array.shape, array.dtype.name, jax.default_backend())


def _rows_signature(label: str, shape: tuple[int, ...], grad: Sparse) -> RowsSignature:
    layouts = map_arrays(_layout, grad)
    count = count_of_ids(label, shape, layouts)
    if not any(isinstance(part, jax.core.Tracer) for part in (grad.indices, getattr(grad, "offsets", None))):
        check_ids(grad, shape[0], label, np.asarray)
    return RowsSignature(count, layouts.indices.dtype, layouts.values.dtype, layouts.values.device)
