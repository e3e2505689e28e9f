"""The package that `optgen compile` writes: the optimizer's class, and standalone exports of one variant."""

from __future__ import annotations

import functools
import hashlib
import keyword
import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from optgen.emit.native.module import emit_cpp, emit_cuda
from optgen.emit.python import export_module
from optgen.emit.render import ascii_identifier, render
from optgen.errors import BackendError, Error, SettingError
from optgen.files import write_atomically
from optgen.language.spec import Spec
from optgen.lowering.defaults import resolve_settings
from optgen.plan.driver import plan_every_shape

FILES = {"numpy": "reference.py", "xla": "xla.py", "cuda": "kernel.cu", "cpu": "cpu.cpp", "stablehlo": "step.mlir"}
DEFAULT_BACKENDS = ("numpy", "xla", "cuda", "cpu")


class OutputError(Error, FileExistsError):
    """A file that optgen did not write is in the way."""


class Package(NamedTuple):
    """The context of `package.py.j2`. From `path` on, each string is a Python literal."""

    name: str
    exports: list[str]
    dtype: str
    path: str
    source: str
    libraries: dict[str, str]
    language: int
    presets: dict[str, str]


def package_name(spec: Spec) -> str:
    name = ascii_identifier(spec.name)
    return f"{name}_" if keyword.iskeyword(name) else name


def open_settings(spec: Spec, settings: Mapping[str, Any]) -> dict[str, Any]:
    """With a schedule standing in for each required hyper that is left out, so that any value of it is allowed for."""
    required = [name for name, setting in spec.settings.items() if setting.kind == "hyper" and setting.required]
    return {**dict.fromkeys(required, float), **settings}


def package_files(
    spec: Spec, settings: Mapping[str, Any] = {}, dtype: str = "float32", backends: Collection[str] = DEFAULT_BACKENDS
) -> dict[str, str]:
    """Each file's text by its name. `settings` become the class's defaults, and with `dtype` pick the variant."""
    given = open_settings(spec, settings)
    values = resolve_settings(spec, given)
    if "backend" in settings:
        raise SettingError("a package serves every backend: give `backend` to the optimizer itself")
    presets = {name: _literal(name, settings[name]) for name in sorted(settings)}
    options = [f"{name}={values[name]!a}" for name, setting in spec.settings.items() if setting.kind == "option"]
    stated = dict.fromkeys([*options, *(f"{name}={values[name]!a}" for name in presets)])
    note = f"This variant: {', '.join([f'{dtype} parameters', *stated])}."
    every_shape = plan_every_shape(spec, values, dtype, "cpu")
    texts = {}
    if "numpy" in backends:
        texts["numpy"] = export_module(spec, "numpy", given, dtype)
    if "xla" in backends:
        texts["xla"] = export_module(spec, "jax", given, dtype)
    if "cuda" in backends or "cpu" in backends:
        emitters = {"cuda": emit_cuda, "cpu": emit_cpp}
        texts |= {
            backend: emit(every_shape.schedule, note) for backend, emit in emitters.items() if backend in backends
        }
    if "stablehlo" in backends:
        texts["stablehlo"] = _stablehlo(spec, given, dtype)
    files = {FILES[backend]: text for backend, text in texts.items()}
    package = Package(
        name=package_name(spec),
        exports=list(files),
        dtype=dtype,
        path=ascii(PurePath(spec.source.path).name),
        source=_long_string(spec.source.text),
        libraries={ascii(key): _long_string(source.text) for key, source in sorted(spec.libraries.items())},
        language=spec.language,
        presets={ascii(name): literal for name, literal in presets.items()},
    )
    files["__init__.py"] = render("package.py.j2", **package._asdict())
    return {name: text + _seal(name, text) for name, text in files.items()}


def refuse_foreign_files(folder: Path, names: Collection[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name) and _own_text(folder / name) is None:
            raise OutputError(
                f"{folder / name} was not written by optgen, or has been edited: move it, or choose another folder"
            )


def write_package(folder: Path, files: Mapping[str, str]) -> None:
    """Each file is replaced whole or not at all. optgen's other exports go, since they may be of an older rule."""
    refuse_foreign_files(folder, files)
    folder.mkdir(parents=True, exist_ok=True)
    for name in FILES.values():
        if name not in files and _own_text(folder / name) is not None:
            (folder / name).unlink(missing_ok=True)
    for name, text in files.items():
        if _own_text(folder / name) != text:
            write_atomically(folder / name, functools.partial(Path.write_bytes, data=text.encode()))


def _stablehlo(spec: Spec, settings: Mapping[str, Any], dtype: str) -> str:
    try:
        from optgen.emit.stablehlo import emit_stablehlo
    except ModuleNotFoundError as error:
        raise BackendError(f"a StableHLO export needs {error.name}: install optgen's `jax` extra") from error
    return emit_stablehlo(spec, settings, dtype=dtype)


def _seal(name: str, text: str) -> str:
    """A last line that tells optgen's own files from any other, and from those that were edited."""
    assert text.endswith("\n")
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"\n{'#' if name.endswith('.py') else '//'} optgen replaces this file only while it is unedited: {digest}\n"


def _own_text(path: Path) -> str | None:
    """The file's text, if optgen wrote it. Line endings may have been converted, as git does."""
    if path.is_symlink() or not path.is_file():
        return None
    text = path.read_text(encoding="utf-8", errors="replace")
    body = text[: -len(_seal(path.name, "\n"))]
    return text if body.endswith("\n") and text == body + _seal(path.name, body) else None


def _literal(name: str, value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(_literal(name, item) for item in value)}{',' * (len(value) == 1)})"
    if not isinstance(value, bool | int | float | str | None):
        raise SettingError(f"`{name}` must be a plain value to be compiled in: give a schedule to the optimizer itself")
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else ascii(value)


def _long_string(text: str) -> str:
    """A Python literal that holds any text exactly, and keeps its lines readable."""
    escaped = "".join(c if c == "\n" or (c.isprintable() and c != "\\") else ascii(c)[1:-1] for c in text)
    return "'''\\\n" + re.sub(r"'(?='|\Z)", r"\\'", escaped) + "'''"
