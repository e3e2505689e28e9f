"""The figures of docs/memory.md, on the CPU: python -m scripts.measure_backward [memory] [gpt2] [small]"""

import contextlib
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import optgen.torch
from scripts.timing import seconds_in_turns

Make = Callable[[Iterable[nn.Parameter]], Any]
TEXT = "An optimizer turns each gradient into a small change of the weights, and then the gradient can go. " * 60


class OneForEachParameter:
    """torch's recipe for a step in the backward pass."""

    def __init__(self, params: Iterable[nn.Parameter], **mode: bool) -> None:
        self.optimizers = {param: torch.optim.AdamW([param], lr=5e-5, **mode) for param in params}
        for param in self.optimizers:
            param.register_post_accumulate_grad_hook(self._step_one)

    def _step_one(self, param: nn.Parameter) -> None:
        self.optimizers[param].step()
        self.optimizers[param].zero_grad()

    def step(self) -> None:
        """The hooks have done it."""

    zero_grad = step


def ours(**settings: Any) -> Make:
    return functools.partial(optgen.torch.AdamW, lr=5e-5, **settings)


MODES: dict[str, tuple[torch.dtype, Make]] = {
    "torch, default": (torch.float32, functools.partial(torch.optim.AdamW, lr=5e-5)),
    "torch, fused": (torch.float32, functools.partial(torch.optim.AdamW, lr=5e-5, fused=True)),
    "torch, one for each parameter": (torch.float32, functools.partial(OneForEachParameter, foreach=False)),
    "torch, one for each parameter, fused": (torch.float32, functools.partial(OneForEachParameter, fused=True)),
    "optgen": (torch.float32, ours()),
    "optgen, in backward": (torch.float32, ours(in_backward=True)),
    "optgen, bfloat16": (torch.bfloat16, ours()),
    "optgen, bfloat16, in backward": (torch.bfloat16, ours(in_backward=True)),
    "optgen, bfloat16, int8": (torch.bfloat16, ours(state_dtype="int8")),
    "optgen, bfloat16, int8, in backward": (torch.bfloat16, ours(state_dtype="int8", in_backward=True)),
}


def training_step(loss: Callable[[], torch.Tensor], optimizer: Any) -> Callable[[], float]:
    def step() -> float:
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value.item()

    return step


def language_model(name: str, dtype: torch.dtype, tokens: int) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt", truncation=True, max_length=tokens).input_ids
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).train()
    for param in model.parameters():
        param.data = param.data.clone()  # off the mapped file, whose pages would count too
    return model, lambda: model(ids, labels=ids).loss


def small_tensors() -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    layers, batch = nn.ModuleList(nn.Linear(64, 64) for _ in range(800)), torch.randn(32, 64)
    return layers, lambda: functools.reduce(lambda x, layer: x + 0.01 * layer(x), layers, batch).square().mean()


def resident_bytes(field: str) -> int:
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith(field))


def peak_memory(mode: str) -> None:
    """Prints one row: the process's peak while it trains, less what it holds besides the weights before it starts."""
    dtype, make = MODES[mode]
    torch.manual_seed(0)
    model, loss = language_model("distilbert/distilgpt2", dtype, 128)
    params = list(model.parameters())
    weights, count = sum(param.nbytes for param in params), sum(param.numel() for param in params)
    optimizer = make(params)
    others = resident_bytes("VmRSS") - weights
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    *_, last = (training_step(loss, optimizer)() for _ in range(10))
    states = getattr(optimizer, "optimizers", {None: optimizer}).values()
    held = [x for each in states for state in each.state.values() for x in state.values()]
    held += [param.grad for param in params if param.grad is not None]
    steady = (weights + sum(array.nbytes for array in held)) / count
    print(f"| {mode} | {steady:.2f} | {(resident_bytes('VmHWM') - others) / 1e6:.0f} | {last:.3f} |")


TIMED_MODELS = {"gpt2": lambda: language_model("openai-community/gpt2", torch.float32, 256), "small": small_tensors}


@functools.cache
def _own_step(model_name: str, mode: str) -> Callable[[], float]:
    model, loss = TIMED_MODELS[model_name]()
    return training_step(loss, MODES[mode][1](list(model.parameters())))


def _take_step(model_name: str, mode: str) -> float:
    return _own_step(model_name, mode)()


def compare_times(model_name: str, modes: Sequence[str], rounds: int) -> None:
    """Gives each mode a process that keeps the memory it frees. Otherwise page faults swing a step by a fifth."""
    os.environ |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in modes]
        steps = [
            lambda pool=pool, mode=mode: pool.submit(_take_step, model_name, mode).result()
            for pool, mode in zip(pools, modes, strict=True)
        ]
        seconds = seconds_in_turns(steps, 2 + rounds)[2:]
    for mode, column in zip(modes, seconds.T, strict=True):
        print(f"| {mode} | {1e3 * statistics.median(column):.1f} ms |")


def main(parts: list[str]) -> None:
    timed = [mode for mode, (dtype, _) in MODES.items() if dtype == torch.float32 and mode != "torch, default"]
    if "memory" in parts:
        print("| AdamW | Bytes a parameter after a step | Peak, MB | Loss |")
        for mode in MODES:
            # A fixed threshold makes glibc hand freed tensors back, so that the peak is that of live memory.
            environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
            subprocess.run([sys.executable, "-m", __spec__.name, mode], env=environment, check=True)
    if "gpt2" in parts:
        compare_times("gpt2", timed, 9)
    if "small" in parts:
        compare_times("small", timed, 101)
    for mode in MODES.keys() & parts:
        peak_memory(mode)


if __name__ == "__main__":
    main(sys.argv[1:] or ["memory", "gpt2", "small"])
