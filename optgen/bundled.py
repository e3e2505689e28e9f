"""Finds the specs and templates that come with optgen."""

from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path


def bundled(folder: str) -> Traversable:
    """Returns `specs` or `templates`, which a wheel holds inside the package and a checkout holds beside it."""
    installed = resources.files("optgen") / folder
    return installed if installed.is_dir() else Path(__file__).parent.parent / folder
