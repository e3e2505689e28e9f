"""State of its own shape, in each place that state goes."""

import copy
import functools

import jax
import ml_dtypes
import numpy as np
import optax
import pytest
import torch

import optgen
from optgen.emit.python import export_module
from optgen.emit.python_module import execute
from optgen.optax.factory import spec_factory
from optgen.optimizer import optimizer_class
from optgen.torch.classes import spec_class
from tests.support.matrix_rules import LOW_RANK, MATRIX_RULES, ROTATED, TRIANGULAR
from tests.support.rules import contents, normal, spec_of

SHAPE = (2, 3, 32)  # wide, so that the eigenvectors are unique
START, *GRADS = normal(*[SHAPE] * 6)
each_rule = pytest.mark.parametrize("body", MATRIX_RULES.values(), ids=MATRIX_RULES)
PROJECTED = """
    state P = eye(2, rows)
    state m = zeros(2, columns)
    state v = zeros(2, columns)
    state narrow = zeros(2, rows)
    R = P @ grad
    m = 0.5 * m + R
    v = 0.5 * v + R * R
    narrow = 0.5 * narrow + R @ transpose(grad)
    param -= transpose(P) @ (m / (sqrt(v) + 1))
"""
spec = functools.cache(spec_of)


def stepped(body, grads, start=START, **settings):
    opt = optimizer_class(spec(body))([start.copy()], **{"backend": "numpy"} | settings)
    for grad in grads:
        opt.step([grad])
    return opt


def assert_ends_alike(found, body):
    np.testing.assert_allclose(found, stepped(body, GRADS).params[0], atol=2e-5)


@each_rule
@pytest.mark.parametrize("count", [0, 2])
def test_a_checkpoint_continues_the_run(body, count, tmp_path):
    first = stepped(body, GRADS[:count])
    first.save(tmp_path / "state.safetensors")
    second = stepped(body, [], first.params[0])
    second.restore(tmp_path / "state.safetensors")
    for grad in GRADS[count:]:
        second.step([grad])
    assert contents(second) == contents(stepped(body, GRADS))


def test_a_checkpoint_of_another_rank_is_refused_and_changes_nothing(tmp_path):
    body = "option rank = 2\nstate P = normal(rows, rank)\nparam -= P @ transpose(P) @ grad"
    stepped(body, GRADS[:1]).save(tmp_path / "state.safetensors")
    opt = stepped(body, GRADS[:1], rank=3)
    before = contents(opt)
    with pytest.raises(optgen.Error, match="rank=2, but this optimizer rank=3"):
        opt.restore(tmp_path / "state.safetensors")
    assert contents(opt) == before


@each_rule
@pytest.mark.parametrize("count", [0, 2])
def test_a_torch_state_dict_continues_the_run(body, count):
    param, make = torch.nn.Parameter(torch.tensor(START)), spec_class(spec(body))
    opt = make([param], backend="numpy")
    for index, grad in enumerate(GRADS):
        if index == count:
            saved, opt = copy.deepcopy(opt.state_dict()), make([param], backend="numpy")
            opt.load_state_dict(saved)
        param.grad = torch.tensor(grad)
        opt.step()
    assert_ends_alike(param.detach(), body)


def test_a_basis_that_is_filled_in_before_the_first_step_is_kept():
    opt = stepped(ROTATED, [])
    opt.state[0]["Q"][...] = np.eye(3)[::-1]
    opt.step(GRADS[:1])
    assert (opt.state[0]["Q"] == np.eye(3)[::-1]).all()


