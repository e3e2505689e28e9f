"""Turns rows into Markdown: a table for each benchmark, and the sentences that sum up a suite."""

import collections
import statistics
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from scripts.figures.rows import INTERFACES, LEVEL, Row, compared


def table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns whose cells are all empty are left out."""
    used = [index for index in range(len(headers)) if any(row[index] for row in rows)]
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(line[index] for index in used)} |" for line in lines)


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def three_digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"


def benchmark_block(commands: Iterable[str], rows: Sequence[Row]) -> str:
    """The arguments of `optgen bench`, as commands, and then the table of what they measured."""
    lines = "".join(f"optgen bench {arguments}\n" for arguments in commands)
    make_table = _first_step_table if any(row.cold_ms for row in rows) else _step_table
    return f"```sh\n{lines}```\n\n{make_table(rows) if rows else 'The last run did not take these figures.'}"


def _step_table(rows: Sequence[Row]) -> str:
    columns = _columns(row.ms for row in rows)
    lines = [
        [
            *_names(row),
            *_times(row.ms, columns, ""),
            "" if row.speedup is None else f"{row.speedup:.2f}x",
            "" if row.share_of_copy_speed is None else f"{row.share_of_copy_speed:.0%}",
        ]
        for row in rows
    ]
    return table(["Rule", "Workload", *map(_header, columns), "Speedup", "Of copy speed"], lines)


def _first_step_table(rows: Sequence[Row]) -> str:
    columns = _columns(row.cold_ms for row in rows)
    lines = [
        [
            *_names(row),
            *_times({column: ms / 1000 for column, ms in row.cold_ms.items()}, columns, " s"),
            "" if row.bytes_beyond_state is None else f"{row.bytes_beyond_state / 1e6:.1f} MB",
        ]
        for row in rows
    ]
    return table(["Rule", "Workload", *map(_header, columns), "optgen's memory beyond the state"], lines)


def _columns(times: Iterable[Mapping[str, float]]) -> list[str]:
    """optgen's come first."""
    return list(dict.fromkeys([*INTERFACES, *(column for each in times for column in each)]))


def _header(column: str) -> str:
    return f"`{column}`" if column in INTERFACES else column


def _names(row: Row) -> list[str]:
    return [row.rule, row.workload.replace("*", r"\*")]


def _times(times: Mapping[str, float], columns: Sequence[str], unit: str) -> list[str]:
    """The least time is in bold, if it beat a peer or is a peer's."""
    cells = {column: three_digits(time) + unit for column, time in times.items()}
    if set(times) - set(INTERFACES):
        fastest = min(times, key=times.__getitem__)
        cells[fastest] = f"**{cells[fastest]}**"
    return [cells.get(column, "") for column in columns]


def losses_table(rows: Sequence[Row]) -> str:
    losses = sorted((row for row in compared(rows) if row.verdict == "slower"), key=lambda row: row.speedup or 0)
    lines = [[*_names(row), str(row.peer), f"{row.speedup:.2f}x"] for row in losses]
    return table(["Rule", "Workload", "Faster peer", "Speedup"], lines) if lines else "No case of this run was slower."


def summary(device: str, rows: Sequence[Row]) -> str:
    """Gives the geometric mean, the count of each verdict, both extremes, and the time to the first step."""
    ranked = sorted(compared(rows), key=lambda row: row.speedup or 0)
    mean = statistics.geometric_mean(row.speedup for row in ranked if row.speedup)
    counts = collections.Counter(row.verdict for row in ranked)
    level = f"within {LEVEL:.0%} in {counts['level']}, " if counts["level"] else ""
    worst, best = (f"{row.speedup:.2f}x {row.peer}'s ({row.label})" for row in (ranked[0], ranked[-1]))
    text = (
        f"On {device}, a step is **{mean:.1f}x** as fast as that of the fastest library timed beside it, as the "
        f"geometric mean of {len(ranked)} cases. It is faster in {counts['faster']} of them, {level}"
        f"and slower in {counts['slower']}. Its speed ranges from {worst} to {best}."
    )
    if first := first_step_row(rows):
        ours = [f"{ms / 1000:.1f} s with `{name}`" for name, ms in first.cold_ms.items() if name in INTERFACES]
        peers = [f"{ms / 1000:.1f} s with {name}" for name, ms in first.cold_ms.items() if name not in INTERFACES]
        text += f" With empty caches, the first step of {first.label} takes {_listed(ours)}"
        text += f", against {_listed(peers)}." if peers else "."
    return paragraph(text)


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def first_step_row(rows: Iterable[Row]) -> Row | None:
    """The row whose first step stands for the suite's."""
    return next((row for row in rows if row.interface in row.cold_ms), None)
