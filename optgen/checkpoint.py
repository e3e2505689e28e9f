"""Turns an optimizer's state into a dict of plain values and arrays, and resumes from such a dict."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optgen.errors import CheckpointError, Error
from optgen.ir.program import FLAG_SUFFIX, companions
from optgen.language.settings import all_settings, check_value, numbers_of
from optgen.language.spec import Spec
from optgen.runtime import unstarted
from optgen.runtime.engine import Engine, GroupValues, check_training_weights
from optgen.runtime.interrupts import Uninterrupted
from optgen.runtime.libraries import library_of, to_numpy
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.tensor import TRAINING_WEIGHTS, Tensor

FORMAT_VERSION = 1
_FREE_OPTIONS = ("skip_nonfinite", "stats")  # a run can turn these on or off as it resumes


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


def _plain_settings(engine: Engine, group: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a group's settings without its schedules and device scalars, which belong to the user's program."""
    settings = all_settings(engine.spec, "hyper", "option")
    checked = {name: check_value(setting, group[name]) for name, setting in settings.items()}
    return {name: value for name, value in checked.items() if _is_plain(value)} | {"seed": int(group["seed"])}


def snapshot(
    engine: Engine, groups: Sequence[Mapping[str, Any]], calls: int, copy: Callable[[Array], Array]
) -> dict[str, Any]:
    """Returns the state dict, with each array passed through `copy`."""

    def copied(state: Mapping[str, Any]) -> dict[str, Array]:
        array_type = engine.library.array_type
        return {name: copy(x) if isinstance(x, array_type) else np.asarray(x) for name, x in state.items()}

    return {
        "version": FORMAT_VERSION,
        "optimizer": engine.spec.name,
        "calls": calls,
        "groups": [_plain_settings(engine, group) for group in groups],
        "tensors": [
            {"name": tensor.name, "shape": list(tensor.param.shape), "group": tensor.group} for tensor in engine.tensors
        ],
        "state": [copied(with_training_weights(tensor)) for tensor in engine.tensors],
        "model_state": copied(engine.model.state),
    }


def with_training_weights(tensor: Tensor) -> dict[str, Any]:
    """Returns a tensor's state, with the weights that `eval()` has set aside, if any."""
    return {**tensor.state, **({TRAINING_WEIGHTS: tensor.training_weights} if tensor.is_evaluating else {})}


def _is_free(spec: Spec, name: str) -> bool:
    return name in _FREE_OPTIONS and name not in spec.settings


def is_unset(spec: Spec, name: str, value: object) -> bool:
    """Says whether a saved value just means "off", so that the loading optimizer keeps its own, such as clipping."""
    setting = all_settings(spec, "hyper", "option").get(name)
    if setting is None or setting.required:
        return False
    return value is False if _is_free(spec, name) else value is setting.default is None and setting.kind == "hyper"


def resume(
    engine: Engine, groups: Sequence[Mapping[str, Any]], saved: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], int]:
    """Loads the state into the engine, and returns the groups' settings and the count of calls."""
    with refusals():
        _check_header(engine, saved)
        calls = int(saved["calls"])
        states = _match_tensors(engine, saved)
        if len(saved["groups"]) != len(groups):
            raise CheckpointError(f"the checkpoint has {len(saved['groups'])} groups, and this optimizer {len(groups)}")
        resumed = [_resume_group(engine, mine, theirs) for mine, theirs in zip(groups, saved["groups"], strict=True)]
        _restore(engine, resumed, states, saved["model_state"], calls)
    return resumed, calls