def test_an_optax_state_keeps_its_form_and_decomposes_under_conditions_only():
    tx = spec_factory(spec(ROTATED))()

    def step(held, grad):
        updates, state = tx.update(grad, held[1], held[0])
        return (optax.apply_updates(held[0], updates), state), None

    (param, state), _ = jax.lax.scan(step, (START, tx.init(START)), np.stack(GRADS))
    assert state.tensors["Q"].shape == (2, 3, 3)
    assert_ends_alike(param, ROTATED)

    def outside_conditions(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for inner in jax.extend.core.jaxprs_in_params(equation.params) if equation.primitive.name != "cond" else ():
                yield from outside_conditions(inner)

    always = set(outside_conditions(jax.make_jaxpr(step)((param, state), START).jaxpr))
    assert {"cond", "dot_general"} <= always and not {"eigh", "qr", "sort"} & always


def test_a_first_value_may_be_a_constant_for_some_leaves_only():
    rule = spec("state Q = eye(rows) if rows < 3 else 2 + zeros(1, 1)\nQ *= 3\nparam -= sum(Q) * grad")
    params, tx = [np.ones((2, 2), np.float32), np.ones((3, 2), np.float32)], spec_factory(rule)()
    module = execute(export_module(rule, "numpy", {}))
    updates, _ = tx.update(params, tx.init(params), params)
    for stepped in (optax.apply_updates(params, updates), module.step(params, params, module.init(params))[0]):
        assert [np.unique(each).tolist() for each in stepped] == [[-5], [-5]]


@pytest.mark.parametrize(("flavor", "body"), [*(("numpy", body) for body in MATRIX_RULES.values()), ("jax", LOW_RANK)])
def test_an_exported_module_steps_alike(flavor, body):
    module = execute(export_module(spec(body), flavor, {}))
    params, step = [START], jax.jit(module.step) if flavor == "jax" else module.step
    state = module.init(params)
    for grad in GRADS:
        params, state = step(params, [grad], state)
    assert_ends_alike(params[0], body)


@pytest.mark.parametrize(("state_dtype", "second_moment"), [(None, "bfloat16"), ("int8", "uint8")])
def test_narrow_formats_leave_matrices_and_factors_in_float32(state_dtype, second_moment):
    body = ROTATED + "    state basis = 0\n    basis = eigh(grad)[1] if step == 1 else basis"
    start, grad = normal((32, 32), (32, 32), dtype=ml_dtypes.bfloat16)
    state = stepped(body, [grad], start, state_dtype=state_dtype).state[0]
    assert [state[name].dtype.name for name in ("L", "Q", "basis", "v")] == [*["float32"] * 3, second_moment]


@pytest.mark.parametrize("backend", ["xla", "cpu", "emulated"])
def test_moments_of_their_own_shape_have_8_bits_and_the_same_ones_on_every_backend(backend):
    grads = [np.rint(4 * grad) for grad in GRADS[:2]]  # Whole numbers make the product exact.
    ours, reference = (stepped(PROJECTED, grads, state_dtype="int8", backend=each) for each in (backend, "numpy"))
    state = ours.state[0]
    assert [state[name].dtype.name for name in ("P", "m", "v", "narrow")] == ["float32", "int8", "uint8", "bfloat16"]
    assert state["m.scale"].shape == (2, 2, 1)
    np.testing.assert_equal(dict(state), dict(reference.state[0]))


@pytest.mark.parametrize("formats", [("int8", "float32"), ("float32", "int8")])
def test_moments_of_their_own_shape_change_format_in_mid_run(formats):
    opt = stepped(PROJECTED, GRADS[:3], state_dtype=formats[0])
    opt.groups[0]["state_dtype"] = formats[1]
    for grad in GRADS[3:]:
        opt.step([grad])
    exact = stepped(PROJECTED, GRADS).params[0] - START
    assert opt.state[0]["m"].dtype == formats[1]
    assert 0 < np.linalg.norm(opt.params[0] - START - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.parametrize("shape", [(2, 32, 64), (3, 40)])
def test_an_export_narrows_moments_of_their_own_shape_alike(shape):
    start, grad = normal(shape, shape)
    module = execute(export_module(spec(PROJECTED), "numpy", {"state_dtype": "int8"}))
    params, state = [start], module.init([start])
    for _ in range(2):
        params, state = module.step(params, [grad], state)
    np.testing.assert_allclose(params[0], stepped(PROJECTED, [grad] * 2, start, state_dtype="int8").params[0])


def test_a_skipped_step_leaves_the_first_decomposition_to_the_next():
    opt = stepped(ROTATED, [GRADS[0] * np.nan, *GRADS], skip_nonfinite=True, max_grad_norm=1e9, ema_decay=0.5)
    assert_ends_alike(opt.params[0], ROTATED)


def test_weights_to_evaluate_with_may_read_a_matrix():
    opt = stepped(TRIANGULAR + "    evaluate U @ param", GRADS)
    expected = opt.state[0]["U"] @ opt.params[0]
    opt.eval()
    np.testing.assert_allclose(opt.params[0], expected, atol=1e-6)


@each_rule
def test_a_sparse_gradient_is_made_dense_and_cannot_be_lazy(body):
    rows, dense = optgen.Rows(np.array([2, 0, 2]), GRADS[0][0]), np.zeros_like(START[0])
    np.add.at(dense, rows.indices, rows.values)
    assert contents(stepped(body, [rows] * 2, START[0])) == contents(stepped(body, [dense] * 2, START[0]))
    with pytest.raises(optgen.SpecError, match=r"(?s)cannot update rows lazily.*pass lazy=False"):
        stepped(body, [rows], START[0], lazy=True)
