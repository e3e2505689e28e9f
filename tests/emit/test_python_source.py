"""The emitted Python: how it reads, and the standalone modules."""

import ast
import re

import jax
import numpy as np
import pytest

import optgen
from optgen.emit.python import export_module
from optgen.emit.python_expressions import SPELLINGS
from optgen.emit.python_module import execute
from optgen.ir.ops import OPS
from optgen.language.resolve import load_spec
from tests.support.whole_array import EVERYTHING, draw, optimizer, spec_of

flavors = pytest.mark.parametrize("flavor", ["numpy", "jax"])


def test_every_operation_is_spelled():
    assert SPELLINGS.keys() == OPS.keys()


@pytest.mark.parametrize(
    "expression",
    [
        "param - (grad - param)",
        "param - grad - param",
        "param / (grad * param)",
        "(param + grad) * -grad",
        "(-param) ** grad",
        "-param ** grad",
        "(-2.0) ** grad",
        "(param ** grad) ** param",
        "param ** grad ** -param",
        "param % (grad % param)",
    ],
)
def test_an_expression_prints_as_it_was_written(expression):
    assert f"    param = {expression}\n" in export_module(spec_of(f"param = {expression}"), "numpy", {})


def test_the_spec_s_names_pass_from_value_to_value():
    source = export_module(spec_of("hyper β = 0.5\nstate m = 0\nm = β * m + grad\nparam -= m"), "numpy", {})
    lines = ["# m = beta * m + grad", "m = real(beta) * m + grad", "# param -= m", "param = param - m"]
    assert "".join(f"    {line}\n" for line in lines) in source


@flavors
def test_awkward_names_and_text_stay_harmless(flavor):
    spec = spec_of(
        '''
        """A backslash \\\\N, a "quote", {{ braces }} and é."""
        hyper np = 2
        require np > 1, "it's {{ too }} small\\\\"
        state tensor = 1
        f32 = grad * np
        model = f32 + tensor
        len = model * model
        é = len + len
        e = é * é
        tensor = e + é
        param -= tensor + numel
        '''
    )
    source = export_module(spec, flavor, {})
    module, params = execute(source), [np.ones(1, "f4")]
    assert source.isascii()
    assert spec.docstring in module.__doc__
    assert module.step(params, params, module.init(params))[0][0][0] == 1 - (18 * 18 + 18) - 1
    with pytest.raises(ValueError, match=re.escape("it's {{ too }} small")):
        module.init(params, np=0)


@flavors
def test_a_standalone_module_steps_as_the_runtime_does(flavor):
    shapes, settings = [(2, 3, 2), (3,)], {"lr": 0.3, "seed": 9, "max_grad_norm": 2.0}
    module = execute(export_module(spec_of(EVERYTHING), flavor, settings))
    step = jax.jit(module.step) if flavor == "jax" else module.step
    opt = optimizer(EVERYTHING, draw(shapes, 0), "numpy", **settings)
    params = first = draw(shapes, 0)
    state = module.init(params)
    for seed, weight in [(1, None), (2, [np.full((2, 1), 3, "f4"), np.full(1, 2, "f4")])]:
        opt.step(draw(shapes, seed), max_grad_norm=seed, weight=weight)
        params, state = step(params, draw(shapes, seed), state, max_grad_norm=float(seed), weight=weight)
    for ours, theirs in zip(params, opt.params, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)
    assert state["reports"]["grad_norm"] == pytest.approx(opt.grad_norm)
    assert (state["tensors"][0]["step"].dtype, state["tensors"][0]["step"]) == (np.int32, 2)
    np.testing.assert_array_equal(first[0], draw(shapes, 0)[0])


