"""Decomposes a stack of matrices on several CUDA streams at once.

torch takes large matrices one after another, and each keeps only a small part of a GPU busy.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

_STREAMS = 4
_LONGEST_BATCHED = 256  # torch has routines that take many smaller matrices at once

Decomposition = Callable[[torch.Tensor], Sequence[torch.Tensor]]


def side_by_side(decompose: Decomposition, matrices: torch.Tensor) -> Sequence[torch.Tensor]:
    """Returns `decompose(matrices)`, in order with the current stream."""
    is_worth_it = matrices.is_cuda and max(matrices.shape[-2:]) > _LONGEST_BATCHED and matrices.shape[:-2].numel() > 1
    if not is_worth_it or not threading.main_thread().is_alive():  # Once that has ended, executors refuse work.
        return decompose(matrices)
    shares, current = matrices.detach().flatten(end_dim=-3).chunk(_STREAMS), torch.cuda.current_stream(matrices.device)
    workers = _workers(matrices.device)[: len(shares)]
    futures = [worker.start(decompose, share, current) for worker, share in zip(workers, shares, strict=True)]
    wait(futures)
    for worker in workers:
        current.wait_stream(worker.stream)
    results = zip(*(future.result() for future in futures), strict=True)
    return [torch.unflatten(torch.cat(parts), 0, matrices.shape[:-2]) for parts in results]


class _Worker:
    """A stream with a thread of its own. So it has its own cuSOLVER handle, without which results could vary."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="optgen")

    def start(
        self, decompose: Decomposition, matrices: torch.Tensor, caller: torch.cuda.Stream
    ) -> Future[Sequence[torch.Tensor]]:
        def work() -> Sequence[torch.Tensor]:
            torch.cuda.set_device(matrices.device)
            with torch.cuda.stream(self.stream):
                results = decompose(matrices)
            for result in results:
                result.record_stream(caller)
            return results

        self.stream.wait_stream(caller)
        return self._thread.submit(work)


@functools.cache
def _workers(device: torch.device) -> list[_Worker]:
    # The first call loads the solvers, and fails if threads race to it.
    torch.linalg.qr(torch.eye(2, dtype=torch.float32, device=device))
    return [_Worker(device) for _ in range(_STREAMS)]
