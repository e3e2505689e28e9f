"""Writes packages into an output folder. Only files that optgen wrote, and nobody has edited, are ever replaced."""

from __future__ import annotations

import functools
import hashlib
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from optgen.emit.support_folder import PREFIX, folder_name
from optgen.errors import Error
from optgen.export import Package
from optgen.files import write_atomically

_COMMENTS = {".py": "#", ".txt": "#", ".cmake": "#", **dict.fromkeys((".h", ".hpp", ".cpp", ".cu", ".mlir"), "//")}


class OutputError(Error, FileExistsError):
    """A file that optgen did not write is in the way."""


def sealed(files: Mapping[str, str]) -> dict[str, str]:
    """Ends each file with a line by which optgen can tell later that it is its own, and unedited."""
    return {name: text + _seal(Path(name), text) for name, text in files.items()}


def write_packages(output: Path, packages: Collection[Package]) -> None:
    """Writes the packages and their support code. Each file is replaced whole or not at all.

    optgen's other exports in these packages go, since they may be of an older rule, and so does support code that no
    package needs any more. A copy of an export under another name is the user's, and stays.
    """
    shared = {name: text for package in packages for name, text in package.shared.items()}
    folders = {folder_name(): shared, **{package.name: package.files for package in packages}}
    texts = {output / folder / name: text for folder, files in folders.items() for name, text in sealed(files).items()}
    for path in texts:
        if os.path.lexists(path) and _own_text(path) is None:
            raise OutputError(
                f"{path} was not written by optgen, or has been edited: move it, or choose another folder"
            )
    for path in (output / package.name / name for package in packages for name in package.possible_files):
        if path not in texts and _own_text(path) is not None:
            path.unlink(missing_ok=True)
    for path, text in texts.items():
        if _own_text(path) != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, functools.partial(Path.write_bytes, data=text.encode()))
    for folder in output.glob(f"{PREFIX}*"):
        if folder.name != folder_name() and _is_abandoned(folder):
            shutil.rmtree(folder)


def _sources(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.glob("*.*")) if path.suffix in _COMMENTS and path.is_file())


def _is_abandoned(support: Path) -> bool:
    """Says whether a folder of support code is all optgen's own, and no package beside it still uses it."""
    if support.is_symlink() or not support.is_dir():
        return False
    if not all(path.name == "__pycache__" or _own_text(path) for path in support.iterdir()):
        return False
    sources = (path for folder in support.parent.iterdir() if folder.is_dir() for path in _sources(folder))
    return not any(support.name.encode() in path.read_bytes() for path in sources)


def _seal(path: Path, text: str) -> str:
    """Returns the last line for a file with this text, which holds its checksum."""
    assert text.endswith("\n")
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"\n{_COMMENTS[path.suffix]} optgen replaces this file only while it is unedited: {digest}\n"


def _own_text(path: Path) -> str | None:
    """Returns the file's text if optgen wrote it, and else None. Converted line endings, as git makes, are no edit."""
    if path.is_symlink() or not path.is_file() or path.suffix not in _COMMENTS:
        return None
    text = path.read_text(encoding="utf-8", errors="replace")
    body = text[: -len(_seal(path, "\n"))]
    return text if body.endswith("\n") and text == body + _seal(path, body) else None