@flavors
def test_a_standalone_module_picks_variants_and_refuses_the_rest(flavor):
    body = """
        hyper momentum = 0 in [0, 1)
        option frozen = none
        if momentum != 0:
            state m = 0
            grad += m
        if not named(frozen):
            param -= grad
    """
    module = execute(export_module(spec_of(body), flavor, {"frozen": ["^b"]}))
    params = {"a": np.ones(2, "f4"), "b": np.ones(2, "f4")}
    state = module.init(params)
    assert {name: x[0] for name, x in module.step(params, params, state)[0].items()} == {"a": 0, "b": 1}
    for hypers, message in [
        ({"momentum": 0.5}, "not compiled for"),
        ({"momentum": 2}, "must be in"),
        ({"max_grad_norm": 1.0}, "compile again"),
        ({"rate": 1.0}, "no hyper `rate`"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            module.step(params, params, state, **hypers)
    with pytest.raises(ValueError, match="shape"):
        module.step(params, params | {"a": np.ones(1, "f4")}, state)
    with pytest.raises(ValueError, match="float16"):
        module.init({"a": np.ones(2, "f2")})


def test_a_hyper_without_a_number_must_be_given_to_each_step():
    spec = spec_of('hyper lr\nrequire lr > 0, "too small"\nparam -= lr * grad')
    module, params = execute(export_module(spec, "numpy", {"lr": lambda count: 0.1})), [np.ones(1, "f4")]
    assert module.step(params, params, module.init(params), lr=0.25)[0][0] == 0.75
    with pytest.raises(TypeError, match="needs a value for `lr`"):
        module.step(params, params, module.init(params))


def pasted(source, name="update"):
    """The function by itself, as in a notebook."""
    (function,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == name)
    names = {"np": np, "jax": jax, "jnp": jax.numpy}
    exec(ast.unparse(function), names)
    return names[name]


@flavors
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-14)])
def test_adamw_s_update_can_be_pasted_and_follows_the_dtype(flavor, dtype, tolerance):
    source = export_module(load_spec("adamw"), flavor, {})
    module, update, state = execute(source), pasted(source), {}
    (param,) = params = [x.astype(dtype) for x in draw([(3, 2)], 0)]
    opt = optgen.load("adamw")([param.copy()], lr=0.1, betas=(0.8, 0.9), backend="numpy")
    with jax.enable_x64(dtype == "float64"):
        whole = module.init(params)
        for seed in (1, 2, 3):
            grads = [x.astype(dtype) for x in draw([(3, 2)], seed)]
            opt.step(grads)
            param, state = update(param, grads[0], state, lr=0.1, betas=(0.8, 0.9))
            params, whole = module.step(params, grads, whole, lr=0.1, betas=(0.8, 0.9))
    assert param.dtype == state["exp_avg"].dtype == whole["tensors"][0]["exp_avg"].dtype == dtype
    np.testing.assert_allclose([param, params[0]], [opt.params[0]] * 2, rtol=tolerance)


@flavors
def test_products_follow_the_dtype_too(flavor):
    module = execute(export_module(spec_of("param -= grad @ transpose(sum(grad, per=column))"), flavor, {}))
    grad = np.random.default_rng(0).normal(size=(3, 4))
    with jax.enable_x64(True):
        param, _ = module.update(np.zeros((3, 4)), grad, {})
    np.testing.assert_allclose(param, np.tile(-grad @ grad.sum(0)[:, None], 4), rtol=1e-13)


def test_a_rule_that_reads_machine_eps_takes_only_its_own_dtype():
    with pytest.raises(ValueError, match="float64"):
        execute(export_module(spec_of("param -= grad + machine_eps"), "numpy", {})).init([np.ones(1)])


@pytest.mark.parametrize("name", ["adafactor", "muon", "prodigy", "adagrad", "sgld"])
def test_every_module_has_an_update_for_one_tensor(name):
    update, (param,), state = execute(export_module(load_spec(name), "numpy", {})).update, draw([(4, 3)], 0), {}
    opt = optgen.load(name)([param.copy()], lr=0.5, backend="numpy")
    for seed in (1, 2, 3):
        opt.step(draw([(4, 3)], seed))
        param, state = update(param, *draw([(4, 3)], seed), state, lr=0.5)
    np.testing.assert_array_equal(param, opt.params[0])


def test_update_gives_narrow_arrays_back_as_they_are_stored():
    update = execute(export_module(load_spec("sgd"), "numpy", {"master_weights": True}, "bfloat16")).update
    param, state, grad = np.ones(1, "bfloat16"), {}, np.ones(1, "bfloat16")
    for _ in range(8):
        param, state = update(param, grad, state, lr=2**-10)
    assert (param.dtype, param[0]) == ("bfloat16", 1 - 2**-7)


@flavors
def test_a_loop_stays_a_loop(flavor):
    source = export_module(load_spec("muon"), flavor, {"ns_steps": 7})
    assert source.count("for _ in range(7):") == source.count("# B = ") > 0


def assert_steps_as_the_runtime(name, flavor, shapes, grads_of, is_sparse=False, **settings):
    module = execute(export_module(load_spec(name), flavor, settings, is_sparse=is_sparse))
    opt = optgen.load(name)(draw(shapes, 0), backend="numpy", **settings)
    params = draw(shapes, 0)
    state, step = module.init(params), jax.jit(module.step) if flavor == "jax" else module.step
    for seed in (1, 2, 3):
        opt.step(grads_of(seed))
        params, state = step(params, grads_of(seed), state)
    for ours, theirs in zip(params, opt.params, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5 if flavor == "jax" else 0, atol=1e-6 * (flavor == "jax"))
    return state


