"""Looks after a state whose first value is computed, between its allocation and the first step that applies.

Until then its flag is 0, and the next step would put the first value in its place. So it holds a placeholder that no
ordinary write leaves: whatever a user has loaded or filled in is found before each step, and sets the flag. That test
runs on the host, so it costs the kernels nothing. A pure function cannot look between steps, and tests within the step
instead (`plan/placeholders.py`).
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from optgen.ir.codecs import SCALE_SUFFIX
from optgen.ir.node import Node, Operand, find
from optgen.ir.ops import MATRIX_OPS
from optgen.ir.program import FLAG_SUFFIX, STEP
from optgen.plan.binding import Member
from optgen.plan.placeholders import flags_of
from optgen.plan.step import Step
from optgen.plan.tensors import Ranks
from optgen.runtime.groups import Group
from optgen.runtime.libraries import dtype_of, library_of, to_numpy
from optgen.runtime.libraries.base import Array, Library, same_bits
from optgen.runtime.libraries.numpy import LIBRARY as NUMPY
from optgen.runtime.tensor import Owner, Tensor

BLANK = -0.0  # It reads as zero and survives files and casts, yet differs from the zeros that a user writes.
BLANK_SCALE = -(2**15)  # 8-bit state has no signed zero, so its placeholder is this scale, which no block has.


class Start(NamedTuple):
    """A state that waits for its first value."""

    owner: Owner
    name: str
    member: Member  # whose program starts it
    tensor: Tensor  # that member's arrays


def is_blank(state: Mapping[str, Any], name: str, placeholder: float = BLANK) -> bool:
    """Whether a state holds nothing but its placeholder."""
    value, scale = state[name], state.get(name + SCALE_SUFFIX)
    if scale is not None and _is_8_bit(value):
        value, placeholder = scale, BLANK_SCALE
    return _holds_only(value, placeholder)


def loaded(owner: Owner, flags: Mapping[str, Any]) -> None:
    """Takes up the flags that came with loaded state. Release 0.1.0 left plain zeros in state that had not started."""
    for flag, is_set in flags.items():
        name = flag.removesuffix(FLAG_SUFFIX)
        if name == flag or is_set is None:
            continue
        owner.flags[flag] = is_set
        if owner.state.get(name) is None:
            continue
        is_waiting = not to_numpy(is_set).any()
        if is_waiting or (isinstance(owner, Tensor) and owner.shard):  # Another rank's flag may be unset.
            owner.unstarted[name] = BLANK
        if is_waiting and not to_numpy(owner.state[name]).any():
            _blank(owner.state, name)


def outdated(owner: Owner, states: Sequence[Operand]) -> set[str]:
    """Names the untouched arrays that were made for other settings, which gave them another first value."""
    if not owner.made_for or owner.made_for is states:
        return set()
    before, now = _first_values(owner.made_for), _first_values(states)
    changed = [name for name in before.keys() & now.keys() if before[name] != now[name]]
    if not changed or owner.get(STEP.name) is None or to_numpy(owner.get(STEP.name)).any():
        return set()

    def is_untouched(name: str) -> bool:
        if any(library_of(owner.state.get(key)) is None for key in before[name] or [name]):
            return False
        if not before[name]:
            return is_blank(owner.state, name, owner.unstarted.get(name, BLANK))
        return all(_holds_only(owner.state[key], fill) for key, fill in before[name].items())

    names = set(filter(is_untouched, changed))
    return {each.name for each in owner.made_for if (each.of or each.name) in names}


def _first_values(states: Sequence[Operand]) -> dict[str, dict[str, float]]:
    """Maps each state to what its arrays are filled with, or to an empty dict if its first value is computed."""
    fills: dict[str, dict[str, float]] = {}
    for operand in states:
        fills.setdefault(operand.of or operand.name, {})[operand.name] = operand.fill
    return fills | {name: {} for name in flags_of(states)}


def starts_of(step: Step, tensors: Sequence[Tensor], model: Owner) -> list[Start]:
    """Lists the members' states, and the model's, that are not known to have started."""
    starts: dict[tuple[Owner, str], Start] = {}
    for member in step.members:
        for owner in (tensor := tensors[member.position], model):
            if owner.unstarted:
                names = (state.name for state in member.binding.lowered.starts if state.name in owner.unstarted)
                starts |= {(owner, name): Start(owner, name, member, tensor) for name in names}
    return list(starts.values())


def settle(library: Library, start: Start, groups: Sequence[Group]) -> None:
    """Sets the flag of a state that has been written to. Elements that were left alone get their first value."""
    if _is_at_hand(library, start) and _is_written(start):
        _keep(start, groups)
        if not _needs_agreement(start):
            del start.owner.unstarted[start.name]


def settle_for_step(library: Library, starts: Sequence[Start], groups: Sequence[Group]) -> None:
    """Settles these states. The ranks that share a matrix must branch alike, so a write on one counts for all."""
    shared: dict[tuple[Ranks, ...], list[Start]] = {}
    for start in starts:
        if not _needs_agreement(start):
            settle(library, start, groups)
        elif start.tensor.shard and _is_at_hand(library, start):
            shared.setdefault(tuple(ranks for _, ranks in start.tensor.shard.splits), []).append(start)
    for meshes, each in shared.items():
        written = library.full(each[0].tensor.param, (len(each),), "float64", None)
        library.assign(written, np.array(list(map(_is_written, each)), float))
        for ranks in meshes:
            ranks.all_reduce(written, "max")
        for start in itertools.compress(each, to_numpy(written)):
            _keep(start, groups)
            del start.owner.unstarted[start.name]


def _needs_agreement(start: Start) -> bool:
    return start.owner is start.tensor and start.tensor.shard is not None and start.member.program.has_products


def _is_at_hand(library: Library, start: Start) -> bool:
    owner, name = start.owner, start.name
    has_flag = library_of(owner.get(name + FLAG_SUFFIX)) is not None
    return name in owner.unstarted and library.is_reachable(owner.get(name)) and has_flag


def _is_flagged(start: Start) -> bool:
    return bool(to_numpy(start.owner.get(start.name + FLAG_SUFFIX)).any())


def _is_written(start: Start) -> bool:
    return _is_flagged(start) or not is_blank(start.owner.state, start.name, start.owner.unstarted[start.name])


def _keep(start: Start, groups: Sequence[Group]) -> None:
    """Makes what the state holds its value."""
    if _is_flagged(start):
        return
    owner, name = start.owner, start.name
    if not _is_8_bit(array := owner.get(name)) and (first := _first_value(start, groups)) is not None:
        values = to_numpy(array)
        if (untouched := same_bits(values, owner.unstarted[name])).any():
            _assign(owner.state, name, np.where(untouched, np.asarray(first).astype(values.dtype), values))
    _assign(owner.flags, name + FLAG_SUFFIX, np.ones(()))


def is_sure_to_start(start: Start) -> bool:
    """Whether any step that applies starts it, so that nobody needs to read its flag afterwards."""
    stores = start.member.program.stores.items()
    return any((o.kind, o.of) == ("flag", start.name) and value.op == "const" for o, value in stores)


def show_first_value(library: Library, start: Start, groups: Sequence[Group]) -> None:
    """Makes the placeholder the first value as of now, where that is one number, for a reader that knows no flags."""
    owner, name = start.owner, start.name
    array = owner.get(name)
    if not _is_at_hand(library, start) or _is_flagged(start) or _is_8_bit(array):
        return
    if _initial(start).op != "load" and (first := _first_value(start, groups)) is not None:
        layout = library.layout(array)
        library.assign(array, library.full(array, (), layout.dtype, float(first)))
        owner.unstarted[name] = float(first)


def _initial(start: Start) -> Node:
    return next(x.arguments[-1] for o, x in start.member.binding.lowered.starts.items() if o.name == start.name)


def _first_value(start: Start, groups: Sequence[Group]) -> Any:
    """Returns a state's first value if it is the parameter or one number, or None if it takes a step to know."""
    initial, member = _initial(start), start.member
    if initial.op == "load" and initial.attribute.role == "param":
        return to_numpy(start.tensor.param)
    if find([initial], ["load", "gather", "position", *MATRIX_OPS]):
        return None
    numbers = groups[member.tensor.group].numbers
    read = (node.attribute for node in find([initial], ["hyper"]))
    hypers = {hyper: to_numpy(numbers[hyper]).astype(float).item() for hyper in read if hyper in numbers}
    return replace(member.binding.known, hypers=hypers, index=member.tensor.index).value(initial)


def _blank(state: MutableMapping[str, Any], name: str) -> None:
    is_in_blocks = _is_8_bit(state[name]) and name + SCALE_SUFFIX in state
    key = name + SCALE_SUFFIX if is_in_blocks else name
    if (library := library_of(state[key])) is None:
        state[key] = BLANK
    else:
        layout = library.layout(state[key])
        fill = BLANK_SCALE if is_in_blocks else BLANK
        state[key] = library.full(state[key], layout.shape, layout.dtype, fill, layout.order)


def _assign(state: MutableMapping[str, Any], name: str, values: Any) -> None:
    array = state[name]
    library = library_of(array)
    assert library is not None
    result = library.assign(array, values)
    if not library.is_mutable:
        state[name] = result


def _holds_only(value: Array, number: float) -> bool:
    return (library_of(value) or NUMPY).holds_only(value, number)


def _is_8_bit(value: Array) -> bool:
    return dtype_of(value) in ("int8", "uint8")
