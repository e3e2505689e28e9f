"""Writes figures into the README and the manual, each between a pair of markers."""

import re
from collections.abc import Mapping
from pathlib import Path

PAGES = ("README.md", "docs/benchmarks.md")
_BLOCK = re.compile(r"^(<!-- figures: (.+) -->\n)(?s:.*?)^(<!-- end -->)$", re.MULTILINE)


def fill(root: Path, blocks: Mapping[str, str]) -> None:
    """Replaces the blocks that have these names, and leaves the others as they are."""

    def filled(match: re.Match[str]) -> str:
        return f"{match[1]}\n{blocks[match[2]]}\n\n{match[3]}" if match[2] in blocks else match[0]

    for page in (root / name for name in PAGES):
        page.write_text(_BLOCK.sub(filled, page.read_text(encoding="utf-8")), encoding="utf-8")
