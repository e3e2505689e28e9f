"""State dicts in torch.optim's layout."""

from __future__ import annotations

import copy
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from optgen.checkpoint import check_complete, is_unset
from optgen.dtypes import named_dtypes
from optgen.errors import CheckpointError
from optgen.ir.node import find, load
from optgen.ir.program import FLAG_SUFFIX, STEP
from optgen.language import syntax
from optgen.language.settings import all_settings
from optgen.language.spec import Spec
from optgen.plan.binding import Binding
from optgen.runtime import unstarted
from optgen.runtime.engine import check_training_weights
from optgen.runtime.groups import has_schedule
from optgen.runtime.libraries import to_numpy
from optgen.runtime.libraries.torch import LIBRARY
from optgen.runtime.state import looks_like_codes
from optgen.runtime.tensor import TRAINING_WEIGHTS
from optgen.torch.arguments import CALLS, EVALUATING, MODEL_STATE, PROGRESS, RUNTIME_DEFAULTS, Arguments
from optgen.torch.attachment import Attachment, States
from optgen.torch.distributed import is_set_by_distributed_checkpoint
from optgen.torch.saved_state import as_saved, as_used
from optgen.torch.settings import ParamGroups, logged_names
from optgen.torch.tensors import TorchTensor

_SCHEDULE = "schedule"  # This is saved in place of a schedule, which belongs to the program that makes the optimizer.
# How to store and run is this optimizer's own choice.
_NOT_LOADED = {"params", "param_names", *RUNTIME_DEFAULTS} - {"seed"}
_UNCOUNTED = (torch.optim.SGD, torch.optim.Muon)  # These keep no `step`.


def record_progress(groups: ParamGroups, state: States, calls: int, can_evaluate: bool) -> None:
    """Puts the count of calls and the mode in the first group, where the distributed checkpoint can load them."""
    is_scheduled = any(has_schedule(value) for group in groups for key, value in group.items() if key != "params")
    if is_scheduled or CALLS in groups[0]:
        groups[0][CALLS] = calls
    if can_evaluate or EVALUATING in groups[0]:
        groups[0][EVALUATING] = bool(evaluating_params(state))


def evaluating_params(state: States) -> set[torch.Tensor]:
    return {key for key, entry in state.items() if isinstance(entry, dict) and TRAINING_WEIGHTS in entry}


@functools.lru_cache(maxsize=128)
def peer_states(arguments: Arguments) -> frozenset[str]:
    """Names the states that torch's class has too, which are therefore saved without a flag."""
    nodes = syntax.walk(arguments.spec.body) if arguments.peer else ()
    return frozenset(node.name.text for node in nodes if isinstance(node, syntax.State))


def exported(
    saved: Mapping[str, Any], arguments: Arguments, tensors: Sequence[TorchTensor], calls: int
) -> dict[str, Any]:
    """Turns the state dict that torch's base class has made into optgen's."""

    def setting(value: Any) -> Any:
        return _SCHEDULE if has_schedule(value) else dict(value) if isinstance(value, dict) else value

    by_entry = {id(tensor.entry): tensor for tensor in tensors}
    state = {
        key: _exported_entry(entry, by_entry.get(id(entry)), arguments) if isinstance(entry, dict) else entry
        for key, entry in saved["state"].items()
    }
    # The logged values are saved with the model's state, and 0.1.0's groups lack them. torch.distributed.checkpoint
    # needs each key of a live group to be here, but looks for nothing in the checkpoint if the value is an empty dict.
    logged = logged_names(arguments.spec) if MODEL_STATE in saved["param_groups"][0] else ()
    result: Any = OrderedDict(
        state={key: entry for key, entry in state.items() if not isinstance(entry, dict) or entry},
        param_groups=[
            {key: setting(value) for key, value in group.items()} | named_dtypes(group) | {name: {} for name in logged}
            for group in saved["param_groups"]
        ],
    )
    result._metadata = {CALLS: calls}  # As on a module's state dict this is an attribute, so the keys stay torch's.
    return result  # type: ignore[no-any-return]


