"""Handles dtypes by name. NumPy learns "bfloat16" from ml_dtypes, which is slow to import and so loaded on demand."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

FLOATS = ("float64", "float32", "bfloat16", "float16")  # what a parameter, a gradient or an input may be
FLOATS_IN_WORDS = f"{', '.join(FLOATS[:-1])} or {FLOATS[-1]}"


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401

    return np.dtype(name)


def named_dtypes(settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the names of the torch, NumPy or JAX dtypes among the settings, since a checkpoint holds only names."""
    names = {}
    for key in ("state_dtype", "matmul_dtype"):
        value = settings.get(key)
        if (type(value).__module__, type(value).__name__) == ("torch", "dtype"):
            names[key] = str(value).removeprefix("torch.")
        elif isinstance(value, np.dtype) or (isinstance(value, type) and hasattr(value, "dtype")):
            with contextlib.suppress(TypeError, ValueError):  # What is no dtype is refused as any bad value is.
                names[key] = np.dtype(value).name
    return names


def itemsize(name: str) -> int:
    return 2 if name == "bfloat16" else np.dtype(name).itemsize


def working_dtype(param_dtype: str) -> str:
    """Returns the dtype that a rule computes its elements in."""
    return "float64" if param_dtype == "float64" else "float32"
