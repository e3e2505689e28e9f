"""Imports run down the table of layers in docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
TABLE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8").partition("| Package |")[2].partition("\n\n")[0]
ROWS = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in TABLE.splitlines()[2:]]
DEPTHS = {package: depth for depth, row in enumerate(ROWS) for package in row}
SOURCES = [path.relative_to(ROOT) for path in (ROOT / "optgen").rglob("*.py")]


def package_of(path):
    return path.with_suffix("").parts[1]


def imported_packages(path):
    for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (parts[1] for parts in names if parts[0] == "optgen" and parts[1:])


def test_the_table_has_every_package():
    assert set(DEPTHS) == set(map(package_of, SOURCES)) - {"__init__", "__main__"}


def test_no_module_imports_from_a_higher_layer():
    upward = [
        f"{path} imports {imported}"
        for path in SOURCES
        for imported in imported_packages(path)
        if DEPTHS[imported] < DEPTHS.get(package_of(path), -1)
    ]
    assert not upward
