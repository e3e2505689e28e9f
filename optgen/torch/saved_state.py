"""A tensor's state as a state dict holds it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from optgen.ir.codecs import SCALE_SUFFIX
from optgen.torch.distributed import is_dtensor, wrapped_shard


def as_saved(state: Mapping[str, Any]) -> dict[str, Any]:
    """Views int16 states as bfloat16, since neither gloo nor NCCL can gather or scatter int16."""
    return _reinterpreted(state, torch.int16, torch.bfloat16)


def as_used(state: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `as_saved`."""
    return _reinterpreted(state, torch.bfloat16, torch.int16)


def _reinterpreted(state: Mapping[str, Any], source: torch.dtype, target: torch.dtype) -> dict[str, Any]:
    dtypes = {name: getattr(value, "dtype", None) for name, value in state.items()}
    scales = (name + SCALE_SUFFIX for name, dtype in dtypes.items() if dtype in (torch.int8, torch.uint8))
    names = [name for name in ("param.remainder", *scales) if dtypes.get(name) == source]
    return {**state, **{name: _viewed(state[name], target) for name in names}}


def _viewed(tensor: Any, dtype: torch.dtype) -> Any:
    if not is_dtensor(tensor):
        return tensor.view(dtype)
    local = tensor._local_tensor.view(dtype)
    return wrapped_shard(local, tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())
