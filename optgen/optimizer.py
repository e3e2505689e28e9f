"""The optimizer class that `optgen.load` and a generated package give."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from optgen import checkpoint, checkpoint_file
from optgen.errors import ArrayError, SettingError, UsageError
from optgen.language.diagnostics import suggest
from optgen.language.resolve import load_spec
from optgen.language.settings import all_settings, refuse_unknown
from optgen.language.spec import Spec
from optgen.lowering.defaults import resolve_live_settings
from optgen.plan.settings import RuntimeSettings
from optgen.rows import Sparse
from optgen.runtime import unstarted
from optgen.runtime.engine import Engine
from optgen.runtime.interrupts import Integrity, Uninterrupted
from optgen.runtime.libraries import library_of
from optgen.runtime.libraries.base import Array
from optgen.runtime.patterns import warn_of_unmatched_patterns
from optgen.runtime.runner import TensorReport
from optgen.runtime.tensor import State, Tensor

Tree = Mapping[Any, Any] | Iterable[Any]


class Optimizer:
    """Updates a dict or list of NumPy, CuPy, PyCUDA, torch or JAX arrays by the rule in `spec`."""

    spec: ClassVar[Spec]
    presets: ClassVar[Mapping[str, Any]] = {}  # settings that take the place of the spec's defaults

    def __init__(self, params: Tree, /, groups: Iterable[Mapping[str, Any]] | None = None, **settings: Any) -> None:
        """Allocates the state. Each of `groups` has "params", a list of keys or positions, and its own settings."""
        if library_of(params) is not None or isinstance(params, str) or not isinstance(params, Iterable):
            raise UsageError(f"params must be a dict or a list of arrays, not a {type(params).__name__}")
        self._is_named = isinstance(params, Mapping)
        arrays = dict(params) if isinstance(params, Mapping) else dict(enumerate(params))
        self._keys = list(arrays)
        self._positions = {key: position for position, key in enumerate(arrays)}
        self._hypers = all_settings(self.spec, "hyper")
        self._inputs = all_settings(self.spec, "input")
        self._reports: Mapping[str, Array] = {}
        self._integrity = Integrity()
        self.calls = 0
        """How many times `step` has run: what schedules are called with."""

        groups = list(groups or ())
        shared = {**self.presets, **settings}
        owners = self._assign_groups(groups)
        own = [{name: value for name, value in group.items() if name != "params"} for group in groups]
        if len(owners) < len(arrays) or not groups:
            own.append({})
        resolved = [resolve_live_settings(self.spec, shared | group) for group in own]
        backend = resolved[0].get("backend")
        if any(group.pop("backend", None) != backend for group in resolved):
            raise SettingError("`backend` is one for the whole optimizer, and cannot differ between groups")
        self.groups = [RuntimeSettings()._asdict() | group for group in resolved]
        """The settings of each group, and last those of the remaining tensors. Hypers may be changed in place."""
        self._setting_names = set(self.groups[0])

        tensors = [
            Tensor(array, position, str(key) if self._is_named else None, owners.get(key, len(groups)))
            for position, (key, array) in enumerate(arrays.items())
        ]
        self._engine = Engine(self.spec, tensors, backend)
        self._states = self._unflatten([tensor.state for tensor in tensors])
        self._entries = [tensor.state for tensor in tensors]
        self._engine.allocate(self.groups)
        warn_of_unmatched_patterns(self.spec, self.groups, [tensor.name for tensor in tensors])

    def step(self, grads: Tree, /, *, stream: Any = None, **overrides: Any) -> Any:
        """Applies one update, and returns whether it did: a bool, or an array of one if the device decided.

        `grads` has the structure of the params; None skips a tensor. `overrides` are inputs, and hypers for this step.
        """
        self._integrity.check()
        handle = None if stream is None else _stream_handle(stream)
        apply = self._engine.prepare(*self._step_arguments(grads, overrides), self.calls, handle)
        with Uninterrupted():
            ((updated, self._reports),) = self._integrity.apply([apply])
            self.calls += 1
        return updated

    @property
    def params(self) -> Any:
        """The parameters, in the dict or list that they were given as."""
        return self._unflatten([tensor.param for tensor in self._engine.tensors])

    @property
    def state(self) -> Any:
        """Each tensor's state by name, in the structure of the params. Edits take effect at the next step."""
        return self._states

    @property
    def model_state(self) -> State:
        """The states that are one value for the whole model, by name."""
        return self._engine.model.state

    @property
    def reports(self) -> Mapping[str, Any]:
        """What the last step reported, as arrays of one number on the params' device.

        A report of the tensor level has the structure of the params, with None for those that had no gradient.
        """
        positions = range(len(self._keys))
        return {
            name: self._unflatten(list(map(report.at, positions))) if isinstance(report, TensorReport) else report
            for name, report in self._reports.items()
        }

    @property
    def grad_norm(self) -> Array | None:
        """The last step's gradient norm before clipping, if `max_grad_norm` was set."""
        return self._reports.get("grad_norm")

    def eval(self) -> None:
        """Swaps in the weights to evaluate with: the rule's own, or the average that `ema_decay` keeps."""
        self._follow_edits()
        self._engine.eval(self.groups, self.calls)

    def train(self) -> None:
        """Restores the training weights exactly."""
        self._follow_edits()
        self._engine.train()

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of all state, and the settings that are plain values. The params are not in it."""
        return self._snapshot(self._engine.library.copy)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Resumes from a snapshot taken on any backend. One that does not fit changes nothing."""
        self._follow_edits()
        groups, self.calls = checkpoint.resume(self._engine, self.groups, saved)
        self._integrity = Integrity()
        for group, resumed in zip(self.groups, groups, strict=True):
            group.update(resumed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state dict to a safetensors file."""
        checkpoint_file.write(path, self._snapshot(lambda array: array))

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Resumes from a file that `save` wrote."""
        self.load_state_dict(checkpoint_file.read(path))

    def __reduce__(self) -> Any:
        raise UsageError("an optimizer holds compiled kernels and raw addresses: copy or pickle its state_dict()")

    def _snapshot(self, copy: Callable[[Array], Array]) -> dict[str, Any]:
        self._integrity.warn()
        self._follow_edits()
        self._engine.allocate(self.groups, calls=self.calls)  # in case the state or the groups were edited
        self._engine.settle(self.groups, self.calls)
        return checkpoint.snapshot(self._engine, self.groups, self.calls, copy)

    def _step_arguments(
        self, grads: Tree, overrides: Mapping[str, Any]
    ) -> tuple[list[Any], list[dict[str, Any]], dict[str, Any]]:
        """Returns the gradients, the groups and the inputs, as the engine takes them."""
        self._follow_edits()
        groups, inputs = self.groups, {}
        if overrides:
            hypers = {name: value for name, value in overrides.items() if name in self._hypers}
            inputs = {name: self._input(name, value) for name, value in overrides.items() if name not in hypers}
            groups = [group | hypers for group in groups]
        return self._flatten(grads, "gradients"), groups, inputs

    def _follow_edits(self) -> None:
        """Takes up the user's edits: a deleted setting gets its default, and a tensor's replaced state is adopted."""
        for group in self.groups:
            if not group.keys() >= self._setting_names:
                kept = {name: value for name, value in group.items() if name in self._setting_names}
                group.update(RuntimeSettings()._asdict() | resolve_live_settings(self.spec, kept) | group)
                group.pop("backend", None)
        entries = self._states.values() if self._is_named else self._states
        if len(entries) == len(self._entries) and all(map(operator.is_, entries, self._entries)):
            return
        given = dict.fromkeys(self._keys) | self._states if self._is_named else self._states
        entries = self._flatten(given, "state")
        for tensor, entry in zip(self._engine.tensors, entries, strict=True):
            if not isinstance(entry, dict | None):
                raise UsageError(f"the state of {tensor.label} must be a dict, not a {type(entry).__name__}")
        for key, tensor, entry in zip(self._keys, self._engine.tensors, entries, strict=True):
            if entry is not tensor.state:
                tensor.state = self._states[key] = {} if entry is None else entry
                tensor.unstarted.clear()
                unstarted.loaded(tensor, dict(tensor.state))
                self._engine.forget()
        self._entries = list(self._states.values() if self._is_named else self._states)

    def _assign_groups(self, groups: Sequence[Mapping[str, Any]]) -> dict[Any, int]:
        owners: dict[Any, int] = {}
        for index, group in enumerate(groups):
            if not isinstance(group, Mapping) or not isinstance(group.get("params"), list | tuple | set | range):
                raise UsageError(f'group {index} must be a dict whose "params" is a list of names or positions')
            for key in group["params"]:
                if library_of(key) is not None or key not in self._keys:
                    shown = "an array" if library_of(key) is not None else repr(key)
                    hint = suggest(shown.strip("'"), map(str, self._keys)) or "list names or positions"
                    raise SettingError(f"group {index} lists {shown}, which is not a key of the params: {hint}")
                if owners.setdefault(key, index) != index:
                    raise SettingError(f"{key!r} is in both group {owners[key]} and group {index}")
        return owners

    def _input(self, name: str, value: Any) -> Any:
        if name not in self._inputs:
            if name in self.groups[0] or name == "backend":
                raise UsageError(f"`{name}` is fixed when the optimizer is made, and cannot be given to step()")
            refuse_unknown([name], [*self._hypers, *self._inputs], "step()")
        return value if value is None or self._inputs[name].level == "model" else self._flatten(value, f"`{name}`")

    def _flatten(self, tree: Tree, what: str) -> list[Any]:
        is_mapping = isinstance(tree, Mapping)
        is_array = not isinstance(tree, dict | list) and (isinstance(tree, Sparse) or library_of(tree) is not None)
        if is_mapping != self._is_named or is_array or not isinstance(tree, Iterable):
            wanted = "dict" if self._is_named else "list"
            raise UsageError(f"the {what} must be a {wanted}, as the params are, not a {type(tree).__name__}")
        if not isinstance(tree, Mapping):
            items = list(tree)
            if len(items) != len(self._keys):
                raise ArrayError(f"there are {len(self._keys)} params, but {len(items)} items in the {what}")
            return items
        if list(tree) == self._keys:
            return list(tree.values())
        for key in tree:
            if key not in self._positions:
                hint = suggest(str(key), map(str, self._keys))
                raise ArrayError(f"{key!r} is in the {what} but not in the params{hint and ': '}{hint}")
        for key in self._keys:
            if key not in tree:
                raise ArrayError(f"{key!r} is missing from the {what}: give None to skip a tensor")
        return [tree[key] for key in self._keys]

    def _unflatten(self, items: list[Any]) -> Any:
        return dict(zip(self._keys, items, strict=True)) if self._is_named else items


def _stream_handle(stream: Any) -> int:
    """Returns the raw handle of a PyCUDA, CuPy or torch stream, or the handle itself if given one."""
    handle = next((getattr(stream, name) for name in ("handle", "ptr", "cuda_stream") if hasattr(stream, name)), stream)
    if not isinstance(handle, int):
        raise UsageError(f"`stream` must be a CUDA stream or its handle, not a {type(stream).__name__}")
    return handle


def optimizer_class(spec: Spec, /, **presets: Any) -> type[Optimizer]:
    return type(spec.name, (Optimizer,), {"spec": spec, "presets": presets, "__doc__": spec.docstring})


def load(spec: str | os.PathLike[str]) -> type[Optimizer]:
    """Returns the optimizer class for a name such as "adamw", a path, a combination of those, or a spec's text."""
    return optimizer_class(load_spec(spec))
