"""Makes a failing case as plain as it can be while it still fails.

Hypothesis's own shrinker would spend thousands of trials, and here a trial may cost a compile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from optgen.check.case import Case, CaseTensor

_MAX_TRIALS = 100
_PLAIN = CaseTensor()


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    tried = [case]
    while True:
        start = case
        for move in (_fewer_steps, _fewer_tensors, _fewer_settings, _plainer_tensors, _smaller_shapes):
            pending = move(case)
            while len(tried) <= _MAX_TRIALS and (candidate := next(pending, None)) is not None:
                if candidate not in tried:
                    tried.append(candidate)
                    if fails(candidate):
                        case, pending = candidate, move(candidate)
        if case is start:
            return case


def _fewer_steps(case: Case) -> Iterator[Case]:
    yield from (replace(case, later_steps=later) for later in range(case.later_steps))
    count = len(case.steps)
    for kept in (
        *(slice(stop) for stop in range(1, count)),
        *(slice(start, None) for start in range(count - 1, 0, -1)),
    ):
        tensors = tuple(replace(tensor, grads=tensor.grads[kept]) for tensor in case.tensors)
        yield replace(case, tensors=tensors, steps=case.steps[kept])
    yield replace(case, earlier_steps=0)


def _fewer_tensors(case: Case) -> Iterator[Case]:
    yield from (replace(case, tensors=(tensor,)) for tensor in case.tensors)
    for position in range(len(case.tensors) if len(case.tensors) > 2 else 0):
        yield replace(case, tensors=case.tensors[:position] + case.tensors[position + 1 :])


def _fewer_settings(case: Case) -> Iterator[Case]:
    if all(tensor.grouped for tensor in case.tensors):
        tensors = tuple(replace(tensor, grouped=False) for tensor in case.tensors)
        yield replace(case, tensors=tensors, settings={**case.settings, **case.group}, group={})
    yield from (replace(case, group=group) for group in _subsets(case.group))
    yield from (replace(case, settings=settings) for settings in _subsets(case.settings))
    for index, keywords in enumerate(case.steps):
        yield from (case.with_step(index, fewer) for fewer in _subsets(keywords))


def _subsets(values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    yield {}
    yield from ({name: value for name, value in values.items() if name != dropped} for dropped in values)


def _plainer_tensors(case: Case) -> Iterator[Case]:
    for position, tensor in enumerate(case.tensors):
        for name in ("grouped", "layout", "grad_layout", "values", "id_dtype", "dtype", "grad_dtype", "name"):
            yield case.with_tensor(position, **{name: getattr(_PLAIN, name)})
        for index in range(len(tensor.grads)):
            yield case.with_tensor(position, grads=(*tensor.grads[:index], "normal", *tensor.grads[index + 1 :]))


def _smaller_shapes(case: Case) -> Iterator[Case]:
    for position, tensor in enumerate(case.tensors):
        shape = tensor.shape
        shapes = [(), (math.prod(shape),)] if len(shape) > 1 else [()]
        for axis, length in enumerate(shape):
            # The power of two below a length, and the one after that, are where a loop's tail begins.
            power = 1 << max(length - 2, 1).bit_length() - 1
            lengths = (1, 2, 3, power // 2 + 1, power, power + 1)
            shapes += [(*shape[:axis], shorter, *shape[axis + 1 :]) for shorter in lengths if shorter < length]
        yield from (case.with_tensor(position, shape=smaller) for smaller in shapes)
