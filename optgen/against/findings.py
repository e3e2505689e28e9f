"""Finds where two runs first differ, and words the report."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from optgen.against.peers import Arrays, States

_ALIKE = 0.9  # Two states that never agree are taken for one if the cosine between their histories is this large.


class History(NamedTuple):
    """The weights and the states of one run, step by step."""

    weights: list[Arrays]  # before the first step, and after each
    states: list[States]  # after each step

    def of(self, tensor: str) -> dict[str, Any]:
        """Returns each state that the tensor has in every step, with one flat row for each step."""
        entries = [states[tensor] for states in self.states]
        names = (k for k, x in entries[0].items() if all(k in each and each[k].size == x.size for each in entries))
        return {name: np.stack([each[name].ravel() for each in entries]) for name in names}


@dataclass(frozen=True)
class Parting:
    """The first step after which a state, or the change of the weights, is not the peer's."""

    step: int
    tensor: str
    state: str | None  # None for the weights
    peer_state: str | None
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        ours, theirs = np.asarray(self.ours, float), np.asarray(self.theirs, float)
        with np.errstate(all="ignore"):
            gaps = np.where(np.isnan(ours) & np.isnan(theirs), 0, np.abs(ours - theirs))
            worst = np.unravel_index(np.argmax(gaps), gaps.shape)
            ratio = ours[worst] / theirs[worst]
            is_multiple = ours.size > 1 and ratio != 0 and np.allclose(ours, ratio * theirs, 0, 1e-4 * gaps[worst])
        where = self.tensor + (f"[{', '.join(map(str, worst))}]" if worst else "")
        if self.state is None:
            text = f"{where} moves by {ours[worst]:.7g}, and the peer's by {theirs[worst]:.7g}"
        else:
            text = f"`{self.state}` of {where} is {ours[worst]:.7g}, "
            text += f"and the peer's `{self.peer_state}` {theirs[worst]:.7g}"
        return f"in step {self.step}, {text}" + f": {ratio:.7g} times the peer's throughout" * bool(is_multiple)


@dataclass(frozen=True, repr=False)
class Comparison:
    """The outcome of `compare`, which is true if the two agree."""

    summary: str
    partings: Sequence[Parting]  # empty if the weights agree; else the states that part no later, and then the weights
    notes: Sequence[str]
    passed: bool

    @property
    def first(self) -> Parting | None:
        return self.partings[0] if self.partings else None

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n  ".join([self.summary, *map(str, self.partings), *self.notes])


class Findings(NamedTuple):
    weights: Parting | None
    states: list[Parting]  # the first for each pair of states, in order
    pairs: dict[tuple[str, str], None]  # the spec's name and the peer's


def examine(ours: History, theirs: History, names: Mapping[str, str], tolerance: float) -> Findings:
    """Pairs the states of two runs, and finds the first step at which each pair, and the weights, differ."""
    # A peer that keeps float32 state for float64 weights has usually rounded the weights too.
    is_narrow = any(x.ndim and x.dtype == np.float32 for each in theirs.states[-1].values() for x in each.values())
    unit = 4 * float(np.finfo(np.float32 if is_narrow else np.float64).eps)
    tolerance = max(tolerance, 1e3 * unit)
    moves, states = [], []
    pairs: dict[tuple[str, str], None] = {}
    for tensor in ours.weights[0]:
        mine, other = (np.stack([weights[tensor] for weights in run.weights]) for run in (ours, theirs))
        floor = unit * np.abs(mine[np.isfinite(mine)]).max(initial=0)
        with np.errstate(invalid="ignore"):
            mine, other = np.diff(mine, axis=0), np.diff(other, axis=0)
        if (agreed := _agreed(mine, other, tolerance, floor)) < len(mine):
            moves.append(Parting(agreed + 1, tensor, None, None, mine[agreed], other[agreed]))
        own, peers = ours.of(tensor), theirs.of(tensor)
        for name, peer_name in _paired(own, peers, names, tolerance).items():
            pairs[name, peer_name] = None
            if (agreed := _agreed(own[name], peers[peer_name], tolerance)) < len(mine):
                value = ours.states[agreed][tensor][name]
                values = value, peers[peer_name][agreed].reshape(value.shape)
                states.append(Parting(agreed + 1, tensor, name, peer_name, *values))
    firsts: dict[str | None, Parting] = {}
    for parting in sorted([*states, *moves], key=lambda each: each.step):
        firsts.setdefault(parting.state, parting)
    return Findings(firsts.pop(None, None), list(firsts.values()), pairs)


def _agreed(ours: Any, theirs: Any, tolerance: float, floor: float = 0) -> int:
    """Counts the steps, from the first, in which the two differ by at most `tolerance` of their largest element."""
    for step, (mine, other) in enumerate(zip(ours.astype(float), theirs.astype(float), strict=True)):
        scale = np.abs(other[np.isfinite(other)]).max(initial=0)
        if not np.allclose(mine, other, 0, tolerance * scale + floor, equal_nan=True):
            return step
    return len(ours)


def _paired(ours: Arrays, theirs: Arrays, names: Mapping[str, str], tolerance: float) -> dict[str, str]:
    """Pairs our states with the peer's: as `names` says, else by name, by longest agreement, or by likeness."""
    scores = {}
    for (name, mine), (peer_name, other) in itertools.product(ours.items(), theirs.items()):
        if mine.shape == other.shape and names.get(name, peer_name) == peer_name:
            agreed = np.count_nonzero(np.any(mine[: _agreed(mine, other, tolerance)], axis=1))
            is_namesake = name.rpartition(".")[2] == peer_name
            likeness = _cosine(mine, other) if mine.shape[1] > 1 else 0.0
            # A single number can equal a count by chance, or a setting for a step or two.
            is_chance = mine.shape[1] == 1 and (agreed < 3 or other.dtype.kind != "f")
            if name in names or is_namesake or likeness >= _ALIKE or (agreed and not is_chance):
                scores[name, peer_name] = name in names, is_namesake, agreed, likeness
    pairs: dict[str, str] = {}
    for name, peer_name in sorted(scores, key=scores.__getitem__, reverse=True):
        if name not in pairs and peer_name not in pairs.values():
            pairs[name] = peer_name
    return {name: pairs[name] for name in ours if name in pairs}


def _cosine(ours: Any, theirs: Any) -> float:
    """Returns the largest cosine between the two at any step, since states that part grow less alike later."""
    with np.errstate(all="ignore"):
        ours, theirs = (np.float64(x) / np.linalg.norm(np.float64(x), axis=1, keepdims=True) for x in (ours, theirs))
        return float(np.nan_to_num(np.abs(np.sum(ours * theirs, axis=1))).max())
