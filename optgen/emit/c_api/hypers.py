"""The struct of hypers in a package's header, and the table by which the host code checks and reads it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from optgen.emit.c_api import text
from optgen.emit.native.expressions import CPP_WORDS
from optgen.emit.native.tables import Tables
from optgen.emit.render import public_names
from optgen.ir.node import Hyper, Level, find
from optgen.ir.noise import SEED
from optgen.language.settings import all_settings, numbers_of
from optgen.language.spec import Bounds, Spec, format_constant
from optgen.plan.settings import check_runtime_settings, seed_word

_RESERVED = {*CPP_WORDS.split(), "complex", "imaginary", "noreturn"}  # C has these too.
_ANY = Bounds(-math.inf, math.inf, True, True)


class Field(NamedTuple):
    """A member of the struct: one number, or an array of them."""

    name: str
    numbers: dict[Hyper, float]  # with their defaults; NaN where there is none
    bounds: Bounds
    remark: str

    @property
    def is_array(self) -> bool:
        return len(self.numbers) > 1

    @property
    def declarator(self) -> str:
        return self.name + f"[{len(self.numbers)}]" * self.is_array

    @property
    def comment(self) -> str:
        values = tuple(self.numbers.values())
        default = "required" if math.isnan(values[0]) else format_constant(values if self.is_array else values[0])
        bounds = f", in {self.bounds}" * (self.bounds != _ANY)
        return text.comment(default + bounds + f": {self.remark}" * bool(self.remark))

    @property
    def places(self) -> dict[Hyper, str]:
        return {hyper: self.name + f"[{index}]" * self.is_array for index, hyper in enumerate(self.numbers)}


def fields_of(spec: Spec, values: Mapping[str, Any], tables: Tables) -> list[Field]:
    """Makes a field for each hyper that is not none, each input of the model, and the seed if noise is drawn."""

    def field(wanted: str, numbers: dict[Hyper, float], bounds: Bounds | None, remark: str) -> Field:
        return Field(wanted, numbers, bounds or _ANY, remark)

    fields = []
    for name, setting in all_settings(spec, "hyper").items():
        numbers = {hyper: x if isinstance(x, float) else math.nan for hyper, x in numbers_of(name, values[name])}
        value = values[name]
        if numbers and isinstance(value, tuple) and not any(isinstance(item, tuple | None) for item in value):
            fields.append(field(name, numbers, setting.bounds, setting.comment))
        else:  # One number; or a tuple that is nested or holds a none, whose numbers each get a name.
            for hyper, number in numbers.items():
                wanted = ".".join([name, *map(str, hyper.path)])
                fields.append(field(wanted, {hyper: number}, setting.bounds, setting.comment))
    for name, setting in spec.settings.items():
        if setting.kind == "input" and setting.level == "model":
            fields.append(field(name, {Hyper(name): math.nan}, setting.bounds, setting.comment))
    if SEED in tables.hypers or not fields:  # C has no empty struct.
        seed = {SEED: seed_word(check_runtime_settings(values).seed)}
        fields.append(field("seed", seed, Bounds(0, 2**32, True, False), "a whole number, which keys the noise"))
    names = public_names((each.name for each in fields), _is_reserved)
    return [each._replace(name=names[each.name]) for each in fields]


def _is_reserved(name: str) -> bool:
    """Whether a name is a keyword or could be a macro, as names in capitals such as NAN, M_PI and I are."""
    return name in _RESERVED or bool(re.match("[A-Z]_?[A-Z]|I$", name))


def hyper_entries(fields: list[Field], tables: Tables) -> Iterator[str]:
    """Yields the C++ of a `HyperField` for each number of the struct, in order."""
    shared = {node.attribute for node in find(tables.schedule.unit.roots, ["hyper"]) if node.level == Level.MODEL}
    for field in fields:
        limits = map(text.number, (field.bounds.lower, field.bounds.upper))
        ranged = (*limits, text.string(str(field.bounds)))
        for hyper, place in field.places.items():
            column, default = tables.hyper_names.get(hyper, -1), text.number(field.numbers[hyper])
            yield text.braced(text.string(place), column, hyper in shared, default, *ranged)
