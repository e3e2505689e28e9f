"""Finds what a run needs and this machine lacks. It imports nothing but the standard library, and so takes no time."""

import ast
import functools
import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path

from scripts.gpu import ROOT

TORCH, JAX = ("torch for CUDA",), ("jax for CUDA", "optax")  # as `missing_options` names them
# The tests of these folders go first, in case time runs out.
_FIRST_FOLDERS = ("cuda", "torch")


@functools.cache
def versions() -> dict[str, str]:
    """Of every installed distribution, by its normalized name."""
    found = reversed(list(importlib.metadata.distributions()))  # so that the first on the path has the last word
    return {_normalized(each.name): each.version for each in found if each.name}


def _normalized(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def missing_requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["cuda"]]
    return [name for name in map(_normalized, wanted) if name not in versions()]


def missing_options() -> dict[str, str]:
    """What a run goes on without, and the use of each. A job names those that it needs."""
    options = [
        ("torch for CUDA", "+cpu" not in versions().get("torch", "+cpu"), "everything but the other smoke tests"),
        ("jax for CUDA", has_jax_plugin(), "the tests and benchmarks on JAX arrays"),
        ("optax", _can_import("optax"), "the tests and benchmarks on JAX arrays"),
        ("cupy", _can_import("cupy"), "the tests on CuPy arrays"),
        ("pycuda", _can_import("pycuda"), "the tests on PyCUDA arrays"),
        ("pytest", _can_import("pytest"), "the tests and the sanitizer's runs"),
        ("pytest-xdist", _can_import("xdist"), "the tests"),
        ("compute-sanitizer", find_sanitizer(), "the sanitizer's runs"),
        ("nvcc", shutil.which("nvcc"), "the test of the C++ example"),
        ("flashoptim", _can_import("flashoptim"), "the peer of 8-bit AdamW"),
        ("pytorch_optimizer", _can_import("pytorch_optimizer"), "the peers of SOAP and the other matrix rules"),
        ("heavyball", _can_import("heavyball"), "a peer of SOAP"),
        ("timm", _can_import("timm"), "the peers of LAMB, Lion and cautious AdamW in torch"),
    ]
    missing = {name: use for name, is_present, use in options if not is_present}
    for path in gpu_test_files():
        for package in missing_imports(path):
            missing.setdefault(package, f"the tests in {path.relative_to(ROOT)}")
    return missing


def has_jax_plugin() -> bool:
    return any(re.fullmatch(r"jax-cuda\d+-plugin", name) for name in versions())


@functools.cache
def find_sanitizer() -> str | None:
    """On the path, or in the CUDA toolkit."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def gpu_test_files() -> list[Path]:
    """The test files that use the `gpu` mark, or import a module of the tests that does.

    Only these are collected, since the others import packages that are slow to load and that no GPU test needs.
    """
    found = [
        path
        for path in (ROOT / "tests").rglob("test_*.py")
        if any(re.search(r"\bmark\.gpu\b", each.read_text(encoding="utf-8")) for each in _with_helpers(path))
    ]
    return sorted(found, key=lambda path: (path.parent.name not in _FIRST_FOLDERS, path))


def missing_imports(test_file: Path) -> list[str]:
    """The packages without which this file cannot be collected."""
    packages = {name.partition(".")[0] for path in _with_helpers(test_file) for name in _imports(path)}
    return sorted(package for package in packages if not _can_import(package))


def _with_helpers(path: Path) -> list[Path]:
    """The file, and the modules of the tests that it imports, directly or not."""
    found = [path]
    for each in found:
        modules = (ROOT / f"{name.replace('.', '/')}.py" for name in _imports(each) if name.startswith("tests."))
        found += [module for module in modules if module.exists() and module not in found]
    return found


@functools.cache
def _imports(path: Path) -> set[str]:
    """Those at the top level. `from a import b` gives `a` and `a.b`, since either may be a module."""
    names = set()
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.Import):
            names |= {alias.name for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            names |= {statement.module, *(f"{statement.module}.{alias.name}" for alias in statement.names)}
    return names


def _can_import(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None
