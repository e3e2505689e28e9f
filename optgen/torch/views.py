"""The engine steps plain real tensors. A view maps a parameter of another kind, and its state, to those and back."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import replace
from typing import Any

import torch

from optgen.errors import ArrayError
from optgen.ir.node import Level, Operand
from optgen.ir.shapes import operand_shape, own_shape
from optgen.plan.binding import Binding
from optgen.plan.tensors import Shard, dense_strides
from optgen.runtime.libraries import dtype_of
from optgen.runtime.libraries.torch import LIBRARY
from optgen.runtime.native.owners import Owners
from optgen.torch.distributed import ProcessRanks, is_dtensor, wrapped_shard
from optgen.torch.tensors import TorchTensor


class View(TorchTensor, ABC):
    """A tensor whose arrays are made anew from the user's whenever the engine asks for them."""

    PARAM_FIELD, STATE_FIELD = "source", "entry"

    @property
    def param(self) -> Any:
        return self.local(self.source)

    @param.setter
    def param(self, _: Any) -> None:
        """Does nothing, since the parameter is updated in place."""

    @abstractmethod
    def local(self, value: Any) -> Any:
        """Converts the parameter or a state to the engine's form, which shares its memory."""

    @abstractmethod
    def shown(self, name: str, array: Any, replaced: Any) -> Any:
        """Converts one of the engine's states to torch's form. `replaced` is what the entry held before."""

    def gradient(self, grad: Any) -> Any:
        return self.local(grad)

    def take_entry(self, entry: dict[str, Any]) -> None:
        self.entry, self.state = entry, _ViewedState(self, entry)


class _ViewedState(MutableMapping[str, Any]):
    def __init__(self, view: View, entry: dict[str, Any]) -> None:
        self._view, self._entry = view, entry

    def __getitem__(self, name: str) -> Any:
        return self._view.local(self._entry[name])

    def __setitem__(self, name: str, array: Any) -> None:
        self._entry[name] = self._view.shown(name, array, self._entry.get(name))

    def __delitem__(self, name: str) -> None:
        del self._entry[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entry)

    def __len__(self) -> int:
        return len(self._entry)


class ComplexView(View):
    """Shows the engine a complex tensor as pairs of reals."""

    def local(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_complex()):
            return value
        if value is self.source and value.is_conj():
            raise ArrayError("a complex parameter has its conjugate bit set: call resolve_conj() on it first")
        return torch.view_as_real(value.detach().resolve_conj())

    def shown(self, name: str, array: Any, replaced: Any) -> Any:
        is_pairs = isinstance(array, torch.Tensor) and array.shape == (*self.source.shape, 2) and array.stride(-1) == 1
        return (
            torch.view_as_complex(array).detach() if is_pairs and array.dtype == self.source.dtype.to_real() else array
        )


