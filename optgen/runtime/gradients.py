"""Reads one step's gradients and inputs: where they are, and whether they still fit the plan of an earlier step."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from optgen.errors import ArrayError, UsageError
from optgen.plan.sorting import has_room
from optgen.plan.tensors import Layout, RowsSignature
from optgen.rows import Sparse
from optgen.runtime.collector import collector_paused
from optgen.runtime.libraries.base import Library, Locator, refuse_freed
from optgen.runtime.sparse_gradients import SparseGradient, inspect_sparse
from optgen.runtime.tensor import Tensor

_LARGEST_OFFSET = 2**40  # A freed array's address is just its offset, so only a lower one needs a closer look.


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
            converted[position], signature, address, sparse = inspect_sparse(library, tensors[position], array)
            arrays.signatures[position], arrays.addresses[position] = signature, address
            arrays.sparse[position] = sparse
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
