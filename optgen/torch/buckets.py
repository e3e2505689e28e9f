"""Divides an optimizer's parameters among engines: one for each device, or with `in_backward` one for each bucket."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from optgen.ir.link import link
from optgen.ir.node import find
from optgen.ir.ops import REDUCTIONS
from optgen.language import syntax
from optgen.language.spec import Spec
from optgen.lowering.matrices import MATRIX_FUNCTIONS
from optgen.plan.step import Step
from optgen.plan.waves import LARGEST_CPU_BATCHED
from optgen.runtime.engine import Engine
from optgen.runtime.gradients import Viewed
from optgen.runtime.libraries.torch import LIBRARY
from optgen.runtime.parameters import Parameters
from optgen.runtime.runner import Outcome
from optgen.runtime.tensor import Owner
from optgen.torch.arguments import refuse_complex
from optgen.torch.distributed import is_flattened
from optgen.torch.errors import UnsupportedError
from optgen.torch.settings import ParamGroups, scheduled_ranges
from optgen.torch.tensors import TorchTensor
from optgen.torch.views import ComplexView, ShardView, View

BUCKET_BYTES = 32 * 2**20  # of gradients; more would hold memory, and less would cost launches
IN_BACKWARD = (
    "in_backward=True steps some tensors before the others have gradients: leave the option out, or, if you are "
    'clipping, clip each tensor by itself, as optgen.torch.load("clip_tensors(adamw)") does'
)
_grad_of = operator.attrgetter("grad")
_placements_of = operator.attrgetter("_spec.placements")
_shard_of = operator.attrgetter("_local_tensor")


class Bucket:
    """Parameters on one device that are stepped together."""

    is_divisible = True  # whether a step in backward may take some of them before the others

    def __init__(self, spec: Spec, tensors: list[TorchTensor], backend: str | None, model: Owner, hidden: str) -> None:
        """`hidden` says why the engine does not see the whole model, if it does not."""
        self.tensors = tensors
        self.params = [tensor.source for tensor in tensors]
        self._is_viewed = any(isinstance(tensor, View) for tensor in tensors)
        self._has_shards = any(isinstance(tensor, ShardView) for tensor in tensors)
        is_sharded = all(isinstance(tensor, ShardView) for tensor in tensors)
        self._placements = list(map(_placements_of, self.params)) if is_sharded else None
        self.engine = Engine(spec, tensors, backend, model, scheduled_ranges(spec))
        self.engine.parameters.on_plan = functools.partial(_admit, spec.name, tensors, hidden)

    def prepare(
        self, settings: ParamGroups, inputs: Mapping[str, Any], calls: int, grads: Iterable[Any] | None = None
    ) -> Callable[[], Outcome]:
        """Prepares a step, by default with each `.grad`. Inputs finer than the model come as dicts by parameter."""
        if inputs:
            inputs = {
                name: self._local(map(value.get, self.params)) if isinstance(value, dict) else value
                for name, value in inputs.items()
            }
        return self.engine.prepare(self._local(grads or map(_grad_of, self.params)), settings, inputs, calls)

    def settle(self, settings: ParamGroups, calls: int, shown: Collection[str]) -> None:
        """Finds out which states have started, and the program of each tensor that has state, for a state dict."""
        unbound = [place for place, tensor in enumerate(self.tensors) if tensor.entry and tensor.binding is None]
        self.engine.settle(settings, calls, shown, unbound)

    def _local(self, values: Iterable[Any]) -> Sequence[Any]:
        items = list(values)
        if not self._is_viewed:
            return items
        # This is the case after every backward pass of FSDP: the gradients are sharded exactly as their parameters are.
        if (
            self._placements
            and set(map(type, items)) == {type(self.params[0])}
            and list(map(_placements_of, items)) == self._placements
        ):
            return list(map(_shard_of, items))
        viewed = Viewed(items, lambda place, item: self.tensors[place].gradient(item))
        return list(viewed) if self._has_shards else viewed  # A DTensor has no address, and may need a collective.


class Place(NamedTuple):
    """What a step in backward needs to know about a parameter."""

    bucket: Bucket
    position: int
    size: int  # the bytes of its gradient that count against `BUCKET_BYTES`
    holders: int  # what `count_holders` gives while only the optimizer's trainable parameters share its memory


def buckets_of(
    spec: Spec, tensors: Sequence[TorchTensor], backend: str | None, model: Owner, zero: Any, in_backward: bool
) -> list[Bucket]:
    by_device: dict[torch.device, list[TorchTensor]] = {}
    for tensor in tensors:
        by_device.setdefault(tensor.param.device, []).append(tensor)
    if in_backward:
        buckets = []
        for each in by_device.values():
            whole = Parameters(spec, each, model, backend)  # It refuses tensors that share memory, in any buckets.
            # The library rounds a matrix according to its place in a batch, so the batches must be the ordinary step's.
            batched = list(filter(_is_batched, each)) if _has_matrix_work(spec) else []
            others = [tensor for tensor in each if not (batched and _is_batched(tensor))]
            for part in filter(None, [batched, *_parts(others)]):
                buckets.append(Bucket(spec, part, backend, model, IN_BACKWARD))
                buckets[-1].is_divisible = part is not batched
                buckets[-1].engine.parameters.backend.pools = whole.backend.pools
        return buckets
    hidden, remedy = "", "use DDP or fully_shard on one device a process, or clip before the step"
    if len(by_device) > 1:
        hidden = f"its parameters are on {' and '.join(map(str, by_device))}: {remedy}"
    elif zero is not None and zero.world_size > 1:
        hidden = f"ZeroRedundancyOptimizer gives each rank only some of the parameters: {remedy}"
    return [Bucket(spec, each, backend, model, hidden) for each in by_device.values()]


def places_in(buckets: Sequence[Bucket]) -> dict[int, Place]:
    """Maps each parameter's id to its place."""
    params = (param for bucket in buckets for param in bucket.params)
    sharers = Counter(map(_storage_of, filter(LIBRARY.is_addressable, params)))  # These are known not to overlap.
    places = {}
    for bucket in buckets:
        for index, tensor in enumerate(bucket.tensors):
            # FSDP computes with gathered copies, so whatever shares a shard's memory is harmless.
            holders = sys.maxsize if isinstance(tensor, ShardView) else 1 + sharers[_storage_of(tensor.source)]
            size = _gradient_bytes(tensor) if bucket.is_divisible else 0
            places[id(tensor.source)] = Place(bucket, index, size, holders)
    return places


