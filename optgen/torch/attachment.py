"""Ties an optimizer's present parameters and state to engines, one for each device.

torch and its wrappers swap parameters, groups and state dicts at will, so every step first checks that this still fits.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from optgen.errors import UsageError
from optgen.ir.link import link
from optgen.ir.node import find
from optgen.ir.ops import REDUCTIONS
from optgen.language.spec import Spec
from optgen.plan.step import Step
from optgen.runtime import unstarted
from optgen.runtime.collector import collector_paused
from optgen.runtime.engine import Engine
from optgen.runtime.gradients import Viewed
from optgen.runtime.runner import Outcome
from optgen.runtime.tensor import Owner
from optgen.torch.arguments import MODEL_STATE, is_trainable, named_params
from optgen.torch.distributed import is_flattened
from optgen.torch.errors import UnsupportedError
from optgen.torch.settings import ParamGroups, logged_names, scheduled_ranges
from optgen.torch.tensors import TorchTensor
from optgen.torch.views import ShardView, View, deal_matrices, reads_geometry, tensor_of

States = MutableMapping[torch.Tensor, Any]

_params_of = operator.itemgetter("params")
_grad_of = operator.attrgetter("grad")
_entry_of = operator.attrgetter("entry")
_spec_of = operator.attrgetter("_spec")
_placements_of = operator.attrgetter("_spec.placements")
_shard_of = operator.attrgetter("_local_tensor")


class Device:
    """The parameters on one device."""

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

    def prepare(self, settings: ParamGroups, inputs: Mapping[str, Any], calls: int) -> Callable[[], Outcome]:
        """Inputs that are finer than the model come as dicts by parameter."""
        if inputs:
            inputs = {
                name: self._local(map(value.get, self.params)) if isinstance(value, dict) else value
                for name, value in inputs.items()
            }
        return self.engine.prepare(self._local(map(_grad_of, self.params)), settings, inputs, calls)

    def settle(self, settings: ParamGroups, calls: int, shown: Collection[str]) -> None:
        """For a state dict: finds out which states have started, and the program of each tensor that has state."""
        unbound = [place for place, tensor in enumerate(self.tensors) if tensor.entry and tensor.binding is None]
        self.engine.settle(settings, calls, shown, unbound)

    def _local(self, values: Iterable[Any]) -> Sequence[Any]:
        items = list(values)
        if not self._is_viewed:
            return items
        # As after every backward pass of FSDP: the gradients are sharded exactly as their parameters are.
        if (
            self._placements
            and set(map(type, items)) == {type(self.params[0])}
            and list(map(_placements_of, items)) == self._placements
        ):
            return list(map(_shard_of, items))
        viewed = Viewed(items, lambda place, item: self.tensors[place].gradient(item))
        return list(viewed) if self._has_shards else viewed  # a DTensor has no address, and may need a collective


class Attachment:
    @collector_paused()
    def __init__(
        self,
        spec: Spec,
        groups: ParamGroups,
        state: States,
        backend: str | None,
        zero: Any = None,
        earlier: Attachment | None = None,
    ) -> None:
        """`zero` is the ZeroRedundancyOptimizer that this optimizer is a part of. `earlier` no longer fits."""
        self._sizes = [len(group["params"]) for group in groups]
        self._params = [param for group in groups for param in group["params"]]
        self.model = _model(groups, earlier)
        self._logged_names = logged_names(spec)
        self._groups = list(groups)
        # The model's states, as the groups were last given them. The groups of a copied optimizer show them already.
        self._logged: dict[str, Any] = self._shown(groups) if earlier is None else earlier._logged
        self._take_logged()

        # Frozen weights may be quantized, tied or not there at all, so the engine does not get them.
        owners = {param: index for index, group in enumerate(groups) for param in group["params"]}
        self._frozen = [p for p in owners if not (is_trainable(p) or p.grad is not None or state.get(p))]
        frozen, identities = set(self._frozen), _identities(groups if zero is None else zero.param_groups)
        self.tensors = {p: tensor_of(p, *identities[p], group) for p, group in owners.items() if p not in frozen}
        deal_matrices(self.tensors.values())
        for param in self.tensors.keys() & earlier.tensors if earlier is not None else ():
            self.tensors[param].take_over(earlier.tensors[param])  # type: ignore[union-attr]
        self.devices = _devices(spec, list(self.tensors.values()), backend, self.model, zero)
        self._sharded = [param for param, tensor in self.tensors.items() if isinstance(tensor, ShardView)]
        self._places = self._present_places()
        self._take_entries(state)

    def follow(self, groups: ParamGroups, state: States) -> bool:
        """Takes up the user's edits to the state, and says whether the parameters are still those that it has."""
        if self._logged:
            self._take_logged()
        is_same = all(map(operator.is_, state, self._keys)) and all(map(operator.is_, state.values(), self._entries))
        if not is_same or len(state) != len(self._entries):
            self._take_entries(state)
        lists = list(map(_params_of, groups))
        if list(map(len, lists)) != self._sizes:
            return False
        if not all(map(operator.is_, itertools.chain.from_iterable(lists), self._params)):
            return False
        if self._frozen and not set(map(type, map(_grad_of, self._frozen))) <= {type(None)}:
            return False
        if groups[0].get(MODEL_STATE) is not self.model.state and (self.model.state or MODEL_STATE in groups[0]):
            return False
        return not any(self._frozen_entries) and self._present_places() == self._places

    @property
    def can_evaluate(self) -> bool:
        return any(tensor.binding and tensor.binding.specialized.evaluation for tensor in self.tensors.values())

    def publish(self, groups: ParamGroups, state: States, logs: bool = True) -> None:
        """Shows what the engines have allocated. From the first call with `logs`, every group shows the model's too."""
        if model := self.model.state:
            groups[0][MODEL_STATE] = model
        if model and (logs or self._logged):
            self._logged, self._groups = {name: model[name] for name in self._logged_names if name in model}, [*groups]
            for group in groups:
                group.update(self._logged)
        if any(map(_entry_of, self._unlisted)):
            state.update({tensor.source: tensor.entry for tensor in self._unlisted if tensor.entry})
            self._take_entries(state)

    def _shown(self, groups: ParamGroups) -> dict[str, Any]:
        model = self.model.state
        return {name: model[name] for name in self._logged_names if name in model and name in groups[0]}

    def _present_places(self) -> object:
        """Which device each parameter is on, and how it is sharded."""
        return list(map(torch.Tensor.get_device, self.tensors)), list(map(_spec_of, self._sharded))

    def _take_entries(self, state: States) -> None:
        self._unlisted = []
        has_flags = False
        for param, tensor in self.tensors.items():
            entry = state.get(param)
            if entry is None:
                self._unlisted.append(tensor)
                entry = {}
            elif not isinstance(entry, dict):
                raise UsageError(f"the state of {tensor.label} must be a dict, not a {type(entry).__name__}")
            if entry is not tensor.entry:
                tensor.take_entry(entry)
                has_flags |= tensor.take_flags()
        for device in self.devices if has_flags else ():
            device.engine.forget()
        self._keys, self._entries = list(state), list(state.values())
        self._frozen_entries = [state[param] for param in self._frozen if param in state]

    def _take_logged(self) -> None:
        """A value that the user has put in a group takes the place of the model's state."""
        for name, value in self._logged.items():
            edits = [group[name] for group in self._groups if group.get(name, value) is not value]
            for group in self._groups if edits else ():
                group[name] = self._logged[name] = self.model.state[name] = edits[0]


