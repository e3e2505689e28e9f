"""Holds Ctrl-C back while a step runs, since a step is many calls and one that stops between two is half applied."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, which takes longer than a small step
import signal
import threading
from types import FrameType
from typing import Any

# A job scheduler ends a run with SIGTERM, and a handler for it usually saves a checkpoint.
_SIGNALS = (int(signal.SIGINT), int(signal.SIGTERM))


class Uninterrupted:
    """Within this, Python's handlers for those signals wait for the end. A signal that comes twice gets through."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: dict[int, FrameType | None] = {}
        if threading.current_thread() is threading.main_thread():  # the only one that runs handlers
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self._hold)

    def __exit__(self, *error: object) -> None:
        for number, handler in reversed(self._handlers.items()):
            _signal.signal(number, handler)
        for number, frame in self._waiting.items():
            self._handlers[number](number, frame)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if number in self._waiting:
            del self._waiting[number]
            self._handlers[number](number, frame)
        else:
            self._waiting[number] = frame
