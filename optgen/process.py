"""Answers questions about the running process: whether it is a forked child, and who has made a call."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

_IMPORTER = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _IMPORTER


def callers() -> Iterator[FrameType]:
    """Yields the frames of the stack, from the innermost outwards."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def is_called_through(wrapper: Callable[..., object]) -> bool:
    """Says whether a function of the wrapper's module is on the stack."""
    return any(frame.f_globals.get("__name__") == wrapper.__module__ for frame in callers())
