"""`nn.EmbeddingBag`, with a gradient that keeps a row for each bag where torch's has one for each id."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from optgen.rows import BAD_OFFSETS, PADDING_ID, Bags
from optgen.runtime.libraries.torch_pooled import PooledGradient, bag_of_each_id, starts_of


class EmbeddingBag(nn.EmbeddingBag):
    """With `sparse=True`, optgen's optimizers read the gradient of `weight` as `optgen.Bags`.

    To all other code, that gradient is the sparse tensor that `nn.EmbeddingBag` gives.
    """

    _has_run_in_ddp = False

    def forward(
        self, input: torch.Tensor, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        # TorchScript has no `super()`, and reads no further than this branch.
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._look_up(self.weight, input, offsets, per_sample_weights)
        if self._can_pool() and not input.is_nested:
            return _pool(self.weight, per_sample_weights, input, offsets, self)
        return self._look_up(self.weight, input, offsets, per_sample_weights)

    def _look_up(
        self, table: torch.Tensor, ids: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None
    ) -> torch.Tensor:
        return nn.functional.embedding_bag(
            ids,
            table,
            offsets,
            max_norm=self.max_norm,
            norm_type=self.norm_type,
            scale_grad_by_freq=self.scale_grad_by_freq,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )

    def _can_pool(self) -> bool:
        if not self.sparse or self.mode == "max" or self.scale_grad_by_freq:
            return False
        # DDP needs torch's own gradient, also where activation checkpointing repeats this call outside of DDP's.
        if DistributedDataParallel._active_ddp_module is not None:
            self._has_run_in_ddp = True
        if self._has_run_in_ddp or not torch.is_grad_enabled():
            return False
        # Whatever computed the weight needs torch's own gradient too.
        if type(weight := self.weight) is not nn.Parameter or not weight.requires_grad:
            return False
        # Exports and `torch.func` take only torch's operators. In torch 2.11, `is_exporting()` also holds in `compile`.
        is_exported = torch.compiler._is_exporting_flag or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        if is_exported or torch._C._are_functorch_transforms_active():
            return False
        # A graph's replay would write to tensors that a pooled gradient may have since joined, expanded or dropped.
        return not (weight.is_cuda and torch.cuda.is_current_stream_capturing())


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: torch.Tensor, weights: Any, ids: Any, offsets: Any, module: EmbeddingBag) -> Any:
        if offsets is not None and ids.ndim == offsets.ndim == 1:  # torch names any other shape's fault
            _check_offsets(offsets, len(ids), module.include_last_offset)
        pooled = module._look_up(table.detach(), ids, offsets, weights)
        # As in torch, the table may change before the backward pass unless the weights' gradient needs it.
        ctx.save_for_backward(table if ctx.needs_input_grad[1] else None, weights, ids, offsets)
        ctx.table, ctx.is_mean, ctx.padding_idx = table, module.mode == "mean", module.padding_idx
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # The guard against a second derivative is slow, and only `create_graph` needs it.
        return (_guarded_gradients if torch.is_grad_enabled() else _gradients)(ctx, grad)


def _gradients(ctx: Any, grad: torch.Tensor) -> Any:
    table, weights, ids, offsets = ctx.saved_tensors
    # The caller may reuse any of these tensors before the step, so the gradient has copies.
    bags = Bags(_copy(ids), _copy(offsets), _copy(grad), _copy(weights))
    if ctx.padding_idx is not None:
        bags.indices.masked_fill_(ids == ctx.padding_idx, PADDING_ID)
    if ctx.is_mean:
        bags.values.div_(_sizes(bags).clamp(min=1)[:, None])
    weights_grad = None
    if table is not None:
        places = ids.reshape(-1).long(), starts_of(bags).long(), bag_of_each_id(bags)
        padding_idx = -1 if ctx.padding_idx is None else ctx.padding_idx
        weights_grad = _weights_backward(bags.values, table, *places, 0, padding_idx).view(ids.shape)
    table_grad = PooledGradient(ctx.table, [bags])
    # A hook may return another gradient, which autograd takes only if both are of one type.
    return table_grad.expanded() if ctx.table._backward_hooks else table_grad, weights_grad, None, None, None


_guarded_gradients = torch.autograd.function.once_differentiable(_gradients)
_pool: Callable[..., torch.Tensor] = torch.compiler.disable(_Pooling.apply)  # type: ignore[no-untyped-call]
_weights_backward = torch.ops.aten._embedding_bag_per_sample_weights_backward


def _check_offsets(offsets: torch.Tensor, count: int, has_last: bool) -> None:
    """Checks the offsets now: torch lets some bad ones pass, and joining or expanding gradients would hide them."""
    bounds = offsets if has_last else nn.functional.pad(offsets, (0, 1), value=count)
    are_good = (bounds[:1] == 0).all() & (bounds.diff() >= 0).all() & (bounds[-1:] == count).all()
    torch._assert_async(are_good, BAD_OFFSETS.format("an EmbeddingBag"))


def _copy(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)


def _sizes(bags: Bags) -> torch.Tensor:
    """Counts the ids in each bag, apart from padding."""
    before = nn.functional.pad((bags.indices.reshape(-1) != PADDING_ID).cumsum(0), (1, 0))
    return torch.diff(before[starts_of(bags)], append=before[-1:])
