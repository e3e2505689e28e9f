"""Makes a class for each spec, and names it."""

from __future__ import annotations

import copyreg
import functools
import os
from typing import Any

import torch

from optgen.language.diagnostics import suggest
from optgen.language.resolve import catalogue, load_spec, spec_from_text
from optgen.language.spec import Spec
from optgen.torch.arguments import Arguments
from optgen.torch.optimizer import Optimizer

_TORCH_NAMES = {name.lower(): name for name in torch.optim.__all__ if name[0].isupper()}


class SpecClass(type):
    """Lets pickle rebuild a class that no module defines."""


def load(spec: str | os.PathLike[str]) -> type[Optimizer]:
    """Returns the optimizer class for a name such as "adamw", a path, a combination of those, or a spec's text."""
    if isinstance(spec, str) and spec in catalogue():
        return _catalogue_class(spec)
    return spec_class(load_spec(spec))


def spec_class(spec: Spec) -> type[Optimizer]:
    """Returns the optimizer class for a spec, which need not have a file."""
    libraries = tuple((name, source.text) for name, source in spec.libraries.items())
    return _text_class(spec.source.text, spec.source.path, libraries, spec.language)


def class_name(spec_name: str) -> str:
    """Writes a spec's name in CamelCase, with the words that torch.optim knows spelled its way."""
    return "".join(_TORCH_NAMES.get(word, word.capitalize()) for word in spec_name.split("_"))


def spec_named(name: str) -> str:
    """Finds a class's name in the catalogue. Libraries disagree on capitals (Lamb, LAMB), so only the first counts."""
    found = {each.replace("_", ""): each for each in catalogue()}.get(name.lower())
    if found is None or not name[0].isupper():
        hint = suggest(name, map(class_name, catalogue())) or "`optgen list` shows the catalogue"
        raise AttributeError(f"module 'optgen.torch' has no attribute {name!r}: {hint}")
    return found


@functools.cache
def _catalogue_class(name: str) -> type[Optimizer]:
    return _make(load_spec(name), getattr(torch.optim, class_name(name), None), (load, (name,)))


@functools.cache
def _text_class(text: str, path: str, libraries: tuple[tuple[str, str], ...], language: int = 1) -> type[Optimizer]:
    """Makes a class from a spec's texts. Pickles call this, and those of optgen 0.1 give no language."""
    spec = spec_from_text(text, path, dict(libraries), language)
    return _make(spec, None, (_text_class, (text, path, libraries, language)))


def _make(spec: Spec, peer: type[torch.optim.Optimizer] | None, recipe: tuple[Any, ...]) -> type[Optimizer]:
    arguments = Arguments(spec, peer)

    def initialize(self: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        Optimizer.__init__(self, *args, **kwargs)

    initialize.__signature__ = arguments.signature  # type: ignore[attr-defined]
    members = {"spec": spec, "_arguments": arguments, "_recipe": recipe, "__init__": initialize}
    about = {"__doc__": spec.docstring, "__module__": __package__}
    made: Any = SpecClass(class_name(spec.name), (Optimizer,), members | about)
    return made  # type: ignore[no-any-return]


def _reduce_class(cls: SpecClass) -> Any:
    return vars(cls).get("_recipe", cls.__qualname__)  # A user's subclass goes by its name.


copyreg.pickle(SpecClass, _reduce_class)
