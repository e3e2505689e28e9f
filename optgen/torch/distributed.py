"""What the engine needs from torch.distributed, and the set-ups in which it cannot see the whole model."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from optgen.process import callers

_INT64 = torch.iinfo(torch.int64)


@dataclass(unsafe_hash=True)
class ProcessRanks:
    """Implements `Ranks` with a process group."""

    group: Any
    size: int
    rank: int
    device_type: str  # the mesh's: under NCCL, a shard that FSDP has offloaded to the CPU must travel through the GPU

    def all_to_all(self, send: Sequence[torch.Tensor], receive: Sequence[torch.Tensor]) -> None:
        # The parts go through flat buffers, since they are strided and gloo has no other all-to-all.
        sent, wanted = [part.numel() for part in send], [part.numel() for part in receive]
        source, target = (send[0].new_empty(sum(n), device=self._device_for(send[0])) for n in (sent, wanted))
        for flat, part in zip(source.split_with_sizes(sent), send, strict=True):
            flat.view(part.shape).copy_(part)
        carrier = torch.bfloat16 if source.dtype == torch.int16 else source.dtype  # No backend moves int16.
        dist.all_to_all_single(target.view(carrier), source.view(carrier), wanted, sent, self.group)
        for flat, part in zip(target.split_with_sizes(wanted), receive, strict=True):
            part.copy_(flat.view(part.shape))

    def all_reduce(self, array: torch.Tensor, combine: str) -> None:
        carried = array.to(self._device_for(array))
        if combine == "add":
            dist.all_reduce(carried, dist.ReduceOp.SUM, self.group)
            array.copy_(carried)
            return
        # A collective's own max and min may drop a NaN. So integers go instead, and a NaN as the one that wins.
        op, nan = (dist.ReduceOp.MAX, _INT64.max) if combine == "max" else (dist.ReduceOp.MIN, _INT64.min)
        keys = _ordered(carried.view(torch.int64)).masked_fill_(carried.isnan(), nan)
        dist.all_reduce(keys, op, self.group)
        array.view(torch.int64).copy_(_ordered(keys))

    def _device_for(self, array: torch.Tensor) -> torch.device:
        return torch.device(self.device_type) if array.is_cpu else array.device


def _ordered(bits: torch.Tensor) -> torch.Tensor:
    """Maps the bits of float64 numbers to integers that sort as the numbers do, and maps those back."""
    return torch.where(bits < 0, bits ^ _INT64.max, bits)


def is_instance(value: object, module: str, name: str) -> bool:
    """Tests for a class without importing its module, which is slow, and absent from some builds of torch."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def wrapped_shard(
    local: torch.Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int], strides: Sequence[int]
) -> Any:
    """Wraps this very tensor in a DTensor. `DTensor.from_local` would copy an offloaded shard to the mesh's device."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(torch.Size(shape), tuple(strides), local.dtype))
    return DTensor(local, spec, requires_grad=False)


def is_flattened(param: torch.Tensor) -> bool:
    """Whether FullyShardedDataParallel has cut the parameter from a flat buffer, and so hidden its whole shape."""
    return getattr(param, "_fsdp_flattened", False)


def enclosing_zero() -> Any:
    """Finds on the call stack the ZeroRedundancyOptimizer that is constructing this optimizer, if any."""
    for frame in callers():
        owner = frame.f_locals.get("self") if "zero_redundancy_optimizer" in frame.f_code.co_filename else None
        if is_instance(owner, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
            return owner
    return None


def is_probed() -> bool:
    """Whether this step is the one by which torch.distributed.checkpoint makes a new optimizer show its state.

    That step has zero gradients and an `lr` of 0, but a real one may too. So again only the call stack tells.
    """
    return any(frame.f_code.co_name.endswith("init_optim_state") for frame in callers())


def is_set_by_distributed_checkpoint() -> bool:
    """Whether this state dict comes from `set_state_dict`, and so may lack some of its checkpoint's keys."""
    return any(frame.f_code.co_name == "_load_optim_state_dict" for frame in callers())
