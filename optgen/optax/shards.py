"""Works out how `shard_map` has split each leaf, and refuses a rule that needs more than can be known of that.

Inside `shard_map` an array's type names the mesh axes along which it varies. But a whole copy may vary too, as one from
`all_gather` does, and with `check_vma=False` the type names nothing. Only the setting `partition_specs` is sure.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from optgen.errors import ArrayError, SettingError
from optgen.lowering.locality import reads_whole_tensor
from optgen.plan.binding import Binding
from optgen.plan.tensors import RowsSignature
from optgen.process import is_called_through


class Split(NamedTuple):
    """How `shard_map` has cut a leaf from its tensor. By default the leaf is the whole tensor."""

    mesh_axes: tuple[tuple[str, ...], ...] = ()  # for each of the leaf's axes
    counts: tuple[int, ...] = ()  # the number of parts along each axis
    is_guess: bool = False  # The leaf may be whole, or split in another way.

    def whole(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(math.prod, zip(shape, self.counts, strict=True))) if self.counts else shape

    @property
    def axes(self) -> list[int]:
        return [axis for axis, names in enumerate(self.mesh_axes) if names]


def varying_axes(array: Any) -> frozenset[str]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def splits_of(partition_specs: Any, tree: Any, params: Sequence[Any]) -> list[Split]:
    """Returns the split of each of the tree's leaves, which are given as `params`."""
    mesh = jax.sharding.get_abstract_mesh()
    names = [name for name in mesh.manual_axes if mesh.shape[name] > 1]
    if not names or not params:
        return [Split()] * len(params)
    if partition_specs is not None:
        return [_given(spec, param, names) for spec, param in zip(_by_leaf(partition_specs, tree), params, strict=True)]
    if not varying_axes(jax.lax.axis_index(names[0])):
        # pmap is built on an unchecked shard_map, but gives each device whole arrays.
        return [Split() if is_called_through(jax.pmap) else Split(is_guess=True)] * len(params)
    return [_guessed(param, names) for param in params]


def _by_leaf(partition_specs: Any, tree: Any) -> list[Any]:
    try:
        return jax.tree.leaves(jax.tree.broadcast(partition_specs, tree))
    except (ValueError, TypeError) as error:
        raise SettingError(f"`partition_specs` must have the structure of the params, or a prefix: {error}") from None


def _given(spec: Any, param: Any, names: Sequence[str]) -> Split:
    if not isinstance(spec, jax.P) or len(spec) > param.ndim:
        raise SettingError(f"`partition_specs` has {spec!r} for a parameter of shape {param.shape}")
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in spec]
    mesh_axes = jax.sharding.get_abstract_mesh().axis_names
    if any(name not in (*mesh_axes, None) for entry in entries for name in entry):
        raise SettingError(f"`partition_specs` has {spec!r}, but the mesh has the axes {mesh_axes}")
    return _split([tuple(name for name in entry if name in names) for entry in entries], param.ndim)


def _guessed(param: Any, names: Sequence[str]) -> Split:
    """Takes the first axis for the split one, so that the shards of a narrow dtype round with different noise."""
    varying = tuple(name for name in names if name in varying_axes(param))
    return _split([varying] if param.ndim else [], param.ndim)._replace(is_guess=bool(varying))


def _split(mesh_axes: Sequence[tuple[str, ...]], ndim: int) -> Split:
    if not any(mesh_axes):
        return Split()
    padded = (*mesh_axes, *[()] * (ndim - len(mesh_axes)))
    return Split(padded, tuple(math.prod(map(jax.lax.axis_size, names)) for names in padded))


def check_split(split: Split, binding: Binding, label: str) -> None:
    """Raises if the rule would be wrong on a leaf that is split in this way, or may be."""
    if split == Split():
        return
    program = binding.lowered.program
    is_sparse = isinstance(binding.grad, RowsSignature)  # A bad id in one shard must skip the step in all.
    if split.is_guess and (is_sparse or reads_whole_tensor(binding.lowered)):
        raise ArrayError(
            f"{program.name} depends on all of {label} here, and shard_map does not show whether that is split: "
            "give the factory `partition_specs`, the params' `in_specs`, or update outside shard_map. "
            "`partition_specs=jax.P()` says that each device has whole tensors"
        )
    if program.has_products and any(axis >= len(binding.viewed) - 2 for axis in split.axes):
        raise ArrayError(
            f"{program.name} multiplies whole matrices, but shard_map has split those of {label}: "
            "update outside shard_map, where XLA lays the products out"
        )


def refuse_moved_shards(partition_specs: Any, tree: Any, is_moved: Callable[[int, tuple[int, ...]], bool]) -> None:
    """Raises if a wrapper would reorder or merge the axes of a leaf that `shard_map` has split.

    `is_moved` gets a leaf's index and shape.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return
    leaves = jax.tree.leaves(tree)
    for index, (leaf, split) in enumerate(zip(leaves, splits_of(partition_specs, tree, leaves), strict=True)):
        if split.axes and (is_moved(index, leaf.shape) or is_moved(index, split.whole(leaf.shape))):
            raise ArrayError(
                f"the rule rearranges the axes of a parameter that shard_map has split into parts of {leaf.shape}: "
                "update outside shard_map"
            )
