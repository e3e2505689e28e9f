"""A compiler for optimizers: an update rule in, fused CUDA, CPU, NumPy and XLA kernels out."""

import importlib
from typing import TYPE_CHECKING, Any

from optgen import process  # noqa: F401  # it must see the process that imports optgen
from optgen.errors import ArrayError, BackendError, CheckpointError, Error, SettingError, UsageError
from optgen.rows import PADDING_ID, Bags, Rows

if TYPE_CHECKING:
    from optgen import optax as optax
    from optgen import schedules as schedules
    from optgen import torch as torch
    from optgen.against import compare
    from optgen.language.diagnostics import SpecError, SpecWarning
    from optgen.language.resolve import catalogue
    from optgen.optimizer import Optimizer, load
    from optgen.tracing import trace

__all__ = [
    "PADDING_ID",
    "ArrayError",
    "BackendError",
    "Bags",
    "CheckpointError",
    "Error",
    "Optimizer",
    "Rows",
    "SettingError",
    "SpecError",
    "SpecWarning",
    "UsageError",
    "catalogue",
    "compare",
    "load",
    "trace",
]

# Loaded on first use: the compiler for a quick import, the adapters because their frameworks are optional.
_HOMES = {
    "Optimizer": "optimizer",
    "load": "optimizer",
    "compare": "against",
    "trace": "tracing",
    "SpecError": "language.diagnostics",
    "SpecWarning": "language.diagnostics",
    "catalogue": "language.resolve",
}
_SUBMODULES = ("optax", "schedules", "torch")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"optgen.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"optgen.{name}")
    raise AttributeError(f"module 'optgen' has no attribute {name!r}")
