"""One prepared step on the CPU or a GPU: keeps the table current, and carries out the actions."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import numpy.typing as npt

from optgen.emit.native.tables import SCALAR_TYPES
from optgen.errors import ArrayError, UsageError
from optgen.ir.node import Hyper, Operand
from optgen.ir.stages import Schedule
from optgen.plan.binding import Member
from optgen.plan.step import ROWS_VALID, Run, Step
from optgen.plan.tensors import HOST
from optgen.rows import BAD_OFFSETS
from optgen.runtime.libraries.base import Array, Library
from optgen.runtime.memory import Memory
from optgen.runtime.native.blueprint import WORD, Blueprint, Exchange
from optgen.runtime.native.branching import BranchingRunner
from optgen.runtime.native.filler import PRESENT, Filler, Words
from optgen.runtime.native.huge_pages import move_to_huge_pages
from optgen.runtime.native.launches import Launch, actions_of, setup_launches
from optgen.runtime.native.products import MatrixProducts, Pools
from optgen.runtime.runner import Backend, Call, Outcome, Runner, TensorReport


class Kernels(ABC):
    """A compiled module."""

    @abstractmethod
    def bind(self, step: npt.NDArray[Any], launches: Sequence[Launch], elements: int) -> Callable[[int], None]:
        """Returns a function of the stream that runs the launches, on whatever `step` holds at the time."""

    @abstractmethod
    def write(self, address: int, words: Words, stream: int) -> None:
        """Writes words to the kernels' memory, in order with the stream's launches."""


class NativeBackend(Backend):
    def __init__(self, library: Library, like: Array) -> None:
        super().__init__(library, like)
        self._watched: list[tuple[Words, list[str]]] = []

    @abstractmethod
    def load(self, schedule: Schedule) -> Kernels: ...

    def stream(self, given: int | None) -> int:
        return 0

    def current(self) -> AbstractContextManager[object]:
        """Within this, kernels can be loaded and launched."""
        return nullcontext()

    def scratch(self, words: int) -> Array:
        """Allocates memory for a runner's tables and temporary values. Its contents are arbitrary."""
        return self.library.full(self.like, (words,), "float64", None)

    def keeps_on_device(self, scalar: Array) -> bool:
        layout = self.library.layout(scalar) if self.target == "cuda" else None
        return layout is not None and layout.device == self.device and layout.dtype in SCALAR_TYPES

    def shared_words(self, count: int) -> tuple[Words, int]:
        """Returns zeroed memory that kernels write and the host reads without a sync, and its address for kernels."""
        words = np.zeros(count, np.int64)
        return words, words.ctypes.data

    def prepare(self, step: Step) -> Runner:
        def build(each: Step, outputs: Mapping[str, Array]) -> NativeRunner:
            with self.current():
                return NativeRunner(self, each, self.pools, outputs)

        return BranchingRunner(self, step, build) if step.has_branches else build(step, {})

    def watch(self, labels: list[str]) -> int:
        """Returns the address of a sparse step's status. It outlives the runner, which may yet report a bad id."""
        status, address = self.shared_words(1)
        self._watched = [*self._watched[-15:], (status, labels)]
        return address

    def check_earlier_steps(self) -> None:
        for status, labels in self._watched:
            if status[0]:
                fault = "a row id for {} is negative or past its last row" if status[0] > 0 else BAD_OFFSETS
                label, status[0] = labels[abs(status[0]) - 1], 0
                when = "the step" if self.device == HOST else "an earlier step"
                raise ArrayError(f"{fault.format(label)}, so {when} changed nothing")


