"""Name patterns as POSIX spells them, which a C library can match."""

import re

from optgen.errors import ExportError

_CLASSES = {"d": "0-9", "w": "_[:alnum:]", "s": "[:space:]"}
_PIECE = re.compile(
    r"""
    \\(?P<kind>[dwsDWS]) | \\(?P<escaped>[^\w]|_) | (?P<group>\(\?:)
    | \[(?P<set>\^?(?:[^]\[\\^]|\\[dws._/])(?:[^]\[\\]|\\[dws._/])*)\]
    | (?P<repeat>[*+?]|\{\d+(?:,\d*)?\})\??(?![+])
    | (?P<plain>\((?!\?)|[^(\[\\{*+?])
    """,
    re.VERBOSE | re.ASCII,
)


def posix_pattern(pattern: str) -> str:
    """Translates a Python pattern to an extended regular expression that matches the same ASCII names."""
    pieces = list(_PIECE.finditer(pattern))
    if "".join(piece[0] for piece in pieces) != pattern or not pattern.isascii():
        raise ExportError(f"C's regular expressions have no equal of the name pattern {pattern!r}")
    return "".join(map(_spelled, pieces))


def _spelled(piece: re.Match[str]) -> str:
    if kind := piece["kind"]:
        return f"[{'^' * kind.isupper()}{_CLASSES[kind.lower()]}]"
    if escaped := piece["escaped"]:
        return "\\" * (escaped in ".[\\()*+?{|^$") + escaped
    if members := piece["set"]:
        return "[" + re.sub(r"\\(.)", lambda match: _CLASSES.get(match[1], match[1]), members) + "]"
    return "(" if piece["group"] else piece["repeat"] or piece["plain"]
