"""Derivatives of a step, which computes its scalars in float64 even where the caller has x64 off.

Left to itself, JAX differentiates a jit or a scan after the step's own x64 scope has closed, and mixes in float32.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


def differentiated_as(plain: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` with the derivatives of `plain`, which must give the same results.

    The first argument of both is static.
    """
    # The lambda hides the function's default arguments, which `custom_jvp` would trace.
    wrapped = jax.custom_jvp(lambda *arguments: function(*arguments), nondiff_argnums=(0,))
    wrapped.defjvp(functools.partial(_with_tangents, plain), symbolic_zeros=True)
    return wrapped


def _with_tangents(plain: Callable[..., Any], static: Any, arguments: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Differentiates `plain` by only the arrays that have a tangent.

    A zero tangent would give NaN where it meets the infinite slope of a root at 0.
    """
    structure: Any
    arrays, structure = jax.tree.flatten(arguments)
    varying = {i: tangent for i, tangent in enumerate(jax.tree.leaves(tangents)) if type(tangent) is not SymbolicZero}
    seen = []  # the results' tangents, before jax.jvp turns the absent ones into zeros

    def watch(results: Sequence[Any], found: Sequence[Any]) -> Any:
        seen.append(found[0])
        return results[0], found[0]

    watched = jax.custom_jvp(lambda results: results)
    watched.defjvp(watch, symbolic_zeros=True)

    def of_varying(chosen: dict[int, Any]) -> Any:
        return watched(plain(static, *structure.unflatten([chosen.get(i, array) for i, array in enumerate(arrays)])))

    with jax.enable_x64(True):
        results, filled = jax.jvp(of_varying, ({i: arrays[i] for i in varying},), (varying,))
    return results, seen[0] if seen else filled
