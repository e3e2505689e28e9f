"""Finds the wrapper that a call comes through, in the few cases where neither JAX nor optax passes that on."""

import inspect
import traceback
from collections.abc import Callable
from typing import Any


def is_called_through(wrapper: Callable[..., Any]) -> bool:
    """Whether a function of the wrapper's module is on the stack."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == wrapper.__module__ for frame, _ in frames)