class NativeRunner:
    def __init__(self, backend: NativeBackend, step: Step, pools: Pools, outputs: Mapping[str, Array]) -> None:
        """A state that is named in `outputs` is no tensor's own: it lies in that vector, at the tensor's position."""
        self._backend, self._library, self._outputs = backend, backend.library, outputs
        blueprint = self._blueprint = Blueprint(step)
        self._group_count = blueprint.group_count
        tables, rows = blueprint.tables, blueprint.rows
        self._kernels = backend.load(blueprint.schedule)
        self._products = MatrixProducts(self._library, backend.like, step.waves, pools) if step.waves.batches else None
        self._block = backend.scratch(blueprint.size)
        (self._base,) = self._library.addresses([self._block])

        self._filler = Filler(blueprint, self._base)
        self._step, self._live = self._filler.step, self._filler.live
        if tables.is_sparse:
            self._step["status"] = backend.watch([row.member.tensor.label for row in rows])
        self._sent: Words | None = None  # what the block is known to hold
        self._was_captured = False
        self._pinned: object = None  # the params and states, once a graph may write them at any time
        self._streams: set[int] = set()
        shape = (self._group_count + 1, len(tables.hypers))
        self._hypers = self._live[: blueprint.hyper_sources_at].view(np.float64).reshape(shape)
        self._sources = self._live[blueprint.hyper_sources_at : blueprint.arrays_at].reshape(shape)
        self._versions = [-1] * self._group_count
        self._model_numbers: Mapping[Hyper, Any] = {}
        self._places = blueprint.rows_of_members
        self._empty = [member.position for member in step.members if 0 in member.binding.param.shape]

        self._actions = {
            has_started: [
                self._kernels.bind(self._step, action, elements) if isinstance(action, list) else action
                for action in actions_of(blueprint, runs)
            ]
            for has_started, runs, elements in (
                (False, step.runs, blueprint.elements),
                (True, step.runs_once_started, blueprint.elements_once_started),
            )
        }
        self._scratch = [self._block]
        self._sent_addresses: list[int] | None = None

    def __call__(self, call: Call) -> Outcome:
        backend = self._backend
        if call.is_captured and self._products is not None:
            self._products.check_capture()
        stream = backend.stream(call.stream)
        self._fill_hypers(call)
        self._fill_arrays(call)
        outcome = self._new_outcome(call)
        with backend.current():
            if call.memory.addresses is not self._sent_addresses:
                self._send_addresses(call.memory, stream, call.is_captured)
            if stream not in self._streams and not call.is_captured:
                # Otherwise the allocator could reuse a dropped runner's scratch while its launches are pending.
                self._library.record_stream(self._scratch)
                self._streams.add(stream)
            if call.is_captured or (self._was_captured and self._pinned is None):
                self._pinned = self._library.pin(call.memory.arrays())
            self._send(stream, call.is_captured)
            for action in self._actions[call.has_started]:
                if isinstance(action, Exchange):
                    for ranks in action.among:
                        ranks.all_reduce(self._block[action.start : action.end], action.combine)
                elif isinstance(action, Run):
                    self._products.run(action.wave, action.stage.stage, call)  # type: ignore[union-attr]
                else:
                    action(stream)
        if backend.device != HOST:
            return outcome
        backend.check_earlier_steps()
        return Outcome(bool(outcome.updated), outcome.reports)

    def _send_addresses(self, memory: Memory, stream: int, is_captured: bool) -> None:
        if is_captured:
            raise UsageError("the parameters or their state have moved: take one step before capturing a CUDA graph")
        blueprint, self._scratch = self._blueprint, [self._block]

        def locate(operand: Operand, members: Sequence[Member]) -> Sequence[int]:
            if operand.name in self._outputs:
                (start,) = self._library.addresses([self._outputs[operand.name]])
                return [start + WORD * member.position for member in members]
            if operand.role != "scratch":
                owners: list[Any] = [memory.tensors[member.position] for member in members] or [memory.model]
                return memory.addresses_of(owners, operand)
            assert self._products is not None
            arrays = [self._products.array(member.position, operand) for member in members]
            self._scratch += arrays
            return self._library.addresses(arrays)

        self._kernels.write(self._base + WORD * blueprint.tensors_at, self._filler.table(locate), stream)
        if self._sent_addresses is None and (setup := setup_launches(blueprint)):
            self._kernels.bind(self._step, setup, 0)(stream)
        if self._sent_addresses is None and self._backend.device == HOST:
            lazy = [row.member.position for row in blueprint.rows if row.program.access.is_lazy]
            move_to_huge_pages(memory.regions_of(memory.tensors[position] for position in lazy))
        self._sent_addresses, self._pinned = memory.addresses, None

    def _fill_hypers(self, call: Call) -> None:
        versions = [group.version for group in call.groups[: self._group_count]]
        if versions != self._versions:
            changed = [index for index, version in enumerate(versions) if version != self._versions[index]]
            self._fill_rows(changed, [call.groups[index].numbers for index in changed])
            self._versions = versions
        numbers = {**call.model_numbers, ROWS_VALID: 1.0}
        # Only a float can be passed over, since an array may have moved.
        if any(type(x) is not float or x is not self._model_numbers.get(hyper) for hyper, x in numbers.items()):
            self._fill_rows([self._group_count], [numbers])
            self._model_numbers = numbers

    def _fill_rows(self, rows: list[int], numbers: Sequence[Mapping[Hyper, Any]]) -> None:
        hypers = self._blueprint.tables.hypers
        values = list(itertools.chain.from_iterable(map(each.get, hypers, itertools.repeat(0.0)) for each in numbers))
        sources = np.zeros(len(values), np.int64)
        if set(map(type, values)) != {float}:
            for index, value in enumerate(values):
                if type(value) is not float:
                    type_code = SCALAR_TYPES.index(self._library.layout(value).dtype)
                    values[index], sources[index] = 0.0, self._library.addresses([value])[0] | type_code << 56
        self._hypers[rows] = np.array(values, float).reshape(len(rows), -1)
        self._sources[rows] = sources.reshape(len(rows), -1)

    def _fill_arrays(self, call: Call) -> None:
        grads, addresses = call.grads, call.grads.addresses
        if not (self._empty or grads.sparse or call.inputs):  # the usual step
            self._filler.put_arrays(addresses, {}, {})
            return
        if self._empty or grads.sparse:
            addresses = list(addresses)
            for position in (*self._empty, *grads.sparse):
                addresses[position] = 0 if grads.items[position] is None else addresses[position] or PRESENT
        inputs = {name: arrays.addresses for name, arrays in call.inputs.items()}
        self._filler.put_arrays(addresses, inputs, {at: rows.arrays for at, rows in grads.sparse.items()})

    def _new_outcome(self, call: Call) -> Outcome:
        """Allocates the step's results anew each time, so that one which the caller keeps is never overwritten."""
        library, like, unit = self._library, self._backend.like, self._blueprint.schedule.unit
        updated = unit.applied.attribute
        if unit.applied.op == "const" and not self._blueprint.tables.reports:
            return Outcome(updated, {})
        if unit.applied.op != "const":
            updated = library.full(like, (), "bool", None)
            (self._step["updated"],) = library.addresses([updated])
        reports = {name: library.full(like, (), "float64", None) for name in unit.reports}
        count = len(self._blueprint.rows)
        vectors = {report.of: library.full(like, (count,), "float64", None) for report in unit.tensor_reports}
        if reports or vectors:
            self._step["reports"] = library.addresses([*reports.values(), *vectors.values()])
        places = self._places
        if vectors and not call.grads.is_complete:
            places = {position: index for position, index in places.items() if call.grads.signatures[position]}
        return Outcome(updated, reports | {name: TensorReport(vector, places) for name, vector in vectors.items()})

    def _send(self, stream: int, is_captured: bool) -> None:
        blueprint, live = self._blueprint, self._live
        # A replay rewrites these words behind the host's back, and a bad id clears one of them.
        self._was_captured |= is_captured
        if self._sent is None or self._was_captured or blueprint.tables.is_sparse:
            first, end = 0, len(live)
        elif len(changed := (live != self._sent).nonzero()[0]):
            first, end = int(changed[0]), int(changed[-1]) + 1
        else:
            return
        self._kernels.write(self._base + WORD * first, live[first:end], stream)
        self._sent = live.copy()
