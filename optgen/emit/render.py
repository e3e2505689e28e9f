"""What all emitters share: the templates, and names that are safe in generated code."""

from __future__ import annotations

import functools
import marshal
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from optgen.bundled import bundled
from optgen.cache import cached_bytes

if TYPE_CHECKING:
    import jinja2


_OPTIONS: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "keep_trailing_newline": True}


@functools.cache
def _environment() -> jinja2.Environment:
    import jinja2

    class Loader(jinja2.BaseLoader):
        """Keeps compiled templates on disk, since compiling them takes longer than compiling a rule."""

        def load(self, environment: jinja2.Environment, name: str, globals: Any = None) -> jinja2.Template:
            source = (bundled("templates") / name).read_text(encoding="utf-8")
            key = [name, source, repr(_OPTIONS), sys.version, jinja2.__version__]
            code = cached_bytes(key, ".template", lambda: marshal.dumps(environment.compile(source, name)))
            return jinja2.Template.from_code(environment, marshal.loads(code), globals)

    return jinja2.Environment(loader=Loader(), undefined=jinja2.StrictUndefined, **_OPTIONS)


def render(template: str, context: NamedTuple) -> str:
    return _environment().get_template(template).render(context._asdict())


def _spelled(character: str) -> str:
    """Spells a character in ASCII by its Unicode name: `o` for LATIN SMALL LETTER O WITH DIAERESIS."""
    if character.isascii():
        return character
    return unicodedata.name(character, "_").partition(" WITH ")[0].split()[-1].lower()


def ascii_identifier(text: str) -> str:
    """Spells other scripts out, so that `β1` becomes `beta1`, and turns whatever else is there into underscores."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", "".join(map(_spelled, text))).strip("_")
    return name if name[:1].isalpha() else f"x{name}"


def prose_text(text: str) -> str:
    """Makes text safe in a Python or C++ comment, by spelling out whatever could end the line or continue it."""
    shown = "".join(c if c.isprintable() else " " if c == "\t" else _code_point(c) for c in text)
    return re.sub(r"\\\s*$|\?(?=\?)", lambda match: _code_point(match[0][0]), shown)


def comment_text(text: str) -> str:
    """Makes a line of a spec safe in a comment, and spells its names in ASCII as the code beside it does."""
    return prose_text("".join(_spelled(c) if c.isascii() or c.isalpha() else _code_point(c) for c in text))


def _code_point(character: str) -> str:
    return f"<U+{ord(character):04X}>"


def public_names(wanted: Iterable[str], is_reserved: Callable[[str], object]) -> dict[str, str]:
    """Gives each name that users will type a distinct identifier. A name that can stay as it is always does."""
    names = {name: name for name in wanted}
    taken = {name for name in names if re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) and not is_reserved(name)}
    for name in [name for name in names if name not in taken]:
        spelled = ascii_identifier(name)
        spelled += "_" * bool(is_reserved(spelled))
        while spelled in taken:
            spelled += "_"
        taken.add(spelled)
        names[name] = spelled
    return names


class Names:
    """Hands out distinct identifiers that look like the wanted ones."""

    def __init__(self, reserved: Iterable[str] = (), outer: Names | None = None) -> None:
        """With `outer` this is an inner scope, whose names differ from all that the outer one ever hands out."""
        self._taken, self._outer = set(reserved), outer
        self._inside: set[str] = set()
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = base = ascii_identifier(wanted)
        while name in self._taken or name in self._inside or (self._outer and name in self._outer._taken):
            self._counts[base] = self._counts.get(base, 1) + 1
            name = f"{base}_{self._counts[base]}"
        self._taken.add(name)
        if self._outer:
            self._outer._inside.add(name)
        return name
