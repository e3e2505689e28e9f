"""One thing to time: a rule, its settings and a workload, with the bytes that a step of it has to move."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from optgen.bench.workloads import Shape, Workload
from optgen.dtypes import itemsize
from optgen.language.diagnostics import SpecError
from optgen.language.resolve import load_spec
from optgen.language.settings import loss_input
from optgen.lowering.defaults import resolve_settings
from optgen.plan.driver import plan
from optgen.plan.settings import settings_of
from optgen.plan.tensors import TensorType, typical_tensor

Step = Callable[[], object]


@dataclass(frozen=True)
class Contender:
    name: str
    role: Literal["optgen", "peer", "reference"]
    build: Callable[[], Step]  # allocates the state
    is_replay: bool = False  # of a CUDA graph
    steps_per_call: int = 1
    is_in_place: bool = False  # known to make no temporaries of the size of a tensor
    has_own_arrays: bool = False  # and not the params and gradients that the others share


@dataclass(frozen=True)
class Case:
    source: str  # a catalogue name or a path
    rule: str  # the spec's name
    workload: Workload
    dtype: str
    settings: Mapping[str, Any]
    moved_bytes: float  # by the scheduled passes of one step
    state_bytes: int
    has_products: bool  # so that arithmetic, not memory, bounds the step

    @property
    def inputs(self) -> dict[str, Any]:
        """For each step."""
        return loss_input(load_spec(self.source), 1.0)

    @property
    def param_bytes(self) -> int:
        return self.workload.elements * itemsize(self.dtype)

    @property
    def array_bytes(self) -> int:
        """Of the params and every set of gradients."""
        workload = self.workload
        if workload.ids:
            widths = sum(width for _, width in workload.shapes)
            return self.param_bytes + workload.ids * widths * itemsize(self.dtype)
        return self.param_bytes * (3 if workload.gradients == "moving" else 2)


def tensor_name(position: int) -> str:
    return f"tensor{position}"


def presence(workload: Workload) -> list[list[bool]]:
    """Which tensors have a gradient, for each step of a cycle."""
    count = len(workload.shapes)
    if workload.gradients != "missing":
        return [[True] * count] * (2 if workload.gradients == "moving" else 1)
    return [[position % 5 != step for position in range(count)] for step in range(5)]


def make_case(source: str, workload: Workload, dtype: str, settings: Mapping[str, Any]) -> Case:
    """Leaves out the tensors whose shape the rule refuses, and raises if it refuses all. Sparse steps are lazy."""
    spec = load_spec(source)
    settings = {"lazy": True, **settings} if workload.ids else dict(settings)
    groups = [settings_of(spec, resolve_settings(spec, settings))]
    tensors: dict[Shape, TensorType] = {}
    refusals = []
    for shape in dict.fromkeys(workload.shapes):
        tensor = typical_tensor(dtype, shape, tensor_name(0), is_sparse=bool(workload.ids))
        try:
            plan(spec, groups, [tensor], "cpu")
            tensors[shape] = tensor
        except SpecError as error:
            refusals.append(error)
    if not tensors:
        raise refusals[0]
    workload = replace(workload, shapes=[shape for shape in workload.shapes if shape in tensors])
    step = plan(spec, groups, list(tensors.values()), "cpu")
    bindings = {member.tensor.param.shape: member.binding for member in step.members}
    rates = {shape: step.schedule.bytes_per_element(step.variant_of(each)) for shape, each in bindings.items()}
    sizes = {shape: sum(buffer.size for buffer in each.buffers) for shape, each in bindings.items()}
    if workload.ids:
        moved = _sparse_bytes(workload, rates, itemsize(dtype), bool(settings["lazy"]))
    else:
        shares = np.mean(presence(workload), axis=0).tolist()
        moved = sum(
            share * rates[shape] * math.prod(shape) for share, shape in zip(shares, workload.shapes, strict=True)
        )
    state_bytes = sum(sizes[shape] for shape in workload.shapes)
    has_products = any(binding.program.has_products for binding in step.bindings)
    return Case(source, spec.name, workload, dtype, settings, moved, state_bytes, has_products)


def _sparse_bytes(workload: Workload, rates: Mapping[Shape, float], size: int, is_lazy: bool) -> float:
    """The gradient is read for each id, and the rest for each row that the rule runs on."""
    total = 0.0
    for shape, ids in zip(workload.shapes, workload.draw_ids(), strict=True):
        rows = len(np.unique(ids)) if is_lazy else shape[0]
        total += shape[1] * (rows * (rates[shape] - size) + len(ids) * size)
    return total
