import ml_dtypes
import numpy as np
import pytest
import torch
from pytorch_optimizer.optimizer.utils.matrix import zero_power_via_newton_schulz_5

import optgen
from tests.support.rules import BACKENDS, normal

FAMILY = ["muon", "muon_adamw", "normuon"]


def make(name, params, **settings):
    return optgen.load(name)(params, backend="numpy", **settings)


def orthogonalized(matrix, **settings):
    opt = make("muon", [np.zeros_like(matrix)], lr=1, **settings)
    opt.step([matrix])
    return -opt.params[0] / np.sqrt(max(1, matrix.shape[0] / matrix.shape[1]))


def by_singular_values(matrix, steps=5):
    left, values, right = np.linalg.svd(matrix.astype(np.float64), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(steps):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@pytest.mark.parametrize("shape", [(5, 20), (20, 5)], ids=str)
@pytest.mark.parametrize(("gram", "steps"), [(False, 5), (True, 2), (True, 5), (True, 6), (True, 7)])
def test_the_iteration_is_a_polynomial_of_the_singular_values(shape, gram, steps):
    matrix = np.random.default_rng(0).normal(size=shape)
    actual = orthogonalized(matrix, gram=gram, ns_steps=steps)
    np.testing.assert_allclose(actual, by_singular_values(matrix, steps), rtol=0, atol=1e-12)


@pytest.mark.parametrize("power", [0, 1], ids=["flat spectrum", "falling spectrum"])
@pytest.mark.parametrize(
    ("matmul_dtype", "gram", "error"),
    [("float32", False, 1e-5), ("float32", True, 2e-5), ("bfloat16", False, 0.04), ("bfloat16", True, 0.08)],
)
def test_accuracy(power, matmul_dtype, gram, error):
    left, values, right = np.linalg.svd(np.random.default_rng(0).normal(size=(128, 512)), full_matrices=False)
    matrix = (left * (values / np.arange(1, 129) ** power) @ right).astype(np.float32)
    actual, exact = orthogonalized(matrix, gram=gram, matmul_dtype=matmul_dtype), by_singular_values(matrix)
    assert np.linalg.norm(actual - exact) < error * np.linalg.norm(exact)
    assert np.linalg.norm(actual, 2) < 1.3


def test_gram_is_stable_in_bfloat16_where_a_few_directions_dominate():
    random = np.random.default_rng(0)
    left, _, right = np.linalg.svd(random.normal(size=(400, 4, 200)), full_matrices=False)
    stack = ((left / np.arange(1, 5) ** random.uniform(0, 4, (400, 1, 1))) @ right).astype(np.float32)
    result = orthogonalized(stack, gram=True, matmul_dtype="bfloat16", stacked=True)
    assert np.linalg.matrix_norm(result, ord=2).max() < 1.3


@pytest.mark.parametrize("name", FAMILY)
def test_polar_express_follows_pytorch_optimizers_safer_table(name):
    (matrix,) = normal((5, 20), dtype="float64")
    expected = zero_power_via_newton_schulz_5(
        torch.tensor(matrix), 9, weights="polar_express_safer", dtype=torch.float64
    )
    opt = make(name, [np.zeros_like(matrix)], polar_express=True, ns_steps=9)
    opt.step([matrix])
    np.testing.assert_allclose(opt.params[0] / np.linalg.norm(opt.params[0]), -expected / expected.norm(), atol=1e-9)


@pytest.mark.parametrize("power", [0, 1, 8], ids=["flat spectrum", "falling spectrum", "nearly one direction"])
def test_polar_express_is_stable_in_bfloat16(power):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=(64, 256)), full_matrices=False)
    matrix = (left / np.arange(1, 65) ** power @ right).astype(np.float32)
    values = np.linalg.svdvals(orthogonalized(matrix, polar_express=True, matmul_dtype="bfloat16"))
    assert values[0] < 1.3
    assert power > 1 or values[-1] > 0.8  # The usual coefficients leave 0.68.


