"""Shows where a matrix rule and its peers spend a step on one thread: `python -m scripts.profile_products muon`.

A step's time is the thread's CPU time, as a mean over all steps. The library's share comes from torch's profiler.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click
import torch

from optgen.bench.case import Stepper, make_case, torch_arrays
from optgen.bench.with_torch import adapter_step, peer_contenders
from optgen.bench.workloads import select_workloads
from optgen.cli.options import settings_option

PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")


def library_share(step: Stepper) -> str:
    """Describes the next step's products, and the other calls that take longest."""
    with torch.profiler.profile(with_flops=True) as profiler:
        step()
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_cpu_time_total)
    products = [event for event in events if event.key in PRODUCTS]
    milliseconds, flops = sum(x.self_cpu_time_total for x in products) / 1e3, sum(x.flops for x in products)
    others = [f"{x.key} {x.self_cpu_time_total / 1e3:.1f}" for x in events if x not in products][:4]
    rate = f" ({flops / 1e9:.1f} GFLOP at {flops / milliseconds / 1e6:.0f} GFLOP/s)" if flops else ""
    return f"products {milliseconds:.1f}{rate}, {', '.join(others)}"


@click.command()
@click.argument("spec")
@click.option("-w", "--workload", "workloads", multiple=True, default=["small_hidden", "odd_hidden"])
@click.option("--steps", default=10, help="How many to time, after two that compile. Give whole refresh periods.")
@click.option("--own", "own_settings", multiple=True, help="The name of a setting that the peers lack, such as gram.")
@settings_option
def main(
    spec: str, workloads: Sequence[str], steps: int, own_settings: Sequence[str], settings: dict[str, Any]
) -> None:
    torch.set_num_threads(1)
    for name, workload in select_workloads(workloads).items():
        case = make_case(spec, workload, "float32", settings)
        theirs = replace(case, settings={key: value for key, value in case.settings.items() if key not in own_settings})
        arrays = torch_arrays(case, "cpu")
        steppers = {"optgen": adapter_step(case, arrays, "cpu")}
        steppers |= {each.name: each.build() for each in peer_contenders(theirs, arrays, "cpu", False, False)}
        seconds = dict.fromkeys(steppers, 0.0)
        for index in range(-2, steps):
            for contender, step in steppers.items():
                start = time.thread_time()
                step()
                seconds[contender] += (time.thread_time() - start) * (index >= 0)
        for contender, total in seconds.items():
            timing = f"{1e3 * total / steps:.1f} ms, {total / seconds['optgen']:.2f}x"
            print(f"{spec} on {name}, {contender}: {timing}; {library_share(steppers[contender])}")


if __name__ == "__main__":
    main()
