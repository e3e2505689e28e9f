"""Reads a combination such as `lookahead(agc(my.opt))`, which names wrappers and the rules that they are applied to."""

from __future__ import annotations

import re
from collections.abc import Iterator

from optgen.language import syntax
from optgen.language.diagnostics import fault
from optgen.language.limits import MAX_CALL_DEPTH, MAX_FILE_SIZE
from optgen.language.syntax import Name, Source, Span

PATH = "<combination>"  # the path that diagnostics show for a combination

# A part runs up to the next bracket or comma, unless it is quoted.
_TOKEN = re.compile(r"""\s*(?:(?P<mark>[(),]|\Z)|(?P<quote>["'])(?P<quoted>.+?)(?P=quote)|(?P<bare>[^(),]*[^(),\s]))""")

Combination = Name | syntax.Call


def parse_combination(text: str) -> Combination:
    """Returns a tree in which a `Name` is a catalogue name or a path, and a `Call` applies a wrapper to its rules."""
    source = Source(PATH, text)
    if len(text) > MAX_FILE_SIZE:
        raise fault("too-large", f"this is longer than {MAX_FILE_SIZE:,} characters", Span(source, 0, 0))
    tokens = list(_tokens(source))[::-1]

    def take(*marks: str | None, wanted: str) -> tuple[str | None, Name]:
        if tokens[-1][0] not in marks:
            help = "write `WRAPPER(RULE)`, and put a path that has brackets or commas in quotes"
            raise fault("syntax", f"expected {wanted}", tokens[-1][1].span, help)
        return tokens.pop()

    def part(depth: int) -> Combination:
        _, name = take(None, wanted="a name or a path")
        if tokens[-1][0] != "(":
            return name
        if depth >= MAX_CALL_DEPTH:
            raise fault("too-deep", f"wrappers are nested more than {MAX_CALL_DEPTH} deep", name.span)
        rules: list[Combination] = []
        mark, last = tokens.pop()
        while mark != ")":
            rules.append(part(depth + 1))
            mark, last = take(",", ")", wanted="`,` or `)`")
        return syntax.Call(Span(source, name.span.start, last.span.end), name, tuple(rules), (), None)

    combination = part(0)
    take("", wanted="nothing more")
    return combination


def _tokens(source: Source) -> Iterator[tuple[str | None, Name]]:
    """Yields each token's mark and its text. The mark is a bracket or comma, None for a name, or "" at the end."""
    for match in _TOKEN.finditer(source.text):
        group = next(name for name in ("mark", "quoted", "bare") if match[name] is not None)
        yield match["mark"], Name(Span(source, *match.span(group)), match[group])