class ShardView(View):
    """Shows the engine this rank's shard of a DTensor."""

    def __init__(self, param: Any, index: int, name: str | None, group: int) -> None:
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        super().__init__(param, index, name, group)
        mesh, placements, label = param.device_mesh, param.placements, self.label
        if param.is_complex() or any(each.is_partial() for each in placements):
            raise ArrayError(f"{label} is a {param.dtype} DTensor placed as {placements}: it must be real, not partial")
        if mesh.get_coordinate() is None:
            raise ArrayError(f"{label} lies on a device mesh that this process is not part of")
        _, offset = compute_local_shape_and_global_offset(param.shape, mesh, placements)
        splits = tuple(
            (
                placement.dim,
                ProcessRanks(mesh.get_group(axis), mesh.size(axis), mesh.get_local_rank(axis), mesh.device_type),
            )
            for axis, placement in enumerate(placements)
            if not placement.is_replicate() and mesh.size(axis) > 1
        )
        self.shard = Shard(tuple(param.shape), tuple(offset), splits) if splits else None
        self._placements = placements

    def local(self, value: Any) -> Any:
        return getattr(value, "_local_tensor", value)

    def gradient(self, grad: Any) -> Any:
        """Returns the gradient's local shard.

        Tensor parallelism leaves some as partial sums, which are summed first.
        """
        if not is_dtensor(grad):
            return grad
        if grad._spec.placements != self._placements:
            grad = grad.detach().redistribute(placements=self._placements)
            return grad.to_local().clone()  # The copy waits for the collective.
        return grad._local_tensor

    def shown(self, name: str, array: Any, replaced: Any) -> Any:
        from torch.distributed.tensor import Replicate

        if not isinstance(array, torch.Tensor) or array.ndim == 0:
            return array
        shape, placements, binding = tuple(self.source.shape), self._placements, self.binding
        operands = binding.specialized.program.tensor_states if binding else ()
        if binding is not None and (operand := next((o for o in operands if o.name == name), None)) is not None:
            if operand.level.has_own_shape and binding.matrix_splits:
                return array  # The rank that owns it has all of it, and the others have nothing.
            shape = operand_shape(operand, shape, binding.known.viewed(binding.specialized.program))
            if operand.level != Level.ELEMENT:
                placements = [
                    each if each.is_replicate() or operand.level & binding.axis_bit(each.dim) else Replicate()
                    for each in placements
                ]
        elif is_dtensor(replaced):
            shape, placements = tuple(replaced.shape), replaced.placements
        elif array.shape != self.source._local_tensor.shape:
            return array
        return wrapped_shard(array, self.source.device_mesh, placements, shape, dense_strides(shape))

    def take_over(self, earlier: TorchTensor) -> None:
        super().take_over(earlier)
        if self.shard is not None and earlier.shard is not None:  # Its state stays on the rank that has it.
            self.shard = replace(self.shard, turn=earlier.shard.turn)

    def take_binding(self, binding: Binding) -> None:
        """Leaves each state of another shape on its owner alone, be it in a checkpoint's shards or whole everywhere."""
        super().take_binding(binding)
        for operand, owners, shape in self._owned_states():
            value = self.entry[operand.name]
            is_held_whole = isinstance(value, torch.Tensor) and value.shape == own_shape(operand, binding.held)
            if is_dtensor(value) and (tuple(value.shape), value.placements) == (shape, self._saved_placements):
                local = LIBRARY.full(self.param, (1, *value._local_tensor.shape), dtype_of(value._local_tensor), None)
                held = (int(binding.is_owner), *own_shape(operand, binding.held))
                whole = owners.gather(local.copy_(value._local_tensor), held)
                self.entry[operand.name] = whole.reshape(binding.shape_of(operand))
            elif not binding.is_owner and not is_dtensor(value) and is_held_whole:
                # A script cannot know the owner before the first step, so it gives the matrix to every rank.
                self.entry[operand.name] = value.new_empty(binding.shape_of(operand))

    def saved_entry(self) -> dict[str, Any]:
        """Returns the entry with each state that one rank owns cut into shards, so any number of ranks can load it."""
        entry = super().saved_entry()
        if self.binding is not None and self.binding.matrix_splits:
            # Readers gather the states in order, which an edit on the owner alone would make differ between ranks.
            entry = {name: entry[name] for name in sorted(entry, key=str)}
        for operand, owners, shape in self._owned_states():
            assert self.binding is not None
            held = own_shape(operand, self.binding.held)
            local = LIBRARY.full(self.param, (1, *owners.local_shape(held)), dtype_of(entry[operand.name]), None)
            owners.scatter(entry[operand.name].to(local).reshape(int(self.binding.is_owner), *held), local)
            mesh = self.source.device_mesh
            entry[operand.name] = wrapped_shard(local[0], mesh, self._saved_placements, shape, dense_strides(shape))
        return entry

    @property
    def _saved_placements(self) -> tuple[Any, ...]:
        """How a state that one rank owns is sharded when saved. A vector counts as one row of such a matrix."""
        is_vector = self.binding is not None and len(self.binding.whole) == 1
        return tuple(type(each)(1) if is_vector and each.is_shard() else each for each in self._placements)

    def _owned_states(self) -> Iterator[tuple[Operand, Owners, tuple[int, ...]]]:
        """Yields each state that lies on one rank alone, how to move it, and its whole shape."""
        binding = self.binding
        for operand in binding.program.tensor_states if binding and binding.matrix_splits else ():
            if binding and operand.level.has_own_shape and self.entry.get(operand.name) is not None:
                shape = own_shape(operand, binding.whole)
                yield operand, Owners([binding], self.label, shape), shape


def deal_matrices(tensors: Iterable[TorchTensor]) -> None:
    """Deals the sharded tensors to the ranks in turn. Those of one shape come together, since they are one batch."""
    alike: dict[object, list[TorchTensor]] = {}
    for tensor in tensors:
        if tensor.shard is not None:
            alike.setdefault((tensor.group, tensor.shard.shape), []).append(tensor)
    for turn, tensor in enumerate(itertools.chain.from_iterable(alike.values())):
        assert tensor.shard is not None
        tensor.shard = replace(tensor.shard, turn=turn % math.prod(ranks.size for _, ranks in tensor.shard.splits))


def tensor_of(param: torch.Tensor, index: int, name: str | None, group: int) -> TorchTensor:
    kind = ShardView if is_dtensor(param) else ComplexView if param.is_complex() else TorchTensor
    return kind(param, index, name, group)
