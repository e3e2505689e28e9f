"""Tracks what each name means at one point of a body, and reports faults in reading, calling or assigning it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from optgen.language import builtins
from optgen.language.diagnostics import Diagnostic, suggest
from optgen.language.imports import import_line
from optgen.language.rules import Namespace
from optgen.language.spec import Setting
from optgen.language.syntax import Name, Span

# What people write for things that the language spells otherwise.
_SPELLINGS = {
    "maximum": "max",
    "minimum": "min",
    "clamp": "clip",
    "ln": "log",
    "sgn": "sign",
    "randn": "normal",
    "rand": "uniform",
    "pow": "x ** y",
    "square": "x ** 2",
    "where": "a if condition else b",
    "zeros_like": "0",
    "ones_like": "1",
    **{level: f"per={level}" for level in builtins.LEVELS},
    "t": "step",
    "g": "grad",
    "gradient": "grad",
}


@dataclass
class NamesInScope:
    """The names that are known at one point of a body, given the paths that lead there."""

    functions: Namespace
    settings: Mapping[str, Setting]
    assigned: set[str] = field(default_factory=set)  # on every path to here
    possible: dict[str, Span] = field(default_factory=dict)  # on some path to here
    declared: dict[str, Span] = field(default_factory=dict)  # what a path may do once, on some path to here
    returned: bool = False  # on every path to here

    def branch(self) -> NamesInScope:
        return replace(self, assigned=set(self.assigned), possible=dict(self.possible), declared=dict(self.declared))

    def join(self, other: NamesInScope) -> NamesInScope:
        """Returns the names that are in scope where two paths meet. A path that has returned does not count."""
        if self.returned or other.returned:
            return other if self.returned else self
        return replace(
            self,
            assigned=self.assigned & other.assigned,
            possible=other.possible | self.possible,
            declared=other.declared | self.declared,
        )

    def bind(self, name: Name) -> None:
        self.assigned.add(name.text)
        self.possible.setdefault(name.text, name.span)

    def check_binding(self, name: Name) -> Iterator[Diagnostic]:
        if setting := self.settings.get(name.text):
            message = f"the {setting.kind} `{name.text}` cannot be assigned"
            notes = ((setting.span, "it is declared here"),)
            yield Diagnostic("read-only", message, name.span, "give the new value a name of its own", notes)
        elif name.text in builtins.VALUES:
            yield Diagnostic("reserved-name", f"`{name.text}` is a built-in value", name.span, "choose another name")

    def check_read(self, name: Name, later: Span | None) -> Iterator[Diagnostic]:
        """Reports a name that cannot be read here. `later` is where the body assigns it, if it does so anywhere."""
        text = name.text
        if text in self.assigned or text in self.settings or text in builtins.VALUES:
            return
        if text in self.possible:
            notes = ((self.possible[text], "this may not run"),)
            help = "assign it in every branch, or before the `if` or `for`"
            yield Diagnostic("unassigned", f"`{text}` is not assigned on every path to here", name.span, help, notes)
        elif text in builtins.CONSTANTS:
            return
        elif later:
            help = f"to keep it between steps, declare `state {text} = 0` first"
            message = f"`{text}` is read before it is assigned"
            notes = ((later, "it is assigned here"),)
            yield Diagnostic("unassigned", message, name.span, help, () if later == name.span else notes)
        elif text in self.functions or text in builtins.FUNCTIONS:
            yield Diagnostic("not-a-value", f"`{text}` is a function", name.span, f"call it: `{text}(...)`")
        else:
            known = (*self.possible, *self.settings, *builtins.VALUES, *builtins.CONSTANTS, "true", "false", "none")
            yield Diagnostic("unknown-name", f"unknown name `{text}`", name.span, _near(text, known))

    def check_callee(self, name: Name) -> Iterator[Diagnostic]:
        text = name.text
        is_function = text in self.functions or text in builtins.FUNCTIONS
        value = self.settings[text].span if text in self.settings else self.possible.get(text)
        if value and is_function:
            notes = ((value, f"this hides the function `{text}`"),)
            yield Diagnostic("not-a-function", f"`{text}` is a value here", name.span, "rename the value", notes)
        elif value or (not is_function and text in (*builtins.VALUES, *builtins.CONSTANTS)):
            yield Diagnostic("not-a-function", f"`{text}` is a value", name.span, "a product needs its `*`")
        elif not is_function:
            help = import_line(text) or _near(text, (*self.functions, *builtins.FUNCTIONS))
            yield Diagnostic("unknown-function", f"unknown function `{text}`", name.span, help)


def _near(text: str, known: tuple[str, ...]) -> str:
    return f"did you mean `{_SPELLINGS[text]}`?" if text in _SPELLINGS else suggest(text, known)
