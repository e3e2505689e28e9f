"""What all emitters share: the templates, and names that are safe in generated code."""

from __future__ import annotations

import functools
import marshal
import re
import sys
import unicodedata
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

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


def render(template: str, /, **context: object) -> str:
    return _environment().get_template(template).render(context)


def ascii_identifier(text: str) -> str:
    """Spells other scripts out, so that `β1` becomes `beta1`, and turns whatever else is there into underscores."""
    spelled = "".join(c if c.isascii() else unicodedata.name(c, "_").split()[-1].lower() for c in text)
    name = re.sub(r"[^A-Za-z0-9]+", "_", spelled).strip("_")
    return name if name[:1].isalpha() else f"x{name}"


class Names:
    """Hands out distinct identifiers that look like the wanted ones."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = base = ascii_identifier(wanted)
        while name in self._taken:
            self._counts[base] = self._counts.get(base, 1) + 1
            name = f"{base}_{self._counts[base]}"
        self._taken.add(name)
        return name
