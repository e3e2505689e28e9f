"""One thing to time: a rule, its settings and a workload, with its random arrays and the bytes that a step moves."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from optgen.bench.workloads import Shape, Workload
from optgen.dtypes import itemsize, numpy_dtype
from optgen.language.diagnostics import SpecError
from optgen.language.resolve import load_spec
from optgen.language.settings import loss_input
from optgen.lowering.defaults import resolve_settings
from optgen.plan.driver import plan
from optgen.plan.forecast import forecast, period
from optgen.plan.settings import settings_of
from optgen.plan.tensors import TensorType, typical_tensor
from optgen.rows import Bags, Rows

_SCALE = 0.02
_LONGEST_PERIOD = 200  # A rule that refreshes more seldom is timed between its refreshes.
_POOL = 2**20 + 7  # random numbers that the host repeats, since drawing a billion takes longer than timing them

Stepper = Callable[[], object]  # each call takes a step


@dataclass(frozen=True)
class Contender:
    name: str
    role: Literal["optgen", "peer", "reference"]
    build: Callable[..., Stepper]  # allocates the state
    is_replay: bool = False  # of a CUDA graph
    steps_per_call: int = 1
    is_in_place: bool = False  # known to make no temporaries of the size of a tensor
    has_own_arrays: bool = False  # whether it leaves alone the params and gradients that the others share
    make_arrays: Callable[[], ParamsAndGrads] | None = None  # makes its own, if `build` takes them

    def start(self, synchronize: Callable[[], None]) -> tuple[Stepper, float]:
        """Builds the step and runs it once. Returns it, and the milliseconds that took without making the arrays."""
        arrays = [self.make_arrays()] if self.make_arrays else []
        synchronize()
        began = time.perf_counter()
        step = self.build(*arrays)
        step()
        synchronize()
        return step, 1e3 * (time.perf_counter() - began)


@dataclass(frozen=True)
class BenchCase:
    source: str  # a catalogue name or a path
    rule: str  # the spec's name
    workload: Workload
    dtype: str
    settings: Mapping[str, Any]
    moved_bytes: float  # by the scheduled passes of one step that takes no periodic branch
    state_bytes: int
    has_products: bool  # so that arithmetic, not memory, bounds the step
    period: int  # steps from one refresh to the next; a turn takes whole periods

    @property
    def inputs(self) -> dict[str, Any]:
        """The rule's inputs, which every step is given."""
        return loss_input(load_spec(self.source), 1.0)

    @property
    def param_bytes(self) -> int:
        return self.workload.elements * itemsize(self.dtype)

    @property
    def array_bytes(self) -> int:
        """The size of the params and every set of gradients."""
        workload = self.workload
        if workload.ids:
            widths = sum(width for _, width in workload.shapes)
            return self.param_bytes + (workload.bags or workload.ids) * widths * itemsize(self.dtype)
        return self.param_bytes * (3 if workload.gradients == "moving" else 2)


def _presence(workload: Workload) -> list[list[bool]]:
    """Says for each step of a cycle which tensors have a gradient."""
    count = len(workload.shapes)
    if workload.gradients != "missing":
        return [[True] * count] * (2 if workload.gradients == "moving" else 1)
    return [[position % 5 != step for position in range(count)] for step in range(5)]


def make_case(source: str, workload: Workload, dtype: str, settings: Mapping[str, Any]) -> BenchCase:
    """Leaves out the tensors whose shape the rule refuses, and raises if it refuses all. Sparse steps are lazy."""
    spec = load_spec(source)
    settings = {"lazy": True, **settings} if workload.ids else dict(settings)
    groups = [settings_of(spec, resolve_settings(spec, settings), loss_input(spec, 1.0))]
    tensors: dict[Shape, TensorType] = {}
    refusals = []
    for shape in dict.fromkeys(workload.shapes):
        tensor = typical_tensor(dtype, shape, "tensor0", is_sparse=bool(workload.ids))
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
    steps = math.lcm(*(period(binding, _LONGEST_PERIOD) for binding in step.bindings))
    usual = step.running([forecast(member.binding)[0].program for member in step.members])
    variants = {member.tensor.param.shape: usual.variant_of(member.binding) for member in usual.members}
    rates = {shape: usual.schedule.bytes_per_element(variant, is_quiet=True) for shape, variant in variants.items()}
    sizes = {shape: sum(buffer.size for buffer in each.buffers) for shape, each in bindings.items()}
    if workload.ids:
        moved = _sparse_bytes(workload, rates, itemsize(dtype), bool(settings["lazy"]))
    else:
        shares = np.mean(_presence(workload), axis=0).tolist()
        moved = sum(
            share * rates[shape] * math.prod(shape) for share, shape in zip(shares, workload.shapes, strict=True)
        )
    state_bytes = sum(sizes[shape] for shape in workload.shapes)
    has_products = any(binding.program.has_products for binding in step.bindings)
    return BenchCase(source, spec.name, workload, dtype, settings, moved, state_bytes, has_products, steps)


