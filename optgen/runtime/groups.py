"""Follows each group's settings from step to step, checking only what has changed."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optgen.ir.node import Hyper
from optgen.ir.noise import SEED
from optgen.language.settings import (
    Configuration,
    all_settings,
    check_value,
    configuration_of,
    numbers_of,
    structure_of,
)
from optgen.language.spec import Bounds, Setting, Spec
from optgen.lowering.defaults import read_by_runtime_defaults, with_runtime_defaults
from optgen.plan.settings import RuntimeSettings, Settings, check_runtime_settings, seed_word

# Gives a hyper's value for this step, with schedules called and host arrays read.
Sample = Callable[[Setting, Any], Any]


class Group:
    """One group's settings as of this step."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}  # checked, and with schedules called
        self.numbers: dict[Hyper, Any] = {}  # floats and device arrays
        self.known: dict[Hyper, float] = {}  # the numbers that were given as plain floats
        self.version = 0  # counts changes
        self.kind: tuple[Configuration, RuntimeSettings]  # all that picks a program, guards aside

    def settings(self, inputs: frozenset[str]) -> Settings:
        configuration, runtime = self.kind
        return Settings(replace(configuration, inputs=inputs), runtime, tuple(self.known.items()))


class Groups(list[Group]):
    """Compares all groups' settings as one flat list, so that a group that has not changed costs no Python."""

    def __init__(self, spec: Spec, count: int) -> None:
        super().__init__(Group() for _ in range(count))
        self._spec = spec
        self._settings = all_settings(spec, "hyper", "option")
        self._names = (*self._settings, *RuntimeSettings._fields)
        self._read = operator.itemgetter(*self._names)
        self._deciding = read_by_runtime_defaults(spec)
        self._scalars = {
            index: (Hyper(name), setting.bounds or Bounds(-math.inf, math.inf, True, True))
            for index, (name, setting) in enumerate(self._settings.items())
            if setting.kind == "hyper" and name not in self._deciding
        }
        self._given: list[Any] = []
        self._volatile: set[int] = set()  # the places of values that can change without being replaced
        self.kinds: list[tuple[Configuration, RuntimeSettings]] = []

    def update(self, groups: Sequence[Mapping[str, Any]], sample: Sample) -> None:
        given = list(itertools.chain.from_iterable(map(self._read, groups)))
        previous, self._given = self._given, []  # If a value is refused, all are checked again next time.
        replaced = itertools.compress(itertools.count(), map(operator.is_not, given, previous))
        renewed = set() if previous else set(range(len(self)))
        for place in self._volatile.union(replaced) if previous else range(len(given)):
            number, index = divmod(place, len(self._names))
            group, value = self[number], given[place]
            group.version += 1
            if type(value) is float and previous and type(previous[place]) is float and index in self._scalars:
                hyper, bounds = self._scalars[index]
                if value in bounds:  # This is the usual change, which a scheduler makes at every step.
                    group.values[hyper.name] = group.numbers[hyper] = group.known[hyper] = value
                    continue
            (self._volatile.discard if _is_frozen(value) else self._volatile.add)(place)
            setting = self._settings.get(self._names[index])
            if setting is None or _take(group, setting, value, sample) or setting.name in self._deciding:
                renewed.add(number)
        for number in renewed:
            runtime = check_runtime_settings(with_runtime_defaults(self._spec, groups[number]))
            self[number].numbers[SEED] = seed_word(runtime.seed)
            self[number].kind = configuration_of(self._spec, self[number].values), runtime._replace(seed=0)
        if renewed:
            self.kinds = [group.kind for group in self]
        self._given = given


def _take(group: Group, setting: Setting, given: Any, sample: Sample) -> bool:
    """Records one setting, and says whether it may call for another program."""
    name = setting.name
    previous, value = group.values.get(name), check_value(setting, given)
    if setting.kind == "option":
        group.values[name] = value
        return bool(value != previous)
    current = group.values[name] = sample(setting, value)
    for hyper, _ in numbers_of(name, previous):
        group.known.pop(hyper, None)
    group.known.update((hyper, number) for hyper, number in numbers_of(name, value) if type(number) is float)
    group.numbers.update(numbers_of(name, current))
    return structure_of(current) != structure_of(previous)


def _is_frozen(value: object) -> bool:
    return (
        all(map(_is_frozen, value))
        if type(value) is tuple
        else isinstance(value, float | int | str | np.generic | None)
    )


def has_schedule(value: object) -> bool:
    return any(map(has_schedule, value)) if isinstance(value, tuple | list) else callable(value)
