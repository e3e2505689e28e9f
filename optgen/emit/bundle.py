"""Copies definitions out of `support/`, so that an exported module stands alone."""

from __future__ import annotations

import ast
import functools
import itertools
import sys
from collections.abc import Collection, Sequence
from importlib import resources
from typing import NamedTuple


class Statement(NamedTuple):
    defines: set[str]
    reads: set[str]
    text: str  # with the blank lines before it; empty for `from module import names`
    module: str = ""  # that it imports


def bundle(modules: Sequence[str], used: Collection[str]) -> tuple[str, str]:
    """The imports and the definitions that the used names need. Each module must come after those that it imports."""
    every = [statement for module in modules for statement in statements(module)]
    needed, kept = set(used), list[Statement]()
    # A statement that defines no name is there for its effect, so it is always kept.
    while kept != (found := [each for each in every if each.defines & needed or not each.defines]):
        kept = found
        needed.update(*(each.reads for each in kept))
    imports = {each.module: each.text.strip() for each in kept if each.module}
    for module, text in imports.items():
        names = {name for each in kept if each.module == module for name in each.defines & needed}
        imports[module] = text or f"from {module} import {', '.join(sorted(names))}"
    standard = [imports.pop(module) for module in sorted(imports) if module.split(".")[0] in sys.stdlib_module_names]
    definitions = "".join(each.text for each in kept if not each.module)
    standard.sort(key=lambda line: line.startswith("from"))
    return "\n".join([*standard, "", *sorted(imports.values())]), definitions.strip()


@functools.cache
def statements(module: str) -> list[Statement]:
    """The module's top level, without its docstring and its imports from `support/`."""
    source = (resources.files("optgen.emit.support") / f"{module}.py").read_text(encoding="utf-8")
    lines, found = source.splitlines(keepends=True), []
    for before, node in itertools.pairwise(ast.parse(source).body):
        text = "".join(lines[before.end_lineno : node.end_lineno])
        if isinstance(node, ast.Import):
            found.append(Statement({node.names[0].asname or node.names[0].name}, set(), text, node.names[0].name))
        elif not isinstance(node, ast.ImportFrom):
            targets = node.targets if isinstance(node, ast.Assign) else []
            defines = {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else _names(targets)
            found.append(Statement(defines, _names([node]), "\n\n" + text.lstrip() if text[0] == "\n" else text))
        elif node.module and not node.level:
            found.append(Statement({alias.name for alias in node.names}, set(), "", node.module))
    return found


def _names(roots: Sequence[ast.AST]) -> set[str]:
    return {node.id for root in roots for node in ast.walk(root) if isinstance(node, ast.Name)}
