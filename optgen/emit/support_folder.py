"""The fixed code that the packages of one output folder share: C++ headers, and the modules of `support/`."""

from __future__ import annotations

import ast
import functools
import hashlib
import re
from collections.abc import Collection, Iterable
from importlib import resources

from optgen.bundled import bundled
from optgen.emit.native.headers import INCLUDE, header

PREFIX = "_optgen_"
_OPTIONAL = re.compile(r'^#if (\w+)\n(?:#include ".*\n)+#endif$', re.MULTILINE)
_MODULES = resources.files("optgen.emit.support")


@functools.cache
def folder_name() -> str:
    """Names the folder by its content, so that a package keeps the code that it was written for when optgen changes."""
    headers = [each.name.removesuffix(".j2") for each in (bundled("templates") / "include").iterdir()]
    modules = [each.name for each in _MODULES.iterdir()]
    names = sorted(name for name in (*headers, *modules) if name.endswith((".h", ".cmake", ".py")))
    return PREFIX + hashlib.sha256("".join(map(_text, names)).encode()).hexdigest()[:8]


def shared_files(names: Iterable[str], unset: Collection[str] = ()) -> dict[str, str]:
    """Returns the text of these files and of all that they include or import, except under macros that are `unset`.

    There is no `__init__.py`, so that Python joins the copies in several output folders, whose files may differ.
    """
    files, pending = {}, list(names)
    while pending:
        if (name := pending.pop()) not in files:
            files[name] = _text(name)
            pending += _imported(name) if name.endswith(".py") else _included(name, unset)
    return dict(sorted(files.items()))


def homes(modules: Iterable[str], names: Collection[str]) -> dict[str, list[str]]:
    """Finds which of the modules defines each name. They are parsed and not imported, since JAX may be missing."""

    def defined(statement: ast.stmt) -> list[str]:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return [statement.name]
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        return [node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]

    found = {module: set[str]().union(*map(defined, _statements(f"{module}.py"))) for module in sorted(modules)}
    return {module: sorted(own) for module, every in found.items() if (own := every.intersection(names))}


def _text(name: str) -> str:
    return (_MODULES / name).read_text(encoding="utf-8") if name.endswith(".py") else header(name)


@functools.cache
def _statements(name: str) -> list[ast.stmt]:
    return ast.parse(_text(name)).body


def _included(name: str, unset: Collection[str]) -> list[str]:
    return INCLUDE.findall(_OPTIONAL.sub(lambda part: part[0] * (part[1] not in unset), _text(name)))


def _imported(name: str) -> list[str]:
    return [f"{each.module}.py" for each in _statements(name) if isinstance(each, ast.ImportFrom) and each.level]
