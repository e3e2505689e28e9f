"""Puts a spec's text and numbers into C, so that no text can be read as code."""

import math
import re

from optgen.emit.render import prose_text


def comment(text: str) -> str:
    """Makes text safe inside a /* comment */, so that it can neither end that nor start another."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)", " ", prose_text(text))


def string(text: str) -> str:
    def escaped(match: re.Match[str]) -> str:
        return f"\\{match[0]}" if match[0] in '"\\?' else "".join(f"\\{byte:03o}" for byte in match[0].encode())

    return '"' + re.sub(r'[^ -~]|["\\]|(?<=\?)\?', escaped, text) + '"'


def number(value: float) -> str:
    if math.isfinite(value):
        return repr(float(value))
    return "NAN" if math.isnan(value) else "HUGE_VAL" if value > 0 else "-HUGE_VAL"


def braced(*items: object) -> str:
    return "{" + ", ".join(str(item).lower() if isinstance(item, bool) else str(item) for item in items) + "}"
