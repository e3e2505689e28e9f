"""`optgen bench`."""

from __future__ import annotations

import dataclasses
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from optgen.cli.options import DTYPES, settings_option
from optgen.cli.output import format_size, print_table, progress
from optgen.errors import Error, UsageError
from optgen.files import write_atomically
from optgen.language.diagnostics import counted

if TYPE_CHECKING:
    from optgen.bench.results import Measurement, Summary

_DEFAULT_WORKLOADS = {"cpu": ["resnet50", "tiny"], "cuda": ["models"]}
_PACKAGES = (
    "numpy",
    "torch",
    "jax",
    "optax",
    "timm",
    "pytorch_optimizer",
    "heavyball",
    "flashoptim",
    "bitsandbytes",
    "fbgemm_gpu",
)


@click.command("bench")
@click.argument("specs", metavar="[SPEC]...", nargs=-1)
@click.option(
    "-w",
    "--workload",
    "workloads",
    multiple=True,
    help="gpt2, llama_1b, resnet50, ...; a group (models, hidden, untuned, sparse, pooled, all); "
    "or shapes, as 512x512*4+512.",
)
@click.option("--dtype", "dtypes", type=DTYPES, multiple=True, help="Of the parameters and gradients.")
@click.option("--interface", "interfaces", type=click.Choice(["step", "torch", "optax"]), multiple=True)
@click.option("--backend", "backends", type=click.Choice(["cpu", "cuda", "numpy", "xla"]), multiple=True)
@click.option("--device", "device_name", type=click.Choice(["cpu", "cuda"]), help="By default the GPU, if any.")
@settings_option
@click.option("--all", "everything", is_flag=True, help="Every spec, workload, dtype and backend that is not narrowed.")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    help="Only these, as 'torch fused' or optax; or none. By default, all but heavyball.",
)
@click.option("--compile", "compiled", is_flag=True, help="Add torch.compile, which may compile for minutes.")
@click.option("--replay", is_flag=True, help="Add CUDA-graph replay, for optgen and for torch.")
@click.option("--cold", is_flag=True, help="Add each first step with empty caches, and the memory beyond the state.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True, help="Turns to take the median of.")
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Write the results here.")
def command(
    specs: Sequence[str],
    workloads: Sequence[str],
    dtypes: Sequence[str],
    interfaces: Sequence[str],
    backends: Sequence[str],
    device_name: str | None,
    settings: dict[str, Any],
    everything: bool,
    peers: Sequence[str],
    compiled: bool,
    replay: bool,
    cold: bool,
    rounds: int,
    json_path: Path | None,
) -> None:
    """Time a step beside the peers and the memory floor.

    --workload, --dtype, --interface, --backend and --peer are repeatable, and every combination is timed.
    """
    from optgen.bench.contenders import PEERS, Lineup
    from optgen.bench.devices import find_device, optional_module
    from optgen.bench.results import summarize
    from optgen.bench.run import Bench
    from optgen.bench.workloads import select_workloads
    from optgen.language.resolve import catalogue, load_spec
    from optgen.language.spec import format_constant
    from optgen.lowering.defaults import resolve_settings
    from optgen.plan.settings import check_runtime_settings

    if not specs and not everything:
        raise UsageError("name a spec to time, or give --all")
    if "backend" in settings:
        raise UsageError("choose the backend with --backend")
    specs = specs or catalogue()
    for source in specs:
        check_runtime_settings(resolve_settings(load_spec(source), settings))
    device = find_device(device_name or ("cpu" if {"cpu", "numpy"} & set(backends) else None))
    selected = select_workloads(workloads or (["all"] if everything else _DEFAULT_WORKLOADS[device.name]))
    dtypes = dtypes or (DTYPES.choices if everything else ["float32"])
    if everything and not backends:
        backends = [backend for backend in device.backends if backend != "xla" or optional_module("optax")]
    peers = peers or [peer for peer in PEERS if peer != "heavyball"]  # It may compile for minutes.
    lineup = Lineup(interfaces, backends, [peer for peer in peers if peer != "none"], compiled, replay)
    results: list[Measurement] = []

    def save() -> None:
        if json_path is not None:
            report = {
                "device": device.describe(),
                "versions": {
                    name: getattr(sys.modules[name], "__version__", None) for name in _PACKAGES if name in sys.modules
                },
                "results": [dataclasses.asdict(result) for result in results],
                "summary": [dataclasses.asdict(summary) for summary in summarize(results)],
            }
            write_atomically(json_path, lambda path: path.write_text(json.dumps(report, indent=1, default=str) + "\n"))

    bench = Bench(device, lineup, rounds, cold)
    save()
    stated = (f"{name}={format_constant(value)}" for name, value in settings.items())
    click.echo(", ".join([device.describe(), *stated]))
    cases = list(itertools.product(specs, selected, dtypes))
    for number, (source, name, dtype) in enumerate(cases, 1):
        with progress(f"[{number}/{len(cases)}] ") as say:
            results.append(bench.run(source, name, selected[name], dtype, settings, say))
        _print_result(results[-1])
        save()  # after every case, so that a run which is cut short keeps what it has
    summaries = list(summarize(results))
    if not summaries:
        raise Error("nothing could be timed")
    if len(results) > 1:
        _print_summaries(summaries)


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def _print_result(result: Measurement) -> None:
    if result.floor_ms is None or result.copy_bytes_per_second is None:
        click.echo(f"\n{result.label}: skipped: {result.skipped}")
        return
    click.secho(f"\n{result.label}: {counted(result.tensors, 'tensor')}, {result.elements:,} elements", bold=True)
    click.echo(
        f"floor {result.floor_ms:.3g} ms: {format_size(result.moved_bytes)} at the "
        f"{format_size(result.copy_bytes_per_second)}/s of a copy{', products aside' * result.has_products}"
    )
    headers = ("step", "ms", "of copy speed", "speedup", "over", "first step, ms", "with empty caches", "skipped")
    rows = [
        (
            timing.name,
            "" if timing.ms is None else f"{timing.ms:,.{3 if timing.ms < 10 else 1}f}",
            f"{1 / timing.times_floor:.0%}" if timing.times_floor and timing.role != "reference" else "",
            _times(timing.speedup),
            timing.best_peer or "",
            *("" if ms is None else f"{ms:,.0f}" for ms in (timing.first_step_ms, timing.cold_first_step_ms)),
            timing.skipped or "",
        )
        for timing in result.timings
    ]
    print_table(headers, rows, numeric=(*headers[1:4], *headers[5:7]))
    if result.bytes_beyond_state is not None:
        share = result.bytes_beyond_state / result.param_bytes
        click.echo(
            f"state {format_size(result.state_bytes)}, and beyond it "
            f"{format_size(result.bytes_beyond_state)} ({share:.2%} of the params)"
        )


def _print_summaries(summaries: Sequence[Summary]) -> None:
    for summary in summaries:
        click.secho(f"\n{summary.name}, over {counted(summary.cases, 'case')}", bold=True)
        rows = []
        for what, mean, worst in (
            ("speedup over the best peer", summary.mean_speedup, summary.worst_speedups),
            ("time over the floor", summary.mean_times_floor, summary.worst_times_floor),
        ):
            if mean is not None:
                rows += [(what, _times(mean), "geometric mean"), *(("", _times(x.value), x.case) for x in worst)]
        if rows:
            print_table(("measure", "ratio", "the mean, then the worst cases"), rows, numeric=["ratio"])
