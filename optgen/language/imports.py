"""Parses a file and all that it imports, and finds the defs and optimizers that each file can call."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

from optgen.language import syntax
from optgen.language.diagnostics import Faults, suggest
from optgen.language.files import SUFFIX, Folder
from optgen.language.limits import MAX_IMPORT_DEPTH
from optgen.language.parse import parse
from optgen.language.syntax import Name, Source

# A file's key is its name, after a prefix for its folder. The folder of the spec itself has the empty prefix.
LIBRARIES, CATALOGUE = "lib/", "catalogue/"
_BUNDLED = (CATALOGUE, LIBRARIES)

Definition = syntax.Function | syntax.Optimizer


class Importer:
    """Parses each imported file once. It takes a file from `texts` if its key is there, and else from a folder."""

    def __init__(self, texts: Mapping[str, str], folder: Folder | None = None) -> None:
        self.sources: dict[str, Source] = {}  # the imported files, by key
        self.namespaces: dict[syntax.Module, dict[str, Definition]] = {}
        self.folders = {LIBRARIES: Folder.bundled("lib"), CATALOGUE: Folder.bundled()}
        if folder:
            self.folders[""] = folder
        self._texts = texts
        self._modules: dict[str, syntax.Module | None] = {}  # None for a file with syntax errors
        self._faults = Faults()

    def load(self, source: Source) -> syntax.Module:
        main = parse(source)
        self._link(main, ())
        self._faults.raise_any()
        return main

    def load_key(self, key: str) -> syntax.Module:
        module = self._library(key, ())
        self._faults.raise_any()
        assert module is not None
        return module

    def wrappers(self) -> dict[str, syntax.Optimizer]:
        return {optimizer.name.text: optimizer for optimizer in self.load_key(LIBRARIES + "wrappers").optimizers}

    def keys(self, prefix: str) -> dict[str, str]:
        """Returns the key of each file in the folder with this prefix, by the name that imports it."""
        copies = (key.removeprefix(prefix) for key in self._texts if _prefix(key) == prefix)
        return {
            name: prefix + name for name in (*copies, *(self.folders[prefix].names() if prefix in self.folders else ()))
        }

    def _link(self, module: syntax.Module, trail: tuple[str, ...]) -> None:
        """Loads a module's imports and records what it can call. `trail` has the keys of the files being imported."""
        imported = [entry for statement in module.imports for entry in self._import(statement, trail)]
        entries = [*imported, *((function.name, function) for function in module.functions)]
        firsts: dict[str, Name] = {}
        for name, _ in sorted(entries, key=lambda entry: entry[0].span.start):
            if (first := firsts.setdefault(name.text, name)) is not name:
                self._faults.add_duplicate(f"`{name.text}` is defined twice", name.span, first.span)
        self.namespaces[module] = {name.text: definition for name, definition in entries}

    def _import(self, statement: syntax.Import, trail: tuple[str, ...]) -> Iterator[tuple[Name, Definition]]:
        key = self._find(statement.module, trail)
        library = self._library(key, trail) if key else None
        if library is None:
            return
        # A def keeps its name where the file's optimizer has the same one.
        offered = dict(self.namespaces[library])
        for optimizer in library.optimizers:
            if not isinstance(offered.get(optimizer.name.text), syntax.Function):
                offered[optimizer.name.text] = optimizer
        for name in statement.names:
            if name.text in offered:
                yield name, offered[name.text]
            else:
                message = f"{library.span.source.path} defines no function or optimizer `{name.text}`"
                self._faults.add("unknown-import", message, name.span, suggest(name.text, offered))

    def _find(self, name: Name, trail: tuple[str, ...]) -> str | None:
        beside = _prefix(trail[-1]) if trail else ""
        bundled = self.keys(CATALOGUE) | self.keys(LIBRARIES)
        # A bundled file means the same whatever lies beside the user's.
        keys = bundled if beside in _BUNDLED else bundled | self.keys(beside)
        key = keys.get(name.text)
        if key is None:
            message = f"there is no `{name.text}{SUFFIX}` beside this file, in the catalogue or among the libraries"
            self._faults.add("unknown-module", message, name.span, import_line(name.text) or suggest(name.text, keys))
        elif key in trail:
            cycle = " -> ".join((*trail[trail.index(key) :], key))
            help = "a file beside this one hides the bundled one: rename it" if name.text in bundled else ""
            self._faults.add("import-cycle", f"imports form a cycle: {cycle}", name.span, help)
        elif len(trail) >= MAX_IMPORT_DEPTH:
            self._faults.add("too-deep", f"imports are nested more than {MAX_IMPORT_DEPTH} deep", name.span)
        else:
            return key
        return None

    def _library(self, key: str, trail: tuple[str, ...]) -> syntax.Module | None:
        if key not in self._modules:
            self._modules[key] = None
            self.sources[key] = self.sources.get(key) or self._read(key)
            with self._faults.catching():
                module = self._modules[key] = parse(self.sources[key])
                self._link(module, (*trail, key))
        return self._modules[key]

    def _read(self, key: str) -> Source:
        folder, file = self.folders.get(_prefix(key)), key.removeprefix(_prefix(key)) + SUFFIX
        if folder is None:
            return Source(key + SUFFIX, self._texts[key])
        if key in self._texts:
            return Source(folder.prefix + file, self._texts[key], folder.is_bundled)
        return folder.read(file)


def import_line(name: str) -> str:
    """Suggests the import for a catalogue rule or for what a bundled library defines, and returns "" for any other."""
    module = name if name in Folder.bundled().names() else _library_defining(name)
    return f"write `from {module} import {name}` at the top" if module else ""


def _library_defining(name: str) -> str | None:
    importer = Importer({})
    for library, key in importer.keys(LIBRARIES).items():
        module = importer.load_key(key)
        definitions: tuple[Definition, ...] = (*module.functions, *module.optimizers)
        if any(definition.name.text == name for definition in definitions):
            return library
    return None


@functools.cache
def wrappers() -> dict[str, syntax.Optimizer]:
    """Returns the bundled wrappers, by name."""
    return Importer({}).wrappers()


def _prefix(key: str) -> str:
    return key[: key.rfind("/") + 1]