def _sparse_bytes(workload: Workload, rates: Mapping[Shape, float], size: int, is_lazy: bool) -> float:
    """Counts a sparse step's bytes: the gradient for each id or bag, and the rest for each row that is stepped."""
    total = 0.0
    for shape, ids in zip(workload.shapes, workload.draw_ids(), strict=True):
        rows = len(np.unique(ids)) if is_lazy else shape[0]
        total += shape[1] * (rows * (rates[shape] - size) + (workload.bags or len(ids)) * size)
    return total


class ParamsAndGrads(NamedTuple):
    params: dict[str, Any]
    grads: list[dict[str, Any]]  # for each step of a cycle


def numpy_arrays(case: BenchCase) -> ParamsAndGrads:
    random = _host_random(case.dtype)

    def laid_out(shape: Shape) -> Any:
        if case.workload.channels_last and len(shape) == 4:
            return np.moveaxis(random((shape[0], *shape[2:], shape[1])), -1, 1)
        return random(shape)

    return _arrays(case, laid_out, np.asarray)


def torch_arrays(case: BenchCase, device: str) -> ParamsAndGrads:
    import torch

    def random(shape: Shape) -> Any:
        is_last = case.workload.channels_last and len(shape) == 4
        layout = torch.channels_last if is_last else torch.contiguous_format
        array = torch.empty(shape, dtype=getattr(torch, case.dtype), device=device, memory_format=layout)
        return array.uniform_(-_SCALE, _SCALE)

    return _arrays(case, random, functools.partial(torch.as_tensor, device=device))


def jax_arrays(case: BenchCase, device: str) -> ParamsAndGrads:
    import jax

    target, random = jax.devices(device)[0], _host_random(case.dtype)
    jax.config.update("jax_enable_x64", case.dtype == "float64")  # type: ignore[no-untyped-call]

    def place(array: Any) -> Any:
        # The copy is needed because JAX cannot donate memory that it borrows from NumPy.
        return jax.device_put(array, target).copy().block_until_ready()

    return _arrays(case, lambda shape: place(random(shape)), place)


def _host_random(dtype: str) -> Callable[[Shape], Any]:
    generator = np.random.default_rng(0)
    pool = generator.uniform(-_SCALE, _SCALE, 2 * _POOL).astype(numpy_dtype(dtype))

    def random(shape: Shape) -> Any:
        start = generator.integers(_POOL)
        return np.resize(pool[start : start + min(math.prod(shape), _POOL)], shape)

    return random


def _arrays(case: BenchCase, random: Callable[[Shape], Any], place_ids: Callable[[Any], Any]) -> ParamsAndGrads:
    workload = case.workload
    names = [f"tensor{position}" for position in range(len(workload.shapes))]

    def gradients() -> list[Any]:
        if not workload.ids:
            return list(map(random, workload.shapes))
        tables = zip(workload.shapes, workload.draw_ids(), strict=True)
        if not (bags := workload.bags):
            return [Rows(place_ids(ids), random((len(ids), *shape[1:]))) for shape, ids in tables]
        offsets = np.arange(0, workload.ids, workload.ids // bags)
        return [Bags(place_ids(ids), place_ids(offsets), random((bags, *shape[1:]))) for shape, ids in tables]

    cycle = _presence(workload)
    sets = [gradients() for _ in cycle] if workload.gradients == "moving" else [gradients()] * len(cycle)
    grads = [
        {name: grad if is_present else None for name, grad, is_present in zip(names, each, present, strict=True)}
        for each, present in zip(sets, cycle, strict=True)
    ]
    return ParamsAndGrads(dict(zip(names, map(random, workload.shapes), strict=True)), grads)
