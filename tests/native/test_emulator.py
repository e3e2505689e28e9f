"""The emulator must catch what a GPU would crash on, hang on, or get wrong only now and then."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import optgen
from optgen.emit.native.module import emit_cuda
from optgen.runtime.native import cpu, emulated
from tests.support.rules import NATIVE, native_step, normal, rule

WRITE, READ = "__shared__ u32 seen[256]; seen[threadIdx.x] = 1;", "u32 other = seen[threadIdx.x ^ {}];"
PLANTED = {
    "__syncthreads();": None,
    "if (threadIdx.x) __syncthreads();": "wait for each other",
    "if (threadIdx.x % 32) __shfl_xor_sync(0xFFFFFFFFu, 1, 1);": "wait for each other",
    "u32 to[4]; load_words<4>(to, memory + 1);": "misaligned",
    "u32 word = *(u32*)((char*)memory + 2);": "misaligned",
    "__shfl_xor_sync(1u << threadIdx.x % 32, 1, 1);": "leaves a lane out",
    f"{WRITE} __syncthreads(); {READ.format(32)}": None,
    f"{WRITE} __syncwarp(); {READ.format(1)}": None,
    f"{WRITE} __syncwarp(); {READ.format(32)}": "threads of a block race|before it is written",
    f"{WRITE} __shfl_xor_sync(0xFFFFFFFFu, 1, 1); {READ.format(1)}": "threads of a block race",
    f"{WRITE} __syncthreads(); {READ.format(32)} seen[threadIdx.x] = 2;": "threads of a block race",
    "__shared__ u32 never; u32 word = never;": "before it is written",
    "if (!threadIdx.x) memory[blockIdx.x] += 1;": None,
    "if (!threadIdx.x) memory[0] += 1;": "blocks race",
    "atomicAdd(memory, 1);": None,
    "u32 word = memory[0]; if (blockIdx.x && threadIdx.x == 9) store_words<1>(memory, &word);": "race",
}


@pytest.fixture(scope="module")
def planted():
    opening = "(const Step step, const Launch) { u32* memory = (u32*)step.tensors;"
    kernels = (f"KERNEL(1) planted_{k}{opening} {body} }}" for k, body in enumerate(PLANTED))
    support = emit_cuda(replace(native_step("sgd").schedule, has_layouts=True))
    return emulated.build_emulator("\n".join([support, "namespace optgen {", *kernels, "}"]))


@pytest.mark.parametrize(("number", "expected"), list(enumerate(PLANTED.values())))
def test_planted_faults(planted, number, expected):
    memory = np.zeros(8, "u4")
    step = np.full(64, memory.ctypes.data)
    arguments = np.full(2, step.ctypes.data)
    for _ in range(4):  # The order of threads and blocks varies from launch to launch.
        fault = emulated.emulate(planted, f"planted_{number}", 2, arguments.ctypes.data)
        assert fault is None if expected is None else re.search(expected, fault or "")


def clipped():
    optgen.load("sgd")(normal((300,)), max_grad_norm=1, backend="emulated").step(normal((300,)))


def by_rows():
    optgen.load("rowwise_adagrad")(normal((9, 200)), backend="emulated").step(normal((9, 200)))


def sparse(count):
    ids = np.random.default_rng(0).integers(0, 7, count)
    optgen.load("sgd")(normal((7, 1)), backend="emulated").step([optgen.Rows(ids, *normal((count, 1)))])


@pytest.mark.parametrize(
    ("before", "step"),
    [
        (r"parts\[threadIdx.x\] = value;", clipped),
        (r"void end_link\(\) \{", by_rows),
        (r"words\[high\] = a;\s+\}", lambda: sparse(1000)),
        (r"batch.tensor.sums\), row, weight, column\);", lambda: sparse(1000)),
        (r"- 1\)\);", lambda: sparse(70_000)),
    ],
    ids=["a block's sum", "a chain", "sorting a tile", "merging", "a warp's ranks"],
)
def test_a_barrier_removed_from_a_real_kernel_is_caught(monkeypatch, before, step):
    def build(schedule):
        source, count = re.subn(rf"({before})\s+__sync(threads|warp)\(\);", r"\1", emit_cuda(schedule))
        assert count == 1
        return emulated.build_emulator(source)

    monkeypatch.setattr(emulated, "_build", build)
    with pytest.raises(optgen.BackendError, match=r"race|before it is written"):
        step()


def test_scratch_starts_as_garbage(monkeypatch):
    """Without the store of a chunk's partial sum, the norm is made of whatever was there."""

    def build(schedule):
        return emulated.build_emulator(emit_cuda(schedule).replace("0, 0)[chunk] = part;", "0, 0);"))

    monkeypatch.setattr(emulated, "_build", build)
    opt = optgen.load("sgd")(normal((300,)), max_grad_norm=1, backend="emulated")
    opt.step(normal((300,)))
    assert np.isnan(opt.grad_norm)


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
def test_clang_builds_both_backends_and_its_emulator_finds_races(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    monkeypatch.setattr(cpu, "build", cpu.build.__wrapped__)
    monkeypatch.setattr(emulated, "_build", emulated._build.__wrapped__)
    tables = {backend: normal((7, 40)) for backend in ("numpy", *NATIVE)}
    for backend, table in tables.items():
        optgen.load("rowwise_adagrad")(table, backend=backend).step([optgen.Rows(np.arange(9) % 4, *normal((9, 40)))])
        np.testing.assert_allclose(table, tables["numpy"], rtol=0, atol=1e-6)
    test_a_barrier_removed_from_a_real_kernel_is_caught(monkeypatch, r"void end_link\(\) \{", by_rows)


def test_quick_division_is_as_inexact_as_a_gpus_and_no_worse_at_any_magnitude():
    """It is what 8-bit state brings with it. Random bits reach subnormal and huge numbers on both sides."""
    special = np.float32([0, -0.0, 1e-45, 1e-39, 1.2e-38, 0.5, 1, 3, 3.4e38, -np.inf, np.nan])
    drawn = np.random.default_rng(0).integers(0, 2**32, (2, 512, 32), "u4").view("f4")
    drawn[:, :11, :11] = np.meshgrid(special, special)
    found, divisor = drawn
    with np.errstate(all="ignore"):
        expected = found / divisor
    dividing = rule("state m = 0\nm = lerp(m, grad, 0.5)\nparam = param / grad + 0 * isfinite(m)")
    opt = dividing([found], state_dtype="int8", backend="emulated")
    opt.step([divisor])
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    assert np.testing.assert_array_max_ulp(*np.where(np.isnan(expected), 0, [found, expected]), 2).any()
