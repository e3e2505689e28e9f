"""What every matrix rule that takes a whole model has in common."""

import ml_dtypes
import numpy as np
import pytest
import torch

import optgen
from tests.support.rules import contents, normal

# With a refresh every other step, and a rate for the problem in `train`.
RULES = {
    "adamuon": {"lr": 0.1, "matmul_dtype": "full"},
    "apollo": {"lr": 0.1, "rank": 4, "update_proj_gap": 2},
    "dion": {"lr": 0.2, "rank": 8},
    "galore": {"lr": 0.1, "rank": 16, "update_proj_gap": 2},
    "kl_soap": {"lr": 0.1, "precondition_frequency": 2},
    "psgd_kron": {"lr": 0.05},
    "scion": {"lr": 0.2, "matmul_dtype": "full"},
    "shampoo": {"lr": 0.02, "preconditioning_compute_steps": 2, "start_preconditioning_step": 2},
    "soap": {"lr": 0.1, "precondition_frequency": 2},
    "splus": {"lr": 4, "inverse_steps": 2, "nonstandard_constant": 0.02},
}
WITH_NOISE = ("apollo", "dion", "psgd_kron")  # Each tensor and each matrix of a stack draws its own.
every_rule = pytest.mark.parametrize("name", RULES)


def make(name, params, backend="numpy", **settings):
    return optgen.load(name)(params, backend=backend, **RULES[name] | settings)


def gradients(shapes, step):
    return dict(zip(shapes, normal(*shapes.values(), seed=step, dtype="float64"), strict=True))


def stepped(name, shapes, change=lambda grads: grads, steps=5, **settings):
    """The optimizer after some steps from zero. `change` rearranges each step's gradients."""
    opt = make(name, {key: np.zeros_like(grad) for key, grad in change(gradients(shapes, 0)).items()}, **settings)
    for step in range(steps):
        opt.step(change(gradients(shapes, step)))
    return opt


@every_rule
def test_each_matrix_of_a_stack_is_stepped_by_itself(name):
    shapes, scales = {"w": (3, 4, 4)}, np.array([1, 1e3, 1e-3])[:, None, None]
    alike = stepped(name, shapes, stacked=True).params["w"]
    unlike = stepped(name, shapes, lambda grads: {"w": scales * grads["w"]}, stacked_names=["w"]).params["w"]
    np.testing.assert_allclose(unlike[0], alike[0], rtol=0, atol=1e-12)
    if name not in WITH_NOISE:
        lone = stepped(name, shapes, lambda grads: {"w": grads["w"][2]}).params["w"]
        np.testing.assert_allclose(alike[2], lone, rtol=0, atol=1e-9)


@every_rule
@pytest.mark.parametrize(("output_axis", "shape", "flat"), [(0, (6, 2, 3, 3), (6, 18)), (-1, (3, 3, 2, 6), (18, 6))])
def test_a_kernel_is_one_matrix(name, output_axis, shape, flat):
    kernel = stepped(name, {"w": shape}, output_axis=output_axis).params["w"]
    matrix = stepped(name, {"w": flat}, output_axis=output_axis).params["w"]
    window = 3 if name == "scion" else 1  # Its radius falls with the root of the window's size.
    np.testing.assert_allclose(window * kernel.reshape(flat), matrix, rtol=0, atol=1e-12)
    with pytest.raises(optgen.SpecError, match=r"set `stacked` .* `stacked_names`"):
        make(name, [np.zeros((4, 48, 32))], output_axis=output_axis)


@every_rule
def test_vectors_and_named_matrices_go_to_adamw(name):
    """The gradient is steady, so Adam moves every weight alike, however large its gradient is."""
    shapes = {"bias": (12,), "embed": (4, 3), "head": (3, 4), "layers.scale": (2, 6), "scalar": (), "hidden": (4, 3)}
    params = {key: np.zeros(shape) for key, shape in shapes.items()}
    group = {"params": ["head"], **({"use_muon": False} if name == "adamuon" else {"use_adamw": True})}
    opt = make(name, params, adamw_names=["embed"], stacked_names=["layers"], groups=[group])
    for _ in range(3):
        opt.step({key: 10 * np.arange(1.0, each.size + 1).reshape(each.shape) for key, each in params.items()})
    moved = params["bias"][0]
    assert moved < 0
    assert [key for key, param in params.items() if not np.allclose(param, moved, rtol=1e-4, atol=0)] == ["hidden"]


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("kl_soap", "max_precondition_dim"),
        ("psgd_kron", "max_size_triangular"),
        ("shampoo", "no_preconditioning_for_layers_with_dim_gt"),
        ("soap", "max_precondition_dim"),
        ("splus", "max_dim"),
    ],
)
def test_a_side_that_is_too_long_goes_without(name, limit):
    opt = stepped(name, {"wide": (3, 20), "tall": (20, 3)}, **{limit: 10})
    for state in opt.state.values():
        shapes = {each.shape[-2:] for each in state.values()}
        assert (3, 3) in shapes and (20, 20) not in shapes
    if name not in WITH_NOISE:
        turned = stepped(name, {"wide": (3, 20)}, lambda grads: {"tall": grads["wide"].T.copy()}, **{limit: 10})
        np.testing.assert_allclose(turned.params["tall"].T, opt.params["wide"], rtol=0, atol=1e-9)


