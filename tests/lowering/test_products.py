"""Only the factors of a product are rounded to `matmul_dtype`, and what the rule itself rounds."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import optgen
from tests.support.rules import BACKENDS, native_step, normal, rule

RULE = """
    state first = 0
    state between = 1
    state summed = 0
    state coarse = 0
    P = rounded(grad @ transpose(param))
    first = P @ grad
    between = 0.999 * between + 0.001 * tanh(first * grad)
    summed = 0.3 * between - 0.7 * (P @ between)
    coarse = rounded(0.3 * rounded(grad) + P @ grad)
"""


def narrowed(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


@pytest.mark.parametrize(("backend", "library"), [*((backend, "numpy") for backend in BACKENDS), ("cpu", "torch")])
def test_state_and_elementwise_work_keep_their_precision(backend, library):
    param, grad = normal((2, 4, 8), (2, 4, 8))
    convert = np.array if library == "numpy" else pytest.importorskip("torch").tensor
    opt = rule(RULE + "    param += 0")([convert(param)], backend=backend, matmul_dtype="bfloat16")
    opt.step([convert(grad)])
    P = narrowed(narrowed(grad) @ narrowed(param).mT)
    first = P @ narrowed(grad)
    between = 0.999 + 0.001 * np.tanh(first * grad)
    summed, coarse = 0.3 * between - 0.7 * (P @ narrowed(between)), narrowed(0.3 * narrowed(grad) + first)
    for name, value in {"first": first, "between": between, "summed": summed, "coarse": coarse}.items():
        np.testing.assert_allclose(opt.state[0][name], value, rtol=2e-6, atol=2e-6, err_msg=name)


@pytest.mark.parametrize("gram", [False, True])
def test_muon_passes_narrow_matrices_only(gram):
    unit = native_step("muon", matmul_dtype="bfloat16", gram=gram).unit
    assert {
        o.dtype for p in unit.variants for o in p.operands if o.role == "scratch" and str(o.level) == "element"
    } == {"bfloat16"}


def test_each_line_of_muons_iteration_is_one_narrow_call_of_torch():
    torch = pytest.importorskip("torch")
    opt = optgen.load("muon")([torch.zeros(4, 8)], matmul_dtype="bfloat16", backend="cpu")
    with mock.patch.object(torch, "baddbmm", wraps=torch.baddbmm) as fused:
        opt.step([torch.ones(4, 8)])
    assert [call.args[0].dtype for call in fused.call_args_list] == [torch.bfloat16] * 10


def test_a_number_is_no_factor():
    with pytest.raises(optgen.SpecError, match="this is one number"):
        rule("param -= rounded(norm(grad))")([np.zeros(2)])
