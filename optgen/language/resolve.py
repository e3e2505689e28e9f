"""Finds a spec and the files that it imports, and hands them over checked."""

from __future__ import annotations

import functools
import itertools
import os
import re
import textwrap
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from optgen.errors import UsageError
from optgen.language import combinations, syntax
from optgen.language.check import check, main_optimizer
from optgen.language.combinations import Combination, parse_combination
from optgen.language.diagnostics import SpecWarning, fault, listing, nearest, suggest
from optgen.language.files import SUFFIX, Folder, SpecFileError
from optgen.language.imports import CATALOGUE, Importer, wrappers
from optgen.language.lint import lint
from optgen.language.rules import Rules, optimizer_named
from optgen.language.spec import LANGUAGE, Rule, Setting, Spec
from optgen.language.syntax import Name, Source
from optgen.process import callers

_TEXT = "<spec>"  # the path of a spec that has no file


def catalogue() -> tuple[str, ...]:
    return Folder.bundled().names()


def load_spec(spec: str | os.PathLike[str]) -> Spec:
    """Loads a catalogue name, a path, a combination such as "cautious(lion)", or text that has a line break."""
    if not isinstance(spec, str | os.PathLike):
        raise UsageError(f"expected a spec's name, path or text, not {type(spec).__name__}")
    if isinstance(spec, str) and spec in catalogue():
        return _catalogue_spec(spec)
    loaded = _load(spec)
    for diagnostic in lint(loaded):
        warnings.warn(SpecWarning(diagnostic), stacklevel=_users_level())
    return loaded


def _users_level() -> int:
    """Returns the `stacklevel` that points the caller's warning at the nearest code outside optgen."""
    modules = (frame.f_globals.get("__name__", "") for frame in callers())
    return sum(1 for _ in itertools.takewhile(lambda name: name.partition(".")[0] == "optgen", modules))


def _load(spec: str | os.PathLike[str]) -> Spec:
    if isinstance(spec, str) and not os.path.isfile(spec):
        if "\n" in spec or "\r" in spec:
            return spec_from_text(textwrap.dedent(re.sub(r"\r\n?", "\n", spec)))
        if "(" in spec and not spec.endswith(SUFFIX):
            return _load_combination(spec)
    source, folder = _read(Path(os.fsdecode(spec)))
    return _resolve(source, Importer({}, folder), step_options().settings)


def spec_from_text(
    text: str, path: str = _TEXT, libraries: Mapping[str, str] | None = None, language: int | None = None
) -> Spec:
    """Loads a spec whose imports come from `libraries`, and else from the bundled files.

    Compiled packages and pickles call this. Those of optgen 0.1 give libraries and no language, which means version 1.
    """
    if language is None:
        language = LANGUAGE if libraries is None else 1
    if language > LANGUAGE:
        raise UsageError(f"{path} is in version {language} of the language, and this optgen reads up to {LANGUAGE}")
    importer = Importer(libraries or {})
    if path == combinations.PATH:
        spec = _combine(parse_combination(text), importer, lambda part: part.text.removesuffix(SUFFIX))
    else:
        spec = _resolve(Source(path, text), importer, step_options().settings)
    return replace(spec, language=language)


@functools.cache
def step_options() -> Spec:
    """Returns the spec that wraps every rule, and gives it settings such as `max_grad_norm`."""
    return _resolve(Folder.bundled("lib").read(f"step_options{SUFFIX}"), Importer({}), None)


@functools.cache
def _catalogue_spec(name: str) -> Spec:
    return _resolve(Folder.bundled().read(name + SUFFIX), Importer({}), step_options().settings)


def _read(path: Path) -> tuple[Source, Folder]:
    folder = Folder(path.parent, path.parent.as_posix())
    if not os.path.exists(path) or os.path.isdir(path):
        raise _not_found(path, folder)
    return folder.read(path.name), folder