@every_rule
def test_the_step_options_act_before_and_around_the_rule(name):
    shapes = {"w": (4, 4), "bias": (4,)}
    options = {"grad_scale": 8, "maximize": True, "skip_nonfinite": True, "max_grad_norm": 1}
    opt = make(name, {key: np.zeros(shape) for key, shape in shapes.items()}, **options)
    for step in range(5):
        before = contents(opt)
        opt.step({key: np.full(shape, np.nan) for key, shape in shapes.items()})
        assert contents(opt) == before
        opt.step({key: -8 * grad for key, grad in gradients(shapes, step).items()})

    def clipped(grads):
        norm = np.sqrt(sum((grad**2).sum() for grad in grads.values()))
        return {key: grad / (norm + 1e-6) for key, grad in grads.items()}

    for key, expected in stepped(name, shapes, clipped).params.items():
        np.testing.assert_allclose(opt.params[key], expected, rtol=0, atol=1e-9)


def train(opt, steps):
    """On a least-squares problem whose inputs have uneven scales. Returns the loss, as a share of that at zero."""
    inputs, solution, offsets = normal((128, 64), (32, 64), (32,))
    inputs *= np.logspace(0, -1, 64, dtype=np.float32)
    targets = inputs @ solution.T + offsets
    for _ in range(steps):
        errors = inputs @ np.float32(opt.params["w"]).T + np.float32(opt.params["bias"]) - targets
        opt.step({"w": errors.T @ inputs / 128, "bias": errors.mean(0)})
    return (errors**2).sum() / (targets**2).sum()


def model(dtype):
    return {"w": np.zeros((32, 64), dtype), "bias": np.zeros(32, dtype)}


@every_rule
def test_learns_as_fast_in_narrow_formats_and_resumes_exactly(name, tmp_path):
    exact = train(make(name, model(np.float32)), 30)
    assert exact < 0.5
    assert train(make(name, model(ml_dtypes.bfloat16)), 30) == pytest.approx(exact, rel=0.1)

    backend = "cpu" if name == "galore" else "numpy"  # The harness compiles the others.
    opt = make(name, model(ml_dtypes.bfloat16), backend, state_dtype="int8")
    train(opt, 15)
    opt.save(tmp_path / "state.safetensors")
    resumed = make(name, {key: param.copy() for key, param in opt.params.items()}, backend, state_dtype="int8")
    resumed.restore(tmp_path / "state.safetensors")
    assert train(opt, 15) == train(resumed, 15) == pytest.approx(exact, rel=0.1)
    assert contents(resumed) == contents(opt)


@every_rule
@pytest.mark.parametrize("scale", [0, 1e-15, 1e12])
def test_stays_finite_on_gradients_of_low_rank_and_any_scale(name, scale):
    opt = make(name, [np.zeros((6, 10), np.float32)])
    for step in range(8):
        left, right = normal((6, 1), (1, 10), seed=step // 4)
        opt.step([(scale if step < 6 else 1) * left * right])
    assert np.isfinite(opt.params[0]).all() and opt.params[0].any()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        *((name, {"precondition_frequency": 0}, "at least 1") for name in ("soap", "kl_soap")),
        *((name, {"rank": 0}, "at least 1") for name in ("dion", "galore")),
        ("apollo", {"rank": 0}, "from 1 to"),
        ("galore", {"update_proj_gap": -1}, "at least 1"),
        ("soap", {"max_precondition_dim": -5}, "cannot be negative"),
        ("shampoo", {"block_size": -1}, "size must be from 1"),
        ("shampoo", {"inverse_exponent_override": -2}, "cannot be negative"),
        ("galore", {"use_adamw": False}, "two axes"),
        ("adamuon", {"ns_coefficients": (8, -22, 15)}, "may diverge with `gram`"),
        ("scion", {"constraint": True, "weight_decay": 0.1}, "place of a weight decay"),
    ],
)
def test_refusals(name, settings, message):
    with pytest.raises(optgen.Error) as refusal:
        make(name, model(np.float32), **settings)
    assert message in str(refusal.value).splitlines()[0]  # The lines below quote the spec, and so every message.


@pytest.mark.parametrize("spec", ["graft(adam, shampoo)", "cautious(soap)", "lookahead(dion)"])
def test_learns_inside_a_wrapper(spec):
    assert train(optgen.load(spec)(model(np.float32), lr=0.1, backend="numpy"), 30) < 0.8


def test_an_embedding_with_unused_rows_has_an_eigenbasis_in_torch():
    """MKL's float32 eigh gives NaN, and no error, for one in eight of these Gram matrices as they stand."""
    for seed in range(30):
        torch.manual_seed(seed)
        opt = optgen.load("soap")([torch.zeros(256, 64)])
        opt.step([1e-2 * torch.randn(256, 64) * (torch.rand(256, 1) < 0.25) * 10 ** (-2 * torch.rand(256, 1))])
        basis = opt.state[0]["left.Q"]
        torch.testing.assert_close(basis.T @ basis, torch.eye(256), rtol=0, atol=1e-4)


def test_kron_learns_after_a_long_run_of_zero_gradients():
    """As an expert does that gets no tokens for a while."""
    opt = make("psgd_kron", [np.zeros((3, 4), np.float32)], pre_conditioner_update_probability=1)
    for _ in range(300):
        opt.step([np.zeros((3, 4), np.float32)])
    for _ in range(20):
        opt.step([opt.params[0] - 5])
    assert 0.5 < opt.params[0].mean() < 1.2
