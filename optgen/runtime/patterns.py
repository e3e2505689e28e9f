"""Warns of a name pattern that selects no tensor, since a misspelt one would silently change the rule."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from optgen.language import syntax
from optgen.language.diagnostics import suggest
from optgen.language.settings import all_settings
from optgen.language.spec import Setting, Spec


def warn_of_unmatched_patterns(
    spec: Spec, groups: Iterable[Mapping[str, Any]], names: Iterable[str | None], stacklevel: int = 2
) -> None:
    """Warns of each pattern in the groups' checked settings that matches none of the tensors' names.

    The patterns of a spec's own default suit many models, so only those that the user added count.
    """
    known = [name for name in names if name is not None]
    if not known:
        return
    added = {
        (name, pattern): None
        for group in groups
        for name, option in _pattern_options(spec).items()
        for pattern in _patterns(group.get(name))
        if pattern not in _patterns(option.default)
    }
    for name, pattern in added:
        if _matches_none(pattern, known):
            hint = suggest(pattern, known) or f"names are like {known[0]!r}, and patterns are regular expressions"
            message = f"the pattern {pattern!r} in `{name}` matches no parameter's name: {hint}"
            warnings.warn(message, stacklevel=stacklevel + 1)


@functools.lru_cache(maxsize=128)
def _pattern_options(spec: Spec) -> dict[str, Setting]:
    """Finds the options that reach `named`: directly, or as lists, which may reach it through a `def`."""
    nodes = syntax.walk((spec.body, *spec.callees.values()))
    calls = tuple(node for node in nodes if isinstance(node, syntax.Call) and node.function.text == "named")
    given = {node.text for node in syntax.walk(calls) if isinstance(node, syntax.Name)}
    options = all_settings(spec, "option").items() if calls else ()
    return {name: option for name, option in options if name in given or isinstance(option.default, tuple)}


def _patterns(value: object) -> tuple[str, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,) if isinstance(value, str) else ()


def _matches_none(pattern: str, names: Iterable[str]) -> bool:
    try:
        return not any(map(re.compile(pattern).search, names))
    except re.error:
        return False  # Lowering refuses it, and shows where it is used.
