"""A prepared step, and the conditions under which it can be run again."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from optgen.errors import SettingError
from optgen.ir.evaluate import Known
from optgen.ir.node import Hyper, Level, Node, find
from optgen.ir.program import Program
from optgen.lowering.scope import Requirement
from optgen.lowering.variants import enforce
from optgen.plan.binding import Member
from optgen.plan.tensors import Layout
from optgen.runtime.gradients import Arrays, covers
from optgen.runtime.groups import Group
from optgen.runtime.memory import Memory
from optgen.runtime.overlap import Region, reach, reaches_of
from optgen.runtime.runner import Runner
from optgen.runtime.unstarted import Start


@functools.lru_cache(maxsize=512)
def _model_hypers(program: Program) -> list[Hyper]:
    return [node.attribute for node in find(program.roots, ["hyper"]) if node.level == Level.MODEL]


def needed_positions(members: Sequence[Member]) -> list[set[int]]:
    """Sets of members that act on the model level in a way of their own, so that it matters if a whole set sits out."""
    by_effects: dict[Hashable, set[int]] = {}
    for member in members:
        by_effects.setdefault(member.program.model_effects, set()).add(member.position)
    return [positions for effects, positions in by_effects.items() if effects and len(by_effects) > 1]


class SharedHypers:
    """The hypers that model-level values read, on which the groups that reach them must agree."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._groups: dict[Hyper, list[int]] = {}
        for group, program in dict.fromkeys((member.tensor.group, member.program) for member in members):
            for hyper in _model_hypers(program):
                self._groups.setdefault(hyper, []).append(group)

    def numbers(self, groups: Sequence[Group], inputs: Mapping[Hyper, Any]) -> dict[Hyper, Any]:
        numbers = dict(inputs)
        for hyper, readers in self._groups.items():
            if hyper in inputs:
                continue
            first = numbers[hyper] = groups[readers[0]].numbers[hyper]
            for reader in readers:
                other = groups[reader].numbers[hyper]
                if other is not first and not (type(first) is type(other) is float and first == other):
                    raise SettingError(
                        f"`{hyper.name}` goes into a value for the whole model, so every group must have the same one; "
                        f"group {readers[0]} has {first} and group {reader} has {other}"
                    )
        return numbers


class Conditions:
    """The guards and requirements that read hypers, checked again when those hypers change."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._checks: dict[int, dict[tuple[Node, tuple[int, ...]], Requirement | bool | None]] = {}
        self._watched: dict[Hyper, None] = {}
        self._passed: dict[int, object] = {}
        for group, binding in dict.fromkeys((member.tensor.group, member.binding) for member in members):
            required = {requirement.condition: requirement for requirement in binding.lowered.requirements}
            for node, check in [*required.items(), *binding.lowered.program.guards.items()]:
                if hypers := find([node], ["hyper"]):
                    self._watched.update(dict.fromkeys(hyper.attribute for hyper in hypers))
                    shape = binding.known.shape if find([node], ["fact"]) else ()
                    self._checks.setdefault(group, {})[node, shape] = check

    def hold(self, groups: Sequence[Group]) -> bool:
        """Whether the guards still pick these programs; if so, raises for a broken requirement."""
        for index, checks in self._checks.items():
            group = groups[index]
            # A schedule's value cannot pick a program, but it is on the host, so it can break a requirement.
            numbers = {h: x for h in self._watched if type(x := group.numbers.get(h)) is float}
            values = [numbers, [hyper in group.known for hyper in self._watched]]
            if values == self._passed.get(index):
                continue
            for (node, shape), check in checks.items():
                if not isinstance(check, Requirement) and Known(shape, None, group.known).decide(node) is not check:
                    return False
            for (_, shape), check in checks.items():
                if isinstance(check, Requirement):
                    enforce(check, Known(shape, None, numbers))
            self._passed[index] = values
        return True


class PreparedStep:
    def __init__(
        self,
        key: object,
        signatures: list[Hashable],
        members: Sequence[Member],
        runner: Runner,
        memory: Memory,
        unstarted: list[Start],
    ) -> None:
        self.key = key
        self.signatures = signatures  # None for the tensors that are not members
        self._fitting = signatures
        self._needed = needed_positions(members)
        self.runner = runner
        self.shared = SharedHypers(members)
        self.conditions = Conditions(members)
        self.memory = memory
        self.unstarted = unstarted
        self._positions = [member.position for member in members]
        self._checked: object = None  # the memory that the addresses in `_apart` were found to be clear of
        self._apart: dict[str | None, list[int]] = {}
        self._layouts: dict[str | None, dict[int, Layout]] = {}
        for member in members:
            for name, layout in ((None, member.binding.grad), *member.binding.inputs.items()):
                if isinstance(layout, Layout):
                    self._layouts.setdefault(name, {})[member.position] = layout
        self._reaches = {
            name: reaches_of(map(each.get, range(len(signatures)))) for name, each in self._layouts.items()
        }

    def fits(self, key: object, signatures: list[Hashable], groups: Sequence[Group]) -> bool:
        """The one test of whether a plan still holds. Addresses have no part in it: it takes up the present ones."""
        if key != self.key:
            return False
        is_same = signatures is self._fitting or signatures == self._fitting
        if not is_same and not all(map(covers, self.signatures, signatures)):
            return False
        if any(all(signatures[position] is None for position in positions) for positions in self._needed):
            return False
        self._fitting = signatures  # a steady step hands over the same list
        return self.conditions.hold(groups) and self.memory.follow()

    def stepped_params(self, grads: Arrays) -> list[Any]:
        """The user's own arrays, for the tensors that have a gradient."""
        params = self.memory.held_params()
        if grads.is_complete:
            return params
        return list(itertools.compress(params, map(grads.signatures.__getitem__, self._positions)))

    def overwritten(self, name: str | None, arrays: Arrays) -> list[int]:
        """The positions of the gradients (or inputs of this name) that the step would write as it reads them."""
        written = self.memory.occupied
        if written is not self._checked:
            self._checked, self._apart = written, {}
        if written is None or (not arrays.sparse and arrays.addresses == self._apart.get(name)):
            return []
        layouts = self._layouts.get(name, {})
        starts, ends = self._reaches.get(name, np.zeros((2, 1), np.int64)) + np.array(arrays.addresses, np.int64)
        if arrays.sparse:
            layouts = layouts | {position: rows.layout for position, rows in arrays.sparse.items()}
            ends[list(arrays.sparse)] += [reach(rows.layout)[1] for rows in arrays.sparse.values()]
        shared = [
            position
            for position in written.near(starts, ends)
            if position in layouts and written.touches(Region(arrays.addresses[position], layouts[position]))
        ]
        if not shared:
            self._apart[name] = arrays.addresses
        return shared
