"""What a hook can find out about the backward pass that calls it. torch has no public way to ask."""

from __future__ import annotations

import functools
import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

from optgen.process import callers
from optgen.torch.buckets import IN_BACKWARD
from optgen.torch.errors import UnsupportedError
from optgen.torch.tensors import TorchTensor
from optgen.torch.views import ShardView

SCALED = (
    "a GradScaler is in use, and in_backward=True steps before it has unscaled and checked the gradients: train in "
    "bfloat16, which needs no scaler, or leave the option out"
)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """Keeps torch.compile from tracing a method or a hook. It breaks its graph there, as for torch's own optimizers."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return, no-untyped-call]


def untraced_hook(function: _Function) -> _Function:
    """Works like `untraced`, but marks the function itself. A wrapper would cost a microsecond for each parameter."""
    skip = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)  # for its own frame, and for those that it calls
    set_code_exec_strategy(function.__code__, skip)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


class Passes:
    """Follows one call of `backward`, with the passes that reentrant checkpoints run inside it."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._running: set[int] = set()
        self._has_ended = False

    @property
    def is_running(self) -> bool:
        """Whether a pass has not reached its end. Outside a hook, this means that it has raised."""
        return bool(self._running)

    def is_same(self) -> bool:
        """Whether the hook that asks belongs to that call. torch numbers passes in the order that they start."""
        number = torch._C._current_graph_task_id()
        if number in self._seen or number < 0:
            return True
        outside = itertools.dropwhile(lambda frame: frame.f_code.co_name != "_engine_run_backward", callers())
        caller = next((each for each in outside if each.f_globals.get("__name__") == "torch.autograd.function"), None)
        is_inner = caller is not None
        if self._has_ended or (not is_inner and any(seen < number for seen in self._seen)):
            return False
        if caller is not None and not self._running:
            for node, _ in getattr(caller.f_locals.get("self"), "next_functions", ()):
                if node is not None:
                    self._ask_before(node)
        self._seen.add(number)
        self._running.add(number)
        torch.autograd.Variable._execution_engine.queue_callback(functools.partial(self._end, number, is_inner))
        return True

    def _ask_before(self, node: torch.autograd.graph.Node) -> None:
        """Calls `is_same` before a node of the outer pass, which runs no hook if all weights are in checkpoints."""

        @untraced_hook
        def ask(_: object) -> None:
            handle.remove()
            self.is_same()

        handle = node.register_prehook(ask)

    def _end(self, number: int, is_inner: bool) -> None:
        self._running.discard(number)
        self._has_ended |= not is_inner


class _Scalers:
    """Finds the process's GradScalers. One shows itself to an optimizer only at `step`, which is too late."""

    def __init__(self) -> None:
        self._counts: list[int] = []
        self._found: list[weakref.ref[torch.amp.GradScaler]] = []

    def are_in_use(self) -> bool:
        kinds = [torch.amp.GradScaler]
        for kind in kinds:
            kinds += kind.__subclasses__()
        # Each instance holds a reference to its class, so the heap is searched only when one has come or gone.
        if (counts := list(map(sys.getrefcount, kinds))) != self._counts or any(ref() is None for ref in self._found):
            self._counts = counts
            self._found = [weakref.ref(each) for each in gc.get_referrers(*kinds) if type(each) in kinds]
        return any(getattr(ref(), "_scale", None) is not None for ref in self._found)


_SCALERS = _Scalers()


def refuse_unfinished_gradients(tensors: Mapping[torch.Tensor, TorchTensor]) -> None:
    """Raises if something will still average or unscale the gradients after their hooks have run."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for tensor in tensors.values():
            if not isinstance(tensor, ShardView):
                raise UnsupportedError(
                    f"in_backward=True would step {tensor.label} before DDP or any other wrapper has averaged its "
                    "gradient: under torch.distributed, use fully_shard on the whole model, or leave the option out"
                )
    if _SCALERS.are_in_use():
        gc.collect()  # It may be garbage from an earlier run.
    if _SCALERS.are_in_use():
        raise UnsupportedError(SCALED)


def refuse_lightnings_clipping(closure: Callable[[], Any]) -> None:
    """Raises if this is Lightning's closure and it will clip, since it does so after the backward pass."""
    for argument in getattr(closure, "args", ()):
        if getattr(getattr(argument, "_trainer", None), "gradient_clip_val", None):
            raise UnsupportedError(f"Lightning's `gradient_clip_val` would find no gradients, since {IN_BACKWARD}")
