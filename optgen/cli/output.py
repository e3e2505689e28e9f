"""Prints tables and progress. Rich's markup is off throughout, so that users' text prints as it is."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import click

_PIPE_WIDTH = 200
_LOG_SECONDS = 10


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> None:
    """Prints a table without its empty columns, and with the `numeric` ones aligned right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    rows = list(rows)
    used = [index for index in range(len(headers)) if any(row[index] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index in used:
        table.add_column(headers[index], justify="right" if headers[index] in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(row[index] for index in used))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


@contextlib.contextmanager
def progress(prefix: str = "") -> Iterator[Callable[[str], None]]:
    """Says on stderr what is being done: beside a spinner on a terminal, and otherwise in a line now and then."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("") as status:
            yield lambda text: status.update(Text(prefix + text))
        return
    last = time.monotonic()

    def log(text: str) -> None:
        nonlocal last
        if time.monotonic() - last > _LOG_SECONDS:
            last = time.monotonic()
            click.echo(f"... {prefix}{text}", err=True)

    yield log


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} GB"
