"""A test case as plain data, from which every array can be made again."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from optgen.check.arrays import (
    LAYOUTS,
    ORDINARY_VALUES,
    PARAM_LAYOUTS,
    VALUES,
    as_laid_out,
    draw_ids,
    draw_offsets,
    draw_values,
    draw_weights,
)
from optgen.check.intervals import Array
from optgen.dtypes import FLOATS
from optgen.errors import UsageError
from optgen.plan.tensors import Layout

IDS, OFFSETS, POOLED, WEIGHTS = "row ids", "offsets", "pooled grad", "weights of the ids"


@dataclass(frozen=True)
class CaseTensor:
    """One tensor of a case: its shape, dtypes and layouts, and the kinds of values that it is given."""

    shape: tuple[int, ...] = ()
    name: str = "weight"
    grouped: bool = False  # whether it has the settings of `Case.group`
    dtype: str = "float32"
    grad_dtype: str = "float32"  # of its inputs too
    id_dtype: str | None = None  # None for dense gradients
    layout: str = "contiguous"
    grad_layout: str = "contiguous"
    values: str = "normal"
    grads: tuple[str | None, ...] = ("normal",)  # the kind of values in each step; None for no gradient
    seed: int = 0


@dataclass(frozen=True)
class Case:
    """A model, its settings and the steps that it takes."""

    tensors: tuple[CaseTensor, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    group: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # The keywords of each step. An input finer than the model is given as a kind of values.
    steps: tuple[Mapping[str, Any], ...] = field(default=({},), hash=False)
    earlier_steps: int = 0  # what the step counts start from
    later_steps: int = 0  # They go through `steps` again with new values, and only their end is checked.

    @property
    def length(self) -> int:
        return len(self.steps) + self.later_steps

    def keywords(self, index: int) -> Mapping[str, Any]:
        return self.steps[index % len(self.steps)]

    def first_param(self, position: int) -> Array:
        tensor = self.tensors[position]
        return draw_values(tensor.values, tensor.shape, tensor.dtype, np.random.default_rng(tensor.seed))

    def draw(self, position: int, index: int, inputs: Mapping[str, Layout]) -> dict[str, Array]:
        """Draws a tensor's gradient and inputs for a step, by name. It returns none if the tensor sits the step out."""
        tensor, count = self.tensors[position], len(self.steps)
        if (kind := tensor.grads[index % count]) is None:
            return {}
        # Counted from the last of `steps`, so that dropping earlier ones leaves a failing step its values.
        random = np.random.default_rng([tensor.seed, (count - index) % 2**32])
        arrays = _draw_gradient(tensor, kind, random)
        for name, layout in inputs.items():
            arrays[name] = draw_values(self.keywords(index)[name], layout.shape, layout.dtype, random)
        return {name: as_laid_out(values, tensor.grad_layout) for name, values in arrays.items()}

    @property
    def keys(self) -> list[str]:
        return [f"layer{position}.{tensor.name}" for position, tensor in enumerate(self.tensors)]

    @property
    def is_ordinary(self) -> bool:
        """Says whether its values are such as training meets, so that its run is compared with the reference's."""
        return {kind for tensor in self.tensors for kind in (tensor.values, *tensor.grads)} <= {*ORDINARY_VALUES, None}

    @property
    def has_float64(self) -> bool:
        return any("float64" in (tensor.dtype, tensor.grad_dtype) for tensor in self.tensors)

    def with_tensor(self, position: int, **changes: Any) -> Case:
        tensors = list(self.tensors)
        tensors[position] = replace(tensors[position], **changes)
        return replace(self, tensors=tuple(tensors))

    def with_step(self, index: int, keywords: Mapping[str, Any]) -> Case:
        return replace(self, steps=(*self.steps[:index], keywords, *self.steps[index + 1 :]))


def _draw_gradient(tensor: CaseTensor, kind: str, random: np.random.Generator) -> dict[str, Array]:
    """Draws a gradient's arrays. The tensor's seed picks the form of a sparse one, which is the same in every step."""
    if tensor.id_dtype is None:
        return {"grad": draw_values(kind, tensor.shape, tensor.grad_dtype, random)}
    ids, form = draw_ids(tensor.shape, tensor.id_dtype, tensor.seed, random), tensor.seed % 5
    if form < 2 or tensor.grad_layout == "broadcast":  # Offsets that are all equal are not valid.
        return {IDS: ids, "grad": draw_values(kind, ids.shape + tensor.shape[1:], tensor.grad_dtype, random)}
    arrays, bags = {IDS: ids}, len(ids)
    if ids.ndim == 1:
        offsets = draw_offsets(len(ids), tensor.id_dtype, np.random.default_rng(tensor.seed))
        arrays[OFFSETS], bags = offsets if form == 2 else offsets[:-1], len(offsets) - 1
    if form == 4:
        arrays[WEIGHTS] = draw_weights(ids.shape, tensor.grad_dtype, random)
    return arrays | {POOLED: draw_values(kind, (bags, *tensor.shape[1:]), tensor.grad_dtype, random)}


def encode(backend: str, case: Case) -> str:
    def changed(record: Case | CaseTensor) -> dict[str, Any]:
        values = {item.name: getattr(record, item.name) for item in fields(record)}
        return {name: value for name, value in values.items() if value != getattr(type(record)(), name)}

    return json.dumps({"backend": backend, **changed(case)}, default=changed)


def decode(text: str) -> tuple[str, Case]:
    def frozen(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: frozen(item) for key, item in value.items()}
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    try:
        data = frozen(json.loads(text))
        backend, tensors = data.pop("backend"), tuple(CaseTensor(**tensor) for tensor in data.pop("tensors"))
        case = Case(tensors, **data)
        are_mappings = all(isinstance(each, dict) for each in (case.settings, case.group, *case.steps))
        are_valid = tensors and all(_is_valid(tensor, len(case.steps)) for tensor in tensors)
        are_counts = all(isinstance(count, int) and count >= 0 for count in (case.earlier_steps, case.later_steps))
        if not (are_valid and are_mappings and are_counts and case.steps):
            raise ValueError("its tensors or settings are malformed")
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"this is not a case as a failed check prints it: {error}") from error
    return backend, case


def _is_valid(tensor: CaseTensor, steps: int) -> bool:
    return (
        all(isinstance(number, int) and number >= 0 for number in (*tensor.shape, tensor.seed))
        and {tensor.dtype, tensor.grad_dtype} <= {*FLOATS}
        and tensor.id_dtype in (None, "int32", "int64")
        and tensor.layout in PARAM_LAYOUTS
        and tensor.grad_layout in LAYOUTS
        and tensor.values in VALUES
        and {*tensor.grads} <= {*VALUES, None}
        and len(tensor.grads) == steps
    )
