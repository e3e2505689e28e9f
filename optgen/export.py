"""Makes the package that `optgen compile` writes: the optimizer's class, and standalone exports of one variant."""

from __future__ import annotations

import keyword
import math
import re
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from optgen.emit.c_api.files import HOST_FILE, SHARED_FILES, api_file_names, api_files
from optgen.emit.native.module import Export, emit_cpp, emit_cuda
from optgen.emit.python import export_module, support_of
from optgen.emit.python_module import Flavor
from optgen.emit.python_text import docstring_text
from optgen.emit.render import ascii_identifier, prose_text, render
from optgen.emit.support_folder import folder_name, shared_files
from optgen.errors import BackendError, ExportError, SettingError, UsageError
from optgen.language.spec import Spec
from optgen.lowering.defaults import resolve_settings
from optgen.plan.driver import plan_one_group
from optgen.plan.every_shape import every_shape
from optgen.plan.tensors import typical_tensor

FILES = {"numpy": "reference.py", "xla": "xla.py", "cuda": "kernel.cu", "cpu": "cpu.cpp", "stablehlo": "step.mlir"}
DEFAULT_BACKENDS = ("numpy", "xla", "cuda", "cpu")


class Request(NamedTuple):
    """What `optgen compile` is asked for."""

    spec: Spec
    settings: Mapping[str, Any] = {}  # These become the class's defaults, and pick the variant of the other files.
    dtype: str = "float32"
    backends: Collection[str] = ()  # If empty, or just "stablehlo", each default backend that can is added.
    name: str | None = None  # of the package; by default the optimizer's
    grad_dtype: str | None = None  # by default the parameters'
    is_sparse: bool = False  # whether gradients may be sparse rows, which a setting for such gradients also says
    shapes: Sequence[tuple[str | None, str]] = ()  # each name and shape in the model that the StableHLO module steps


class Package(NamedTuple):
    name: str
    files: dict[str, str]
    shared: dict[str, str]  # the support code that it needs beside it
    omissions: list[str]  # a sentence for each export that was left out

    @property
    def possible_files(self) -> list[str]:
        """Lists the name of each export that some choice of backends gives."""
        return [*FILES.values(), *api_file_names(self.name)]


class _Files(NamedTuple):
    own: dict[str, str]
    shared: Mapping[str, str] = {}


class _Class(NamedTuple):
    """The context of `package.py.j2`. From `path` on, each string is a Python literal."""

    name: str
    omissions: list[str]
    path: str
    source: str
    libraries: dict[str, str]
    language: int
    presets: dict[str, str]


def package_name(request: Request) -> str:
    if request.name is None:
        name = ascii_identifier(request.spec.name)
        return f"{name}_" if keyword.iskeyword(name) else name
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", request.name) or keyword.iskeyword(request.name):
        raise UsageError(f"a package's name must be one for Python and C, such as my_adamw, not `{request.name}`")
    return request.name


