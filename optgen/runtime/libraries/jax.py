"""JAX arrays, on any device and under any sharding. They are immutable, so a step replaces them."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from optgen.errors import ArrayError
from optgen.plan.tensors import Layout, dense_strides
from optgen.runtime.libraries.base import Array, Library

_TRACED = "is traced: under jit, use optgen.optax or a generated xla.py, which are pure functions"


class JaxLibrary(Library):
    """Makes its arrays with x64 on, so that counts and other scalars are float64 whatever the user's setting."""

    name = "JAX"
    array_type = jax.Array
    is_mutable = False

    def signatures(self, arrays: Sequence[Array]) -> list[Hashable]:
        return [(array.shape, array.dtype, next(iter(array.sharding.device_set)).platform) for array in arrays]

    def layout_from(self, signature: Any) -> Layout:
        shape, dtype, platform = signature
        return Layout(shape, dense_strides(shape), dtype.name, platform)

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return [0] * len(arrays)  # Nothing is written in place, so nothing can overlap.

    def marks(self, arrays: Sequence[Array]) -> object:
        return [(array.shape, array.dtype, array.sharding, array.is_deleted()) for array in arrays]

    def freed(self, arrays: Sequence[Array]) -> list[int]:
        return [index for index, array in enumerate(arrays) if array.is_deleted()]

    def full(
        self, like: Array, shape: tuple[int, ...], dtype: str, fill: float | None, order: Sequence[int] = ()
    ) -> Array:
        sharding = like.sharding
        if shape != like.shape and isinstance(sharding, jax.NamedSharding):
            is_by_row = len(shape) > 1 and shape[:1] == like.shape[:1]
            sharding = sharding.update(spec=sharding.spec[: int(is_by_row)])
        with jax.enable_x64(True):
            return jnp.full(shape, 0 if fill is None else fill, dtype, device=sharding if like.committed else None)

    def to_numpy(self, array: Array) -> npt.NDArray[Any]:
        return np.asarray(array)

    def assign(self, target: Array, source: Array) -> Array:
        if isinstance(source, np.ndarray):
            source = np.array(source, target.dtype)  # It is copied, since JAX may adopt the memory.
        with jax.enable_x64(True):
            return jax.device_put(source, target.sharding if target.committed else None)

    def copy(self, array: Array, order: Sequence[int] = ()) -> Array:
        return array

    def as_gradient(self, value: object) -> Any:
        if isinstance(value, jax.core.Tracer):
            raise ArrayError(f"a gradient {_TRACED}")
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufV":
            with jax.enable_x64(True):
                return jnp.array(value)
        return super().as_gradient(value)

    def check_param(self, array: Array, label: str) -> None:
        if isinstance(array, jax.core.Tracer):
            raise ArrayError(f"{label} {_TRACED}")
        if array.is_deleted():
            raise ArrayError(f"{label} has been deleted or donated")


LIBRARY = JaxLibrary()
