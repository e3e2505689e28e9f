"""Draws optimizers' paths on functions of two variables, and schedules."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import numpy.typing as npt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from optgen.errors import UsageError
from optgen.files import write_atomically
from optgen.language.builtins import RUNTIME_SETTINGS
from optgen.language.settings import all_settings, loss_input, refuse_unknown
from optgen.language.spec import Spec
from optgen.optimizer import optimizer_class
from optgen.schedules import Schedule

Points = npt.NDArray[np.float64]

_RATES = [*(factor * 10.0**power for power in range(-5, 0) for factor in (1, 3)), 1.0]
_TINY_STEP = 1e-30
_SMALLEST_LOSS = 1e-12


class Landscape(NamedTuple):
    loss: Callable[[Any, Any], Any]  # of x and y; its least value is 0
    start: tuple[float, float]
    minima: Sequence[tuple[float, float]]
    x_range: tuple[float, float]
    y_range: tuple[float, float]

    def gradient(self, x: float, y: float) -> list[float]:
        """Differentiates the loss by a complex step, which is exact for these polynomials."""
        nudged = self.loss(np.array([x + _TINY_STEP * 1j, x]), np.array([y, y + _TINY_STEP * 1j]))
        return list(nudged.imag / _TINY_STEP)


def _beale(x: Any, y: Any) -> Any:
    return sum((offset - x + x * y**power) ** 2 for power, offset in enumerate((1.5, 2.25, 2.625), 1))


LANDSCAPES = {
    "valley": Landscape(lambda x, y: (2 * x + y) ** 2 / 20 + (2 * y - x) ** 2, (-3, 1), [(0, 0)], (-4, 2), (-3, 2)),
    "rosenbrock": Landscape(
        lambda x, y: (1 - x) ** 2 + 100 * (y - x**2) ** 2, (-1.5, 1.5), [(1, 1)], (-2, 2), (-0.75, 2.75)
    ),
    "beale": Landscape(_beale, (1, 1.5), [(3, 0.5)], (-0.5, 4), (-1.5, 2)),
    "himmelblau": Landscape(
        lambda x, y: (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2,
        (-0.5, -0.5),
        [(3, 2), (-2.805118, 3.131312), (-3.779310, -3.283186), (3.584428, -1.848126)],
        (-5, 5),
        (-5, 5),
    ),
}


def path_of(spec: Spec, landscape: Landscape, settings: Mapping[str, Any], steps: int) -> Points:
    """Returns the start and the point after each step, up to the first at which the loss is not finite."""
    point = np.array([landscape.start], np.float64)  # a matrix, which every kind of rule takes
    optimizer = optimizer_class(spec)({"weight": point}, **{"backend": "numpy", **settings})
    path = [point[0].copy()]
    with np.errstate(all="ignore"):
        for _ in range(steps):
            inputs = loss_input(spec, landscape.loss(*point[0]))
            optimizer.step({"weight": np.array([landscape.gradient(*point[0])])}, **inputs)
            if not np.isfinite(landscape.loss(*point[0])):
                break
            path.append(point[0].copy())
    return np.array(path)


def draw_paths(
    specs: Sequence[Spec],
    functions: Sequence[str],
    settings: Mapping[str, Any],
    steps: int,
    progress: Callable[[str], None] = lambda _: None,
) -> Figure:
    """Draws a column for each function: the paths over its contours, and under them the loss at each step."""
    accepted = [[*all_settings(spec, "hyper", "option"), *RUNTIME_SETTINGS] for spec in specs]
    refuse_unknown(settings, dict.fromkeys(name for names in accepted for name in names), "what is drawn")
    figure = Figure(figsize=(5.5 * len(functions), 7.5), layout="constrained")
    panels = figure.subplots(2, len(functions), squeeze=False, height_ratios=(3, 2))
    for name, (above, below) in zip(functions, panels.T, strict=True):
        landscape = LANDSCAPES[name]
        _draw_contours(above, name, landscape)
        lines, labels = [], []
        for spec, names in zip(specs, accepted, strict=True):
            progress(f"{spec.name} on {name}")
            own = {key: value for key, value in settings.items() if key in names}
            label, path = _best_path(spec, landscape, own, steps)
            (line,) = above.plot(*np.clip(path, -1e6, 1e6).T, linewidth=1.2, alpha=0.9)
            above.plot(*np.clip(path[-1], -1e6, 1e6), "o", color=line.get_color(), markersize=5)
            lines += below.semilogy(np.clip(landscape.loss(*path.T), _SMALLEST_LOSS, 1 / _SMALLEST_LOSS), linewidth=1.2)
            labels.append(label + ", diverged" * (len(path) <= steps))
        below.set(xlabel="step", ylabel="loss", xlim=(0, steps))
        below.grid(alpha=0.3)
        below.legend(lines, labels, fontsize="small")
    return figure


def draw_schedules(schedules: Mapping[str, object], steps: int | None = None) -> Figure:
    """Draws a curve for each schedule, with its key as its label."""
    curves = {}
    for label, schedule in schedules.items():
        if not isinstance(schedule, Schedule):
            raise UsageError(f"`{label}` is not a schedule, such as cosine(1e-3, 1000, 100)")
        curves[label] = schedule
    steps = steps or math.ceil(max(curve.decay_end for curve in curves.values()))
    corners = [x for curve in curves.values() for x in (curve.warmup_steps, curve.decay_start, curve.decay_end)]
    counts = np.union1d(np.linspace(0, float(steps), 1001).round(), np.minimum(corners, float(steps)))
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    lines = [axes.plot(counts, curve(counts))[0] for curve in curves.values()]
    axes.set(xlabel="earlier steps", ylabel="value", xlim=(0, counts[-1]))
    axes.grid(alpha=0.3)
    legend = figure.legend(lines, list(curves), loc="outside lower center", fontsize="small", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def image_format(path: Path) -> str:
    if path.suffix.lower() not in (".png", ".svg"):
        raise UsageError(f"a plot is written as .png or .svg, not as `{path.name}`")
    return path.suffix[1:].lower()


def save(figure: Figure, path: Path) -> None:
    """Writes the figure without a date or random ids, so that the same figure gives the same bytes."""
    kind = image_format(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "optgen"}):
        write_atomically(path, lambda target: figure.savefig(target, format=kind, dpi=110, metadata={"Date": None}))


def _best_path(spec: Spec, landscape: Landscape, settings: Mapping[str, Any], steps: int) -> tuple[str, Points]:
    """Returns a label and a path. Unless `lr` is set, it is for the rate that does best in the last tenth of steps."""
    rate = spec.settings.get("lr")
    rates = [lr for lr in _RATES if rate and rate.kind == "hyper" and (rate.bounds is None or lr in rate.bounds)]
    if "lr" in settings or not rates:
        return spec.name, path_of(spec, landscape, settings, steps)
    paths = {lr: path_of(spec, landscape, {**settings, "lr": lr}, steps) for lr in rates}

    def badness(lr: float) -> tuple[int, float]:
        return -len(paths[lr]), max(landscape.loss(*paths[lr][-1 - steps // 10 :].T).max(), _SMALLEST_LOSS)

    best = min(rates, key=badness)
    return f"{spec.name}, lr {best:g}", paths[best]


def _draw_contours(axes: Axes, name: str, landscape: Landscape) -> None:
    x, y = np.meshgrid(np.linspace(*landscape.x_range, 300), np.linspace(*landscape.y_range, 300))
    axes.contour(x, y, np.log1p(10 * landscape.loss(x, y)), levels=14, colors="0.8", linewidths=0.6)
    axes.plot(*np.transpose(landscape.minima), "k*", markersize=11, zorder=3)
    axes.plot(*landscape.start, "ks", markersize=5, zorder=3)
    axes.set(title=name, xlim=landscape.x_range, ylim=landscape.y_range, xlabel="x", ylabel="y")
