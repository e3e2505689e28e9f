"""Holds a spec's faults as data, and renders them in the style of rustc."""

from __future__ import annotations

import contextlib
import difflib
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from optgen.errors import Error
from optgen.language.limits import MAX_ERRORS
from optgen.language.syntax import Span

_CONTEXT = 100  # characters of a very long line shown on each side of a span's start
_LONGEST_NAME = 40  # comparing names takes quadratic time


@dataclass(frozen=True)
class Diagnostic:
    """One error or warning, with the place that it concerns and any further places in `notes`."""

    code: str
    message: str
    span: Span
    help: str = ""
    notes: tuple[tuple[Span, str], ...] = ()
    severity: Literal["error", "warning"] = "error"

    def __post_init__(self) -> None:
        """A fault inside a bundled file points at the user's call, since that is what the user can change."""
        if call := self.span.call:
            object.__setattr__(self, "notes", ((replace(self.span, call=None), "it arises here"), *self.notes))
            object.__setattr__(self, "span", call)

    def __str__(self) -> str:
        gutter = max(len(str(locate(span)[0])) for span, _ in ((self.span, ""), *self.notes))
        lines = [f"{self.severity}[{self.code}]: {self.message}", *_excerpt(self.span, "^", gutter)]
        for span, label in self.notes:
            lines += [f"note: {label}", *_excerpt(span, "-", gutter)]
        if self.help:
            lines.append(f"help: {self.help}")
        return "\n".join(map(_printable, lines))


class SpecError(Error, ValueError):
    """A spec is faulty. `diagnostics` holds every fault that was found."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def __str__(self) -> str:
        text = "\n\n".join(map(str, self.diagnostics))
        return text if len(self.diagnostics) < MAX_ERRORS else f"{text}\n\nstopped after {MAX_ERRORS} errors"


def fault(code: str, message: str, span: Span, help: str = "") -> SpecError:
    """Makes the error to raise where one fault ends the search for more."""
    return SpecError(Diagnostic(code, message, span, help))


class SpecWarning(UserWarning):
    """A spec compiles, but is unlikely to mean what its author did."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostic = diagnostic


class Faults:
    """Gathers the faults of one stage so that they are raised together, or as soon as there are too many."""

    def __init__(self) -> None:
        self._found: dict[Diagnostic, None] = {}  # an ordered set: a chained comparison repeats its operands

    def __len__(self) -> int:
        return len(self._found)

    def add(self, code: str, message: str, span: Span, help: str = "") -> None:
        self.extend([Diagnostic(code, message, span, help)])

    def add_duplicate(self, message: str, span: Span, first: Span) -> None:
        self.extend([Diagnostic("duplicate", message, span, notes=((first, "the first is here"),))])

    def extend(self, diagnostics: Iterable[Diagnostic]) -> None:
        for diagnostic in diagnostics:
            self._found[diagnostic] = None
            if len(self) >= MAX_ERRORS:
                self.raise_any()

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            self.extend(error.diagnostics)

    def raise_any(self) -> None:
        if self._found:
            raise SpecError(*sorted(self._found, key=lambda each: (each.span.source.path, each.span.start)))


def nearest(name: str, candidates: Iterable[str]) -> str | None:
    by_folded_name = {other[:_LONGEST_NAME].casefold(): other for other in sorted(candidates)}
    matches = difflib.get_close_matches(name[:_LONGEST_NAME].casefold(), by_folded_name, n=1, cutoff=0.65)
    return by_folded_name[matches[0]] if matches else None


def suggest(name: str, candidates: Iterable[str]) -> str:
    """Returns the help line for a misspelt name, or "" when no candidate is near it."""
    near = nearest(name, candidates)
    return f"did you mean `{near}`?" if near else ""


def listing(words: Iterable[str], conjunction: str = "or") -> str:
    """Joins words as prose does: `a`, `b` or `c`."""
    *others, last = (f"`{word}`" for word in words)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def counted(number: int, singular: str, plural: str = "") -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def locate(span: Span) -> tuple[int, int]:
    """Returns the line and the column where a span starts, both counted from 1."""
    text = span.source.text
    return text.count("\n", 0, span.start) + 1, span.start - text.rfind("\n", 0, span.start)


def _excerpt(span: Span, mark: str, gutter: int) -> Iterator[str]:
    number, column = locate(span)
    text = span.source.text
    before = text[span.start - column + 1 : span.start].removeprefix("\ufeff")
    after = text[span.start :].partition("\n")[0].rstrip()
    if len(before) > _CONTEXT:
        before = "..." + before[-_CONTEXT:]
    if len(after) > _CONTEXT:
        after = after[:_CONTEXT] + "..."
    underline = " " * _width(before) + mark * max(1, _width(after[: span.end - span.start]))
    yield f"{'':{gutter}}--> {span.source.path}:{number}:{column}"
    yield f"{'':{gutter}} |"
    yield f"{number:{gutter}} | {before}{after}".rstrip()
    yield f"{'':{gutter}} | {underline}"


def _printable(text: str) -> str:
    """Replaces tabs and control characters, which terminals show at different widths or act on."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text.replace("\t", "    "))


def _width(text: str) -> int:
    spacing = (c for c in _printable(text) if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in ("W", "F") else 1 for c in spacing)
