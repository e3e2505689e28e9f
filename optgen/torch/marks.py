"""Refuses the uses of a parameter that a step in the backward pass would make wrong.

From when its gradient is taken until `step()`, a parameter has a subclass of its own class, which torch asks before
every operation on it.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from optgen.process import callers, is_called_through
from optgen.torch.buckets import IN_BACKWARD
from optgen.torch.distributed import is_dtensor
from optgen.torch.errors import UnsupportedError
from optgen.torch.passes import SCALED, untraced

_CLIPPED = f"torch's clipping finds no gradients, so this step is not clipped. {IN_BACKWARD}"
_GRAD_READ = (
    "`.grad` is None between backward() and step(), since in_backward=True has taken the gradient. So code that would "
    "clip, mask, check or log it there finds nothing: do that in a hook from `param.register_hook`"
)
_READ_AGAIN = (
    "the backward pass reads a parameter of shape {} that in_backward=True has already stepped, so it would compute "
    "wrong gradients. If an activation checkpoint reads `weight.detach()`, detach the weight before the checkpoint. "
    "If reentrant checkpoints share a weight, give `checkpoint` use_reentrant=False. Between two passes, call step()"
)
_GET_GRAD = torch.Tensor.grad.__get__  # type: ignore[union-attr]
_VIEWING_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_DESCRIBING_METHODS = {"size", "dim", "numel", "stride", "element_size", "get_device", "__len__"}


class _Classes(dict[Any, Any]):
    """Maps a parameter's class, marked or not, to the one that it gets. A lookup is much quicker than a call."""

    def __init__(self, is_stepped: bool | None) -> None:
        self._is_stepped = is_stepped

    def __missing__(self, kind: Any) -> Any:
        own = getattr(kind, "_unmarked", kind)
        self[kind] = own if self._is_stepped is None else _marked_class(own, self._is_stepped)
        return self[kind]


UNMARKED = _Classes(None)
TAKEN = _Classes(is_stepped=False)  # It has lost its gradient.
STEPPED = _Classes(is_stepped=True)  # The backward pass may not read it either.


def mark(params: Iterable[torch.Tensor], classes: _Classes) -> None:
    for param in params:
        param.__class__ = classes[type(param)]


@functools.cache
def _marked_class(own: Any, is_stepped: bool) -> Any:
    members = {
        "__slots__": (),
        "__module__": own.__module__,
        "__new__": lambda _, *args, **kwargs: own(*args, **kwargs),  # A copy is not marked.
        "__torch_function__": staticmethod(_checked_call),
        "_unmarked": own,
        "_is_stepped": is_stepped,
    }
    return type(own)(own.__name__, (own,), members)


@untraced
def _checked_call(function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None) -> Any:
    marked = [each for each in tree_leaves((args, kwargs)) if hasattr(type(each), "_unmarked")]
    if function == _GET_GRAD:
        _report_missing_gradient()
    is_computing_gradients = _is_computing_gradients()
    with _unmarked(marked) as classes:
        if is_computing_gradients:
            for param, kind in zip(marked, classes, strict=True):
                # FSDP computes with gathered copies, and looks at its shards only to put their gradients there.
                if kind._is_stepped and not is_dtensor(param) and _reads_values(function, param, args):
                    # An operator such as `@` would swallow a UsageError, which is a TypeError.
                    raise UnsupportedError(_READ_AGAIN.format(tuple(param.shape)))
        return function(*args, **kwargs or {})


def _report_missing_gradient() -> None:
    """Raises if the code that asks for a taken gradient is known to change it, and warns if that code is unknown."""
    if is_called_through(torch.nn.utils.clip_grad_norm_):
        raise UnsupportedError(_CLIPPED)
    if is_called_through(torch.amp.GradScaler):  # `gc.freeze` hides a scaler from the check before the step.
        raise UnsupportedError(SCALED)
    modules = enumerate((frame.f_globals.get("__name__", "") for frame in callers()), start=1)
    level, reader = next(each for each in modules if not each[1].startswith((__name__, "torch._dynamo")))
    if reader.partition(".")[0] not in ("torch", "optgen"):
        warnings.warn(_GRAD_READ, RuntimeWarning, stacklevel=level)


@contextlib.contextmanager
def _unmarked(params: list[torch.Tensor]) -> Iterator[list[Any]]:
    classes = list(map(type, params))
    mark(params, UNMARKED)
    try:
        yield classes
    finally:
        for param, kind in zip(params, classes, strict=True):
            param.__class__ = kind


def _is_computing_gradients() -> bool:
    """Whether autograd is computing gradients now. A hook that follows a taken one is not, and may read new weights."""
    node = torch._C._current_autograd_node()
    is_leaf = isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]
    return node is not None and not (is_leaf and hasattr(type(node.variable), "_unmarked"))  # type: ignore[attr-defined]


def _reads_values(function: Any, param: torch.Tensor, args: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return function.__self__.__name__ in _VIEWING_ATTRIBUTES
    if name == "to" or name.endswith("_as"):  # These take only the form of their second tensor.
        return args[0] is param
    return not (name in _DESCRIBING_METHODS or name.startswith(("is_", "new_")) or name.endswith("_like"))
