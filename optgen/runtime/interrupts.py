"""Guards against half-applied steps: Ctrl-C waits for a step's end, and an error in the middle is remembered."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, which takes longer than a small step
import signal
import threading
import warnings
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar

from optgen.errors import ArrayError, BackendError, UsageError

# A job scheduler ends a run with SIGTERM, and a handler for it usually saves a checkpoint.
_SIGNALS = (int(signal.SIGINT), int(signal.SIGTERM))
_HALF_APPLIED = "a step stopped part of the way through ({}), and may have changed only some of the weights and state"
_CURE = "load a checkpoint, or go on as they are with opt.load_state_dict(opt.state_dict())"
_Result = TypeVar("_Result")


class Uninterrupted:
    """Within this, Python's handlers for those signals wait for the end. A signal that comes twice gets through."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: dict[int, FrameType | None] = {}
        if threading.current_thread() is threading.main_thread():  # Only the main thread runs handlers.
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


class Integrity:
    """Remembers whether a step has failed part of the way through. Loading a checkpoint starts a new record."""

    def __init__(self, failure: str | None = None) -> None:
        self.failure = failure  # the name of the error that stopped a step

    def apply(self, parts: Iterable[Callable[[], _Result]]) -> list[_Result]:
        """Runs a step, which has a part for each device."""
        results = []
        try:
            for part in parts:
                results.append(part())
        except BaseException as error:
            if results or not isinstance(error, ArrayError | UsageError):  # A part raises these before it writes.
                self.failure = type(error).__name__
                error.add_note(f"optgen: {_HALF_APPLIED.format(self.failure)}: {_CURE}")
            raise
        return results

    def check(self) -> None:
        if self.failure is not None:
            raise BackendError(f"{_HALF_APPLIED.format(self.failure)}: {_CURE}")

    def warn(self) -> None:
        """Warns of a failed step when saving, which goes ahead: torch.distributed.checkpoint saves in order to load."""
        if self.failure is not None:
            warnings.warn(_HALF_APPLIED.format(self.failure), RuntimeWarning, stacklevel=3)
