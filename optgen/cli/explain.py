"""`optgen explain`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from optgen.cli.options import dtype_option, parse_shape, settings_option
from optgen.cli.output import format_size, print_table
from optgen.errors import UsageError
from optgen.language.diagnostics import counted

if TYPE_CHECKING:
    from optgen.explain import Explanation, KindOfStep


@click.command("explain")
@click.argument("source", metavar="SPEC")
@click.option("--shape", help="Of one tensor, such as 768x3072. By default, every variant is explained.")
@click.option("--name", help="That tensor's name, for a rule that looks at names.")
@settings_option
@dtype_option
@click.option("--ir", is_flag=True, help="Print the optimized IR instead.")
def command(source: str, shape: str | None, name: str | None, settings: dict[str, Any], dtype: str, ir: bool) -> None:
    """Show a step's passes, bytes and state, as a GPU runs it or with `--set backend=cpu`."""
    from optgen.explain import explain
    from optgen.export import open_settings
    from optgen.ir.printer import format_program
    from optgen.language.resolve import load_spec
    from optgen.lowering.defaults import resolve_settings

    if name is not None and shape is None:
        raise UsageError("--name describes one tensor: give its --shape too")
    spec = load_spec(source)
    values = resolve_settings(spec, open_settings(spec, settings))
    explanations = explain(spec, values, dtype, None if shape is None else parse_shape(shape), name or "weight")
    for index, explanation in enumerate(explanations):
        if index:
            click.echo()
        if ir:
            click.echo(format_program(explanation.program))
        else:
            where = f", where {explanation.condition}" if explanation.condition else ""
            click.secho(f"{spec.name}, {dtype}{f', shape {shape}' if shape else where}\n", bold=True)
            _print(explanation)


def _print(explanation: Explanation) -> None:
    passes, quiet = explanation.passes, explanation.quiet_bytes_per_element
    rows = [(x.level, x.reads, x.writes, x.reductions, f"{x.moved:.4g}" if x.moved else "") for x in passes]
    print_table(("pass per", "reads", "writes", "reduces", "bytes per element"), rows, numeric=["bytes per element"])
    sweeps = counted(sum(each.level == "element" for each in passes), "pass", "passes")
    launches = counted(explanation.launches, "launch", "launches")
    click.echo(
        f"\n{sweeps} over the elements, in {launches} for any number of "
        f"tensors{', beside the matrix products' * (explanation.launches < len(passes))}.\n"
        f"{explanation.bytes_per_element:.4g} bytes per element; the floor, with each array read and written once, "
        f"is {explanation.floor:.4g}.\n"
        + f"The steps that do not take its periodic branch move {quiet:.4g}.\n"
        * (quiet < explanation.bytes_per_element)
    )
    for kind in explanation.kinds:
        _print_kind(kind)
    for sync in explanation.syncs:
        click.echo(f"The host waits for the GPU {sync}.")
    click.echo(nl=bool(explanation.syncs))
    states = [
        (x.name, x.kind, x.level, x.initial, x.format, "" if x.size is None else format_size(x.size), x.reason)
        for x in explanation.states
    ]
    print_table(("state", "kind", "per", "initial value", "format", "size", "why"), states, numeric=["size"])
    sizes = [state.size for state in explanation.states if state.size is not None]
    per_parameter = explanation.state_bytes_per_parameter
    total = f"{format_size(sum(sizes))}, or " if sizes else ""
    is_partial = not sizes and any(state.level in ("row", "column") for state in explanation.states)
    aside = "other shapes" if not sizes and any("(" in state.level for state in explanation.states) else ""
    aside = aside or "rows and columns" * is_partial
    click.echo(
        f"\nState: {total}{per_parameter:.4g} bytes per parameter{f', {aside} aside' * bool(aside)}; "
        f"{per_parameter + explanation.weight_bytes_per_parameter:.4g} with the weight and its gradient."
    )


def _print_kind(kind: KindOfStep) -> None:
    flops = sum(operation.calls * (operation.flops or 0) for operation in kind.operations)
    total = f", and products of {flops:.3g} FLOP if none were symmetric" * bool(flops)
    click.echo(f"On {kind.when}: {counted(kind.launches, 'launch', 'launches')}{total}.\n")
    if kind.operations:
        rows = [(x.name, x.shapes, str(x.calls), f"{x.flops:.3g}" if x.flops else "") for x in kind.operations]
        print_table(("operation", "of", "calls", "FLOP each"), rows, numeric=["calls", "FLOP each"])
        click.echo()
