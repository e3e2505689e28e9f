"""Turns a hyper as given into its value for one step."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from optgen.errors import SettingError, UsageError
from optgen.language.settings import check_value
from optgen.language.spec import Setting
from optgen.runtime.libraries import library_of, to_numpy
from optgen.runtime.libraries.base import refuse_freed
from optgen.runtime.parameters import Parameters

_FROZEN = "would freeze in a CUDA graph: use a scalar on the parameters' device, and fill it each step"


class Sampler:
    """Calls schedules with `calls`, and reads the arrays that the backend cannot."""

    def __init__(self, parameters: Parameters, calls: int, is_captured: bool = False) -> None:
        self._parameters, self._calls, self._is_captured = parameters, calls, is_captured
        self._samples: dict[int, Any] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}  # The originals are kept too, so that their ids stay theirs.

    def __call__(self, setting: Setting, value: Any) -> Any:
        if value is None or type(value) is float:
            return value
        if isinstance(value, tuple):
            return tuple(self(setting, item) for item in value)
        if callable(value):
            if self._is_captured:
                raise UsageError(f"for `{setting.name}`, a schedule {_FROZEN}")
            if id(value) not in self._samples:  # It is called once a step, so groups that share it agree.
                self._samples[id(value)] = value(self._calls)
            value = self._samples[id(value)]
            if value is None or callable(value):
                raise SettingError(f"the schedule for `{setting.name}` returned {value!r} at step {self._calls}")
        elif (scalar := self._on_device(setting, value)) is not None:
            return scalar
        elif self._is_captured:
            raise UsageError(f"`{setting.name}` is an array that the host reads, so it {_FROZEN}")
        elif (array := to_numpy(value)).dtype.kind in "biuf" or array.dtype.name == "bfloat16":
            value = array.astype(float).item()
        else:
            raise UsageError(f"`{setting.name}` must be a real number, not an array of {array.dtype}")
        item = setting if isinstance(value, tuple | list) else replace(setting, default=None)
        return self(setting, check_value(item, value))

    def _on_device(self, setting: Setting, value: Any) -> Any:
        """Returns the scalar as the backend can read it without a sync, or None if it cannot."""
        parameters, library = self._parameters, library_of(value)
        if library is None or not library.is_addressable(value):
            return None
        refuse_freed(library, [value], lambda _: f"`{setting.name}`")
        if library is not parameters.library:
            return None
        if id(value) not in self._copies:
            self._copies[id(value)] = value, library.brought_to(parameters.tensors[0].param, value)
        _, scalar = self._copies[id(value)]
        return scalar if parameters.backend.keeps_on_device(scalar) else None