def test_gram_applies_to_oblong_matrices_only():
    for shape, is_same in (((8, 12), True), ((8, 13), False)):
        matrix = np.random.default_rng(0).normal(size=shape)
        assert np.array_equal(orthogonalized(matrix, gram=True), orthogonalized(matrix)) == is_same


def test_the_scale_of_the_gradient_does_not_matter():
    matrix = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
    np.testing.assert_allclose(orthogonalized(1e20 * matrix), orthogonalized(matrix), atol=1e-5)
    assert not orthogonalized(0 * matrix).any()


def test_the_momentum_buffer_is_not_normalized_in_place():
    params = [np.zeros((8, 5), ml_dtypes.bfloat16)]
    opt = make("muon", params, momentum=0.9, nesterov=False, state_dtype="float32")
    opt.step([np.ones_like(params[0])])
    np.testing.assert_allclose(opt.state[0]["momentum_buffer"], 0.1, rtol=1e-6)


@pytest.mark.parametrize("output_axis", [0, -1])
def test_muon_adamw_chooses_by_shape_name_and_group(output_axis):
    random = np.random.default_rng(0)
    for_muon = {"hidden": (6, 4), "conv": (5, 2, 3, 3)[:: 1 if output_axis == 0 else -1], "embed.projection": (3, 4)}
    for_adamw = {"bias": (6,), "scale": (), "embed": (9, 4), "head": (2, 6)}
    params = {name: random.normal(size=shape) for name, shape in (for_muon | for_adamw).items()}

    def as_matrices(arrays):
        return [
            np.moveaxis(arrays[name], output_axis, 0).reshape(arrays[name].shape[output_axis], -1) for name in for_muon
        ]

    shared = {"lr": 0.05, "weight_decay": 0.2}
    muon = make("muon", [matrix.copy() for matrix in as_matrices(params)], **shared)
    adamw = make("adamw", [params[name].copy() for name in for_adamw], betas=(0.9, 0.95), **shared)
    groups = [{"params": ["head"], "use_muon": False}, {"params": ["embed.projection"], "use_muon": True}]
    choices = {"groups": groups, "adamw_names": ["^embed"], "output_axis": output_axis}
    opt = make("muon_adamw", params, adjust_lr_fn="original", **choices, **shared)
    for _ in range(3):
        grads = {name: random.normal(size=param.shape) for name, param in params.items()}
        opt.step(grads)
        muon.step(as_matrices(grads))
        adamw.step([grads[name] for name in for_adamw])
    actual = [*as_matrices(params), *(params[name] for name in for_adamw)]
    for ours, expected in zip(actual, [*muon.params, *adamw.params], strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-12)
    assert set(opt.state["conv"]) == {"step", "momentum_buffer"}
    assert set(opt.state["embed"]) == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize(
    ("name", "shape", "settings", "message"),
    [
        ("muon", (3,), {}, "matrices only"),
        ("muon", (3, 2), {"ns_steps": 100}, "Newton-Schulz steps"),
        ("muon", (3, 2), {"ns_steps": -1}, "Newton-Schulz steps"),
        ("muon", (3, 2), {"polar_express": True, "ns_coefficients": (3, -4, 2)}, "its own coefficients"),
        ("muon", (3, 2), {"polar_express": True, "gram": True}, "cannot go with"),
        ("muon_adamw", (3,), {"use_muon": True}, "at least two axes"),
        ("normuon", (3,), {}, "matrices and convolution kernels only"),
    ],
)
def test_refusals(name, shape, settings, message):
    with pytest.raises(optgen.Error, match=message):
        make(name, [np.zeros(shape)], **settings)


def after_two_steps(name, grads, backend="numpy", **settings):
    params = {key: np.zeros_like(grad) for key, grad in grads.items()}
    opt = optgen.load(name)(params, backend=backend, lr=0.1, **settings)
    opt.step(grads)
    opt.step({key: grad**2 for key, grad in grads.items()})
    return params


