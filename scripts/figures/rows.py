"""Reads the reports of `optgen bench --json` as rows, each with the times of one case."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Report = Mapping[str, Any]
Verdict = Literal["faster", "level", "slower"]

LEVEL = 0.05  # A speedup this close to 1 is neither a win nor a loss.
INTERFACES = ("opt.step", "optgen.torch", "optgen.optax")

# A library's eager modes share a column, which shows the fastest of them.
_COLUMNS = {
    "torch foreach": "torch",
    "timm foreach": "timm",
    "heavyball": "HeavyBall",
    "flashoptim": "FlashOptim",
    "fbgemm": "FBGEMM",
}
_SETTINGS = {
    "max_grad_norm": "clipped",
    "state_dtype": "{value} state",
    "matmul_dtype": "{value} products",
}


class Row(NamedTuple):
    rule: str  # with its dtype and settings
    workload: str
    ms: Mapping[str, float]  # of a step, by column
    cold_ms: Mapping[str, float]  # to the first step, by column
    interface: str  # the column of optgen's that the ratios are for
    peer: str | None  # the fastest
    speedup: float | None
    share_of_copy_speed: float | None
    bytes_beyond_state: int | None

    @property
    def label(self) -> str:
        return f"{self.rule} on {self.workload}"

    @property
    def verdict(self) -> Verdict | None:
        if self.speedup is None:
            return None
        return "level" if abs(self.speedup - 1) <= LEVEL else "faster" if self.speedup > 1 else "slower"


def rows_of(reports: Iterable[Report]) -> list[Row]:
    return [row for report in reports for result in report["results"] for row in _rows(result)]


def compared(rows: Iterable[Row]) -> list[Row]:
    """The rows that count towards the suite: those with a peer, less those that are there for their first step.

    A case in several tables counts once: by its first row, unless a later one does worse against another peer.
    """
    cases: dict[str, Row] = {}
    for row in rows:
        if row.peer is not None and not row.cold_ms:
            earlier = cases.setdefault(row.label, row)
            if row.peer != earlier.peer and (row.speedup or 0) < (earlier.speedup or 0):
                cases[row.label] = row
    return list(cases.values())


def untimed(report: Report) -> Iterator[str]:
    """Says why each case or contender has no time."""
    for result in report["results"]:
        for each in (result, *result["timings"]):
            if each["skipped"]:
                yield f"{each.get('name', result['spec'])} was not timed on {result['workload']}: {each['skipped']}"


def column_of(contender: str) -> str:
    name = re.sub(r" \((cpu|cuda)\)|, replayed", "", contender)
    return _COLUMNS.get(name, name)


def _rows(result: Mapping[str, Any]) -> Iterator[Row]:
    """Gives one row for plain steps, and one for replayed graphs if there are any."""
    details = [result["spec"], *[result["dtype"]] * (result["dtype"] != "float32")]
    for name, value in result["settings"].items():
        details.append(_SETTINGS.get(name, "{name}={value}").format(name=name, value=value))
    for is_replay in (False, True):
        timings = [t for t in result["timings"] if t["ms"] and t["role"] != "reference" and t["is_replay"] == is_replay]
        if not (ours := {column_of(t["name"]): t for t in timings if t["role"] == "optgen"}):
            continue
        interface = _rival_interface(ours)
        timing = ours[interface]
        yield Row(
            rule=", ".join([*details, *["replayed"] * is_replay]),
            workload=result["workload"],
            ms=_least(timings, "ms"),
            cold_ms=_least(timings, "cold_first_step_ms"),
            interface=interface,
            peer=timing["best_peer"] and column_of(timing["best_peer"]),
            speedup=timing["speedup"],
            share_of_copy_speed=None if result["has_products"] else 1 / timing["times_floor"],
            bytes_beyond_state=result["bytes_beyond_state"],
        )


def _rival_interface(ours: Mapping[str, Any]) -> str:
    """The interface that a user of the fastest peer would switch to, where that one was timed."""
    first, timing = next(iter(ours.items()))
    adapter = "optgen.optax" if timing["best_peer"] == "optax" else "optgen.torch"
    return adapter if adapter in ours else first


def _least(timings: Sequence[Mapping[str, Any]], field: str) -> dict[str, float]:
    least: dict[str, float] = {}
    for timing in timings:
        if (value := timing.get(field)) is not None:
            column = column_of(timing["name"])
            least[column] = min(value, least.get(column, value))
    return least
