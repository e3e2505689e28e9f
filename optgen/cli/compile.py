"""`optgen compile`."""

from __future__ import annotations

import atexit
import gc
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from optgen.cli.options import DTYPES, dtype_option, settings_option
from optgen.errors import UsageError

# A name cannot end as `rowsx8` does, which was meant as two lengths.
_LENGTH = re.compile("[0-9]{1,12}|(?!.+x[0-9]+$)[A-Za-z][A-Za-z0-9_]*")


def _shapes(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> list[tuple[str | None, str]]:
    """Returns each tensor's name, if it has one, and its lengths with commas between them."""
    parts = (text.rpartition("=") for text in texts)
    shapes = [(name or None, re.sub(r"(?<=\d)x(?=\d)", ",", lengths)) for name, _, lengths in parts]
    for (_, lengths), text in zip(shapes, texts, strict=True):
        if lengths and not all(_LENGTH.fullmatch(length.strip()) for length in lengths.split(",")):
            raise UsageError(f"a shape is like w=768x3072 or table=rows,128, not `{text}`")
    if twice := [name for name, count in Counter(name for name, _ in shapes).items() if name and count > 1]:
        raise UsageError(f"--shape names `{twice[0]}` twice")
    return shapes


@click.command("compile")
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    default="generated",
    show_default=True,
    help="The folder that gets a package for each spec.",
)
@click.option(
    "--backend",
    "backends",
    type=click.Choice(["numpy", "cpu", "cuda", "xla", "stablehlo"]),
    multiple=True,
    help="Export only these. stablehlo is added to the others, and needs JAX. Repeatable.",
)
@settings_option
@dtype_option
@click.option("--grad-dtype", type=DTYPES, help="Of the gradients, if it is not --dtype.")
@click.option("--sparse", is_flag=True, help="Also take gradients as rows of a table. --set lazy=true implies it.")
@click.option("--name", help="Of the package and of its C functions, in place of the optimizer's.")
@click.option(
    "--shape",
    "shapes",
    metavar="[NAME=]SHAPE",
    multiple=True,
    callback=_shapes,
    help="A tensor of the model that the StableHLO module steps, such as w=768x3072 or table=rows,128. Repeatable.",
)
def command(specs: Sequence[str], output: Path, sparse: bool, **options: Any) -> None:
    """Write a package to import, with standalone kernels.

    Nothing is written if a spec has a fault, or if a file that optgen did not write is in the way.
    """
    # Imports and the exit are most of this command's time, and the cycle collector a fifth of that.
    gc.disable()
    click.get_current_context().call_on_close(gc.enable)
    atexit.register(gc.freeze)

    from optgen.export import Package, Request, compile_package
    from optgen.language.resolve import load_spec
    from optgen.output import write_packages

    packages: dict[str, Package] = {}
    for source in dict.fromkeys(specs):
        package = compile_package(Request(load_spec(source), is_sparse=sparse, **options))
        if packages.setdefault(package.name, package) is not package:
            raise UsageError(f"two of these specs would both be written to {output / package.name}: rename one")
    write_packages(output, packages.values())
    for package in packages.values():
        click.echo(f"{output / package.name}: {', '.join(package.files)}")
        for omission in package.omissions:
            click.echo(f"{output / package.name}: {omission}", err=True)
