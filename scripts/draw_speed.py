"""Draws the README's chart from the JSON files of `optgen bench`: python -m scripts.draw_speed FILE..."""

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from optgen import plot
from scripts.draw_images import IMAGES


def bars(report: dict[str, Any]) -> list[tuple[str, float, str]]:
    """For each case that has a peer: its name, the speedup of `opt.step`, and over whom."""
    found = []
    for result in report["results"]:
        details = [result["workload"], *([result["dtype"]] * (result["dtype"] != "float32"))]
        details += ["clipped"] * ("max_grad_norm" in result["settings"])
        details += ["8-bit"] * (result["settings"].get("state_dtype") == "int8")
        for timing in result["timings"]:
            if timing["name"].startswith("opt.step") and timing["speedup"]:
                found.append((f"{result['spec']}, {', '.join(details)}", timing["speedup"], timing["best_peer"]))
    return found


def chart(reports: list[dict[str, Any]]) -> Figure:
    names, speedups, peers = zip(
        *sorted((bar for r in reports for bar in bars(r)), key=lambda bar: bar[1]), strict=True
    )
    figure = Figure(figsize=(8, 0.9 + 0.23 * len(names)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{speedup:.1f}x {peer}" for speedup, peer in zip(speedups, peers, strict=True)]
    axes.bar_label(axes.barh(names, speedups), labels, padding=3, fontsize="small")
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.set(title=f"Speed of a step over the fastest peer ({reports[0]['device']})", xlim=(0, 1.3 * max(speedups)))
    axes.tick_params(axis="y", labelsize="small")
    axes.margins(y=0.01)
    return figure


if __name__ == "__main__":
    plot.save(chart([json.loads(Path(path).read_text()) for path in sys.argv[1:]]), IMAGES / "speed.png")
