"""Spells values as Python source: literals, docstrings, and lists that may be too long for a line."""

import math
from collections.abc import Mapping, Sequence

WIDEST_LINE = 120


def quoted(text: str) -> str:
    escaped = ascii(text)
    return escaped if '"' in escaped else f'"{escaped[1:-1]}"'


def literal(value: object) -> str:
    """Returns the Python for a setting's value. A schedule or an array cannot be written down, and becomes `...`."""
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"{'-' * (value < 0)}np.{abs(value)}"
    return quoted(value) if isinstance(value, str) else repr(value) if isinstance(value, int | float | None) else "..."


def docstring_text(text: str) -> str:
    """Escapes any text so that it can stand inside a docstring."""
    return "\n".join(line.encode("unicode_escape").decode().replace('"', '\\"') for line in text.split("\n"))


def filled(opening: str, items: Sequence[str], closing: str, start: int = 20) -> str:
    """Puts the items in brackets: on one line if they fit after column `start`, or else on as few as they need."""
    if start + len(line := f"{opening}{', '.join(items)}{closing}") <= WIDEST_LINE:
        return line
    rows = [""]
    for item in items:
        rows += [""] * (bool(rows[-1]) and len(rows[-1]) + len(item) > WIDEST_LINE - 10)
        rows[-1] += f" {item},"
    return "\n".join([opening, *(f"   {row}" for row in rows), closing])


def dict_text(entries: Mapping[str, str]) -> str:
    return filled("{", [f"{quoted(name)}: {text}" for name, text in entries.items()], "}")
