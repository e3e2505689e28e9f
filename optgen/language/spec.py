"""A checked spec with its imports resolved: what the front end hands to lowering."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from optgen.ir.program import Program
from optgen.language import syntax

# Version 1 (optgen 0.1) broadcast a reduction's argument to the whole tensor, and its compiled packages still do.
LANGUAGE = 2

Constant = bool | int | float | str | tuple["Constant", ...] | None


def format_constant(value: object) -> str:
    """Returns a value as a spec would write it."""
    if isinstance(value, tuple | list):
        items = ", ".join(map(format_constant, value))
        return f"[{items}]" if all(isinstance(item, str) for item in value) else f"({items})"
    if isinstance(value, str):
        return f'"{value}"'
    return str(value).lower() if isinstance(value, bool | None) else str(value).removesuffix(".0")


@dataclass(frozen=True)
class Bounds:
    """The range of numbers that a hyper allows."""

    lower: float
    upper: float
    includes_lower: bool
    includes_upper: bool

    def __contains__(self, value: float) -> bool:
        above = value >= self.lower if self.includes_lower else value > self.lower
        return above and (value <= self.upper if self.includes_upper else value < self.upper)

    def __str__(self) -> str:
        return (
            f"{'[' if self.includes_lower else '('}{self.lower:g}, {self.upper:g}{']' if self.includes_upper else ')'}"
        )


@dataclass(frozen=True)
class Setting:
    """A `hyper`, `option` or `input`, with its constants evaluated."""

    kind: Literal["hyper", "option", "input"]
    name: str
    span: syntax.Span
    default: Constant = None
    required: bool = False
    bounds: Bounds | None = None
    choices: tuple[Constant, ...] | None = None
    level: str = "element"  # only an input has one
    comment: str = ""  # the `#` comment that ends the declaration's line


class Rule(syntax.Optimizer):
    """An optimizer that is ready to be called. A wrapper has been given its rules, and has their settings too."""

    settings: Mapping[str, Setting]


@dataclass(frozen=True, eq=False)
class Spec:
    """A rule's text, parsed and checked, with all that it imports."""

    name: str
    docstring: str
    body: syntax.Block
    settings: Mapping[str, Setting]
    callees: Mapping[syntax.Call, syntax.Function | Rule]  # of the calls in reach, except of built-in functions
    # For each call that a wrapper makes of one of its rules: the wrapper's name for each setting that it passes on.
    wrapped: Mapping[syntax.Call, Mapping[str, str]]
    source: syntax.Source
    libraries: Mapping[str, syntax.Source]  # every imported file, by module name
    language: int = LANGUAGE  # the version that it was written in
    instrument: Callable[[Program], Program] | None = None  # adds stores to each lowered program, for `optgen check`


def keeps_own_names(call: syntax.Call, callee: syntax.Function | syntax.Optimizer | None) -> bool:
    """Says whether the call's states are saved without a prefix, as those of an optimizer that is called `as self` are.

    For a def, `self` is a prefix like any other, as it is in the checkpoints of optgen 0.1.
    """
    return isinstance(callee, syntax.Optimizer) and call.alias is not None and call.alias.text == "self"


def own_states(spec: Spec, body: syntax.Block) -> Iterator[syntax.State]:
    """Yields the states that are saved without a prefix: the body's, and those of the optimizers called `as self`."""
    for node in syntax.walk(body):
        if isinstance(node, syntax.State):
            yield node
        elif isinstance(node, syntax.Call) and keeps_own_names(node, spec.callees.get(node)):
            yield from own_states(spec, spec.callees[node].body)
