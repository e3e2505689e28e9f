"""What a run measured, the ratios that follow from it, and their summary."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Timing:
    name: str
    role: str
    is_replay: bool = False
    ms: float | None = None  # the median time of a step
    first_step_ms: float | None = None  # from construction, with whatever is cached
    cold_first_step_ms: float | None = None  # the same, in a new process with empty caches
    skipped: str | None = None  # why there is no time
    times_floor: float | None = None
    best_peer: str | None = None  # for optgen: replay against replay, and the rest against the rest
    speedup: float | None = None  # over that peer


@dataclass
class Measurement:
    spec: str
    workload: str
    dtype: str
    settings: Mapping[str, Any]
    skipped: str | None = None
    tensors: int = 0
    elements: int = 0
    param_bytes: int = 0
    state_bytes: int = 0
    moved_bytes: float = 0
    has_products: bool = False
    copy_bytes_per_second: float | None = None
    floor_ms: float | None = None
    timings: list[Timing] = field(default_factory=list)
    bytes_beyond_state: int | None = None

    @property
    def label(self) -> str:
        return f"{self.spec}, {self.workload}, {self.dtype}"

    def compare(self, copy_bytes_per_second: float) -> None:
        """Fills in the floor, and each timing's ratios."""
        self.copy_bytes_per_second = copy_bytes_per_second
        self.floor_ms = 1e3 * self.moved_bytes / copy_bytes_per_second
        for timing in self.timings:
            if timing.ms is None:
                continue
            timing.times_floor = timing.ms / self.floor_ms if self.floor_ms else None
            peers = [
                (t.ms, t.name) for t in self.timings if t.ms and t.role == "peer" and t.is_replay == timing.is_replay
            ]
            if timing.role == "optgen" and peers:
                best, timing.best_peer = min(peers)
                timing.speedup = best / timing.ms


@dataclass(frozen=True, order=True)
class Ratio:
    value: float
    case: str


@dataclass(frozen=True)
class Summary:
    """How one of optgen's interfaces did on one backend, over all cases."""

    name: str
    cases: int
    mean_speedup: float | None  # geometric, over the cases that have a peer
    worst_speedups: list[Ratio]
    mean_times_floor: float | None  # geometric, over the cases without matrix products
    worst_times_floor: list[Ratio]


def summarize(results: Sequence[Measurement], worst: int = 5) -> Iterator[Summary]:
    timed = [(result, t) for result in results for t in result.timings if t.role == "optgen" and t.ms is not None]
    for name in dict.fromkeys(timing.name for _, timing in timed):
        own = [(result, timing) for result, timing in timed if timing.name == name]
        speedups = sorted(Ratio(t.speedup, f"{result.label}, against {t.best_peer}") for result, t in own if t.speedup)
        floors = sorted(Ratio(t.times_floor, r.label) for r, t in own if t.times_floor and not r.has_products)[::-1]
        yield Summary(name, len(own), _mean(speedups), speedups[:worst], _mean(floors), floors[:worst])


def _mean(ratios: Sequence[Ratio]) -> float | None:
    return statistics.geometric_mean(ratio.value for ratio in ratios) if ratios else None