@flavors
def test_8_bit_state_goes_to_the_tensors_that_have_room_for_it(flavor):
    shapes = [(2, 64), (2, 5)]
    state = assert_steps_as_the_runtime("adamw", flavor, shapes, lambda seed: draw(shapes, seed), state_dtype="int8")
    assert [each["exp_avg"].dtype == np.int8 for each in state["tensors"]] == [True, False]


@flavors
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("adam", {}),
        ("adagrad", {"lazy": True, "initial_accumulator_value": 0.5}),
        ("rowwise_adagrad", {}),
        ("tpu_momentum", {"lazy": True, "use_gradient_accumulation": False}),
    ],
)
def test_a_table_may_have_a_sparse_gradient_beside_a_dense_one(flavor, name, settings):
    def grads_of(seed):
        values, dense = draw([(4, 3), (2, 3)], seed)
        ids = np.array([seed, 0, optgen.PADDING_ID, seed])
        bags = optgen.Bags(ids, np.array([0, 0, 3]), values[:3], values[:, 0])
        return [bags if seed % 2 else optgen.Rows(ids, values), dense]

    assert_steps_as_the_runtime(name, flavor, [(5, 3), (2, 3)], grads_of, is_sparse=True, **settings)


@flavors
def test_sparse_rows_are_checked(flavor):
    dense, sparse = (execute(export_module(load_spec("sgd"), flavor, {}, is_sparse=each)) for each in (False, True))
    params, row = [np.ones((3, 2), "f4")], np.ones((1, 2), "f4")
    for module, grad, message in [
        (dense, ([0], row), "--sparse"),
        (sparse, ([-1], row), "outside"),
        (sparse, ([3], row), "outside"),
        (sparse, ([0.0], row), "integer"),
        (sparse, ([0, 1], row), "a row of shape"),
        (sparse, ([0, 1], None, row, None), "a row of shape"),
        (sparse, ([0, 1], [1], row, None), "do not rise"),
        (sparse, ([0, 1], [0], row, [1.0]), "a weight for each id"),
    ]:
        with pytest.raises(ValueError, match=message):
            module.step(params, [grad], module.init(params))


def test_an_input_that_the_rule_insists_on_is_required():
    module = execute(export_module(spec_of("input h\ninput loss per model\nparam -= h * loss"), "numpy", {}))
    params = [np.ones(1, "f4")]
    assert module.step(params, params, module.init(params), h=params, loss=3)[0][0] == -2
    with pytest.raises(TypeError, match="takes the inputs"):
        module.step(params, params, module.init(params), loss=3)


@flavors
def test_a_standalone_module_does_not_truncate_state_that_was_set_to_integers(flavor):
    body = """
        state element = 0
        state tensor = 0 per tensor
        state model = 0 per model
        element += 0.5
        tensor += 0.5
        model += 0.5
        param -= grad
    """
    module, params = execute(export_module(spec_of(body), flavor, {})), [np.ones(2, "f4")]
    state = module.init(params)
    state["tensors"][0] |= {"element": np.array([1, 1]), "tensor": 1}
    state["model"]["model"] = np.array(1)
    _, state = (jax.jit(module.step) if flavor == "jax" else module.step)(params, params, state)
    (own,) = state["tensors"]
    assert [*own["element"], own["tensor"], state["model"]["model"]] == [1.5] * 4


@flavors
def test_a_standalone_module_refuses_state_of_another_shape(flavor):
    body = "state m = 0\nstate r = 0 per row\nstate d = 0 per model\nm += grad\nr += 1\nd += 1\nparam -= m * r * d"
    module, params = execute(export_module(spec_of(body), flavor, {})), {"w": np.ones((2, 3), "f4")}
    for key, shape in (("m", (3, 2)), ("r", (1, 2)), ("step", (3,))):
        state = module.init(params)
        state["tensors"]["w"][key] = np.zeros(shape, "f4")
        with pytest.raises(ValueError, match=f"the state `{key}` of parameter w must be an array of shape"):
            module.step(params, params, state)
    with pytest.raises(ValueError, match="of the model must be"):
        module.step(params, params, module.init(params) | {"model": {}})


@flavors
@pytest.mark.parametrize("number", [1, True, 1.0, np.int8(1), np.float16(1)])
def test_a_scalar_state_may_be_set_to_any_kind_of_number(flavor, number):
    module = execute(export_module(spec_of("state total = 0 per tensor\ntotal += 2**-20\nparam -= grad"), flavor, {}))
    params = [np.ones(2, "f4")]
    state = module.init(params)
    dtypes = jax.tree.map(lambda x: x.dtype, state["tensors"])
    state["tensors"][0] = {"total": number, "step": 3}
    tensors = module.step(params, params, state)[1]["tensors"]
    assert tensors == [{"total": 1 + 2**-20, "step": 4}]
    assert jax.tree.map(lambda x: x.dtype, tensors) == dtypes
