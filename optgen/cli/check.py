"""`optgen check`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

import click

from optgen.cli.options import settings_option
from optgen.cli.output import progress
from optgen.errors import UsageError

_COLORS = {"passed": "green", "failed": "red", "unavailable": "yellow"}


@click.command("check")
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True)
@click.option(
    "--backend",
    "backends",
    type=click.Choice(["numpy", "cpu", "cuda", "emulated", "xla", "torch", "optax"]),
    multiple=True,
    help="By default all but the torch and optax adapters. Without a GPU, the CUDA kernel is emulated. Repeatable.",
)
@settings_option
@click.option("--examples", type=click.IntRange(1), help="How many cases to draw.")
@click.option("--seed", type=click.IntRange(0), help="Draws other cases.")
@click.option("--replay", "case", metavar="CASE", help="Run only the case that a failure printed.")
def command(
    specs: Sequence[str],
    backends: Sequence[str],
    settings: dict[str, Any],
    examples: int | None,
    seed: int | None,
    case: str | None,
) -> None:
    """Test every backend against the reference.

    Shapes, layouts, dtypes, values and the settings that --set leaves open are drawn at random.
    """
    from optgen.check import DEFAULT_EXAMPLES, check_spec, replay
    from optgen.language.resolve import load_spec

    if case is not None and (backends or settings or examples or seed is not None):
        raise UsageError("a replayed case holds its own backend and settings: give --replay alone")
    has_passed = True
    for source, spec in [(source, load_spec(source)) for source in specs]:
        with progress() as say:
            if case is None:
                report = check_spec(spec, backends or None, examples or DEFAULT_EXAMPLES, seed or 0, settings, say)
            else:
                report = replay(spec, case)
        for result in report.results:
            text = result.text
            if result.case is not None:
                text = text.replace(result.case, shlex.join(["optgen", "check", source, "--replay", result.case]))
            click.echo(f"{report.name} on {result.label}: {click.style(result.status, _COLORS[result.status])}: {text}")
        has_passed &= report.passed
    if not has_passed:
        raise click.exceptions.Exit(1)
