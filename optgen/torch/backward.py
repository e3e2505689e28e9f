"""`in_backward=True`: steps the parameters as autograd finishes their gradients, a bucket at a time."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from optgen.errors import UsageError
from optgen.runtime.interrupts import Integrity, Uninterrupted
from optgen.runtime.runner import Outcome
from optgen.torch import buckets, marks
from optgen.torch.attachment import Attachment
from optgen.torch.buckets import Bucket, count_holders
from optgen.torch.passes import Passes, refuse_unfinished_gradients, untraced_hook
from optgen.torch.settings import ParamGroups

_SECOND_PASS = (
    "in_backward=True has already used a gradient of this step: call step() after each backward pass, and run the "
    "passes that only add to .grad, or whose gradients you discard, within `with optimizer.accumulating():`"
)
_TWICE = (
    "got a second gradient in one backward pass, after in_backward=True had taken its first. That happens to a weight "
    "that is shared between reentrant checkpoints: give `checkpoint` use_reentrant=False"
)
_TAKEN = (
    "a later optimizer with in_backward=True has taken the gradients of some of these parameters: give each parameter "
    "to one optimizer, or run this one's backward passes within the other's `accumulating()`"
)
_ALIASED = (
    "in_backward=True keeps the gradient of {} until step(), with those of all parameters whose memory another tensor "
    "shares, since the backward pass could still read that. To save the memory, drop or copy such tensors: a "
    "model's state_dict(), results of detach(), a retained graph, or a flat buffer that spans several layers"
)
_living: weakref.WeakSet[Hooks] = weakref.WeakSet()


def release(params: Sequence[torch.Tensor]) -> None:
    """Takes the parameters from any earlier optimizer, which may live on unnoticed until it is collected."""
    for hooks in _living:
        for key in hooks.handles.keys() & map(id, params):
            hooks.handles.pop(key).remove()


def refuse_taken_gradients(groups: ParamGroups, own: Hooks | None) -> None:
    """Raises where a step would pass over parameters because another optimizer's hooks have emptied their `.grad`."""
    for hooks in _living or ():
        params = (param for group in groups for param in group["params"])
        if hooks is not own and hooks.has_taken and not hooks.handles.keys().isdisjoint(map(id, params)):
            raise UsageError(_TAKEN)


