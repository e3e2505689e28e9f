"""Reads one step's gradients and inputs: where they are, and whether they still fit the plan of an earlier step."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from optgen.dtypes import itemsize
from optgen.emit.native.tables import SparseArrays
from optgen.errors import ArrayError, UsageError
from optgen.plan.sorting import MAX_IDS, capacity_for, has_room
from optgen.plan.tensors import Layout, RowsSignature, dense_strides
from optgen.rows import Bags, Rows, Sparse, map_arrays
from optgen.runtime.collector import collector_paused
from optgen.runtime.libraries.base import Library, Locator, refuse_freed
from optgen.runtime.overlap import Region
from optgen.runtime.tensor import Tensor

_ID_DTYPES = ("int32", "int64")
_LARGEST_OFFSET = 2**40  # A freed array's address is just its offset, so only a lower one needs a closer look.


class SparseGradient(NamedTuple):
    arrays: SparseArrays
    layout: Layout  # of the values
    weights: Region | None


@dataclass
class Arrays:
    """Holds an array or None for each tensor. A sparse gradient is contiguous, and has the address of its values."""

    items: Sequence[Any]
    signatures: list[Hashable]  # None where the item is None
    addresses: list[int]  # 0 where the item is None
    is_complete: bool = True
    sparse: dict[int, SparseGradient] = field(default_factory=dict)  # by position
    densified: list[int] = field(default_factory=list)  # the positions of sparse arrays of single elements


class Viewed(Sequence[Any]):
    """Makes views of the user's arrays only when they are read, since making one takes longer than stepping it."""

    def __init__(self, held: Sequence[Any], view: Callable[[int, Any], Any]) -> None:
        """`view` gets a position and the array there."""
        self.held, self._view = held, view

    def __getitem__(self, position: Any) -> Any:
        return self._view(position, self.held[position])

    def __len__(self) -> int:
        return len(self.held)


class Inspector:
    """Inspects one list of arrays step after step. Once their signatures repeat, it only checks that they still do."""

    def __init__(self, library: Library, tensors: Sequence[Tensor]) -> None:
        self._library, self._tensors = library, tensors
        self._signatures: list[Hashable] = []
        self._present: list[bool] = []
        self._is_complete = True
        self._locate: Locator | None = None

    def __call__(self, items: Sequence[Any]) -> Arrays:
        held = items.held if isinstance(items, Viewed) else items
        if self._locate is not None and (addresses := self._addresses(self._locate, held)):
            return Arrays(items, self._signatures, addresses, self._is_complete)
        items = list(items)
        arrays = inspect(self._library, self._tensors, items, "gradient")
        is_steady = arrays.signatures == self._signatures and all(map(operator.is_, items, arrays.items))
        self._signatures, self._is_complete, self._locate = arrays.signatures, arrays.is_complete, None
        if is_steady and not arrays.sparse and any(arrays.signatures):
            self._present = [item is not None for item in items]
            present = list(itertools.compress(held, self._present))
            # A view may turn out to be a copy, as that of a conjugated tensor is.
            if self._library.addresses(present) == list(itertools.compress(arrays.addresses, self._present)):
                self._locate = self._library.locator(present)
        return arrays

    def _addresses(self, locate: Locator, held: Sequence[Any]) -> list[int] | None:
        """Returns the addresses, or None unless the same arrays are present as last time, with the same signatures."""
        if not self._is_complete and [item is not None for item in held] != self._present:
            return None
        present = held if self._is_complete else list(itertools.compress(held, self._present))
        if (addresses := locate(present)) is None:
            return None
        if min(addresses) < _LARGEST_OFFSET:
            refuse_freed(self._library, present, self._label)
        found = iter(addresses)
        return addresses if self._is_complete else [next(found) if is_in else 0 for is_in in self._present]

    def _label(self, index: int) -> str:
        return f"the gradient of {list(itertools.compress(self._tensors, self._present))[index].label}"


