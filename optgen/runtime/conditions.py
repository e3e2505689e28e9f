"""What a step's settings and gradients must keep to, for the programs that it was planned with."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from optgen.errors import SettingError
from optgen.ir.known import Known
from optgen.ir.link import Unit
from optgen.ir.node import Hyper, Level, Node, find
from optgen.ir.program import Program
from optgen.lowering.scope import Requirement
from optgen.lowering.variants import enforce
from optgen.plan.binding import Member
from optgen.runtime.groups import Group


@functools.lru_cache(maxsize=512)
def hypers_read(program: Program | Unit, level: Level) -> list[Hyper]:
    return [node.attribute for node in find(program.roots, ["hyper"]) if node.level == level]


def needed_positions(members: Sequence[Member]) -> list[set[int]]:
    """Groups the members by what they do at the model level. If a whole set sits out, the step needs another plan."""
    by_effects: dict[Hashable, set[int]] = {}
    for member in members:
        by_effects.setdefault(member.program.model_effects, set()).add(member.position)
    return [positions for effects, positions in by_effects.items() if effects and len(by_effects) > 1]


class SharedHypers:
    """The hypers that model-level values read, on which the groups that reach them must agree."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._groups: dict[Hyper, list[int]] = {}
        for group, program in dict.fromkeys((member.tensor.group, member.program) for member in members):
            for hyper in hypers_read(program, Level.MODEL):
                self._groups.setdefault(hyper, []).append(group)

    def numbers(self, groups: Sequence[Group], inputs: Mapping[Hyper, Any]) -> dict[Hyper, Any]:
        """Returns the number of each shared hyper, with the model's inputs. Raises if two groups disagree."""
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
        """Whether the guards still pick the same programs. If they do, this raises for any broken requirement."""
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