def _resolve(source: Source, importer: Importer, step_settings: Mapping[str, Setting] | None) -> Spec:
    module = importer.load(source)
    rules = Rules(importer.namespaces, step_settings)
    optimizer = main_optimizer(module, rules.faults)
    if optimizer and optimizer.parameters:
        help = _how_to_apply(source.path, optimizer)
        if source.path == _TEXT:
            help = f"save it in a file, and {_how_to_apply(optimizer.name.text + SUFFIX, optimizer)}"
        raise fault("arity", f"`{optimizer.name.text}` is a wrapper", optimizer.span, help)
    return _checked(rules.make(optimizer) if optimizer else None, rules, source, importer)


def _checked(rule: Rule | None, rules: Rules, source: Source, importer: Importer) -> Spec:
    callees = check(rule, rules)
    assert rule is not None
    return Spec(
        rule.name.text, rule.docstring, rule.body, rule.settings, callees, rules.wrapped, source, importer.sources
    )


def _load_combination(text: str) -> Spec:
    importer = Importer({})

    def read(part: Name) -> str:
        """Reads a user's file under a numbered prefix, so that the spec's texts can rebuild it without any path."""
        source, folder = _read(Path(part.text))
        prefix = f"{sum(not each.is_bundled for each in importer.folders.values()) + 1}/"
        key = prefix + re.sub(r"[^\w.-]", "_", Path(part.text).name.removesuffix(SUFFIX))
        importer.folders[prefix], importer.sources[key] = folder, source
        return key

    return _combine(parse_combination(text), importer, read)


def _combine(combination: Combination, importer: Importer, key_of_file: Callable[[Name], str]) -> Spec:
    rules = Rules(importer.namespaces, step_options().settings)
    bundled = importer.wrappers()

    def find(part: Name, is_wrapper: bool) -> tuple[syntax.Optimizer, str]:
        """Returns the part's optimizer, and the name by which the spec's own text refers to it."""
        is_listed = part.text in importer.keys(CATALOGUE)
        if part.text in bundled and (is_wrapper or not is_listed):
            return bundled[part.text], part.text
        if is_wrapper and not is_listed and part.text.isidentifier() and not os.path.isfile(part.text):
            help = suggest(part.text, bundled) or f"write {listing(bundled)}, or the path of your own"
            raise fault("not-a-rule", f"there is no wrapper `{part.text}`", part.span, help)
        key = CATALOGUE + part.text if is_listed else key_of_file(part)
        optimizer = main_optimizer(importer.load_key(key), rules.faults)
        rules.faults.raise_any()
        assert optimizer is not None
        return optimizer, part.text if is_listed else key + SUFFIX

    def build(tree: syntax.Expression) -> tuple[Rule, str, str]:
        """Returns the rule, its text, and its name."""
        part, arguments = (tree.function, tree.arguments) if isinstance(tree, syntax.Call) else (tree, ())
        assert isinstance(part, Name)
        optimizer, text = find(part, bool(arguments))
        optimizer_named(part, len(arguments), {part.text: optimizer})
        if not arguments:
            return rules.make(optimizer), text, optimizer.name.text
        inner, texts, names = zip(*map(build, arguments), strict=True)
        return (
            rules.make(optimizer, inner, part.span),
            f"{text}({', '.join(texts)})",
            "_".join((optimizer.name.text, *names)),
        )

    rule, text, name = build(combination)
    spec = _checked(rule, rules, Source(combinations.PATH, text), importer)
    return replace(spec, name=name)


def _not_found(path: Path, folder: Folder) -> SpecFileError:
    files = {name: folder.prefix + name + SUFFIX for name in folder.names()}
    names = {name: name for name in catalogue()}
    looks_like_file = path.suffix or folder.prefix
    known = names | files if looks_like_file else files | names
    near = nearest(path.stem, known)
    problem = f"there is no file `{path}`" if looks_like_file else f"`{path}` is neither in the catalogue nor a file"
    help = f"did you mean `{known[near]}`?" if near else "`optgen list` shows the catalogue"
    if str(path) in wrappers():
        problem, help = f"`{path}` is a wrapper", _how_to_apply(str(path), wrappers()[str(path)])
    return SpecFileError(f"{problem}; {help}")


def _how_to_apply(name: str, wrapper: syntax.Optimizer) -> str:
    return f"name it with its rules, as in `{name}({', '.join('adamw' for _ in wrapper.parameters)})`"
