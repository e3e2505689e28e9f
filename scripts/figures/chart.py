"""Draws a suite's chart: every case that has a peer, won or lost, and the time to the first step."""

import itertools
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from scripts.figures.rows import INTERFACES, LEVEL, Row, compared
from scripts.figures.tables import first_step_row

_COLOURS = {"faster": "#1f77b4", "level": "#999999", "slower": "#e6550d"}
_INCHES_PER_LINE = 0.215

Line = str | Row  # a heading or a bar


def chart(device: str, groups: Mapping[str, Sequence[Row]]) -> Figure:
    """The groups run down two columns, and the first step ends the second."""
    rows = [row for group in groups.values() for row in group]
    first = first_step_row(rows)
    first_lines = len(first.cold_ms) + 2 if first else 0  # with a gap and a heading
    counted = compared(rows)
    shown = {title: [row for row in group if any(row is each for each in counted)] for title, group in groups.items()}
    blocks: list[list[Line]] = [[title, *group] for title, group in shown.items() if group]
    left, right = _balanced(blocks, first_lines)
    height = max(len(left), max(len(right), 1) + first_lines)

    figure = Figure(figsize=(11, 0.8 + _INCHES_PER_LINE * height), layout="constrained")
    figure.suptitle(f"The speed of optgen's step over the fastest peer's, on {device}", fontweight="bold")
    grid = figure.add_gridspec(2, 2, height_ratios=[height - first_lines, max(first_lines, 0.01)])
    speedups = [row.speedup for row in counted if row.speedup]
    limits = (min(0.9, *speedups) / 1.1, max(2, *speedups) ** 1.5 * 2.5)  # with room for the labels
    _draw_speedups(figure.add_subplot(grid[:, 0]), left, height, limits)
    if right:
        _draw_speedups(figure.add_subplot(grid[0, 1]), right, height - first_lines, limits)
    if first:
        _draw_first_step(figure.add_subplot(grid[1, 1]), first)
    names = {"level": f"within {LEVEL:.0%}"}
    keys = [Patch(color=colour, label=names.get(verdict, verdict)) for verdict, colour in _COLOURS.items()]
    keys.append(Patch(color="none", label="The speedups are on a logarithmic scale."))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def _balanced(blocks: Sequence[list[Line]], extra: int) -> tuple[list[Line], list[Line]]:
    """Splits the blocks into two columns that are as even as can be, given that the second has extra lines."""
    splits = [
        (list(itertools.chain(*blocks[:count])), list(itertools.chain(*blocks[count:])))
        for count in range(1, len(blocks) + 1)
    ]
    return min(splits, key=lambda split: max(len(split[0]), len(split[1]) + extra))


def _draw_speedups(axes: Axes, lines: Sequence[Line], height: int, limits: tuple[float, float]) -> None:
    """Bars grow from 1 on a logarithmic axis, so that a loss is as long as a win by the same factor."""
    for position, line in enumerate(lines):
        if isinstance(line, Row) and line.speedup and line.verdict:
            axes.barh(position, line.speedup - 1, left=1, height=0.72, color=_COLOURS[line.verdict])
            text = f"{line.speedup:.{1 if line.speedup >= 2 else 2}f}x {line.peer}"
            axes.annotate(text, (max(line.speedup, 1), position), (4, 0), textcoords="offset points", va="center")
    axes.set(xscale="log", xlim=limits, ylim=(height - 0.4, -0.6))
    axes.set_yticks(range(len(lines)), [line.label if isinstance(line, Row) else line for line in lines])
    for line, label in zip(lines, axes.get_yticklabels(), strict=True):
        label.set_fontweight("normal" if isinstance(line, Row) else "bold")
    axes.vlines(1, 0.5, len(lines) - 0.4, color="0.3", linewidth=0.8)
    _strip(axes)


def _draw_first_step(axes: Axes, row: Row) -> None:
    columns = sorted(row.cold_ms, key=row.cold_ms.__getitem__)
    seconds = [row.cold_ms[column] / 1000 for column in columns]
    colours = ["0.15" if column in INTERFACES else "0.8" for column in columns]
    axes.bar_label(axes.barh(range(1, len(columns) + 1), seconds, height=0.72, color=colours), fmt="%.1f s", padding=4)
    axes.set_yticks(range(len(columns) + 1), ["Time to the first step", *columns])
    axes.get_yticklabels()[0].set_fontweight("bold")
    axes.text(0, 0, f"{row.label}, with empty caches", va="center")
    axes.set(xlim=(0, 1.25 * max(seconds)), ylim=(len(columns) + 0.6, -1.4))
    _strip(axes)


def _strip(axes: Axes) -> None:
    """Each bar has its number beside it, so the axes need no scale."""
    axes.spines[:].set_visible(False)
    axes.xaxis.set_visible(False)
    axes.tick_params(axis="y", length=0)
