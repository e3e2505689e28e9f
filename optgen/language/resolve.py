"""Find a spec and the files that it imports, and hand them over checked."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from optgen.errors import UsageError
from optgen.language.check import check
from optgen.language.diagnostics import nearest
from optgen.language.files import SUFFIX, Folder, SpecFileError
from optgen.language.imports import Importer
from optgen.language.spec import LANGUAGE, Setting, Spec
from optgen.language.syntax import Source


def catalogue() -> tuple[str, ...]:
    return Folder.bundled().names()


def load_spec(name_or_path: str | os.PathLike[str]) -> Spec:
    """The spec with this name in the catalogue, or the one in this file."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise UsageError(f"expected a spec's name or path, not {type(name_or_path).__name__}")
    if isinstance(name_or_path, str) and name_or_path in catalogue():
        return _catalogue_spec(name_or_path)
    path = Path(os.fsdecode(name_or_path))
    folder = Folder(path.parent, path.parent.as_posix())
    if not os.path.exists(path) or os.path.isdir(path):
        raise _not_found(path, folder)
    return _resolve(folder.read(path.name), Importer({}, folder), step_options().settings)


def spec_from_text(
    text: str, path: str = "<spec>", libraries: Mapping[str, str] | None = None, language: int | None = None
) -> Spec:
    """Imports come from `libraries`, then from the bundled ones. A Spec's texts and its `language` rebuild it.

    Compiled packages and pickles call this. Those of optgen 0.1 give libraries and no language, which means version 1.
    """
    if language is None:
        language = LANGUAGE if libraries is None else 1
    if language > LANGUAGE:
        raise UsageError(f"{path} is in version {language} of the language, and this optgen reads up to {LANGUAGE}")
    return replace(_resolve(Source(path, text), Importer(libraries or {}), step_options().settings), language=language)


@functools.cache
def step_options() -> Spec:
    """The spec that wraps every rule."""
    return _resolve(Folder.bundled("lib").read(f"step_options{SUFFIX}"), Importer({}), None)


@functools.cache
def _catalogue_spec(name: str) -> Spec:
    folder = Folder.bundled()
    return _resolve(folder.read(name + SUFFIX), Importer({}, folder), step_options().settings)


def _resolve(source: Source, importer: Importer, step_settings: Mapping[str, Setting] | None) -> Spec:
    main = importer.load(source)
    settings, callees = check(main, importer.namespaces, step_settings)
    (optimizer,) = main.optimizers
    return Spec(optimizer.name.text, optimizer.docstring, optimizer.body, settings, callees, source, importer.sources)


def _not_found(path: Path, folder: Folder) -> SpecFileError:
    files = {name: folder.prefix + name + SUFFIX for name in folder.names()}
    names = {name: name for name in catalogue()}
    looks_like_file = path.suffix or folder.prefix
    known = names | files if looks_like_file else files | names
    near = nearest(path.stem, known)
    fault = f"there is no file `{path}`" if looks_like_file else f"`{path}` is neither in the catalogue nor a file"
    help = f"did you mean `{known[near]}`?" if near else "`optgen list` shows the catalogue"
    return SpecFileError(f"{fault}; {help}")
