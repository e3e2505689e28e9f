"""A step that is ready to run, and the one test of whether it can run again."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from optgen.ir.node import Hyper
from optgen.plan.tensors import Layout
from optgen.runtime import unstarted
from optgen.runtime.collector import collector_paused
from optgen.runtime.conditions import Conditions, SharedHypers, needed_positions
from optgen.runtime.gradients import Arrays, covers, layouts_in
from optgen.runtime.groups import Group, Groups
from optgen.runtime.overlap import Region, reach, reaches_of
from optgen.runtime.parameters import Parameters


class Key(NamedTuple):
    """Apart from its arrays, this is what a step must have in common with an earlier one to run as that did."""

    model_inputs: tuple[Hyper, ...]
    inputs: tuple[str, ...]
    group_kinds: object


class PreparedStep:
    @collector_paused()
    def __init__(
        self, parameters: Parameters, groups: Groups, key: Key, given: list[Hashable], earlier: list[Hashable]
    ) -> None:
        """Plans and compiles a step. Tensors with an `earlier` signature stay members, so gradients can come and go."""
        signatures = [old if covers(old, new) else new for new, old in zip(given, earlier, strict=True)]
        layouts_from = functools.cache(functools.partial(layouts_in, parameters.library, key.inputs))
        layouts = {position: layouts_from(each) for position, each in enumerate(signatures) if each is not None}
        step = parameters.plan(groups, layouts, frozenset(hyper.name for hyper in key.model_inputs))
        for positions in needed_positions(step.members):
            if all(given[position] is None for position in positions):
                step = replace(step, members=[member for member in step.members if member.position not in positions])
                signatures = [None if at in positions else signature for at, signature in enumerate(signatures)]
        members, self.key = step.members, key
        self.signatures = self._fitting = signatures  # None for the tensors that are not members
        self.memory = parameters.complete_state(step)
        self.unstarted = unstarted.starts_of(step, parameters.tensors, parameters.model)
        self.runner = parameters.backend.prepare(step)
        self.shared, self._needed, self._conditions = (
            SharedHypers(members),
            needed_positions(members),
            Conditions(members),
        )
        self._conditions.hold(groups)  # A requirement on a schedule's value is checked only here.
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

    def fits(self, key: Key, signatures: list[Hashable], groups: Sequence[Group]) -> bool:
        """Whether this step can run again. Arrays may have moved, since it takes up their present addresses."""
        if key != self.key:
            return False
        is_same = signatures is self._fitting or signatures == self._fitting
        if not is_same and not all(map(covers, self.signatures, signatures)):
            return False
        if any(all(signatures[position] is None for position in positions) for positions in self._needed):
            return False
        self._fitting = signatures  # A steady step hands over this same list again.
        return self._conditions.hold(groups) and self.memory.follow()

    def stepped_params(self, grads: Arrays) -> list[Any]:
        """Returns the user's own params, for the tensors that have a gradient."""
        params = self.memory.held_params()
        if grads.is_complete:
            return params
        return list(itertools.compress(params, map(grads.signatures.__getitem__, self.memory.tensors)))

    def overwritten(self, name: str | None, arrays: Arrays) -> list[int]:
        """Finds the gradients, or the inputs of this name, that lie in memory which the step writes."""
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
        shared += [at for at, rows in arrays.sparse.items() if rows.weights and written.touches(rows.weights)]
        if not shared:
            self._apart[name] = arrays.addresses
        return shared
