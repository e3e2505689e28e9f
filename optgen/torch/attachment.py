"""Ties an optimizer's present parameters and state to engines.

torch and its wrappers swap parameters, groups and state dicts at will, so every step first checks that this still fits.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import MutableMapping
from typing import Any

import torch

from optgen.errors import UsageError
from optgen.language.spec import Spec
from optgen.runtime import unstarted
from optgen.runtime.collector import collector_paused
from optgen.runtime.tensor import Owner
from optgen.torch.arguments import MODEL_STATE, is_trainable, named_params
from optgen.torch.buckets import Place, buckets_of, places_in
from optgen.torch.distributed import is_instance
from optgen.torch.settings import ParamGroups, logged_names
from optgen.torch.views import ShardView, deal_matrices, tensor_of

States = MutableMapping[torch.Tensor, Any]

_params_of = operator.itemgetter("params")
_grad_of = operator.attrgetter("grad")
_entry_of = operator.attrgetter("entry")
_spec_of = operator.attrgetter("_spec")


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
        in_backward: bool = False,
    ) -> None:
        """`zero` is the enclosing ZeroRedundancyOptimizer, if any.

        `earlier` is the attachment that this one replaces.
        """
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
        # A step in backward cannot wait to see whether one of them gets a gradient, so it watches for their thawing.
        self._watched = [param for param in owners if not is_trainable(param)] if in_backward else []
        frozen, identities = set(self._frozen), _identities(groups if zero is None else zero.param_groups)
        self.tensors = {p: tensor_of(p, *identities[p], group) for p, group in owners.items() if p not in frozen}
        deal_matrices(self.tensors.values())
        for param in self.tensors.keys() & earlier.tensors if earlier is not None else ():
            self.tensors[param].take_over(earlier.tensors[param])  # type: ignore[union-attr]
        self.buckets = buckets_of(spec, list(self.tensors.values()), backend, self.model, zero, in_backward)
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
        if any(map(is_trainable, self._watched)):
            return False
        if groups[0].get(MODEL_STATE) is not self.model.state and (self.model.state or MODEL_STATE in groups[0]):
            return False
        return not any(self._frozen_entries) and self._present_places() == self._places

    @functools.cached_property
    def bucket_places(self) -> dict[int, Place]:
        """Maps each parameter's id to its place in a bucket."""
        return places_in(self.buckets)

    @property
    def can_evaluate(self) -> bool:
        return any(tensor.binding and tensor.binding.specialized.evaluation for tensor in self.tensors.values())

    def drop_gathered_weights(self) -> None:
        """Frees the copies that fully_shard keeps after a forward pass, which would miss a swap of the shards.

        It acts only while the evaluation weights are in, since some loops call `train` before every step.
        """
        if not self._sharded or not any(tensor.is_evaluating for tensor in self.tensors.values()):
            return
        from torch.distributed._composable_state import _module_state_mapping  # No parameter knows its module.

        for module in list(_module_state_mapping):
            if is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
                module.reshard()  # type: ignore[operator]

    def publish(self, groups: ParamGroups, state: States, logs: bool = True) -> None:
        """Puts newly allocated state into the optimizer's own dicts.

        From the first call with `logs`, every group also shows the model's states.
        """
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
        """Returns the device of each parameter, and how each is sharded."""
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
        for bucket in self.buckets if has_flags else ():
            bucket.engine.forget()
        self._keys, self._entries = list(state), list(state.values())
        self._frozen_entries = [state[param] for param in self._frozen if param in state]

    def _take_logged(self) -> None:
        """Replaces a state of the model with any value that the user has put under its name in a group."""
        for name, value in self._logged.items():
            edits = [group[name] for group in self._groups if group.get(name, value) is not value]
            for group in self._groups if edits else ():
                group[name] = self._logged[name] = self.model.state[name] = edits[0]


def _model(groups: ParamGroups, earlier: Attachment | None) -> Owner:
    """Returns the owner of the model's state, which is kept in whichever group is first now."""
    state = groups[0].get(MODEL_STATE)
    if earlier is not None and (state is None or state is earlier.model.state):
        for group in groups[1:]:
            group.pop(MODEL_STATE, None)
        return earlier.model
    model = Owner(state={} if state is None else state)
    unstarted.loaded(model, dict(model.state))
    return model


def _identities(groups: ParamGroups) -> dict[torch.Tensor, tuple[int, str | None]]:
    """Maps each parameter to its place in the model, which keys its noise, and its name."""
    named = itertools.chain.from_iterable(map(named_params, groups))
    return {param: (index, name) for index, (name, param) in enumerate(named)}