def open_settings(spec: Spec, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Adds a stand-in schedule for each required hyper that is left out, so that compiled code takes any value."""
    required = [name for name, setting in spec.settings.items() if setting.kind == "hyper" and setting.required]
    return {**dict.fromkeys(required, float), **settings}


def compile_package(request: Request) -> Package:
    """Emits a package's files. Raises if an export that was asked for by name cannot do what the rule needs."""
    spec, settings, name = request.spec, request.settings, package_name(request)
    values = resolve_settings(spec, open_settings(spec, settings))
    if "backend" in settings:
        raise SettingError("a package serves every backend: give `backend` to the optimizer itself")
    if request.shapes and "stablehlo" not in request.backends:
        raise UsageError("only the StableHLO export takes shapes: add --backend stablehlo")
    presets = {key: _literal(key, settings[key]) for key in sorted(settings)}
    plan_one_group(spec, values, [typical_tensor(request.dtype)], "numpy")  # Raises if the rule refuses the settings.
    is_sparse = request.is_sparse or bool(settings.get("lazy")) or not settings.get("use_gradient_accumulation", True)
    request = request._replace(name=name, grad_dtype=request.grad_dtype or request.dtype, is_sparse=is_sparse)

    usual = DEFAULT_BACKENDS if set(request.backends) <= {"stablehlo"} else ()
    files, shared, reasons = dict[str, str](), dict[str, str](), dict[str, list[str]]()
    for backend in (each for each in FILES if each in (*usual, *request.backends)):
        try:
            export = _EXPORTS[backend](request, values, backend)
        except ExportError as error:
            if backend in request.backends:
                raise ExportError(f"{name} cannot have a {FILES[backend]}: {error}") from None
            reasons.setdefault(str(error), []).append(FILES[backend])
        else:
            files |= export.own
            shared |= export.shared
    omissions = [f"There is no {' or '.join(names)}: {reason}." for reason, names in reasons.items()]
    context = _Class(
        name,
        list(map(docstring_text, omissions)),
        path=ascii(PurePath(spec.source.path).name),
        source=_long_string(spec.source.text),
        libraries={ascii(key): _long_string(source.text) for key, source in sorted(spec.libraries.items())},
        language=spec.language,
        presets={ascii(key): literal for key, literal in presets.items()},
    )
    files["__init__.py"] = render("package.py.j2", context)
    return Package(name, files, shared, omissions)


def _python(request: Request, values: Mapping[str, Any], backend: str) -> _Files:
    flavor: Flavor = "jax" if backend == "xla" else "numpy"
    settings = open_settings(request.spec, request.settings)
    text = export_module(request.spec, flavor, settings, request.dtype, request.is_sparse, folder_name())
    return _Files({FILES[backend]: text}, shared_files(support_of(flavor, request.is_sparse)))


def _native(request: Request, values: Mapping[str, Any], backend: str) -> _Files:
    name, support = package_name(request), f"../{folder_name()}"
    planned = every_shape(request.spec, values, request.dtype, request.grad_dtype or request.dtype, request.is_sparse)
    export = Export(name, support, _heading(request, values, backend), last_line=f'#include "{HOST_FILE}"')
    kernels = (emit_cuda if backend == "cuda" else emit_cpp)(planned.step.schedule, export)
    devices = [each for each in ("cpu", "cuda") if each in request.backends] or ["cpu", "cuda"]
    files = {FILES[backend]: kernels, **api_files(request.spec, values, planned, name, support, devices)}
    parts = {"OPTGEN_SPARSE": request.is_sparse, "OPTGEN_BLOCKS": values.get("state_dtype") == "int8"}
    unset = [macro for macro, is_set in parts.items() if not is_set]
    return _Files(files, shared_files([f"{backend}_support.h", *SHARED_FILES], unset))


def _heading(request: Request, values: Mapping[str, Any], backend: str) -> list[str]:
    """Returns the lines of the comment that a native file opens with."""
    spec, device = request.spec, "CUDA" if backend == "cuda" else "the CPU"
    options = [name for name, setting in spec.settings.items() if setting.kind == "option"]
    arrays = [f"{request.dtype} parameters", f"{'dense or sparse ' * request.is_sparse}{request.grad_dtype} gradients"]
    stated = [f"{name}={values[name]!a}" for name in dict.fromkeys([*options, *sorted(request.settings)])]
    paragraphs = [
        f"{spec.name} for {device}. {spec.docstring}".partition("\n")[0],
        f"This variant: {', '.join([*arrays, *stated])}.",
        "Generated by optgen from templates/native/module.cpp.j2. Do not edit.",
    ]
    return [prose_text(line) for paragraph in paragraphs for line in textwrap.wrap(paragraph, 116)]


def _stablehlo(request: Request, values: Mapping[str, Any], backend: str) -> _Files:
    try:
        from optgen.emit.stablehlo import emit_stablehlo
    except ModuleNotFoundError as error:
        raise BackendError(f"a StableHLO export needs {error.name}: install optgen's `jax` extra") from error
    if request.is_sparse:
        raise ExportError("it takes dense gradients only")
    settings = open_settings(request.spec, request.settings)
    text = emit_stablehlo(request.spec, settings, request.shapes, request.dtype, grad_dtype=request.grad_dtype)
    return _Files({FILES[backend]: text})


_EXPORTS: dict[str, Callable[[Request, Mapping[str, Any], str], _Files]] = {
    **dict.fromkeys(("numpy", "xla"), _python),
    **dict.fromkeys(("cuda", "cpu"), _native),
    "stablehlo": _stablehlo,
}


def _literal(name: str, value: object) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(_literal(name, item) for item in value)}{',' * (len(value) == 1)})"
    if not isinstance(value, bool | int | float | str | None):
        raise SettingError(f"`{name}` must be a plain value to be compiled in: give a schedule to the optimizer itself")
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else ascii(value)


def _long_string(text: str) -> str:
    """Returns a Python literal that holds any text exactly, and keeps its lines readable."""
    escaped = "".join(c if c == "\n" or (c.isprintable() and c != "\\") else ascii(c)[1:-1] for c in text)
    return "'''\\\n" + re.sub(r"'(?='|\Z)", r"\\'", escaped) + "'''"
