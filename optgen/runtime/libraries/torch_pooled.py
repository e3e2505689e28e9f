"""A `.grad` that holds `Bags`, and that is the sparse gradient of `nn.EmbeddingBag` to all but optgen's optimizers.

It stays pooled while autograd accumulates it and while it is zeroed. Anything else that reads or changes its values
first turns it into torch's own tensor, for good, and works on that. So nothing can see a gradient that is out of date.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch.utils._pytree import tree_map_only

from optgen.rows import PADDING_ID, Bags

_aten = torch.ops.aten
_ATTRIBUTES = ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "requires_grad", "grad_fn", "is_leaf")
# These need no values, or go on to `__torch_dispatch__`.
_KEEPING = {
    *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "element_size", "is_complex", "get_device")),
    *(torch.Tensor.requires_grad_, torch.Tensor.detach, torch.Tensor.zero_, torch.is_complex),
}


@dataclass
class _Contents:
    """What a gradient shares with its aliases. The arrays of `parts` are never written to."""

    parts: list[Bags]  # to be summed
    expanded: torch.Tensor | None = None  # torch's own tensor, which takes the place of the parts


class PooledGradient(torch.Tensor):
    _contents: _Contents

    def __new__(cls, like: torch.Tensor, parts: list[Bags] | _Contents) -> PooledGradient:
        with torch._C.DisableTorchFunctionSubclass():
            self = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)
        self._contents = parts if isinstance(parts, _Contents) else _Contents(parts)
        return self

    def bags(self) -> Bags | None:
        """Returns the whole gradient as one `Bags`, or None if it has been expanded."""
        contents = self._contents
        if contents.expanded is not None:
            return None
        if not contents.parts:
            no_ids = torch.empty(0, dtype=torch.int64, device=self.device)
            return Bags(no_ids, no_ids, no_ids.new_empty((0, *self.shape[1:]), dtype=self.dtype))
        if len(contents.parts) > 1:
            contents.parts = [_joined(contents.parts)]
        return contents.parts[0]

    def expanded(self) -> torch.Tensor:
        contents = self._contents
        if (bags := self.bags()) is not None:
            with torch.inference_mode(False), torch.no_grad():
                is_real = (ids := bags.indices.reshape(-1)) != PADDING_ID
                values = bags.values[bag_of_each_id(bags)[is_real]]
                if bags.weights is not None:
                    values *= bags.weights.reshape(-1, 1)[is_real]
                contents.expanded = torch.sparse_coo_tensor(
                    ids[is_real][None], values, self.shape, check_invariants=False
                )
            contents.parts = []
        assert contents.expanded is not None
        return contents.expanded

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return self._contents.expanded is None or self._contents.expanded.is_sparse

    @property
    def layout(self) -> torch.layout:  # type: ignore[override]
        return torch.sparse_coo if self.is_sparse else torch.strided

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _KEEPING or not (args and _is_pooled(args[0])):
            args, kwargs = tree_map_only(cls, cls.expanded, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func in _HANDLERS and (result := _HANDLERS[func](*args, **kwargs or {})) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(cls, cls.expanded, (args, kwargs))
        return func(*args, **kwargs or {})


def starts_of(bags: Bags) -> torch.Tensor:
    if bags.offsets is not None:
        return bags.offsets[: len(bags.values)]  # type: ignore[no-any-return]
    return torch.arange(len(bags.values), device=bags.indices.device) * bags.indices.shape[1]  # type: ignore[no-any-return]


def bag_of_each_id(bags: Bags) -> torch.Tensor:
    places = torch.arange(bags.indices.numel(), device=bags.indices.device)
    return torch.searchsorted(starts_of(bags)[1:].long(), places, right=True)


def _joined(parts: Sequence[Bags]) -> Bags:
    ids = [part.indices.reshape(-1) for part in parts]
    firsts = itertools.accumulate(map(len, ids), initial=0)
    offsets = [starts_of(part).long() + first for part, first in zip(parts, firsts, strict=False)]
    weights = None
    if any(part.weights is not None for part in parts):
        factors = (x.values.new_ones(x.indices.shape) if x.weights is None else x.weights for x in parts)
        weights = torch.cat([each.reshape(-1) for each in factors])
    return Bags(torch.cat(ids), torch.cat(offsets), torch.cat([part.values for part in parts]), weights)


def _is_pooled(tensor: object) -> TypeGuard[PooledGradient]:
    return isinstance(tensor, PooledGradient) and tensor._contents.expanded is None


def _sum(first: Any, second: Any, alpha: float = 1) -> Any:
    if alpha != 1 or not isinstance(second, torch.Tensor) or first.shape != second.shape:
        return NotImplemented
    if _is_pooled(first) and _is_pooled(second):
        return PooledGradient(first, first._contents.parts + second._contents.parts)
    first, second = tree_map_only(PooledGradient, PooledGradient.expanded, (first, second))
    return second + first if first.is_sparse else first + second  # torch cannot add dense to sparse.


def _add_to(total: Any, other: Any, alpha: float = 1) -> Any:
    new = _sum(total, other, alpha) if isinstance(total, PooledGradient) and total.is_sparse else NotImplemented
    if new is NotImplemented:
        return NotImplemented
    total._contents.parts, total._contents.expanded = (new._contents.parts, None) if _is_pooled(new) else ([], new)
    return total


def _copy_to(target: Any, source: Any, non_blocking: bool = False) -> Any:
    return _add_to(_zero(target), source) if _is_pooled(target) and target is not source else NotImplemented


def _zero(gradient: PooledGradient) -> Any:
    if not gradient.is_sparse:
        return NotImplemented
    gradient._contents.parts, gradient._contents.expanded = [], None
    return gradient


# What autograd does to a gradient on its way into `.grad`, and what `zero_grad` does to it there.
_HANDLERS: dict[Any, Callable[..., Any]] = {
    _aten.detach.default: lambda gradient: PooledGradient(gradient, gradient._contents),
    _aten.new_empty_strided.default: lambda gradient, *_, **__: PooledGradient(gradient, []),
    _aten.copy_.default: _copy_to,
    _aten.add.Tensor: _sum,
    _aten.add_.Tensor: _add_to,
    _aten.zero_.default: _zero,
}
