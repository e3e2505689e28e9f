"""JAX arrays through the runtime, the standalone module under JAX's transformations, and the StableHLO export."""

import dataclasses
import io
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import optgen
from optgen.check import replay
from optgen.emit.python import export_module
from optgen.emit.python_module import execute
from optgen.emit.stablehlo import emit_stablehlo, export_step
from optgen.language.resolve import load_spec
from optgen.runtime.whole_array_xla import jitted
from tests.support.whole_array import EVERYTHING, assert_same_run, draw, optimizer, spec_of

pytestmark = pytest.mark.filterwarnings("error")

RHO = """
    hyper beta = 0.999
    param = 2 / (1 - beta) - 1 - 2 * step * beta ** step / (1 - beta ** step)
"""


def test_jax_arrays_are_replaced_and_hypers_never_retrace():
    first = [jnp.asarray(x) for x in draw([(3, 2), ()], 0)]
    ours, reference = optgen.load("adamw")(first), optgen.load("adamw")(draw([(3, 2), ()], 0), backend="numpy")
    traces = []
    for seed, lr in enumerate([0.1, 0.2, 0.3]):
        assert ours.step(draw([(3, 2), ()], seed), lr=lr) is True
        reference.step(draw([(3, 2), ()], seed), lr=lr)
        traces.append(jitted(ours._engine._prepared[0].runner.rule)._cache_size())
    assert len(set(traces)) == 1
    assert ours.params[0].dtype == jnp.float32
    assert_same_run(ours, reference)
    np.testing.assert_array_equal(first[0], draw([(3, 2)], 0)[0])


def test_batches_of_similar_size_share_a_trace():
    ours, reference = (optgen.load("sparse_adam")([xp.ones((9, 2), "float32")]) for xp in (jnp, np))
    traces = set()
    for count in (3, 0, 200, 256):
        for opt in (ours, reference):
            opt.step([optgen.Rows(np.arange(count) % 9, *draw([(count, 2)], count))])
        traces.add(jitted(ours._engine._prepared[0].runner.rule)._cache_size())
    assert len(traces) == 1
    assert_same_run(ours, reference)


def test_jax_arrays_skip_evaluate_and_resume():
    make = lambda params: optgen.load("sgd")(params, lr=jnp.float32(0.5), ema_decay=0.5)  # noqa: E731
    opt, grads = make([jnp.ones(2)]), [jnp.ones(2)]
    assert not opt.step(grads, update_signal=jnp.array(False))
    assert opt.step(grads, update_signal=jnp.array(True))
    opt.eval()
    assert opt.params[0].tolist() == [0.75, 0.75]
    opt.train()
    resumed = make(opt.params)
    resumed.load_state_dict(opt.state_dict())
    assert_same_run(resumed, opt, tolerance=0)
    assert resumed.params[0].tolist() == [0.5, 0.5]


def test_the_runtime_refuses_tracers():
    opt = optgen.load("sgd")([jnp.ones(2)])
    with pytest.raises(optgen.ArrayError, match="traced"):
        jax.jit(opt.step)([jnp.ones(2)])


def test_scalars_keep_float64_accuracy_under_every_transformation():
    """In float32, this value of RAdam's comes out as 1, 3, 1.03."""
    module = execute(export_module(spec_of(RHO), "jax", {}))

    def three_steps(param):
        def step(carry, _):
            carry = module.step(carry[0], param, carry[1])
            return carry, carry[0]

        return jax.lax.scan(step, (param, module.init(param)), length=3)[1]

    assert not jax.config.jax_enable_x64
    assert jax.eval_shape(three_steps, jnp.zeros(())).dtype == jnp.float32
    np.testing.assert_allclose(jax.jit(jax.vmap(three_steps))(jnp.zeros(2)), [[1, 1.9994998, 2.998666]] * 2, rtol=1e-6)


def compiled_from(text, exported):
    """The exported function, with its module replaced by the one in the text."""
    with mlir.make_ir_context():
        bytecode = io.BytesIO()
        mlir.ir.Module.parse(text).operation.write_bytecode(bytecode)
    return dataclasses.replace(exported, mlir_module_serialized=bytecode.getvalue()).call


