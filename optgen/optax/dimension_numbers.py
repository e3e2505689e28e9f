"""optax's `muon_weight_dimension_numbers`, which say of each leaf which axes are its inputs and which its outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from optax.contrib import MuonDimensionNumbers

from optgen.errors import SettingError
from optgen.optax.leaves import flatten
from optgen.optax.rearranged import Arrange, Arrangement, rearranged
from optgen.optax.rule import Mask
from optgen.optax.transformation import Transformation

ARGUMENT = "muon_weight_dimension_numbers"


def with_dimension_numbers(
    make: Callable[[Sequence[Mask]], Transformation], masks: Sequence[Mask], numbers: Any
) -> Transformation:
    """Shows the rule each leaf that has dimension numbers as a stack of matrices, and keeps its state in that form.

    `make` returns the rule's transformation for a list of masks.
    """

    def prepare(params: Any) -> tuple[Transformation, Arrange]:
        names, _, structure = flatten(params)
        axes = _for_each_leaf(numbers, params)
        # A mask that is a function must see the shapes that the user knows.
        settled = [mask._replace(tree=structure.unflatten(mask.leaves(params))) for mask in masks]
        chosen = Mask(ARGUMENT, structure.unflatten([each is not None for each in axes]), {"use_muon": False})
        return make([*settled, chosen]), lambda index, shape: _as_matrices(names[index], shape, axes[index])

    return rearranged(prepare)


def _for_each_leaf(numbers: Any, params: Any) -> list[Any]:
    """Returns each leaf's dimension numbers, given a prefix of the params' structure or a function that returns one."""
    found: list[Any] = []
    try:
        jax.tree.map(
            lambda axes, subtree: found.extend([axes] * len(jax.tree.leaves(subtree))),
            numbers(params) if callable(numbers) else numbers,
            params,
            is_leaf=lambda node: node is None or isinstance(node, MuonDimensionNumbers),
        )
    except ValueError as error:
        raise SettingError(f"`{ARGUMENT}` must have the params' structure: {error}") from None
    return found


def _as_matrices(name: str, shape: tuple[int, ...], numbers: Any) -> Arrangement | None:
    """Returns the arrangement that makes a leaf a stack of (inputs, outputs) matrices, or None if it needs none."""
    if numbers is None:
        return None
    if not isinstance(numbers, MuonDimensionNumbers):
        raise SettingError(f"`{ARGUMENT}` must hold MuonDimensionNumbers or None, but has {numbers!r} for {name!r}")
    given = [np.atleast_1d(axes).tolist() for axes in numbers]
    inputs, outputs = ([axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape)] for axes in given)
    if len(shape) < 2 or len({*inputs, *outputs}) != sum(map(len, given)):
        raise SettingError(f"`{ARGUMENT}` must name different axes of {name!r}, of shape {shape}, but has {numbers}")
    batch = [axis for axis in range(len(shape)) if axis not in (*inputs, *outputs)]
    matrix = (math.prod(shape[axis] for axis in axes) for axes in (inputs, outputs))
    order, merged = [*batch, *inputs, *outputs], (*(shape[axis] for axis in batch), *matrix)
    return None if (order, merged) == (sorted(order), shape) else Arrangement(shape, order, merged)
