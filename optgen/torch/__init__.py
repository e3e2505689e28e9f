"""Any spec as a `torch.optim.Optimizer`: `optgen.torch.AdamW` and the rest of the catalogue, or `load("my.opt")`."""

from optgen.language.resolve import catalogue
from optgen.torch.classes import class_name, load, spec_named
from optgen.torch.embedding_bag import EmbeddingBag
from optgen.torch.errors import UnsupportedError
from optgen.torch.optimizer import Optimizer
from optgen.torch.trainer import configure_trainer

__all__ = ["EmbeddingBag", "Optimizer", "UnsupportedError", "configure_trainer", "load"]


def __getattr__(name: str) -> type[Optimizer]:
    return load(spec_named(name))


def __dir__() -> list[str]:
    return [*__all__, *map(class_name, catalogue())]