def test_the_stablehlo_text_runs_on_any_shape():
    spec, settings = spec_of(EVERYTHING), {"seed": 3}
    text = emit_stablehlo(spec, settings, ["a, b, c"])
    assert text == emit_stablehlo(spec, settings, ["a, b, c"])
    assert "loc(" not in text
    call = compiled_from(text, export_step(spec, settings, ["a, b, c"]))
    for shape in [(2, 3, 4), (5, 1, 2)]:
        (param,), (grad,) = draw([shape], 0), draw([shape], 1)
        opt = optimizer(EVERYTHING, [param.copy()], "numpy", lr=0.3, **settings)
        weight = np.full((shape[0], 1), 2, "f4")
        given = {
            "inputs": [{"weight": weight}],
            "grads": [grad],
            "hypers": {"lr": np.float64(0.3)},
            "model": dict(opt.model_state),
            "tensors": [{"param": param, **opt.state[0]}],
        }
        with jax.enable_x64(True):
            result = np.asarray(call(given)["tensors"][0]["param"])
        opt.step([grad], weight=[weight])
        np.testing.assert_allclose(result, opt.params[0], rtol=1e-5, atol=1e-6)


def test_products_that_depend_on_the_shape_are_exported_under_a_constraint():
    assert "// Requires rows <= columns.\n" in emit_stablehlo(load_spec("muon"), {"ns_steps": 1})
    with pytest.raises(optgen.SettingError, match="as numbers"):
        emit_stablehlo(load_spec("muon"), {"ns_steps": 1}, ["a, b"])


def test_the_stablehlo_header_shows_the_rule_s_conditions():
    body = """
        hyper lr = 0.1
        require shape[0] > 2, "too few rows"
        if step > 3:
            for _ in range(2):
                grad *= lr
        else:
            grad += 1
        param -= grad
    """
    header = [line[3:] for line in emit_stablehlo(spec_of(body), {}).splitlines() if line.startswith("//")]
    assert header[1:9] == [
        "Requires (2 < shape[0]).",
        "The rule:",
        "    if step > 3:",
        "        for _ in range(2):",
        "            grad *= lr",
        "    if not (step > 3):",
        "        grad += 1",
        "    param -= grad",
    ]


def test_a_master_weight_and_its_rounding_come_from_one_value():
    """In this case one weight lands on a tie, where two fusions that contract differently would part."""
    tensors = [{"grouped": True, "seed": 98}, {"shape": [4097, 3], "dtype": "float16", "seed": 25}]
    tensors = [tensor | {"grads": ["normal"] * 3} for tensor in tensors]
    settings = {"settings": {"master_weights": True, "lr": 10.0}, "group": {"skip_nonfinite": True}, "steps": [{}] * 3}
    report = replay(load_spec("radam"), json.dumps({"backend": "xla", "tensors": tensors, **settings}))
    assert report.passed, str(report)


@pytest.mark.parametrize("flavor", ["numpy", "jax"])
def test_a_standalone_module_keeps_state_that_was_filled_in(flavor):
    body = "state m = param\nstate d = norm(grad, per=model) per model\nm += d\nparam -= m"
    module, params = execute(export_module(spec_of(body), flavor, {})), [np.full(2, 1.5, "float32")] * 2
    state = module.init(params)
    state["tensors"][0]["m"] = np.zeros(2, "float32")
    assert [x["m"].tolist() for x in module.step(params, params, state)[1]["tensors"]] == [[3, 3], [4.5, 4.5]]
    state["model"]["d"] = np.zeros_like(state["model"]["d"])
    assert [x["m"].tolist() for x in module.step(params, params, state)[1]["tensors"]] == [[0, 0], [1.5, 1.5]]


def test_the_stablehlo_export_keeps_a_nan_in_an_extreme():
    exported = export_step(spec_of("param -= amax(grad)"), {})
    grad = np.ones((64, 64), "float32")
    grad[0, 3] = np.nan
    given = {
        "grads": [grad],
        "hypers": {},
        "inputs": [{}],
        "model": {},
        "tensors": [{"param": grad[::-1], "step": 0.0}],
    }
    with jax.enable_x64(True):
        assert np.isnan(exported.call(given)["tensors"][0]["param"]).all()
