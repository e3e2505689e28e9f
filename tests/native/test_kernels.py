"""What can be known of the CUDA kernels without a GPU."""

from dataclasses import replace

import numpy as np
import pytest

import optgen
from optgen.emit.native.expressions import SPELLED
from optgen.emit.native.module import emit_cuda
from optgen.ir.ops import OPS
from optgen.plan import waves
from optgen.runtime.native.blueprint import WORD
from optgen.runtime.native.launches import actions_of
from optgen.runtime.toolchain import build_cuda
from tests.support.rules import NATIVE, blueprint_of, contents, native_step, normal, spec_of

EVERY_FUNCTION = """
    x = abs(grad) + sign(grad) + sqrt(grad) + exp(grad) + expm1(grad) + log(grad) + log1p(grad) + tanh(grad) + sin(grad)
    x += floor(x) + ceil(x) + atan2(x, grad) + x % param + x ** param + normal() + isfinite(x) + inf * (x <= 0)
    param -= min(x, amax(x, per=row)) + max(x, amin(x, per=column)) + sum(x, per=model)
"""
KINDS = {
    "plain": lambda: native_step("adamw"),
    "every function": lambda: native_step(spec_of(EVERY_FUNCTION), "float16", "float64"),
    "sparse blocks": lambda: native_step(
        "adam", "bfloat16", state_dtype="int8", master_weights=True, is_sparse=True, lazy=True
    ),
}


def test_every_op_has_a_spelling():
    assert set(OPS) == SPELLED


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("kind", KINDS)
def test_nvrtc_compiles_and_finds_nothing_unused(kind, architecture):
    source = f"#pragma nv_diag_error 177, 550\n{emit_cuda(replace(KINDS[kind]().schedule, has_layouts=True))}"
    assert build_cuda(source, architecture).startswith(b"\x7fELF")


def test_one_launch_covers_all_tensors_groups_and_dtypes_with_little_scratch():
    params = [np.zeros((1000, 1000), "f4"), np.zeros(10**6, "bfloat16"), *(np.zeros(10**5) for _ in range(20))]
    opt = optgen.load("adamw")(params, groups=[{"params": [0], "amsgrad": True}], max_grad_norm=1)
    blueprint = blueprint_of(opt)
    (launches,) = actions_of(blueprint, blueprint.step.runs)
    assert len(launches) == 4  # the norm's pass, its two folds, and the update
    assert WORD * blueprint.size < 0.002 * sum(param.nbytes for param in params)


@pytest.mark.parametrize("backend", NATIVE)
def test_pointwise_convolutions_need_no_scratch_for_their_rows(backend):
    shape = (300, 200, 1, 1)
    native, reference = (optgen.load("adafactor")(normal(shape), backend=name) for name in (backend, "numpy"))
    for seed in (1, 2):
        for opt in (native, reference):
            opt.step(normal(shape, seed=seed))
    np.testing.assert_allclose(native.params[0], reference.params[0], rtol=0, atol=5e-7)
    assert WORD * blueprint_of(native).size < 0.01 * native.params[0].nbytes


@pytest.mark.parametrize("backend", NATIVE)
def test_waves_bound_the_scratch_of_products_and_change_no_result(backend, monkeypatch):
    shapes = [(8, 16), (16, 8), (5,), (8, 16), (8, 16), (2, 4, 2, 2)]

    def run():
        opt = optgen.load("normuon")(normal(*shapes[:2], *shapes[3:5]), lr=0.1, backend=backend)
        mixed = optgen.load("muon_adamw")(normal(*shapes), lr=0.1, max_grad_norm=1, backend=backend)
        opt.step(normal(*shapes[:2], *shapes[3:5], seed=1))
        mixed.step(normal(*shapes, seed=1))
        return blueprint_of(opt).step.waves.count, contents(opt), contents(mixed)

    count, *together = run()
    monkeypatch.setattr(waves, "SCRATCH_LIMIT", 2 * 8 * 16 * 8)
    assert (count, *run()) == (1, 2, *together)