class BegunStep:
    """A step from its first gradient to `step()`. It takes each out of `.grad`, and holds it until it is used."""

    def __init__(
        self, attachment: Attachment, settings: Sequence[Mapping[str, Any]], calls: int, integrity: Integrity
    ) -> None:
        refuse_unfinished_gradients(attachment.tensors)
        self.attachment, self.settings = attachment, [dict(group) for group in settings]
        self.passes = Passes()
        self.outcomes: list[tuple[Bucket, Outcome]] = []  # of the buckets that have been stepped
        self._calls, self._integrity = calls, integrity
        self._versions = _versions(settings)
        self._taken: dict[int, torch.Tensor] = {}  # the parameters, by id
        self._held: dict[Bucket, dict[int, torch.Tensor]] = defaultdict(dict)  # gradients by their place there
        self._bytes_of: dict[Bucket, int] = defaultdict(int)  # of those gradients
        self._held_bytes = 0  # in all
        self._postponed: dict[int, torch.Tensor] = {}  # gradients that wait for `step()`, by the parameter's id
        self._postponed_bytes = 0
        self.unmark = weakref.finalize(self, marks.mark, self._taken.values(), marks.UNMARKED)

    def take(self, param: torch.Tensor, is_accumulating: bool) -> None:
        if is_accumulating or not self.passes.is_same() or id(param) in self._taken:
            param.grad = None  # This lets step() still end the step.
            is_twice = not is_accumulating and self.passes.is_same()
            raise UsageError(f"{self.attachment.tensors[param].label} {_TWICE}" if is_twice else _SECOND_PASS)
        if (found := self.attachment.bucket_places.get(id(param))) is None or (grad := param.grad) is None:
            return
        bucket, place, size, holders = found
        is_aliased = count_holders(param) > holders
        param.grad, self._taken[id(param)] = None, param
        param.__class__ = marks.TAKEN[type(param)]
        if is_aliased:  # The rest of the pass may read the weights through the other tensor, where no mark sees it.
            self._postpone(param, grad, size)
            return
        held = self._held[bucket]
        held[place] = grad
        self._bytes_of[bucket] += size
        self._held_bytes += size
        if len(held) == len(bucket.params):
            self._apply(bucket)
        while self._held_bytes > buckets.BUCKET_BYTES:  # as when a bucket waits for a parameter that was not used
            self._apply(next(each for each in self._held if each.is_divisible))

    def remaining(self) -> dict[Bucket, Callable[[], Outcome]]:
        """Prepares the rest: what is still held, and the gradients that only earlier passes gave."""
        self.unmark()
        for bucket in self.attachment.buckets:
            for place, param in enumerate(bucket.params):
                if (grad := param.grad) is not None and id(param) in self._taken:
                    raise UsageError(f"{bucket.tensors[place].label} was stepped in backward, but has a .grad again")
                if (grad := self._postponed.get(id(param), grad)) is not None:
                    self._held[bucket][place] = grad
        return {bucket: self._prepare(bucket) for bucket in self._held}

    def changed_setting(self, settings: Sequence[Mapping[str, Any]], names: Iterable[str]) -> str | None:
        """Names a setting that no longer has the value which the step began with, or returns None."""
        pairs = list(zip(self.settings, settings, strict=False))
        changed = (f"`{name}`" for name in names if any(_differ(old[name], new[name]) for old, new in pairs))
        return next(changed, None if _versions(self.settings) == self._versions else "a tensor among the settings")

    def _postpone(self, param: torch.Tensor, grad: torch.Tensor, size: int) -> None:
        self._postponed[id(param)] = grad
        self._postponed_bytes += size
        if self._postponed_bytes - size <= buckets.BUCKET_BYTES < self._postponed_bytes:
            warnings.warn(_ALIASED.format(self.attachment.tensors[param].label), RuntimeWarning, stacklevel=1)

    def _prepare(self, bucket: Bucket) -> Callable[[], Outcome]:
        grads = map(self._held[bucket].get, range(len(bucket.params)))
        return bucket.prepare(self.settings, {}, self._calls, grads)

    def _apply(self, bucket: Bucket) -> None:
        taken = [param for param in bucket.params if id(param) in self._taken]
        marks.mark(taken, marks.UNMARKED)  # The engine checks their types.
        apply = self._prepare(bucket)
        with Uninterrupted():
            del self._held[bucket]
            self._held_bytes -= self._bytes_of.pop(bucket)
            self.outcomes.append((bucket, self._integrity.apply([apply])[0]))
        marks.mark(taken, marks.STEPPED)
        if self._postponed:
            marks.mark([param for param in taken if id(param) in self._postponed], marks.TAKEN)


class Hooks:
    """Hands the finished gradients of an optimizer's parameters to its step."""

    def __init__(self, begin: Callable[[], BegunStep]) -> None:
        """`begin` is a method of the optimizer. It is held weakly, so that the parameters do not keep that alive."""
        self.begun: BegunStep | None = None
        self.is_accumulating = False
        self.has_taken = False  # whether the latest gradient went to a step instead of staying in `.grad`
        self.handles: dict[int, RemovableHandle] = {}  # by the parameter's id
        self._begin = weakref.WeakMethod(begin)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._hooked: dict[int, torch.Tensor] = {}  # by id, also those that a later optimizer has taken over
        _living.add(self)

    def __del__(self) -> None:
        for handle in self.handles.values():
            handle.remove()

    def hook(self, params: Iterable[torch.Tensor]) -> None:
        """Hooks the trainable parameters. One that is frozen now is hooked when a step first finds it trainable."""
        hooks = weakref.ref(self)

        @untraced_hook
        def on_gradient(param: torch.Tensor) -> None:
            if (alive := hooks()) is not None:
                alive._on_gradient(param)

        new = {id(param): param for param in params if param.requires_grad and id(param) not in self._hooked}
        release(list(new.values()))
        self._hooked |= new
        for key, param in new.items():
            self.handles[key] = param.register_post_accumulate_grad_hook(on_gradient)  # type: ignore[no-untyped-call]

    def _on_gradient(self, param: torch.Tensor) -> None:
        with self._lock:
            self.has_taken = not self.is_accumulating
            if self.begun is None and not self.is_accumulating and (begin := self._begin()) is not None:
                self.begun = begin()
            if self.begun is not None:
                self.begun.take(param, self.is_accumulating)


def _differ(old: Any, new: Any) -> bool:
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return len(old) != len(new) or any(map(_differ, old, new))
    return old is not new and (isinstance(old, torch.Tensor) or bool(old != new))


def _versions(settings: Sequence[Mapping[str, Any]]) -> list[int]:
    return [value._version for group in settings for value in group.values() if isinstance(value, torch.Tensor)]