def _exported_entry(entry: Mapping[str, Any], tensor: TorchTensor | None, arguments: Arguments) -> dict[str, Any]:
    if tensor is None:
        return as_saved(entry)
    saved = tensor.saved_entry()
    for flag, is_set in tensor.flags.items():
        name = flag.removesuffix(FLAG_SUFFIX)
        if name not in peer_states(arguments) and LIBRARY.is_addressable(tensor.get(name)):
            saved[flag] = torch.as_tensor(is_set).clone()
    if arguments.peer in _UNCOUNTED and tensor.binding is not None and not _reads_count(tensor.binding):
        saved.pop(STEP.name, None)
    return as_saved(saved)


@functools.lru_cache(maxsize=128)
def _reads_count(binding: Binding) -> bool:
    """Whether any result depends on `step`, as the noise of stochastic rounding does."""
    programs = [each for each in (binding.program, binding.specialized.evaluation) if each is not None]
    roots = [root for each in programs for root in each.roots if root is not each.stores.get(STEP)]
    return load(STEP) in find(roots, ["load"])


def calls_in(saved: Mapping[str, Any], groups: ParamGroups, state: States) -> int:
    """Returns how often `step` had been called. Where a checkpoint does not say, the largest count stands in."""
    calls = groups[0].get(CALLS, getattr(saved, "_metadata", {}).get(CALLS))
    if calls is None:
        entries = (entry for entry in state.values() if isinstance(entry, dict))
        calls = max((to_numpy(entry.get(STEP.name, 0)).max() for entry in entries), default=0)
    return int(calls)


def imported(
    saved: Mapping[str, Any], groups: ParamGroups, state: States, arguments: Arguments
) -> tuple[list[dict[str, Any]], States]:
    """Makes new groups and state from a checkpoint. Settings that it lacks keep their values."""
    saved_groups = copy.deepcopy(saved["param_groups"])
    if len(saved_groups) != len(groups):
        raise CheckpointError("loaded state dict has a different number of parameter groups")
    params: dict[Any, torch.Tensor] = {}
    resumed = []
    for mine, theirs in zip(groups, saved_groups, strict=True):
        if len(mine["params"]) != len(theirs["params"]):
            raise CheckpointError("loaded state dict contains a parameter group that doesn't match the size of ours")
        params.update(zip(theirs["params"], mine["params"], strict=True))
        resumed.append(_resumed_group(arguments.spec, mine, theirs) | arguments.fixed)

    def own(value: Any, present: Any) -> Any:
        # The distributed checkpoint fills our own tensors in place, and those need no copy.
        return value.detach().clone() if isinstance(value, torch.Tensor) and value is not present else value

    states: States = defaultdict(dict)
    for key, entry in saved["state"].items():
        if key not in params:
            states[key] = entry  # It is a wrapper's own, which torch keeps too.
            continue
        _refuse_cast_codes(key, entry)
        present = state.get(params[key], {})
        with torch.inference_mode(False):
            owned = {name: own(value, present.get(name)) for name, value in entry.items() if value is not None}
        states[params[key]] = as_used(owned)
    if resumed[0].get(EVALUATING) and not evaluating_params(states):
        raise CheckpointError(
            "the checkpoint was saved after eval(), and its training weights were not loaded: with "
            "torch.distributed.checkpoint, call get_state_dict() and eval() first, then load, and then call train()"
        )
    return resumed, states


