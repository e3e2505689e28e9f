"""Any spec as an optax transformation: `optgen.optax.adamw(1e-3)`, or `optgen.optax.load("my.opt")(1e-3)`."""

import functools
import os

from optgen.language.resolve import catalogue, load_spec
from optgen.optax.aliases import ALIASES, alias_factory
from optgen.optax.factory import Factory, spec_factory
from optgen.optax.state import State
from optgen.optax.switching import from_optax
from optgen.optax.transformation import Transformation

__all__ = ["State", "Transformation", "from_optax", "load"]


def load(spec: str | os.PathLike[str]) -> Factory:
    """Returns the factory for any spec that `optgen.load` takes. It has the spec's own settings, not optax's."""
    return spec_factory(load_spec(spec))


@functools.cache
def __getattr__(name: str) -> Factory:
    if name in ALIASES:
        return alias_factory(name)
    if name in catalogue():
        return load(name)
    raise AttributeError(f"module 'optgen.optax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *catalogue(), *ALIASES})
