"""Steps a spec and a peer on the same gradients: as they are given, and then with each setting changed in turn."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optgen.against.findings import Comparison, Findings, History, examine
from optgen.against.peers import Peer, described, imported
from optgen.against.settings import Slot, counterparts, other_values, peer_arguments, slots_of, unequal_defaults
from optgen.errors import Error, UsageError
from optgen.ir.program import FLAG_SUFFIX, STEP, companions
from optgen.language.diagnostics import SpecError, suggest
from optgen.language.resolve import load_spec
from optgen.language.settings import loss_input
from optgen.language.spec import Spec, format_constant
from optgen.lowering.defaults import resolve_settings
from optgen.optimizer import optimizer_class

Shapes = Mapping[str, Sequence[int]]
SHAPES = {"weight": (6, 4), "bias": (5,), "kernel": (4, 3, 2), "faint": (4, 6)}
_FAINT = 1e-6  # the size of the gradients of the tensor `faint`, at which it matters where an `eps` stands


def compare(
    spec: str | os.PathLike[str] | Spec,
    against: Any,
    settings: Mapping[str, Any] | None = None,
    *,
    arguments: Mapping[str, Any] | None = None,
    names: Mapping[str, str] | None = None,
    shapes: Shapes | None = None,
    steps: int = 20,
    tolerance: float = 1e-6,
    seed: int = 0,
) -> Comparison:
    """Runs a spec beside a torch or optax optimizer in float64, and names the first step, tensor and state that differ.

    `against` is a class, a factory, a transformation or "module:Name". `settings` go to both, and are not varied.
    `arguments` go to the peer alone. `names` gives the peer's name for a setting or state, where it cannot be guessed.
    """
    spec = spec if isinstance(spec, Spec) else load_spec(spec)
    settings, arguments, names = dict(settings or {}), dict(arguments or {}), dict(names or {})
    if steps < 1 or not 0 <= tolerance < 1:
        raise UsageError("`steps` must be at least 1, and `tolerance` in [0, 1)")
    values = {k: x for k, x in resolve_settings(spec, settings).items() if k in spec.settings or k in settings}
    with imported(against) if isinstance(against, str) else contextlib.nullcontext(against) as target:
        peer = Peer(target, [*values, "learning_rate"])
        open_arguments = {name: default for name, default in peer.defaults.items() if name not in arguments}
        pairs = counterparts(values, open_arguments, names)
        shapes = shapes or _accepted_shapes(spec, values)
        return _compared(_Trial(spec, peer, pairs, arguments, names, shapes, steps, tolerance, seed), values, settings)


@dataclass(frozen=True)
class _Trial:
    """A spec and a peer, with all that is needed to run them side by side."""

    spec: Spec
    peer: Peer
    pairs: Mapping[Slot, Slot]
    arguments: Mapping[str, Any]
    names: Mapping[str, str]
    shapes: Shapes
    steps: int
    tolerance: float
    seed: int

    def histories(self, values: Mapping[str, Any]) -> tuple[History, History]:
        """Runs the spec and then the peer. Both get the gradients of a noisy quadratic at the spec's weights."""
        random = np.random.default_rng(self.seed)
        start = {name: random.normal(size=shape) for name, shape in self.shapes.items()}
        opt = optimizer_class(self.spec)(_copied(start), **{"backend": "numpy", **values})
        ours, theirs, inputs = History([start], []), History([start], []), []
        for _ in range(self.steps):
            errors = {name: weights + random.normal(size=weights.shape) for name, weights in opt.params.items()}
            grads = _copied({name: x * (_FAINT if name == "faint" else 1) for name, x in errors.items()})
            loss = loss_input(self.spec, sum(float(np.sum(x**2)) for x in grads.values()) / 2)
            opt.step(grads, **loss)
            inputs.append((grads, loss.get("loss")))
            ours.weights.append(_copied(opt.params))
            ours.states.append({name: _own({**opt.model_state, **state}) for name, state in opt.state.items()})
        arguments = peer_arguments(values, self.pairs, self.peer.defaults) | dict(self.arguments)
        try:
            with self.peer.started(start, arguments) as run:
                for each in inputs:
                    weights, states = run.step(*each)
                    theirs.weights.append(weights)
                    theirs.states.append(states)
        except Error:
            raise
        except Exception as error:
            given = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
            raise UsageError(f"{self.peer.name}({given}) raised {described(error)}") from error
        return ours, theirs

    def findings(self, values: Mapping[str, Any]) -> Findings:
        return examine(*self.histories(values), self.names, self.tolerance)


