"""Says why the grammar refused a token, in the user's terms, with the likely fix."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence, Set

from optgen.language import builtins
from optgen.language.diagnostics import Diagnostic, listing, suggest
from optgen.language.lex import ASSIGNMENTS, BLOCK_WORDS, KEYWORDS, OPERAND_ENDS, STATEMENT_WORDS, Token

END = "END"  # the kind of the token that closes every line

_SYMBOL_FIXES = {
    "^": "a power is written `**`",
    "!": "write `not`",
    "~": "write `not`",
    "<>": "write `!=`",
    "//": "write `floor(a / b)`; a comment starts with `#`",
    "?": "write `a if condition else b`",
    ";": "put each statement on its own line",
    "\\": "a backslash continues a line only at its very end",
    "->": "a `def` takes no type annotations",
    "**=": "write `x = x ** y`",
    "%=": "write `x = x % y`",
    "\N{SUPERSCRIPT TWO}": "write `** 2`",
    "\N{SQUARE ROOT}": "write `sqrt(x)`",
    "\N{INFINITY}": "write `inf`",
    "\N{LESS-THAN OR EQUAL TO}": "write `<=`",
    "\N{GREATER-THAN OR EQUAL TO}": "write `>=`",
    "\N{NOT EQUAL TO}": "write `!=`",
    **dict.fromkeys(("&", "&&"), "write `and`"),
    **dict.fromkeys(("|", "||"), "write `or`"),
    **dict.fromkeys((":=", "\N{LEFTWARDS ARROW}"), "write `=`"),
    **dict.fromkeys("{}", "blocks are indented after a `:`, and values are grouped with `(` and `)`"),
    **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "write `-`"),
    **dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}\N{CIRCLED DOT OPERATOR}", "write `*`"),
    **dict.fromkeys("\u2018\u2019\u201c\u201d`", 'a string takes straight quotes: "text"'),
}
_FOREIGN_STATEMENTS = {
    "while": "the only loop is `for _ in range(COUNT):`",
    "assert": 'write `require CONDITION, "message"`',
    "raise": 'write `require CONDITION, "message"`',
    "import": "write `from MODULE import NAME`; the built-in functions need no import",
    "class": "a rule starts with `optimizer NAME:`",
    **dict.fromkeys(("let", "var", "const", "float", "auto"), "a local needs no declaration: write `NAME = VALUE`"),
}
_FORMS = {
    "optimizer": "optimizer NAME:` or `optimizer NAME(rule):",
    "def": "def NAME(a, b=DEFAULT):",
    "for": "for _ in range(COUNT):",
    "from": "from MODULE import NAME, NAME",
    "hyper": "hyper NAME = DEFAULT in [LOWER, UPPER)",
    "option": "option NAME = DEFAULT in (A, B)",
    "input": "input NAME per LEVEL",
    "state": "state NAME = INITIAL per LEVEL",
    "default": "default NAME = VALUE",
    "report": "report NAME = VALUE",
    "require": 'require CONDITION, "message"',
}


def diagnose(tokens: Sequence[Token], position: int, expected: Set[str]) -> Diagnostic:
    """Words the error for the token at `position` of a line, which ends in END. `expected` has the kinds that fit."""
    token = tokens[position]
    match token.kind:
        case "OPEN_BRACKET":
            return Diagnostic("unclosed-bracket", f"this `{token.text}` is never closed", token.span)
        case "OPEN_STRING":
            return Diagnostic("unclosed-string", "this string is never closed", token.span)
        case "BAD_NUMBER":
            help = "numbers look like `2`, `0.5` or `1e-3`, and a product needs its `*`"
            return Diagnostic("bad-number", f"`{token.text}` is not a number", token.span, help)
    first = tokens[0]
    if first.text in _FOREIGN_STATEMENTS and tokens[1].kind not in ASSIGNMENTS:
        return Diagnostic(
            "syntax", f"there is no `{first.text}` statement", first.span, _FOREIGN_STATEMENTS[first.text]
        )
    is_two_words = position == 1 and first.kind == token.kind == "NAME"
    if is_two_words and (help := suggest(first.text, (*STATEMENT_WORDS, *BLOCK_WORDS, "from", "return"))):
        return Diagnostic("syntax", f"there is no `{first.text}` statement", first.span, help)
    wanted = "" if token.kind in _SYMBOL_FIXES else _describe_expected(expected)
    message = (
        f"expected {wanted}, found {_describe(token)}" if wanted else f"{_describe(token)} is not part of the language"
    )
    return Diagnostic("syntax", message, token.span, _likely_fix(tokens, position, expected))


def _describe(token: Token) -> str:
    if token.kind == END:
        return "the end of the line"
    if token.kind == "STRING":
        return "a string"
    if len(token.text) == 1 and not (token.text.isascii() and token.text.isprintable()):
        return f"`{token.text}` ({unicodedata.name(token.text, f'U+{ord(token.text):04X}').lower()})"
    return f"`{token.text}`"


def _describe_expected(expected: Set[str]) -> str:
    if END in expected:
        return "an operator or the end of the line" if "+" in expected else "the end of the line"
    if "NUMBER" in expected:
        return "a statement" if "state" in expected else "a value"
    if "NAME" in expected:
        return "a name"
    if expected == {"STRING"}:
        return "a message in quotes"
    if "+" in expected:
        closers = [kind for kind in (")", "]", ",", ":", "else") if kind in expected]
        return f"an operator{',' if len(closers) > 1 else ' or'} {listing(closers)}"
    return listing(sorted(expected))


def _likely_fix(tokens: Sequence[Token], position: int, expected: Set[str]) -> str:
    token, previous = tokens[position], tokens[max(position - 1, 0)]
    following = tokens[min(position + 1, len(tokens) - 1)]
    statement = tokens[0].kind
    if token.kind in _SYMBOL_FIXES:
        return _SYMBOL_FIXES[token.kind]
    if token.kind == ".":
        if following.text in ("T", "t", "mT"):
            return f"write `transpose({previous.text if previous.kind == 'NAME' else 'x'})`"
        if following.text in builtins.FUNCTIONS:
            return f"functions stand alone: write `{following.text}(x)`"
        return "there are no attributes or modules: write the name alone"
    if (previous.kind, token.kind) == ("else", "if") and statement == "else":
        return "write `elif`"
    if token.kind == END and ":" in expected:
        return "add `:` at the end of the line"
    if token.kind == END and "else" in expected:
        return "write `a if condition else b`"
    if token.kind == END and "NUMBER" in expected and previous.kind not in (*STATEMENT_WORDS, "return"):
        return "to continue on the next line, wrap the expression in `(` and `)`"
    if token.kind == "=" and "==" in expected:
        is_chain = END in expected and statement == "NAME"
        return "assign one name at a time, or compare with `==`" if is_chain else "a comparison is written `==`"
    if token.kind in ("in", "not") and "==" in expected and statement not in ("hyper", "option"):
        return "there is no `in` test: join comparisons with `or`"
    if token.kind == "as" and statement == "from":
        return "an import keeps its name; `f(...) as NAME` renames the state of a call"
    if token.kind in (*KEYWORDS, "LITERAL") and "NAME" in expected and "NUMBER" not in expected:
        return f"`{token.text}` is a keyword: choose another name"
    if token.kind in (")", "]") and not expected & {")", "]", "NUMBER", "NAME"} and END in expected:
        return "no bracket is open here"
    if token.kind in ("NAME", "NUMBER", "(") and previous.kind in OPERAND_ENDS and "*" in expected:
        return "is an operator missing? A product needs its `*`"
    return f"the form is `{_FORMS[statement]}`" if statement in _FORMS else ""
