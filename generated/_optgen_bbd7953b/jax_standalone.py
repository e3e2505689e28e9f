"""What `xla.py` needs of JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from .core import Array, Function
from .jax_dense import JaxRule
from .standalone import Library


def owned(x: Any, dtype: str | None = None) -> Array:
    return jnp.asarray(x, dtype and jax.dtypes.canonicalize_dtype(dtype))


def full(like: Any, fill: Array, dtype: str) -> Array:
    make = jnp.full if isinstance(like, tuple) else jnp.full_like
    return make(like, fill, jax.dtypes.canonicalize_dtype(dtype))


def is_box(node: Any) -> bool:
    """Whether this is what Flax puts around an array, which adds nothing to the array's name."""
    kinds = {("flax", "Variable"), ("flax", "AxisMetadata")}
    return any((each.__module__.split(".")[0], each.__name__) in kinds for each in type(node).__mro__)


def flatten(params: Any) -> tuple[list[str], list[Array], Function]:
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(params)
    boxes = {path for path, _ in jax.tree.leaves_with_path(params, is_box)}
    paths = [path[:-1] if path[:-1] in boxes else path for path, _ in leaves]
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]
    return names, [jnp.asarray(leaf) for _, leaf in leaves], structure.unflatten


def leaves_like(params: Any, tree: Any) -> Any:
    structure: Any = jax.tree.structure(params)
    return structure.flatten_up_to(tree)


JAX = Library(jnp.asarray, owned, full, flatten, leaves_like, JaxRule.run, lambda x: isinstance(x, jax.core.Tracer))
JAX_WITHOUT_SHARDS = JAX._replace(is_refused_shard=lambda param: jax.typeof(param).manual_axis_type.varying)

# optgen replaces this file only while it is unedited: 4ad29b36994a2ee8