def _resumed_group(spec: Spec, mine: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    loaded = {
        key: value
        for key, value in theirs.items()
        if key not in (*_NOT_LOADED, *logged_names(spec))
        and not (has_schedule(mine.get(key)) or _is_schedule_mark(value))
        and not (key in mine and is_unset(spec, key, value))
    }
    kept = {key: value for key, value in mine.items() if key not in (*PROGRESS, *logged_names(spec))}
    names = {"param_names": theirs["param_names"]} if "param_names" in theirs else {}
    return names | kept | loaded


def keep_tensor_hypers(spec: Spec, groups: ParamGroups, resumed: ParamGroups) -> None:
    """Fills this optimizer's own tensors with the loaded values, so that they stay on their device, and live."""
    filled: dict[torch.Tensor, float] = {}

    def kept(mine: Any, theirs: Any) -> Any:
        if isinstance(mine, tuple | list) and isinstance(theirs, tuple | list) and len(mine) == len(theirs):
            return type(theirs)(map(kept, mine, theirs))
        if not isinstance(mine, torch.Tensor) or not isinstance(theirs, torch.Tensor | float | int) or mine is theirs:
            return theirs
        number = float(theirs)
        if not mine.is_floating_point() or filled.setdefault(mine, number) != number:
            # The groups shared one, but differ now.
            return torch.tensor(number, dtype=torch.float64, device=mine.device)
        mine.detach().fill_(number)
        return mine

    for mine, theirs in zip(groups, resumed, strict=True):
        theirs.update({name: kept(mine[name], theirs[name]) for name in all_settings(spec, "hyper") if name in mine})


def _refuse_cast_codes(key: Any, entry: Mapping[str, Any]) -> None:
    for name, value in entry.items():
        if looks_like_codes(getattr(value, "_local_tensor", value)):
            raise CheckpointError(
                f"the state `{name}` of parameter {key!r} holds 8-bit codes that have been cast to {value.dtype}, as "
                'torch.distributed.checkpoint and torch\'s own classes do: load it with state_dtype="int8", and change '
                "the format through that optimizer's state_dict()"
            )


def _is_schedule_mark(value: object) -> bool:
    return isinstance(value, str) and value == _SCHEDULE


def check_replaceable(attachment: Attachment | None, state: States, loaded: States) -> None:
    """Raises if loading would lose the training weights of a parameter that is being evaluated."""
    tensors = attachment.tensors if attachment else {}
    evaluating = evaluating_params(state) | {param for param, tensor in tensors.items() if tensor.is_evaluating}
    check_training_weights(loaded.get(param, {}) for param in evaluating)


def convert(attachment: Attachment, settings: ParamGroups, calls: int) -> None:
    """Brings loaded state into this optimizer's formats and onto its devices. Raises if it is another rule's."""
    model = dict(attachment.model.state)
    for bucket in attachment.buckets:
        given = {place: {**tensor.flags, **tensor.state} for place, tensor in enumerate(bucket.tensors) if tensor.state}
        bucket.engine.allocate(settings, list(given), calls)
        for place, entry in given.items():
            _check_entry(bucket.tensors[place], entry)
        if is_set_by_distributed_checkpoint():
            _restart_zeros({bucket.tensors[place]: entry for place, entry in given.items()})
    check_complete("the model", [name for name in attachment.model.state if name not in model], model)


def _restart_zeros(loaded: Mapping[TorchTensor, Mapping[str, Any]]) -> None:
    """Finds the states that release 0.1.0 saved before they had started, as zeros and a flag.

    torch.distributed.checkpoint does not load a flag that torch's class lacks. So a count of 0 stands in for it, or,
    where there is no count, that the states of all tensors are zeros.
    """
    unflagged = [(s, name) for s, entry in loaded.items() for name in s.unstarted if name + FLAG_SUFFIX not in entry]
    zeros = [(tensor, name) for tensor, name in unflagged if LIBRARY.holds_only(tensor.get(name), 0.0)]
    for tensor, name in zeros:
        is_new = not tensor.get(STEP.name) if STEP.name in loaded[tensor] else len(zeros) == len(unflagged)
        if is_new:
            unstarted.loaded(tensor, {name + FLAG_SUFFIX: tensor.get(name + FLAG_SUFFIX).zero_()})


def _check_entry(tensor: TorchTensor, entry: Mapping[str, Any]) -> None:
    added = [name for name in (*tensor.state, *tensor.flags) if name not in (*entry, STEP.name)]  # see `_UNCOUNTED`
    check_complete(tensor.label, added, entry)
    # A state with a computed first value may be missing because it has not started. But if the entry has an unknown
    # array of the parameter's shape instead, the checkpoint is another rule's.
    assert tensor.binding is not None
    own = {operand.name for operand in tensor.binding.program.tensor_states}
    waiting = [name for name in added if name + FLAG_SUFFIX in added]
    arrays = (name for name, value in entry.items() if getattr(value, "shape", None) == tensor.param.shape)
    if waiting and (others := [name for name in arrays if name not in own and not name.startswith("param.")]):
        raise CheckpointError(f"the checkpoint has `{others[0]}` but no `{waiting[0]}` for {tensor.label}")
