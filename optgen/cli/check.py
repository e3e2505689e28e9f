"""`optgen check`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import Any

import click

from optgen.cli.options import parse_settings, parse_shape, settings_option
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
@click.option(
    "--against",
    metavar="MODULE:NAME",
    help="Compare the spec with this torch or optax optimizer instead, such as torch.optim:Adam or theirs.py:Lion.",
)
@click.option(
    "--arg",
    "arguments",
    metavar="NAME=VALUE",
    multiple=True,
    callback=parse_settings,
    help="An argument for that optimizer alone. Repeatable.",
)
@click.option(
    "--map", "names", metavar="OURS=THEIRS", multiple=True, help="Its name for a setting or state. Repeatable."
)
@click.option("--shape", "shapes", metavar="[NAME=]SHAPE", multiple=True, help="A tensor to compare on. Repeatable.")
@click.option("--steps", type=click.IntRange(1), help="How many steps to compare. By default 20.")
@click.option("--tolerance", type=float, help="The share of a step by which the two may differ. By default 1e-6.")
def command(
    specs: Sequence[str],
    backends: Sequence[str],
    settings: dict[str, Any],
    examples: int | None,
    seed: int | None,
    case: str | None,
    against: str | None,
    **comparing: Any,
) -> None:
    """Test every backend against the reference, or the spec against another optimizer.

    Shapes, layouts, dtypes, values and the settings that --set leaves open are drawn at random.
    """
    comparing = {name: value for name, value in comparing.items() if value not in (None, (), {})}
    if against is not None:
        if backends or examples or case is not None:
            raise UsageError("--against runs the reference alone, so it takes no --backend, --examples or --replay")
        _compare(specs, against, settings, seed=seed or 0, **comparing)
        return
    if comparing:
        raise UsageError("--arg, --map, --shape, --steps and --tolerance go with --against")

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


def _compare(
    specs: Sequence[str],
    against: str,
    settings: dict[str, Any],
    names: Sequence[str] = (),
    shapes: Sequence[str] = (),
    **options: Any,
) -> None:
    from optgen.against import compare

    if any("=" not in pair for pair in names):
        raise UsageError("--map takes the spec's name and then the other optimizer's, as in m=exp_avg")
    options["names"] = dict(pair.split("=", 1) for pair in names)
    tensors = (text.rpartition("=") for text in shapes)
    options["shapes"] = {name or f"tensor{i}": parse_shape(shape) for i, (name, _, shape) in enumerate(tensors)}
    has_passed = True
    for source in specs:
        comparison = compare(source, against, settings, **options)
        click.echo(comparison)
        has_passed &= comparison.passed
    if not has_passed:
        raise click.exceptions.Exit(1)
