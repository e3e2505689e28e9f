"""What is timed on a GPU, most important first, and the targets that the times are held to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scripts.gpu.needs import JAX


class Benchmark(NamedTuple):
    title: str
    arguments: str  # of `optgen bench`
    needs: Sequence[str] = ()


class Target(NamedTuple):
    benchmark: str
    workload: str
    peer: str | None  # None for a share of a copy's bandwidth
    least: float
    dtype: str = "float32"


_EAGER = "--interface step --interface torch"
_FUSED = f"{_EAGER} --peer 'torch fused'"
_OPTAX = "--interface step --interface optax --peer optax -w gpt2"
_INT8 = "adamw --dtype bfloat16 --set state_dtype=int8"

# XLA takes long to compile optax's steps, so those come last.
BENCHMARKS: Mapping[str, Sequence[Benchmark]] = {
    "targets": (
        Benchmark("AdamW", f"adamw {_FUSED} -w models --dtype float32 --dtype bfloat16"),
        Benchmark("Clipping and AdamW", f"adamw {_FUSED} -w gpt2 -w lora_8b -w resnet50 --set max_grad_norm=1"),
        Benchmark("8-bit AdamW", f"{_INT8} {_EAGER} --peer flashoptim -w llama_1b -w gpt2"),
        Benchmark("Sparse Adam", f"sparse_adam {_EAGER} --peer torch -w sparse_small -w sparse_zipf -w sparse_narrow"),
        Benchmark("Muon", f"muon {_EAGER} --peer torch -w gpt2_hidden"),
        Benchmark("SOAP", f"soap {_EAGER} --peer pytorch_optimizer --peer heavyball -w gpt2_hidden --rounds 3"),
        Benchmark("LAMB", f"lamb {_OPTAX}", JAX),
        Benchmark("Adafactor", f"adafactor {_OPTAX}", JAX),
    ),
    "bench": (
        Benchmark(
            "Other rules",
            f"lamb adafactor cautious_adamw lion nadam rmsprop rowwise_adagrad {_EAGER} -w gpt2 "
            "--peer 'torch foreach' --peer timm",
        ),
        Benchmark("Shapes that nothing was tuned to", f"adamw {_FUSED} -w untuned"),
        Benchmark("CUDA graphs", f"adamw {_FUSED} --replay -w gpt2 -w resnet50 -w lora_8b -w tiny"),
        Benchmark("AdamW in JAX", f"adamw {_OPTAX} -w resnet50", JAX),
        Benchmark(
            "More embedding tables",
            f"sparse_adam rowwise_adagrad {_EAGER} --peer torch --peer fbgemm -w sparse_narrow_x10 -w sparse_26_tables",
        ),
        Benchmark("Pooled embeddings", "adagrad --interface torch --peer torch --peer fbgemm -w pooled"),
        Benchmark(
            "Reductions in bfloat16",
            f"lamb adafactor {_EAGER} -w gpt2 -w resnet50 --dtype bfloat16 --peer 'torch foreach' --peer timm",
        ),
        Benchmark(
            "Other matrix rules",
            f"galore apollo psgd_kron kl_soap scion adamuon {_EAGER} --peer pytorch_optimizer -w small_hidden",
        ),
        Benchmark("Start-up and memory", "adamw --interface step --peer none -w gpt2 -w tiny --cold"),
    ),
}

# For an H100 or an H200.
TARGETS = (
    Target("AdamW", "gpt2", None, 0.96),
    Target("AdamW", "llama_1b", None, 0.96),
    Target("AdamW", "gpt2", None, 0.90, "bfloat16"),
    Target("AdamW", "llama_1b", None, 0.90, "bfloat16"),
    Target("AdamW", "resnet50", "torch fused", 2),
    Target("AdamW", "lora_8b", "torch fused", 3),
    Target("AdamW", "tiny", "torch fused", 5),
    Target("Clipping and AdamW", "gpt2", "torch fused", 1.45),
    Target("Clipping and AdamW", "lora_8b", "torch fused", 6),
    Target("LAMB", "gpt2", "optax", 1.8),
    Target("Adafactor", "gpt2", "optax", 5),
    Target("8-bit AdamW", "llama_1b", "flashoptim", 2, "bfloat16"),
    Target("Sparse Adam", "sparse_small", "torch", 4),
    Target("Sparse Adam", "sparse_zipf", "torch", 15),
    Target("Sparse Adam", "sparse_narrow", "torch", 5),
    Target("Muon", "gpt2_hidden", "torch", 4),
    Target("SOAP", "gpt2_hidden", "pytorch_optimizer", 3),
    Target("SOAP", "gpt2_hidden", "heavyball", 3),
)