def _compared(trial: _Trial, values: Mapping[str, Any], fixed: Mapping[str, Any]) -> Comparison:
    """Compares with the settings as given, and then with another value for each that is not `fixed`."""
    title = f"{trial.spec.name} against {trial.peer.name}"
    ours, theirs = trial.histories(values)
    _check_names(trial, values, ours, theirs)
    found = examine(ours, theirs, trial.names, trial.tolerance)
    if found.weights is None and not _has_moved(ours):
        return Comparison(f"{title}: failed: neither moves a weight by a finite amount", (), (), False)
    changes: list[str] = []
    varied = values
    untried = dict.fromkeys(slot for slot in trial.pairs if slot.name not in fixed)
    for slot, value in _changes(trial, values, untried) if found.weights is None else ():
        change = f"{slot}={format_constant(value)}"
        # A changed hyper stays so, since one term may act only through another. Options are tried one at a time.
        for base, earlier in ((varied, changes), (values, [])):
            try:
                other = trial.findings(slot.written(base, value))
            except Error:
                continue
            if other.weights is not None:
                cause = f" with {change}" + f" (after {', '.join(earlier)})" * bool(earlier)
                return _parted(f"{title}: failed{cause}", other, _notes(trial, values, other))
            untried.pop(slot, None)
            if trial.spec.settings[slot.name].kind == "hyper" and base is varied:
                varied, changes = slot.written(varied, value), [*changes, change]
            break
    notes = list(_notes(trial, values, found))
    if found.weights is not None:
        return _parted(f"{title}: failed", found, iter(notes))
    tried = [str(slot) for slot in trial.pairs if slot.name not in fixed and slot not in untried]
    notes += [f"not varied: {', '.join(map(str, untried))}"] * bool(untried)
    notes += [f"stored differently: {parting}" for parting in found.states]
    summary = f"{title}: passed: {trial.steps} steps of {', '.join(trial.shapes)} agree"
    return Comparison(summary + f", and with other values of {', '.join(tried)}" * bool(tried), (), notes, True)


def _changes(trial: _Trial, values: Mapping[str, Any], slots: Mapping[Slot, None]) -> list[tuple[Slot, Any]]:
    settings = trial.spec.settings
    ordered = sorted(slots, key=lambda slot: settings[slot.name].kind != "hyper")
    return [(slot, value) for slot in ordered for value in other_values(settings[slot.name], slot.read(values))]


def _parted(summary: str, found: Findings, notes: Iterator[str]) -> Comparison:
    assert found.weights is not None
    states = [parting for parting in found.states if parting.step <= found.weights.step]
    return Comparison(summary, [*states, found.weights], list(notes), False)


def _notes(trial: _Trial, values: Mapping[str, Any], found: Findings) -> Iterator[str]:
    def renamed(pairs: Any) -> list[str]:
        return [f"{ours}" if str(ours) == str(theirs) else f"{ours} = {theirs}" for ours, theirs in pairs]

    paired = {*trial.pairs, *(Slot(slot.name) for slot in trial.pairs if slot.place is None)}
    alone = [slot for slot in slots_of(values) if slot not in paired and Slot(slot.name) not in paired]
    defaults = unequal_defaults(trial.spec, trial.pairs, trial.peer.defaults)
    for label, items in {
        "settings": renamed(trial.pairs.items()),
        "settings of the spec alone": list(map(str, alone)),
        "the peer's own defaults, not used here": [f"{slot}={format_constant(value)}" for slot, value in defaults],
        "states": renamed(found.pairs),
    }.items():
        if items:
            yield f"{label}: {', '.join(items)}"


def _check_names(trial: _Trial, values: Mapping[str, Any], ours: History, theirs: History) -> None:
    own, peers = ({name for state in run.states[-1].values() for name in state} for run in (ours, theirs))
    settings = {*values, *map(str, slots_of(values))}
    for name, peer_name in trial.names.items():
        if name not in settings | own:
            hint = suggest(name, settings | own) or "the spec's name comes first"
            raise UsageError(f"{trial.spec.name} has no setting or state `{name}`: {hint}")
        if name in own and peer_name not in peers:
            raise UsageError(f"{trial.peer.name} has no state `{peer_name}`: it has {', '.join(sorted(peers))}")


def _accepted_shapes(spec: Spec, values: Mapping[str, Any]) -> Shapes:
    """Returns those of `SHAPES` that the rule takes, or all of them if it takes none, so that the run says why."""
    accepted = {}
    for name, shape in SHAPES.items():
        with contextlib.suppress(SpecError):
            opt = optimizer_class(spec)({name: np.ones(shape)}, **{"backend": "numpy", **values})
            opt.step({name: np.ones(shape)}, **loss_input(spec, 1.0))
            accepted[name] = shape
    return accepted or SHAPES


def _has_moved(run: History) -> bool:
    return any(np.any(np.isfinite(x) & (x != run.weights[0][k])) for each in run.weights for k, x in each.items())


def _copied(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.array(array) for name, array in arrays.items()}


def _own(state: Mapping[str, Any]) -> dict[str, Any]:
    """Copies the states that the rule declares, without the count of steps and the flags that the compiler adds."""
    hidden = {STEP.name, *companions(state, FLAG_SUFFIX)}
    return _copied({name: array for name, array in state.items() if name not in hidden})
