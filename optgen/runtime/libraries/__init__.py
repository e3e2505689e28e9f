"""The array libraries. Each is imported only when one of its arrays turns up."""

import functools
import importlib
from typing import Any

import numpy as np
import numpy.typing as npt

from optgen.runtime.libraries.base import Library

_MODULES = {"numpy": "numpy", "torch": "torch", "cupy": "cupy", "pycuda": "pycuda", "jax": "jax", "jaxlib": "jax"}


@functools.cache
def _library_of_type(kind: type) -> Library | None:
    for ancestor in kind.__mro__:
        package = ancestor.__module__.partition(".")[0]
        if package in _MODULES:
            library: Library = importlib.import_module(f"{__name__}.{_MODULES[package]}").LIBRARY
            return library
    return None


def library_of(array: object) -> Library | None:
    kind: type = type(array)
    library = _library_of_type(kind)
    return library if library is not None and isinstance(array, library.array_type) else None


def to_numpy(value: object) -> npt.NDArray[Any]:
    library = library_of(value)
    return np.asarray(value) if library is None else library.to_numpy(value)


def dtype_of(value: Any) -> str:
    """Names the dtype of an array of any library and layout. A plain number counts as float64."""
    return str(getattr(value, "dtype", "float64")).removeprefix("torch.")