@collector_paused()
def inspect(library: Library, tensors: Sequence[Tensor], items: Sequence[Any], what: str) -> Arrays:
    """Checks an item for each tensor, and finds its signature and address. `what` names the items in errors."""
    if library.are_dense(items):
        refuse_freed(library, items, lambda position: f"the {what} of {tensors[position].label}")
        return Arrays(items, library.signatures(items), library.addresses(items))
    arrays = Arrays(list(items), [None] * len(items), [0] * len(items))
    converted: list[Any] = [None] * len(items)
    dense: list[int] = []
    for position, item in enumerate(items):
        if item is None:
            arrays.is_complete = False
            continue
        array = converted[position] = item if isinstance(item, Sparse) else library.as_gradient(item)
        if array is None or (isinstance(array, Sparse) and what != "gradient"):
            kind = f"{type(item).__module__}.{type(item).__name__}"
            expected = "plain dense" if isinstance(item, library.array_type) else library.name
            raise UsageError(f"the {what} of {tensors[position].label} is a {kind}, not a {expected} array")
        if isinstance(array, Sparse):
            if array is not item and (shape := tuple(item.shape)) != (wanted := tuple(tensors[position].param.shape)):
                raise ArrayError(
                    f"the gradient of {tensors[position].label} has shape {shape}, but should have {wanted}"
                )
            converted[position], signature, address, sparse = _inspect_sparse(library, tensors[position], array)
            arrays.signatures[position], arrays.addresses[position], arrays.sparse[position] = (
                signature,
                address,
                sparse,
            )
        else:
            dense.append(position)
            if array is not item and library.is_sparse(item):
                arrays.densified.append(position)
    present = [converted[position] for position in dense]
    refuse_freed(library, present, lambda index: f"the {what} of {tensors[dense[index]].label}")
    for position, found, address in zip(dense, library.signatures(present), library.addresses(present), strict=True):
        arrays.signatures[position], arrays.addresses[position] = found, address
    arrays.items = converted
    return arrays


def _inspect_sparse(
    library: Library, tensor: Tensor, grad: Sparse
) -> tuple[Sparse, RowsSignature, int, SparseGradient]:
    """Returns the gradient as kernels can read it, its signature, its values' address, and where the rest is."""
    parts = [array for array in grad if array is not None]
    if not library.are_dense(parts):
        parts = list(map(library.as_gradient, parts))
        if any(part is None or isinstance(part, Sparse) for part in parts):
            raise UsageError(f"the parts of the sparse gradient of {tensor.label} must all be {library.name} arrays")
    refuse_freed(library, parts, lambda _: f"the gradient of {tensor.label}")
    found = library.layouts(parts)
    count = count_of_ids(tensor.label, tuple(tensor.param.shape), layouts := _in_form(grad, found))
    parts = [part if _is_row_major(layout) else library.copy(part) for part, layout in zip(parts, found, strict=True)]
    addresses, values = _in_form(grad, library.addresses(parts)), layouts.values
    arrays = sparse_arrays(addresses, layouts)
    flat = Layout((math.prod(values.shape),), (1,), values.dtype, values.device)
    weights = Region(arrays.weights, flat._replace(shape=(count,))) if arrays.weights else None
    signature = RowsSignature(capacity_for(count), layouts.indices.dtype, values.dtype, values.device)
    return _in_form(grad, parts), signature, addresses.values, SparseGradient(arrays, flat, weights)


def _in_form(grad: Sparse, items: Sequence[Any]) -> Any:
    """Returns a sparse gradient of the same kind, with these items in place of its arrays."""
    rest = iter(items)
    return map_arrays(lambda _: next(rest), grad)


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


def covers(planned: Hashable, given: Hashable) -> bool:
    """Whether a plan made for one signature serves another: none at all, or a batch of ids that is not much smaller."""
    if given is None or given == planned:
        return True
    if isinstance(given, RowsSignature) and isinstance(planned, RowsSignature):
        return given[1:] == planned[1:] and has_room(planned.capacity, given.capacity)
    if type(given) is type(planned) is tuple and isinstance(given[0], RowsSignature):  # These are joint signatures.
        return given[1:] == planned[1:] and covers(planned[0], given[0])
    return False


def joint_signatures(grads: Arrays, inputs: Mapping[str, Arrays]) -> list[Hashable]:
    """Returns a signature for each tensor: its gradient's, or with inputs a tuple of that and of theirs."""
    if not inputs:
        return grads.signatures
    columns = zip(grads.signatures, *(arrays.signatures for arrays in inputs.values()), strict=True)
    return [None if signatures[0] is None else signatures for signatures in columns]


def layouts_in(library: Library, names: Sequence[str], signature: Any) -> tuple[Any, tuple[tuple[str, Layout], ...]]:
    """Takes a joint signature apart into the gradient's layout and those of the named inputs that are given."""
    grad, *inputs = signature if names else (signature,)
    named = tuple((name, library.layout_from(each)) for name, each in zip(names, inputs, strict=True) if each)
    return grad if isinstance(grad, RowsSignature) else library.layout_from(grad), named
