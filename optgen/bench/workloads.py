"""The tensors that a step is timed on: those of real models, awkward ones, and embedding tables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import numpy.typing as npt

from optgen.errors import SettingError
from optgen.language.diagnostics import suggest

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    shapes: Sequence[Shape]
    channels_last: bool = False
    gradients: Literal["steady", "moving", "missing"] = "steady"  # moving: at other addresses than the step before
    ids: int = 0  # in each table's sparse gradient; 0 for dense gradients
    zipf: float | None = None  # the exponent of the ids' distribution; None is uniform
    bags: int = 0  # that the ids are pooled in, so that torch's optimizers are timed with the backward pass

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    def draw_ids(self) -> list[npt.NDArray[np.int64]]:
        """Draws the row ids of each table's gradient, which are the same on every call."""
        random = np.random.default_rng(0)
        if self.zipf is None:
            return [random.integers(shape[0], size=self.ids) for shape in self.shapes]
        return [random.zipf(self.zipf, self.ids) % shape[0] for shape in self.shapes]


def _gpt2_layers() -> list[Shape]:
    width = 768
    norms: list[Shape] = [(width,)] * 2

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs * width, outputs * width), (outputs * width,)]

    return [*norms, *linear(1, 3), *linear(1, 1), *norms, *linear(1, 4), *linear(4, 1)] * 12


def _llama_matrices(width: int, key_width: int, hidden: int) -> list[Shape]:
    attention = [(outputs, width) for outputs in (width, key_width, key_width, width)]
    return [*attention, (hidden, width), (hidden, width), (width, hidden)]


def _resnet50() -> list[Shape]:
    kernels: list[Shape] = [(64, 3, 7, 7)]
    for stage, depth in enumerate((3, 4, 6, 3)):
        narrow, wide = 64 << stage, 256 << stage
        for block in range(depth):
            channels = kernels[-1][0]
            kernels += [(narrow, channels, 1, 1), (narrow, narrow, 3, 3), (wide, narrow, 1, 1)]
            if block == 0:
                kernels.append((wide, channels, 1, 1))  # the shortcut
    with_norms = [shape for kernel in kernels for shape in (kernel, kernel[:1], kernel[:1])]
    return [*with_norms, (1000, 2048), (1000,)]


def _lora(matrices: Sequence[Shape], rank: int) -> list[Shape]:
    return [factor for outputs, inputs in matrices for factor in ((rank, inputs), (outputs, rank))]


_GPT2 = Workload([(50257, 768), (1024, 768), *_gpt2_layers(), (768,), (768,)])
_LLAMA_LAYER = _llama_matrices(2048, 512, 8192)
_RESNET50 = Workload(_resnet50())
_ODD: list[Shape] = [(1021, 1031), (1031,), (3, 333_337), (250_007, 5), (37, 41, 3, 3), (127, 4099), (1,), (7,)]

GROUPS: dict[str, dict[str, Workload]] = {
    "models": {
        "gpt2": _GPT2,
        "llama_1b": Workload([(128256, 2048), *[*_LLAMA_LAYER, (2048,), (2048,)] * 16, (2048,)]),
        "resnet50": _RESNET50,
        "lora_8b": Workload(_lora(_llama_matrices(4096, 1024, 14336), 16) * 32),
        "tiny": Workload([(64, 64), (64,)] * 500),
    },
    "hidden": {
        "small_hidden": Workload([*[(512, 512)] * 4, *[(2048, 512), (512, 2048)] * 2]),
        "odd_hidden": Workload([(300, 300), (1100, 300), (300, 1100), (97, 650), *[(48, 72)] * 12]),
        "gpt2_hidden": Workload([shape for shape in _gpt2_layers() if len(shape) == 2]),
        "llama_1b_hidden": Workload(_LLAMA_LAYER * 16),
    },
    "untuned": {
        "odd": Workload(_ODD * 16),
        "huge": Workload([(16_384, 16_384)]),
        "swarm": Workload([(8, 8), (24,), (3, 5), (1,)] * 5000),
        "channels_last": replace(_RESNET50, channels_last=True),
        "moving": replace(_RESNET50, gradients="moving"),
        "missing": replace(_RESNET50, gradients="missing"),
    },
    "sparse": {
        "sparse_small": Workload([(4_000_000, 128)], ids=2**16),
        "sparse_zipf": Workload([(4_000_000, 128)], ids=2**20, zipf=1.05),
        "sparse_narrow": Workload([(4_000_000, 32)], ids=2**20),
        "sparse_small_x10": Workload([(40_000_000, 128)], ids=2**16),
        "sparse_narrow_x10": Workload([(40_000_000, 32)], ids=2**20),
        "sparse_26_tables": Workload([(round(10 * 1.6**index), 64) for index in range(26)], ids=2**14, zipf=1.05),
    },
    "pooled": {
        "pooled_zipf": Workload([(200_000, 64)] * 8, ids=20 * 2048, zipf=1.05, bags=2048),
        "pooled_uniform": Workload([(200_000, 64)] * 8, ids=20 * 2048, bags=2048),
        "pooled_single": Workload([(100_000, 32)] * 26, ids=2048, zipf=1.05, bags=2048),
        "pooled_long": Workload([(200_000, 128)] * 4, ids=100 * 1024, zipf=1.05, bags=1024),
    },
}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}


def select_workloads(names: Sequence[str]) -> dict[str, Workload]:
    """Finds workloads by their own names, a group's, "all", or a model's shapes such as `512x512*4+512`."""
    selected: dict[str, Workload] = {}
    for name in names:
        if name[:1].isdigit():
            selected[name] = Workload(_parse_shapes(name))
        elif name in WORKLOADS:
            selected[name] = WORKLOADS[name]
        elif name in GROUPS or name == "all":
            selected |= GROUPS.get(name, WORKLOADS)
        else:
            known = [*WORKLOADS, *GROUPS, "all"]
            raise SettingError(f"there is no workload `{name}`: {suggest(name, known) or ', '.join(known)}")
    return selected


def _parse_shapes(text: str) -> list[Shape]:
    shapes: list[Shape] = []
    for term in text.split("+"):
        lengths, _, count = term.partition("*")
        numbers = [*lengths.split("x"), count or "1"]
        if not all(number.isdecimal() and int(number) > 0 for number in numbers):
            raise SettingError(f"`{term}` is not a shape and a count, such as 512x512*4")
        shapes += [tuple(map(int, numbers[:-1]))] * int(numbers[-1])
    return shapes
