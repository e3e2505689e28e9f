"""What is timed on a CPU, most important first."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Benchmark(NamedTuple):
    title: str
    commands: Sequence[str]  # the arguments of `optgen bench`


_TORCH = "--interface torch"
_FUSED = f"{_TORCH} --peer 'torch fused'"
_HIDDEN = f"-w small_hidden -w odd_hidden {_TORCH}"
_BOTH = "--dtype float32 --dtype bfloat16"

BENCHMARKS = {
    "adamw": Benchmark(
        "AdamW",
        (
            f"adamw -w gpt2 {_FUSED} --peer optax --peer heavyball --compile --rounds 15",
            f"adamw -w gpt2 {_FUSED} --dtype bfloat16 --compile --rounds 15",
            f"adamw -w gpt2 {_FUSED} --set max_grad_norm=1 --peer optax --compile --rounds 15",
            f"adamw -w resnet50 -w lora_8b -w tiny {_FUSED} {_BOTH} --rounds 15",
        ),
    ),
    "rules": Benchmark(
        "Other rules",
        (
            f"sgd rmsprop nadam lion lamb cautious_adamw adafactor -w gpt2 {_TORCH} --compile",
            f"rmsprop nadam cautious_adamw -w '4096x4096*4' {_TORCH} --compile --peer heavyball --peer optax",
            f"adafactor sm3 -w resnet50 {_TORCH}",
        ),
    ),
    "start": Benchmark(
        "Start-up and memory",
        (
            f"adamw -w gpt2 {_FUSED} --interface optax --peer optax --compile --cold --rounds 1",
            f"adamw -w tiny -w swarm {_FUSED} --cold --rounds 1",
        ),
    ),
    "pooled": Benchmark("Pooled embeddings", (f"adagrad rowwise_adagrad -w pooled {_TORCH}",)),
    "sparse": Benchmark(
        "Sparse gradients",
        (f"sparse_adam rowwise_adagrad -w sparse_small -w sparse_narrow -w sparse_26_tables {_TORCH}",),
    ),
    "matrix": Benchmark(
        "Matrix rules",
        (
            f"soap muon -w small_hidden {_TORCH} --peer torch --peer pytorch_optimizer --peer heavyball --rounds 3",
            f"muon {_HIDDEN} --peer torch --set matmul_dtype=bfloat16 --rounds 15",
            f"scion adamuon shampoo galore apollo {_HIDDEN} --peer pytorch_optimizer",
            f"soap kl_soap psgd_kron -w odd_hidden {_TORCH} --peer pytorch_optimizer --rounds 3",
            f"splus -w odd_hidden {_TORCH} --peer pytorch_optimizer --rounds 1",
        ),
    ),
    "untuned": Benchmark("Shapes that nothing was tuned to", (f"adamw -w untuned {_FUSED} --rounds 9",)),
    "jax": Benchmark("JAX", ("adamw lamb -w resnet50 --interface optax --peer optax --rounds 9",)),
    "combinations": Benchmark("Combinations", (f"'cautious(lion)' 'lookahead(agc(adamw))' -w resnet50 {_TORCH}",)),
}


def report_paths(folder: Path, name: str) -> list[Path]:
    """One for each of the benchmark's commands."""
    return [folder / f"{name}_{number}.json" for number, _ in enumerate(BENCHMARKS[name].commands, 1)]