def _restore(
    engine: Engine, groups: GroupValues, states: Sequence[Mapping[str, Any]], model: Mapping[str, Any], calls: int
) -> None:
    """Replaces all state with copies of these, in the engine's formats. Changes nothing if one does not fit."""
    check_training_weights(state for tensor, state in zip(engine.tensors, states, strict=True) if tensor.is_evaluating)
    tensors = [replace(tensor, state={}, unstarted={}, backup=None) for tensor in engine.tensors]
    trial, library = Engine(engine.spec, tensors, engine.parameters.backend_name), engine.library
    pairs = list(zip((trial.model, *tensors), (model, *states), strict=True))
    for owner, given in pairs:
        owner.state.update(given)
        unstarted.loaded(owner, given)
    trial.allocate(groups, calls=calls)
    for owner, given in pairs:
        check_complete(owner.label, [name for name in owner.state if name not in given], given)
        for name in [name for name, value in given.items() if owner.state.get(name) is value and value is not None]:
            owner.state[name] = _own_copy(library, given[name], getattr(owner, "param", tensors[0].param))
    with Uninterrupted():
        engine.forget()
        for mine, (owner, _) in zip((engine.model, *engine.tensors), pairs, strict=True):
            mine.state.clear()
            mine.state.update(owner.state)
            mine.unstarted, mine.made_for = owner.unstarted, owner.made_for
        for tensor in engine.tensors:
            tensor.backup = tensor.state.get(TRAINING_WEIGHTS)


def _own_copy(library: Library, value: Any, like: Array) -> Array:
    if library_of(value) is library and library.layout(value).device == library.layout(like).device:
        return library.copy(value, library.layout(value).order)
    host = to_numpy(value)
    return library.assign(library.full(like, host.shape, host.dtype.name, None), host)


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Turns whatever goes wrong in reading a state dict into a CheckpointError."""
    try:
        yield
    except CheckpointError:
        raise
    except Error as error:
        raise CheckpointError(f"the checkpoint does not fit this optimizer: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(f"this is not an optimizer's state dict, or a damaged one ({error!r})") from error


def _check_header(engine: Engine, saved: Mapping[str, Any]) -> None:
    if saved["version"] != FORMAT_VERSION:
        raise CheckpointError(f"the checkpoint has format {saved['version']}; this optgen reads {FORMAT_VERSION}")
    if saved["optimizer"] != engine.spec.name:
        raise CheckpointError(f"the checkpoint is of {saved['optimizer']}, not {engine.spec.name}")


def _match_tensors(engine: Engine, saved: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the saved state of each of the engine's tensors, matched by name if they have names, else by position."""
    if len(saved["tensors"]) != len(engine.tensors):
        raise CheckpointError(f"the checkpoint has {len(saved['tensors'])} tensors, not {len(engine.tensors)}")
    places = {entry["name"]: index for index, entry in enumerate(saved["tensors"])}
    states = []
    for tensor in engine.tensors:
        index = tensor.index if tensor.name is None or None in places else places.get(tensor.name)
        if index is None:
            raise CheckpointError(f"the checkpoint has no {tensor.label}")
        for what, mine in (("shape", list(tensor.param.shape)), ("group", tensor.group)):
            if (theirs := saved["tensors"][index][what]) != mine:
                raise CheckpointError(f"{tensor.label} has {what} {mine}, but {theirs} in the checkpoint")
        states.append(saved["state"][index])
    return states


def _resume_group(engine: Engine, mine: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any]:
    """Takes hypers and the seed from the checkpoint, except where this optimizer has a schedule or a device scalar."""
    group = dict(mine) | {"seed": theirs["seed"]}
    for name, setting in all_settings(engine.spec, "hyper", "option").items():
        if name not in theirs or is_unset(engine.spec, name, theirs[name]):
            continue
        value, current = check_value(setting, theirs[name]), check_value(setting, mine[name])
        if setting.kind == "option" and not _is_free(engine.spec, name) and value != current:
            raise CheckpointError(f"the checkpoint has {name}={value!r}, but this optimizer {name}={current!r}")
        if all(_is_plain(number) for _, number in numbers_of(name, current)):
            group[name] = value
    return group


def check_complete(label: str, added: Sequence[str], kept: Mapping[str, Any]) -> None:
    """Raises if the checkpoint lacks a state that the rule needs, which would silently start again."""
    flags = companions([*added, *kept], FLAG_SUFFIX)
    for name in added:
        is_optional = name.startswith("param.") or name in flags or name + FLAG_SUFFIX in added
        if not is_optional and name.rpartition(".")[0] not in kept:
            raise CheckpointError(f"the checkpoint has no state `{name}` for {label}")
