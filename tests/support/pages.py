"""Gives tests their own copies of the pages that figures are written into."""

import shutil

from scripts.figures import ROOT
from scripts.figures.pages import PAGES


def copy_pages(root):
    (root / "docs").mkdir()
    return [shutil.copy(ROOT / name, root / name) for name in PAGES]
