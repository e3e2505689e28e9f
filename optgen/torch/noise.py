"""Gives optimizers that step within one backward pass, such as one for each parameter, independent noise.

Each of them numbers its tensors from 0, so with one seed they would all draw the same numbers. Their order in the pass
tells them apart, and is the same on every replica and in a resumed run.
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from typing import Any

import torch

from optgen.language import syntax
from optgen.language.spec import Spec

_lock = threading.Lock()  # autograd has a thread for each device
_turns: Counter[int] = Counter()  # by seed, in the pass that is running
_stepped: set[int] = set()  # the ids of the optimizers that had those turns


@functools.lru_cache(maxsize=128)
def draws_noise(spec: Spec) -> bool:
    """Whether the rule calls for random numbers.

    Stochastic rounding does not count: shared noise leaves it unbiased.
    """
    nodes = syntax.walk((spec.body, *spec.callees.values()))
    return any(isinstance(node, syntax.Call) and node.function.text in ("normal", "uniform") for node in nodes)


def with_own_seeds(optimizer: torch.optim.Optimizer, settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the settings with a seed for this optimizer's turn in the backward pass, or outside one as they are."""
    if torch._C._current_graph_task_id() == -1:
        return settings
    seeds = {int(group["seed"]) for group in settings}
    with _lock:
        if id(optimizer) in _stepped:  # The last pass raised before its end.
            _end_pass()
        if not _stepped:
            # The pass's id would not do: reentrant checkpointing runs further passes inside it.
            torch.autograd.Variable._execution_engine.queue_callback(_end_pass)
        _stepped.add(id(optimizer))
        turns = {seed: _turns[seed] for seed in seeds}
        _turns.update(seeds)
    # Seeds that users pick are small, so one with a high half collides with none of them.
    own = {seed: (seed + (turn << 32)) % 2**64 for seed, turn in turns.items()}
    return [group | {"seed": own[int(group["seed"])]} for group in settings]


def _end_pass() -> None:
    _turns.clear()
    _stepped.clear()
