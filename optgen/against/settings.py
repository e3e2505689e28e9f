"""Matches a spec's settings with the peer's arguments, and picks other values to try for them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optgen.language.spec import Setting, Spec

_SYNONYMS = {"learning_rate": "lr", "step_size": "lr", "epsilon": "eps", "wd": "weight_decay"}
_COUNTS = re.compile("steps|period|interval|every|frequency")  # Such a hyper stays a whole number.


class Slot(NamedTuple):
    """A setting, or one place in a tuple such as `betas[0]`."""

    name: str
    place: int | None = None

    def __str__(self) -> str:
        return self.name if self.place is None else f"{self.name}[{self.place}]"

    @property
    def meaning(self) -> str:
        """A name that is the same for all of the libraries' spellings of one setting."""
        if numbered := re.fullmatch(r"b(?:eta_?)?(\d)", self.name):
            return f"betas[{int(numbered[1]) - 1}]"
        return str(self._replace(name=_SYNONYMS.get(self.name, self.name)))

    def read(self, values: Mapping[str, Any]) -> Any:
        return values[self.name] if self.place is None else values[self.name][self.place]

    def written(self, values: Mapping[str, Any], value: Any) -> dict[str, Any]:
        if self.place is not None:
            value = (*values[self.name][: self.place], value, *values[self.name][self.place + 1 :])
        return {**values, self.name: value}


def slots_of(values: Mapping[str, Any]) -> Iterator[Slot]:
    for name, value in values.items():
        if isinstance(value, tuple | list) and value and all(isinstance(x, int | float | None) for x in value):
            yield from (Slot(name, place) for place in range(len(value)))
        else:
            yield Slot(name)


def counterparts(ours: Mapping[str, Any], theirs: Mapping[str, Any], names: Mapping[str, str]) -> dict[Slot, Slot]:
    """Pairs the spec's settings, `ours`, with the peer's arguments, `theirs`: as `names` says, or by like names."""
    available = {str(slot): slot for slot in slots_of(theirs)}
    by_meaning = {slot.meaning: slot for slot in available.values()} | available
    chosen: dict[Slot, Slot] = {}
    alike: dict[Slot, Slot] = {}
    for slot in slots_of(ours):
        if str(slot) in names:
            chosen[slot] = available.get(names[str(slot)], Slot(names[str(slot)]))  # It may go to `**kwargs`.
        elif (whole := Slot(names.get(slot.name, slot.name))).name in available and slot.place is not None:
            # Without a tuple for its default, the peer takes the tuple whole.
            (chosen if slot.name in names else alike)[Slot(slot.name)] = whole
        elif slot.name in names and str(whole._replace(place=slot.place)) in available:
            chosen[slot] = whole._replace(place=slot.place)
        elif found := by_meaning.get(str(slot)) or by_meaning.get(slot.meaning):
            alike[slot] = found
    return chosen | {slot: other for slot, other in alike.items() if other not in chosen.values()}


def peer_arguments(
    values: Mapping[str, Any], pairs: Mapping[Slot, Slot], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the spec's values under the peer's names. A whole number is an int where the peer's default is one."""
    arguments = {theirs.name: defaults.get(theirs.name) for theirs in pairs.values()}
    for ours, theirs in pairs.items():
        value = ours.read(values)
        is_count = type(theirs.read(arguments)) is int and isinstance(value, float) and value.is_integer()
        arguments = theirs.written(arguments, int(value) if is_count else value)
    return arguments


def unequal_defaults(spec: Spec, pairs: Mapping[Slot, Slot], defaults: Mapping[str, Any]) -> Iterator[tuple[Slot, Any]]:
    """Yields each setting whose default differs, with the peer's. None and zero both mean off, and count as equal."""
    own = {name: setting.default for name, setting in spec.settings.items() if not setting.required}
    for ours, theirs in pairs.items():
        if ours.name in own and (ours.place is None or ours in slots_of(own)) and theirs.name in defaults:
            default = theirs.read(defaults)
            if default is not inspect.Parameter.empty and (ours.read(own) or 0) != (default or 0):
                yield ours, default


def other_values(setting: Setting, value: Any) -> list[Any]:
    """Returns values at which a term that the default hides, such as an `eps` or a decay of zero, plainly acts."""
    if setting.choices:
        return [choice for choice in setting.choices if choice != value]
    if isinstance(value, bool):
        return [not value]
    if not isinstance(value, int | float) or abs(value) == float("inf"):
        return []
    if setting.kind == "option" or (value == int(value) and _COUNTS.search(setting.name)):
        candidates = [value + 2, value - 1]
    elif abs(value) < 0.01:
        candidates = [0.1 if value == 0 else 0.03]
    else:
        candidates = [value + 1] * (value >= 2) + [float(f"{value * factor:.3g}") for factor in (0.7, 1.3)]
    return [each for each in candidates if setting.bounds is None or each in setting.bounds][:1]
