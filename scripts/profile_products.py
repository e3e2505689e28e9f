"""Shows where a matrix rule and its peers spend a step on one thread: `python -m scripts.profile_products muon`.

A step's time is the thread's CPU time, as the mean and the median of all steps. The library's share comes from torch's
profiler, in one more step.
"""

import math
import statistics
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

PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::addmm_", "aten::baddbmm_")
ONEDNN_PRODUCT = "mkldnn::_linear_pointwise"


def flops_of(event: Any) -> int:
    """Counts a product's operations from its factors' shapes, which torch's profiler does for only some products."""
    if event.name == ONEDNN_PRODUCT:
        left, (columns, _) = event.input_shapes[:2]
    else:
        left, (*_, columns) = event.input_shapes[1:3] if "add" in event.name else event.input_shapes[:2]
    return int(2 * math.prod(left) * columns)


def library_share(step: Stepper) -> str:
    """Describes the next step's products, and the other calls that take longest."""
    with torch.profiler.profile(record_shapes=True) as profiler:
        step()
    names = (*PRODUCTS, ONEDNN_PRODUCT)
    calls = [event for event in profiler.events() if event.name in names]
    products = [event for event in calls if getattr(event.cpu_parent, "name", None) not in names]
    milliseconds, flops = sum(x.self_cpu_time_total for x in calls) / 1e3, sum(map(flops_of, products))
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_cpu_time_total)
    others = [f"{x.key} {x.self_cpu_time_total / 1e3:.1f}" for x in events if x.key not in names][:4]
    rate = f" ({flops / 1e9:.1f} GFLOP at {flops / milliseconds / 1e6:.0f} GFLOP/s)" if flops else ""
    return f"products {milliseconds:.1f}{rate}, {', '.join(others)}"


@click.command()
@click.argument("spec")
@click.option("-w", "--workload", "workloads", multiple=True, default=["small_hidden", "odd_hidden"])
@click.option("--steps", default=10, help="How many to time. Give whole refresh periods.")
@click.option("--warm", default=2, help="How many come before those, to compile and to get past a rule's first steps.")
@click.option("--own", "own_settings", multiple=True, help="The name of a setting that the peers lack, such as gram.")
@settings_option
def main(
    spec: str, workloads: Sequence[str], steps: int, warm: int, own_settings: Sequence[str], settings: dict[str, Any]
) -> None:
    torch.set_num_threads(1)
    for name, workload in select_workloads(workloads).items():
        case = make_case(spec, workload, "float32", settings)
        theirs = replace(case, settings={key: value for key, value in case.settings.items() if key not in own_settings})
        arrays = torch_arrays(case, "cpu")
        steppers = {"optgen": adapter_step(case, arrays, "cpu")}
        steppers |= {each.name: each.build() for each in peer_contenders(theirs, arrays, "cpu", False, False)}
        times: dict[str, list[float]] = {contender: [] for contender in steppers}
        for _ in range(warm + steps):
            for contender, step in steppers.items():
                start = time.thread_time()
                step()
                times[contender].append(1e3 * (time.thread_time() - start))
        for contender, each in times.items():
            mean, median = statistics.mean(each[warm:]), statistics.median(each[warm:])
            timing = f"{mean:.2f} ms, {mean / statistics.mean(times['optgen'][warm:]):.2f}x, median {median:.2f} ms"
            print(f"{spec} on {name}, {contender}: {timing}; {library_share(steppers[contender])}")


if __name__ == "__main__":
    main()