def _model(groups: ParamGroups, earlier: Attachment | None) -> Owner:
    """Its state is kept in the first group, and moves there if the one that held it is no longer first."""
    state = groups[0].get(MODEL_STATE)
    if earlier is not None and (state is None or state is earlier.model.state):
        for group in groups[1:]:
            group.pop(MODEL_STATE, None)
        return earlier.model
    model = Owner(state={} if state is None else state)
    unstarted.loaded(model, dict(model.state))
    return model


def _identities(groups: ParamGroups) -> dict[torch.Tensor, tuple[int, str | None]]:
    """Each parameter's place in the model, which keys its noise, and its name."""
    named = itertools.chain.from_iterable(map(named_params, groups))
    return {param: (index, name) for index, (name, param) in enumerate(named)}


def _devices(spec: Spec, tensors: Sequence[TorchTensor], backend: str | None, model: Owner, zero: Any) -> list[Device]:
    if any(tensor.source.is_complex() for tensor in tensors) and reads_geometry(spec):
        raise UnsupportedError(
            f"{spec.name.capitalize()} does not support complex parameters: its rule depends on the tensor's axes"
        )
    by_device: dict[torch.device, list[TorchTensor]] = {}
    for tensor in tensors:
        by_device.setdefault(tensor.param.device, []).append(tensor)
    hidden = ""
    if len(by_device) > 1:
        hidden = f"its parameters are on {' and '.join(map(str, by_device))}"
    elif zero is not None and zero.world_size > 1:
        hidden = "ZeroRedundancyOptimizer gives each rank only some of the parameters"
    return [Device(spec, each, backend, model, hidden) for each in by_device.values()]


def _admit(name: str, tensors: Sequence[TorchTensor], hidden: str, step: Step) -> None:
    """Refuses a value that would be computed from a part of what it is meant to cover."""
    programs = tuple(dict.fromkeys(binding.program for binding in step.bindings))
    if hidden and programs and ((unit := link(programs)).gathers or unit.model_states):
        raise UnsupportedError(
            f"with these settings {name} has a value for the whole model, as max_grad_norm and skip_nonfinite do, but "
            f"{hidden}: use DDP or fully_shard on one device a process, or clip before the step"
        )
    for member in step.members:
        tensor, program = tensors[member.position], member.program
        if is_flattened(tensor.source) and (program.has_products or find(program.roots, REDUCTIONS)):
            raise UnsupportedError(
                f"with these settings {name} needs whole tensors, but FullyShardedDataParallel has cut "
                f"{member.tensor.label} from a flat buffer: use fully_shard"
            )
        tensor.take_binding(member.binding)
        tensor.take_flags()
