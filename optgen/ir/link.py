"""Joins the variants that one step runs, which share the model level.

Every gather that remains is read, and each comes after those that its contributions read.
"""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from optgen.errors import SettingError
from optgen.ir.labels import Labels
from optgen.ir.node import TRUE, Level, Node, Operand, all_of, const, find
from optgen.ir.program import Program

Key = TypeVar("Key", str, Operand)
NOT_REPORTED = const(float("nan"))  # for a tensor whose rule has no such report, and for all in a skipped step


@dataclass(frozen=True, eq=False)
class Unit:
    """The linked variants of a step, from which one module is emitted.

    The model's stores, reports and decision are held here, and no longer by the variants. Each variant stores to all of
    `tensor_reports`.
    """

    name: str
    variants: tuple[Program, ...]
    gathers: tuple[Node, ...]
    applied: Node
    stores: Mapping[Operand, Node]
    reports: Mapping[str, Node]  # of the model level
    tensor_reports: tuple[Operand, ...] = ()

    @property
    def model_roots(self) -> list[Node]:
        return [self.applied, *self.reports.values(), *self.stores.values()]

    @property
    def roots(self) -> list[Node]:
        return [*self.model_roots, *(root for variant in self.variants for root in variant.roots)]

    @property
    def model_states(self) -> list[Operand]:
        loaded = [node.attribute for node in find(self.roots, ["load"]) if node.level == Level.MODEL]
        return list(dict.fromkeys([*self.stores, *loaded]))

    @property
    def labels(self) -> Labels:
        return {node: label for variant in reversed(self.variants) for node, label in variant.labels.items()}


@functools.lru_cache(maxsize=128)
def link(programs: tuple[Program, ...]) -> Unit:
    stores = _agreed([{o: value for o, value in p.stores.items() if o.level == Level.MODEL} for p in programs])
    names = dict.fromkeys(name for p in programs for name, value in p.reports.items() if value.level == Level.TENSOR)
    tensor_reports = tuple(Operand("report", f"report {name}", Level.TENSOR, "float64", of=name) for name in names)
    reports = _agreed([{name: value for name, value in p.reports.items() if name not in names} for p in programs])
    applied = all_of(program.applied for program in programs)

    reads: dict[Node, list[Node]] = {}
    pending = find([applied, *(v for p in programs for v in (*p.reports.values(), *p.stores.values()))], ["gather"])
    while pending:
        gather = pending.pop()
        if gather not in reads:
            reads[gather] = find([p.contributions[gather] for p in programs if gather in p.contributions], ["gather"])
            pending += reads[gather]
    gathers = tuple(graphlib.TopologicalSorter(reads).static_order())

    variants = tuple(
        replace(
            program,
            stores={operand: value for operand, value in program.stores.items() if operand not in stores}
            | {each: program.reports.get(each.of, NOT_REPORTED) for each in tensor_reports if program.is_main},
            contributions={g: program.contributions[g] for g in gathers if g in program.contributions},
            applied=TRUE,
            reports={},
        )
        for program in programs
    )
    return Unit(programs[0].name, variants, gathers, applied, stores, reports, tensor_reports)


def _agreed(mappings: Sequence[Mapping[Key, Node]]) -> dict[Key, Node]:
    """Merges the variants' model-level values, and raises if two of them compute one differently."""
    merged: dict[Key, Node] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            if merged.setdefault(key, value) is not value:
                name = key if isinstance(key, str) else key.name
                raise SettingError(
                    f"`{name}` is one value for the whole model, but tensors compute it differently: "
                    "give every group the options that it depends on, and the same dtype if it reads machine_eps"
                )
    return merged
