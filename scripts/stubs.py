"""Type stubs for `optgen.torch` and `optgen.optax`. Their rules are made on first use, where no editor sees them."""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import optax
import torch

import optgen.optax
import optgen.torch
from optgen.language.resolve import catalogue, step_options
from optgen.language.spec import Setting
from optgen.optax.aliases import ALIASES, alias_spec
from optgen.plan.settings import RuntimeSettings

Parameter = inspect.Parameter
_WIDTH = 120
# optax's arguments take more kinds of value than these settings do.
_RESHAPED = ("init_step", "ns_coeffs", "trust_ratio_mask")
_RUNTIME = {
    name: "Any" if name.endswith("_dtype") else kind.__forward_arg__
    for name, kind in RuntimeSettings.__annotations__.items()
}
_HEADER = """\
# `make generated` writes this file, from the catalogue and {source}.
# fmt: off
# ruff: noqa
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

{imports}

_Hyper: TypeAlias = float | {array} | Callable[[Any], Any] | None

class _Shared(TypedDict, total=False):
{shared}

def load(spec: str | os.PathLike[str]) -> {loaded}:
    \"\"\"{doc}\"\"\"

def __getattr__(name: str) -> {loaded}: ...
"""


def annotation(default: Any, setting: Setting | None) -> str:
    """Returns the type of a setting, or of an argument of torch or optax that stands for one."""
    if setting is not None and setting.choices:
        return f"Literal{list(setting.choices)}"
    if setting is not None and setting.kind == "option":
        return {bool: "bool", int: "int", str: "str", tuple: "Sequence[str]"}.get(type(setting.default), "Any")
    if type(default) in (int, float):
        return "_Hyper"
    if setting is not None and isinstance(default, tuple):
        return "Sequence[_Hyper] | Callable[[Any], Any]"
    return "_Hyper | Sequence[Any]" if setting is not None else "Any"


def _default(value: Any) -> str:
    try:
        return f" = {ast.literal_eval(repr(value))!r}"
    except (SyntaxError, ValueError):
        return "" if value is Parameter.empty else " = ..."


def _arguments(signature: inspect.Signature, settings: Mapping[str, Setting], shared: Mapping[str, str]) -> list[str]:
    """Prints a signature. The settings that every rule has come as `**shared`, unless one of them is positional."""
    parameters = list(signature.parameters.values())
    is_packed = all(each.kind is Parameter.KEYWORD_ONLY for each in parameters if each.name in shared)
    texts: list[str] = []
    for each in (each for each in parameters if not (is_packed and each.name in shared)):
        if each.kind is Parameter.KEYWORD_ONLY and "*" not in texts:
            texts.append("*")
        kinds = {"params": "ParamsT", "learning_rate": "_Hyper", **shared}
        text = f"{each.name}: {kinds.get(each.name) or annotation(each.default, settings.get(each.name))}"
        texts.append("self" if each.name == "self" else text + _default(each.default))
    return texts + ["**shared: Unpack[_Shared]"] * is_packed


def _wrapped(words: Iterable[str], indent: str) -> str:
    lines = [indent]
    for word in words:
        if len(lines[-1]) + len(word) >= _WIDTH:
            lines.append(indent)
        lines[-1] += f"{word}, "
    return "\n".join(line.rstrip() for line in lines)


def _docstring(text: str | None) -> str:
    return textwrap.indent(f'"""{text}\n"""' if "\n" in (text or "") else f'"""{text}"""', "    ")


def _shared(**own: str) -> dict[str, str]:
    options = (setting for setting in step_options().settings.values() if setting.kind != "input")
    return {setting.name: annotation(setting.default, setting) for setting in options} | _RUNTIME | own


def _header(module: Any, shared: Mapping[str, str], imports: Iterable[str], **fields: str) -> str:
    homes = {name: getattr(module, name).__module__ for name in module.__all__ if name != "load"}
    lines = [*imports, "", *(f"from {home} import {name} as {name}" for name, home in homes.items())]
    members = "\n".join(f"    {name}: {kind}" for name, kind in shared.items())
    return _HEADER.format(imports="\n".join(lines), shared=members, doc=module.load.__doc__, **fields)


def torch_stub() -> str:
    shared = _shared(backend="str | None", foreach="bool | None", fused="bool | None", capturable="bool")
    shared["differentiable"] = "bool"
    imports = ["from torch import Tensor", "from torch.optim.optimizer import ParamsT"]
    source = f"torch {torch.__version__.rpartition('.')[0]}"
    parts = [_header(optgen.torch, shared, imports, source=source, array="Tensor", loaded="type[Optimizer]")]
    for cls in map(optgen.torch.load, catalogue()):
        arguments = _wrapped(_arguments(inspect.signature(cls.__init__), cls.spec.settings, shared), " " * 8)
        head = f"class {cls.__name__}(Optimizer):\n{_docstring(cls.__doc__)}"
        parts.append(f"{head}\n    def __init__(\n{arguments}\n    ) -> None: ...\n")
    return "\n".join(parts)


def optax_stub() -> str:
    shared, loaded = _shared(partition_specs="Any"), "Callable[..., Transformation]"
    imports, source = ["from jax.typing import ArrayLike"], f"optax {optax.__version__}"
    parts = [_header(optgen.optax, shared, imports, source=source, array="ArrayLike", loaded=loaded)]
    for name in sorted({*catalogue(), *ALIASES}):
        factory = getattr(optgen.optax, name)
        spec = alias_spec(name) if name in ALIASES else optgen.load(name).spec
        settings = {key: s for key, s in spec.settings.items() if name not in ALIASES or key not in _RESHAPED}
        arguments = _wrapped(_arguments(inspect.signature(factory), settings, shared), " " * 4)
        parts.append(f"def {name}(\n{arguments}\n) -> Transformation:\n{_docstring(factory.__doc__)}\n")
    return "\n".join(parts)


STUBS = {"torch": torch_stub, "optax": optax_stub}
