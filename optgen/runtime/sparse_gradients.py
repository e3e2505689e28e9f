"""Checks that the arrays of a sparse gradient fit its table, and describes them to the kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from optgen.dtypes import itemsize
from optgen.emit.native.tables import SparseArrays
from optgen.errors import ArrayError, UsageError
from optgen.plan.sorting import MAX_IDS, capacity_for
from optgen.plan.tensors import Layout, RowsSignature, dense_strides
from optgen.rows import Bags, Rows, Sparse, map_arrays
from optgen.runtime.libraries.base import Library, refuse_freed
from optgen.runtime.overlap import Region
from optgen.runtime.tensor import Tensor

_ID_DTYPES = ("int32", "int64")


class SparseGradient(NamedTuple):
    arrays: SparseArrays
    layout: Layout  # of the values
    weights: Region | None


class _Form(NamedTuple):
    """What follows from the shapes, strides and dtypes of a sparse gradient's arrays."""

    layouts: Sparse
    signature: RowsSignature
    values: Layout  # as the kernels read them
    strided: list[int]  # the indices of the arrays that have to be copied


def inspect_sparse(library: Library, tensor: Tensor, grad: Sparse) -> tuple[Sparse, RowsSignature, int, SparseGradient]:
    """Returns the gradient as kernels can read it, its signature, its values' address, and where the rest is."""
    parts = [array for array in grad if array is not None]
    if is_changed := not library.are_dense(parts):
        parts = list(map(library.as_gradient, parts))
        if any(part is None or isinstance(part, Sparse) for part in parts):
            raise UsageError(f"the parts of the sparse gradient of {tensor.label} must all be {library.name} arrays")
    refuse_freed(library, parts, lambda _: f"the gradient of {tensor.label}")
    form = _form_of(library, tensor.label, tensor.param.shape, _in_form(grad, library.signatures(parts)))
    if form.strided:
        parts = [library.copy(part) if index in form.strided else part for index, part in enumerate(parts)]
    addresses = _in_form(grad, library.addresses(parts))
    arrays = sparse_arrays(addresses, form.layouts)
    weights = Region(arrays.weights, form.values._replace(shape=(arrays.id_count,))) if arrays.weights else None
    readable = _in_form(grad, parts) if is_changed or form.strided else grad
    return readable, form.signature, addresses.values, SparseGradient(arrays, form.values, weights)


@functools.lru_cache(maxsize=1024)
def _form_of(library: Library, label: str, shape: Sequence[int], signatures: Sparse) -> _Form:
    layouts = map_arrays(library.layout_from, signatures)
    count, values = count_of_ids(label, tuple(shape), layouts), layouts.values
    return _Form(
        layouts,
        RowsSignature(capacity_for(count), layouts.indices.dtype, values.dtype, values.device),
        Layout((math.prod(values.shape),), (1,), values.dtype, values.device),
        [index for index, layout in enumerate(filter(None, layouts)) if not _is_row_major(layout)],
    )


def _in_form(grad: Sparse, items: Sequence[Any]) -> Any:
    """Returns a sparse gradient of the same kind, with these items in place of its arrays."""
    filled = list(items)
    for index, array in enumerate(grad):
        if array is None:
            filled.insert(index, None)
    return type(grad)(*filled)


def _is_row_major(layout: Layout) -> bool:
    return layout.strides == (1,) or layout.strides == dense_strides(layout.shape)


def sparse_arrays(addresses: Sparse, layouts: Sparse) -> SparseArrays:
    """Describes a sparse gradient to the kernels. Both arguments have its form, with other items for its arrays."""
    count = math.prod(layouts.indices.shape)
    if isinstance(addresses, Rows) or isinstance(layouts, Rows):
        return SparseArrays(ids=addresses.indices, id_count=count)
    offsets = layouts.offsets
    size, length = (itemsize(offsets.dtype), offsets.shape[0]) if offsets else (0, 0)
    bags = layouts.values.shape[0]
    return SparseArrays(size, length, addresses.offsets or 0, bags, addresses.weights or 0, addresses.indices, count)


def count_of_ids(label: str, shape: tuple[int, ...], layouts: Sparse) -> int:
    """Counts the ids. Raises unless arrays with these layouts make a sparse gradient for a table of this shape."""
    ids, values = layouts.indices, layouts.values
    if ids is None or values is None:
        raise UsageError(f"the sparse gradient of {label} needs both indices and values")
    if not shape:
        raise ArrayError(f"{label} has no axes, so it has no rows to update")
    if ids.dtype not in _ID_DTYPES:
        raise ArrayError(f"the row ids for {label} are {ids.dtype}; they must be int32 or int64")
    if isinstance(layouts, Bags):
        _check_bags(label, shape, layouts)
    elif values.shape != (wanted := ids.shape + shape[1:]):
        raise ArrayError(
            f"{label} has shape {shape}, so ids of shape {ids.shape} need values of shape {wanted}, not {values.shape}"
        )
    for name, layout in zip(layouts._fields, layouts, strict=True):
        if layout is not None and layout.device != values.device:
            raise ArrayError(f"the {name} for {label} are on {layout.device}, but their values on {values.device}")
    if isinstance(count := math.prod(ids.shape), int) and count > MAX_IDS:  # Under jax.export it may be symbolic.
        raise ArrayError(f"{label} was given {count:,} row ids; the most in one step is {MAX_IDS:,}")
    return count


def _check_bags(label: str, shape: tuple[int, ...], layouts: Bags) -> None:
    ids, offsets, values, weights = layouts
    if len(ids.shape) != (1 if offsets else 2):
        raise ArrayError(
            f"bags for {label} need 1-D ids with offsets, or 2-D ids without; these have shape {ids.shape}"
        )
    if offsets and (offsets.dtype not in _ID_DTYPES or len(offsets.shape) != 1):
        raise ArrayError(f"the offsets for {label} must be 1-D int32 or int64, not {offsets.dtype} of {offsets.shape}")
    bags = (offsets or ids).shape[0]
    if values.shape != (wanted := (bags, *shape[1:])) and not (offsets and values.shape == (bags - 1, *shape[1:])):
        raise ArrayError(f"{label} has shape {shape}, so {bags} bags need values of shape {wanted}, not {values.shape}")
    if values.shape[0] == 0 and ids.shape[0] != 0:
        raise ArrayError(f"{label} was given row ids, but no bag for them to be in")
    if isinstance(bags, int) and bags > MAX_IDS:
        raise ArrayError(f"{label} was given {bags:,} bags; the most in one step is {MAX_IDS:,}")
    if weights and (weights.shape, weights.dtype) != (ids.shape, values.dtype):
        raise ArrayError(
            f"the weights for {label} must be {values.dtype} like the values and of shape {ids.shape} like the ids, "
            f"not {weights.dtype} of {weights.shape}"
        )