def count_holders(param: torch.Tensor) -> int:
    """Counts the tensors that use a parameter's memory, plus one for the storage's Python object."""
    storage = param.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


def _storage_of(param: torch.Tensor) -> int:
    return int(param.untyped_storage()._cdata)


def _has_matrix_work(spec: Spec) -> bool:
    """Whether the rule has a product or a function of matrices, under any settings."""
    return any(
        (isinstance(node, syntax.Call) and node.function.text in MATRIX_FUNCTIONS and node not in spec.callees)
        or (isinstance(node, syntax.Binary) and node.operator == "@")
        for node in syntax.walk((spec.body, *spec.callees.values()))
    )


def _is_batched(tensor: TorchTensor) -> bool:
    return bool(tensor.source.is_cpu and tensor.source.numel() <= LARGEST_CPU_BATCHED)


def _gradient_bytes(tensor: TorchTensor) -> int:
    """Returns a gradient's size, which is the same on every rank so that all make the same collectives."""
    parts = math.prod(ranks.size for _, ranks in tensor.shard.splits) if tensor.shard else 1
    return int(tensor.source.numel() * tensor.source.element_size() // parts)


def _parts(tensors: Sequence[TorchTensor]) -> list[list[TorchTensor]]:
    """Divides the tensors into buckets from the last to the first, which is how gradients mostly arrive."""
    parts: list[list[TorchTensor]] = []
    room = 0
    for tensor in reversed(tensors):
        if (size := _gradient_bytes(tensor)) > room or not parts:
            # A bias stays with its weight, since a checkpoint may run their layer again between their two gradients.
            has_bias = parts and parts[-1][-1].source.ndim == 1 < tensor.source.ndim
            parts.append([parts[-1].pop()] if has_bias else [])
            room = BUCKET_BYTES - sum(map(_gradient_bytes, parts[-1]))
        parts[-1].append(tensor)
        room -= size
    return [part[::-1] for part in reversed(parts)]


def refuse_model_values(name: str, step: Step, hidden: str) -> None:
    """Raises if the step has a value for the whole model. `hidden` says why it sees only a part of the model."""
    programs = tuple(dict.fromkeys(binding.program for binding in step.bindings))
    if programs and ((unit := link(programs)).gathers or unit.model_states):
        raise UnsupportedError(
            f"with these settings {name} has a value for the whole model, as max_grad_norm and skip_nonfinite do, "
            f"but {hidden}"
        )


def _admit(name: str, tensors: Sequence[TorchTensor], hidden: str, step: Step) -> None:
    """Refuses a new plan that would be wrong for these tensors, or else gives each of them its binding."""
    if hidden:
        refuse_model_values(name, step, hidden)
    for member in step.members:
        tensor, program = tensors[member.position], member.program
        if isinstance(tensor, ComplexView):
            refuse_complex(name, member.binding)
        if is_flattened(tensor.source) and (program.has_products or find(program.roots, REDUCTIONS)):
            raise UnsupportedError(
                f"with these settings {name} needs whole tensors, but FullyShardedDataParallel has cut "
                f"{member.tensor.label} from a flat buffer: use fully_shard"
            )
        tensor.take_binding(member.binding)
        tensor.take_flags()
