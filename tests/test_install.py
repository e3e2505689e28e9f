"""An installed optgen works away from the checkout, with its declared dependencies and nothing else."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def run(*command, cwd, env=None, status=0):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def link_dependencies(distribution, site):
    """From this environment, so that the test needs no network."""
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            dependency = importlib.metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(dependency.locate_file(top))
            link_dependencies(dependency, site)


def install(folder, *requirement):
    """Gives a function that runs Python in an empty folder, where only what was installed can be imported."""
    site, work = folder / "site", folder / "work"
    work.mkdir()
    offline = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, *requirement, cwd=folder)
    link_dependencies(next(importlib.metadata.distributions(name="optgen", path=[str(site)])), site)
    env = {**os.environ, "PYTHONPATH": str(site)}

    def python(*arguments, status=0):
        return run(sys.executable, "-S", *arguments, cwd=work, env=env, status=status)

    assert "No module named 'torch'" in python("-c", "import torch", status=1)
    assert "No module named 'jax'" in python("-c", "import jax", status=1)
    return python, site / "bin" / "optgen"


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree's sources."""
    copy = tmp_path / "source"
    for name in ("optgen", "specs", "templates"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def test_a_wheel_built_from_the_sdist(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", cwd=source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    python, optgen = install(tmp_path, wheel)

    python(optgen, "compile", "adamw")
    shutil.copy(ROOT / "examples" / "demo.py", tmp_path / "work")
    losses = list(map(float, re.findall(r"loss (\S+)", python("-c", "import demo; demo.STEPS = 300; demo.main()"))))
    assert losses[0] > 4
    assert losses[-1] < 2.2

    report = python(optgen, "check", "tpu_sgd", "--examples", "3", "--backend", "numpy", "--backend", "xla")
    assert "on numpy: passed" in report
    assert "on xla: unavailable" in report
    assert "opt.step (cpu)" in python(optgen, "bench", "adamw", "-w", "64x64", "--rounds", "1")
    assert "`plot` extra" in python(optgen, "plot", "adamw", status=1)
    assert "`jax` extra" in python(optgen, "compile", "adamw", "--backend", "stablehlo", status=1)


def git(*arguments, cwd):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run("git", *identity, *arguments, cwd=cwd)


def from_a_git_url(source):
    return f"git+{source.as_uri()}"


def from_a_zip(source):
    git("archive", "--prefix=optgen-main/", "--output", source.parent / "main.zip", "HEAD", cwd=source)
    return source.parent / "main.zip"


def from_a_checkout_without_links(source):
    git("clone", "--config", "core.symlinks=false", source, "checkout", cwd=source.parent)
    return source.parent / "checkout"


@pytest.mark.parametrize("fetch", [from_a_git_url, from_a_zip, from_a_checkout_without_links])
def test_an_install_has_its_specs_and_templates(source, tmp_path, fetch):
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
        git(*arguments, cwd=source)
    python, optgen = install(tmp_path, fetch(source))

    python(optgen, "compile", "lamb")
    script = """
import numpy as np
from generated.lamb import Optimizer
weights = [np.ones(4, np.float32)]
Optimizer(weights, lr=0.25).step([np.ones(4, np.float32)])
print(weights[0].round(4).tolist())
"""
    assert python("-c", script).strip() == str([0.75] * 4)
    for folder in ("specs", "templates"):
        assert files_in(tmp_path / "site" / "optgen" / folder) == files_in(source / folder)


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def test_an_editable_install_follows_the_checkout(source, tmp_path):
    python, _ = install(tmp_path, "--editable", source)
    (source / "specs" / "added.opt").write_text("optimizer added:\n    param -= grad\n")
    template = source / "templates" / "native" / "module.cpp.j2"
    template.write_text("// An edit.\n" + template.read_text())

    script = "import site, sys; site.addsitedir(sys.argv.pop(1)); from optgen.cli import main; main()"
    python("-c", script, tmp_path / "site", "compile", "added")
    assert (tmp_path / "work" / "generated" / "added" / "kernel.cu").read_text().startswith("// An edit.")
