"""Finds and makes the optimizer that a spec is compared with, and reads its weights and state."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import numbers
import os
import pkgutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from optgen.errors import UsageError
from optgen.runtime.libraries import to_numpy

Arrays = dict[str, Any]  # NumPy arrays, by tensor
States = dict[str, Arrays]  # by tensor, and then by name. A state of the whole model is in every tensor's.


class Run(Protocol):
    def step(self, grads: Arrays, loss: float | None) -> tuple[Arrays, States]:
        """Takes one step, and returns the weights and the state afterwards."""


@contextlib.contextmanager
def imported(path: str) -> Iterator[Any]:
    """Yields what `module:Name` or `file.py:Name` names, with the current folder or the file's first on `sys.path`."""
    source, _, name = path.rpartition(":")
    is_file = source.endswith(".py")
    folder = os.path.abspath(Path(source).parent if is_file else os.curdir)
    sys.path.insert(0, folder)
    try:
        importlib.invalidate_caches()
        try:
            found = getattr(_module_of_file(source), name) if is_file else pkgutil.resolve_name(path)
        except Exception as error:
            raise UsageError(f"cannot load `{path}`, which should be module:Name: {described(error)}") from error
        yield found
    finally:
        sys.path.remove(folder)


def _module_of_file(path: str) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"_optgen_peer_{Path(path).stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _parameters(function: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    """Yields a function's parameters. For a class it adds its bases' optional ones, if `**kwargs` can carry them."""
    for depth, each in enumerate(getattr(function, "__mro__", [function, object])[:-1]):
        parameters = inspect.signature(each).parameters.values()
        yield from (parameter for parameter in parameters if not depth or parameter.default is not parameter.empty)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return


class Peer:
    """A torch class, an optax factory or transformation, or a function that makes a torch optimizer of parameters."""

    def __init__(self, target: Any, setting_names: Collection[str]) -> None:
        """Takes a function for an optax factory if its first parameter has a default or is one of `setting_names`."""
        is_made = hasattr(target, "init") and hasattr(target, "update") and not isinstance(target, type)
        if not is_made and not callable(target):
            raise UsageError(
                f"cannot compare with a {type(target).__name__}: give a torch optimizer's class, a function that "
                "makes one from the parameters, or an optax factory or transformation"
            )
        self._make: Callable[..., Any] = (lambda: target) if is_made else target
        name: str = getattr(getattr(target, "func", target), "__name__", "")
        self.name = name if name.isidentifier() else "the peer"
        parameters = list(_parameters(self._make))
        is_class = isinstance(target, type)
        takes_params = any(is_class or (x.default is x.empty and x.name not in setting_names) for x in parameters[:1])
        self._subject = parameters.pop(0).name if takes_params else None
        named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        self.defaults = {each.name: each.default for each in reversed(list(named))}
        """Of its arguments, with `inspect.Parameter.empty` for one that is required."""

    @contextlib.contextmanager
    def started(self, params: Arrays, arguments: Mapping[str, Any]) -> Iterator[Run]:
        """Makes the optimizer, with float64 as the framework's default so that its own scalars are not rounded."""
        for name, default in self.defaults.items():
            if default is inspect.Parameter.empty and name not in arguments:
                raise UsageError(
                    f"{self.name} needs `{name}`: give it with --arg or `arguments`, or map a setting to it"
                )
        if self._subject is None:
            import jax

            with jax.enable_x64(True):
                yield _OptaxRun(self._make(**arguments), params)
            return
        import torch

        previous = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            yield _TorchRun(lambda subject: self._make(subject, **arguments), self._subject, params)
        finally:
            torch.set_default_dtype(previous)


class _TorchRun:
    def __init__(self, make: Callable[[Any], Any], subject: str, params: Arrays) -> None:
        """Makes the optimizer. `subject`, the name of its first argument, says what form the parameters take."""
        import torch

        self._params = {name: torch.nn.Parameter(torch.tensor(array)) for name, array in params.items()}
        forms: dict[str, Callable[[], Any]] = {
            "model": lambda: torch.nn.ParameterDict({k.replace(".", "_"): x for k, x in self._params.items()}),
            "named_parameters": lambda: list(self._params.items()),
            "named_params": lambda: list(self._params.items()),
        }
        self._optimizer = make(forms[subject]() if subject in forms else list(self._params.values()))
        if hasattr(self._optimizer, "train"):  # A schedule-free optimizer starts in evaluation mode.
            self._optimizer.train()

    def step(self, grads: Arrays, loss: float | None) -> tuple[Arrays, States]:
        import torch

        def closure() -> Any:
            for name, param in self._params.items():
                param.grad = torch.tensor(grads[name])
            return None if loss is None else torch.tensor(loss)

        closure()
        self._optimizer.step(*[closure] * (loss is not None))
        groups = {param: group for group in self._optimizer.param_groups for param in group["params"]}
        states = {}
        for name, param in self._params.items():
            entries = {**groups.get(param, {}), **self._optimizer.state.get(param, {})}
            states[name] = {k: _copy(x) for k, x in entries.items() if isinstance(x, torch.Tensor | numbers.Real)}
        return {name: _copy(param) for name, param in self._params.items()}, states


class _OptaxRun:
    def __init__(self, transformation: Any, params: Arrays) -> None:
        import jax
        import optax

        self._params = jax.tree.map(jax.numpy.array, params)
        self._state = transformation.init(self._params)
        self._update = jax.jit(optax.with_extra_args_support(transformation).update)

    def step(self, grads: Arrays, loss: float | None) -> tuple[Arrays, States]:
        import jax
        import optax

        extra = {} if loss is None else {"value": loss}
        updates, self._state = self._update(grads, self._state, self._params, **extra)
        self._params = optax.apply_updates(self._params, updates)
        states: States = {name: {} for name in grads}
        for path, leaf in jax.tree.leaves_with_path(self._state):
            keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
            fields = [key for key in keys if key not in states and not key.isdigit()]
            if jax.numpy.issubdtype(jax.numpy.result_type(leaf), jax.numpy.number):
                for tensor in states.keys() & keys or states:
                    name = fields[-1] if fields and fields[-1] not in states[tensor] else ".".join(keys)
                    states[tensor][name.removesuffix(f".{tensor}")] = _copy(leaf)
        return {name: _copy(self._params[name]) for name in grads}, states


def _copy(value: Any) -> Any:
    return np.array(to_numpy(value.detach() if hasattr(value, "detach") else value))
