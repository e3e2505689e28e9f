"""Chooses between a custom call and plain XLA at lowering, the first moment at which that can be known.

While jit traces, an array's type need not show that it will be sharded, and XLA would gather a sharded array whole to
hand it to a custom call. Lowering knows the platform and the number of devices.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.extend.core
from jax.interpreters import batching, mlir

from optgen.errors import BackendError
from optgen.runtime.native.ffi_handler import PLATFORMS
from optgen.runtime.toolchain import find_cxx

Held = TypeVar("Held")
Given = TypeVar("Given")
Flat = Callable[..., list[Any]]  # of a platform, or None for plain XLA, and then the leaves

_primitive: Any = jax.extend.core.Primitive("optgen_step")
_primitive.multiple_results = True


def on_one_device(step: Callable[[Held, Given, str | None], Held], held: Held, given: Given) -> Held:
    """Calls `step(held, given, platform)`, where the platform is None unless the program is for one CPU or GPU.

    None is for sharded programs, vmap and jax.export. The result has the types of `held`, and no derivative.
    """
    structure: Any
    leaves, structure = jax.tree.flatten((held, given))
    if find_cxx() is None or not all(jax.typeof(leaf).sharding.mesh.empty for leaf in leaves):
        return step(held, given, None)
    held_structure: Any = jax.tree.structure(held)

    def flat(platform: str | None, *arrays: Any) -> list[Any]:
        with jax.enable_x64(True):  # Transformations and lowering come after the caller's own setting has lapsed.
            old_held, old_given = structure.unflatten(arrays)
            results = held_structure.flatten_up_to(step(old_held, old_given, platform))
            return [jax.lax.convert_element_type(new, old.dtype) for new, old in zip(results, arrays, strict=False)]

    result: Held = held_structure.unflatten(_primitive.bind(*leaves, step=flat, count=held_structure.num_leaves))
    return result


def _types(*types: Any, step: Flat, count: int) -> list[Any]:
    return [each.update(weak_type=False) for each in types[:count]]


def _eagerly(*arrays: Any, step: Flat, count: int) -> list[Any]:
    return step(None, *map(jax.numpy.asarray, arrays))


def _lower(context: Any, *values: Any, step: Flat, count: int) -> Any:
    def lowered(platform: str | None) -> Any:
        with jax.enable_x64(True):
            return mlir.lower_fun(functools.partial(step, platform))(context, *values)

    module = context.module_context
    platform, *others = context.platforms or module.platforms
    is_alone = isinstance(module.axis_context, mlir.ShardingContext) and module.axis_context.num_devices == 1
    if is_alone and platform in PLATFORMS and not others and not module.lowering_parameters.for_export:
        try:
            return lowered(platform)
        except BackendError as error:
            warnings.warn(f"optgen's kernels are not available, so XLA runs the step: {error}", stacklevel=1)
    return lowered(None)


def _batched(arrays: Sequence[Any], axes: Sequence[int | None], *, step: Flat, count: int) -> tuple[Any, list[int]]:
    return jax.vmap(functools.partial(step, None), tuple(axes))(*arrays), [0] * count


_primitive.def_abstract_eval(_types)
_primitive.def_impl(_eagerly)
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _batched
