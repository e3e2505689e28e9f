"""The `optgen` command. Each subcommand imports what it needs when it runs, so that the others start quickly."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import click

from optgen.cli import bench, check, compile, explain, import_tpu, listing, plot
from optgen.errors import Error


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Shows each warning about a spec once, with its own excerpt in place of the Python line that loaded it."""
    shown: set[str] = set()
    show_other = warnings.showwarning

    def show(message: Warning | str, *details: Any) -> None:
        if not hasattr(message, "diagnostic"):
            show_other(message, *details)
        elif str(message) not in shown:
            shown.add(str(message))
            click.echo(f"{message}\n", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> object:
        try:
            with _plain_warnings():
                return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly when a reader such as `head` has had enough
        except (Error, OSError) as error:
            message = str(error)
            if isinstance(error, OSError) and error.filename:
                message = f"{error.filename}: {error.strerror}"
            click.echo(message if message.startswith("error[") else f"error: {message}", err=True)
            context.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="optgen")
def main() -> None:
    """A compiler for optimizers: an update rule in, fused CUDA, CPU, NumPy and XLA kernels out.

    A SPEC is the path of a .opt file, a name from `optgen list`, or wrappers over those, as in "cautious(lion)".
    """


for _module in (bench, check, compile, explain, import_tpu, listing, plot):
    main.add_command(_module.command)