@pytest.mark.parametrize(
    ("name", "backend", "settings"),
    [
        *((name, "numpy", {"output_axis": axis}) for name in FAMILY for axis in (0, -1)),
        ("muon", "numpy", {"gram": True}),
        *(("normuon", backend, {"ns_steps": 2}) for backend in BACKENDS[1:]),
    ],
    ids=str,
)
def test_each_matrix_of_a_stack_is_stepped_by_itself(name, backend, settings):
    (stack,) = normal((2, 3, 4, 9), dtype="float64")
    stack *= np.logspace(-3, 3, 6).reshape(2, 3, 1, 1)
    each = after_two_steps(name, {str(i): matrix for i, matrix in enumerate(stack.reshape(6, 4, 9))}, **settings)
    whole = after_two_steps(name, {"w": stack}, backend, stacked=True, **settings)["w"]
    np.testing.assert_allclose(whole.reshape(6, 4, 9), list(each.values()), rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", FAMILY)
def test_outputs_last_is_the_transpose_of_outputs_first(name):
    grads = dict(zip(("dense", "conv"), normal((4, 9), (6, 2, 3, 3), dtype="float64"), strict=True))
    first = after_two_steps(name, grads, adjust_lr_fn="original")
    last = after_two_steps(name, {k: g.T.copy() for k, g in grads.items()}, adjust_lr_fn="original", output_axis=-1)
    for key in grads:
        np.testing.assert_allclose(last[key].T, first[key], rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", FAMILY)
def test_names_and_groups_tell_stacks_from_kernels(name):
    (grad,) = normal((3, 4, 5), dtype="float64")
    stack = after_two_steps(name, {"w": grad}, stacked=True)["w"]
    kernel = after_two_steps(name, {"w": grad.reshape(3, 20)})["w"].reshape(3, 4, 5)
    groups = [{"params": ["experts.conv"], "stacked": False}, {"params": ["scanned"], "stacked": True}]
    expected = {"experts": stack, "conv": kernel, "experts.conv": kernel, "scanned": stack}
    actual = after_two_steps(name, dict.fromkeys(expected, grad), stacked_names=["^experts"], groups=groups)
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize(
    ("output_axis", "kernels", "unclear"),
    [
        (
            0,
            [(64, 32, 3, 3), (8, 8, 1, 1), (8, 8, 1, 7), (64, 3, 11, 11), (96, 3, 16, 16), (32, 1, 31, 31)],
            [(4, 48, 32), (16, 8, 3), (2, 4, 48, 32), (2, 4, 32, 32), (8, 8, 16, 16), (4, 4, 3, 3, 3)],
        ),
        (
            -1,
            [(3, 3, 32, 64), (1, 1, 8, 8), (7, 1, 8, 8), (16, 16, 3, 96), (4, 4, 3, 96)],
            [(3, 48, 40), (2, 4, 48, 32), (4, 4, 48, 32), (2, 2, 8, 8), (1, 4, 8, 8), (4, 64, 4, 16), (3, 3, 3, 8, 8)],
        ),
    ],
    ids=["outputs first", "outputs last"],
)
def test_only_an_ordinary_kernel_needs_no_word(name, output_axis, kernels, unclear):
    make(name, list(map(np.zeros, kernels)), output_axis=output_axis)
    for shape in unclear:
        with pytest.raises(optgen.SpecError, match=r"set `stacked` .* `stacked_names`\. .* \('w' has shape"):
            make(name, {"w": np.zeros(shape)}, output_axis=output_axis)


@pytest.mark.parametrize("settings", [{"stacked_names": ["layers"]}, {"stacked": True, "output_axis": -1}])
def test_stacked_biases_and_scales_go_to_adamw(settings):
    shapes = {"layers/kernel": (3, 4, 5), "layers/bias": (3, 5), "layers/scale": (3, 5), "shared_layers/kernel": (4, 5)}
    params = {name: np.ones(shape) for name, shape in shapes.items()}
    opt = make("muon_adamw", params, **settings)
    opt.step({name: np.ones(shape) for name, shape in shapes.items()})
    assert [name for name in shapes if "exp_avg" in opt.state[name]] == ["layers/bias", "layers/scale"]
