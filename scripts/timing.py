"""Times several functions in turns, so that a change in the machine's speed reaches them all alike."""

import time
from collections.abc import Callable, Sequence

import numpy as np


def seconds_in_turns(functions: Sequence[Callable[[], object]], rounds: int) -> np.ndarray:
    """Returns the time of each call, with a row for each round and a column for each function."""
    seconds = np.zeros((rounds, len(functions)))
    for row in seconds:
        for index, function in enumerate(functions):
            start = time.perf_counter()
            function()
            row[index] = time.perf_counter() - start
    return seconds
