"""Splits text into logical lines of tokens. Nothing fails here: a fault becomes a token that the grammar refuses."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace

from optgen.language.syntax import Source, Span

LITERAL_WORDS = {"true": True, "false": False, "none": None, "True": True, "False": False, "None": None}
KEYWORDS = (
    "and",
    "as",
    "def",
    "elif",
    "else",
    "for",
    "from",
    "if",
    "import",
    "in",
    "is",
    "not",
    "or",
    "return",
    "yield",
)
# These are keywords only at the start of a statement, and only where they are not being assigned.
STATEMENT_WORDS = (
    "default",
    "evaluate",
    "hyper",
    "input",
    "optimizer",
    "option",
    "report",
    "require",
    "skip",
    "state",
    "view",
)
BLOCK_WORDS = ("def", "elif", "else", "for", "if", "optimizer")
ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=")
OPERAND_ENDS = ("NAME", "NUMBER", "STRING", "LITERAL", ")", "]")

_DIGITS = "[0-9]+(?:_[0-9]+)*"
_LETTER = r"(?:[A-Za-z_]|[^\x00-\x7f\s])"  # as in Python, anything beyond ASCII is judged once the word is whole
_TOKEN = re.compile(
    rf"""
      (?P<SPACE>        [^\S\n]+ | \#[^\n]* | \\[^\S\n]*\n | \A\ufeff )
    | (?P<NEWLINE>      \n )
    | (?P<STRING>       [rR]? (?: (?P<triple>"{{3}}|'{{3}}) (?:\\.|[^\\])*? (?P=triple)
                                | (?!"{{3}}|'{{3}}) (?P<quote>["']) (?:\\(?>\r\n|.)|[^\\\n])*? (?P=quote) ) )
    | (?P<OPEN_STRING>  [rR]? (?: (?:"{{3}}|'{{3}}) .* | ["'] (?:\\(?>\r\n|.)|[^\\\n])* ) )
    | (?P<NUMBER>       (?> (?:{_DIGITS} (?:\.(?:{_DIGITS})?)? | \.{_DIGITS}) (?:[eE][-+]?{_DIGITS})? ) (?![\w.]) )
    | (?P<BAD_NUMBER>   \.?[0-9] [\w.]* )
    | (?P<NAME>         {_LETTER} (?:{_LETTER}|[0-9])* )
    | (?P<SYMBOL>       \*\*=? | [-+*/%<>=!:]= | // | && | \|\| | -> | <> | . )
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Token:
    kind: str  # a keyword or a symbol is its own kind; the others are in capitals
    text: str
    span: Span


@dataclass(frozen=True)
class Line:
    """One statement, or the header of a block, however many lines it is wrapped over."""

    indent: str
    tokens: tuple[Token, ...]
    inline: Line | None = None  # the body in `if c: x = 1`

    @property
    def span(self) -> Span:
        return replace(self.tokens[0].span, end=self.tokens[-1].span.end)


def logical_lines(source: Source) -> Iterator[Line]:
    """Yields lines that end at a line break outside brackets. Blank lines and comments leave no trace."""
    tokens: list[Token] = []
    depth = 0
    for token in _mark_unclosed(list(_scan(source))):
        if token.kind != "NEWLINE":
            tokens.append(token)
            depth = max(0, depth + (token.kind in ("(", "[")) - (token.kind in (")", "]")))
        elif tokens and not depth:
            start = tokens[0].span.start
            indent = source.text[source.text.rfind("\n", 0, start) + 1 : start]
            yield _line(indent.lstrip("\ufeff\f"), tokens)
            tokens = []


def trailing_comment(span: Span) -> str:
    """Returns the text of the comment that follows a statement on its last line."""
    rest_of_line = span.source.text[span.end :].partition("\n")[0]
    return rest_of_line.partition("#")[2].strip()


def _scan(source: Source) -> Iterator[Token]:
    for match in _TOKEN.finditer(source.text):
        kind, text = str(match.lastgroup), match.group()
        if kind == "NAME":
            yield _word(text, Span(source, *match.span()))
        elif kind != "SPACE":
            yield Token(text if kind == "SYMBOL" else kind, text, Span(source, *match.span()))
    yield Token("NEWLINE", "", Span(source, len(source.text), len(source.text)))


def _word(text: str, span: Span) -> Token:
    if not text.isidentifier():
        at = next(i for i, c in enumerate(text) if not (f"_{c}" if i else c).isidentifier())
        return Token(text[at], text[at], replace(span, start=span.start + at, end=span.start + at + 1))
    text = unicodedata.normalize("NFKC", text)
    return Token(text if text in KEYWORDS else "LITERAL" if text in LITERAL_WORDS else "NAME", text, span)


def _mark_unclosed(tokens: list[Token]) -> list[Token]:
    """Keeps a bracket that is never closed from swallowing the rest of the file. `[0, 1)` counts as closed."""
    opened = []
    for position, token in enumerate(tokens):
        if token.kind in ("(", "["):
            opened.append(position)
        elif token.kind in (")", "]") and opened:
            opened.pop()
    for position in opened:
        tokens[position] = replace(tokens[position], kind="OPEN_BRACKET")
    return tokens


def _line(indent: str, tokens: list[Token]) -> Line:
    header = _mark_keywords(tokens)
    kinds = [token.kind for token in header]
    if kinds[0] in BLOCK_WORDS and ":" in kinds[:-1]:
        body = kinds.index(":") + 1
        return Line(indent, header[:body], Line(indent, _mark_keywords(tokens[body:])))
    return Line(indent, header)


def _mark_keywords(tokens: list[Token]) -> tuple[Token, ...]:
    """Marks words such as `state` and `per` as keywords where their neighbours show that they are not names."""
    first, *rest = tokens
    is_assigned = rest and rest[0].kind in (*ASSIGNMENTS, ",")
    marked = [replace(first, kind=first.text) if first.text in STATEMENT_WORDS and not is_assigned else first]
    for token in rest:
        is_keyword = token.text == "per" and marked[-1].kind in OPERAND_ENDS
        marked.append(replace(token, kind="per") if is_keyword else token)
    return tuple(marked)
