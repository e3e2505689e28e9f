"""Optimizers that call optimizers."""

import numpy as np
import pytest

import optgen
from optgen.language.resolve import load_spec

SHAPES = {"w": (6, 4), "b": (5,)}


def arrays(seed, shapes=SHAPES, dtype="float64"):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(dtype) for name, shape in shapes.items()}


def run(spec, steps=3, shapes=SHAPES, dtype="float64", **settings):
    opt = optgen.load(spec)(arrays(0, shapes, dtype), backend="numpy", **settings)
    for step in range(steps):
        opt.step(arrays(1 + step, shapes, dtype))
    return opt


def assert_same_weights(first, second):
    for name in first.params:
        np.testing.assert_array_equal(first.params[name], second.params[name])


def calling(*names, body):
    imports = "".join(f"from {name} import {name}\n" for name in names)
    return f"{imports}optimizer caller:\n" + "".join(f"    {line}\n" for line in body.splitlines())


@pytest.fixture
def save(tmp_path):
    def write(name, text):
        (tmp_path / f"{name}.opt").write_text(text)
        return str(tmp_path / f"{name}.opt")

    return write


@pytest.fixture
def identity(save):
    return save("identity", "optimizer identity(rule):\n    param += rule(grad) as self\n")


@pytest.mark.parametrize("name", ["adamw", "lamb", "adafactor", "prodigy", "schedule_free_adamw", "asgd", "muon_adamw"])
def test_a_rule_that_is_passed_on_keeps_its_results_and_its_state(identity, name):
    shapes = SHAPES | {"kernel": (8, 2, 3, 3)}
    plain, wrapped = (run(spec, shapes=shapes, dtype="float32") for spec in (name, f"{identity}({name})"))
    assert_same_weights(plain, wrapped)
    assert (plain.state["w"].keys(), plain.model_state.keys()) == (
        wrapped.state["w"].keys(),
        wrapped.model_state.keys(),
    )
    plain.eval()
    wrapped.eval()
    assert_same_weights(plain, wrapped)


def test_a_change_is_not_rounded_to_the_weights():
    body = "state seen = 0\nseen = adamw(grad, lr=1e-12, weight_decay=0.5)\nparam += seen"
    opt = run(calling("adamw", body=body), steps=1, dtype="float32")
    expected = -1e-12 * (np.sign(arrays(1)["w"]) + 0.5 * arrays(0)["w"])
    np.testing.assert_allclose(opt.state["w"]["seen"], expected, rtol=1e-3, atol=2e-16)


def test_each_call_has_its_own_state_and_leaves_the_callers_values():
    body = "a = sgd(grad, lr=1, momentum=0.5, weight_decay=1)\nparam += a + sgd(2 * grad, lr=1, momentum=0.5) - grad"
    opt = run(calling("sgd", body=body), steps=1)
    weights, gradient = arrays(0)["w"], arrays(1)["w"]
    np.testing.assert_allclose(opt.state["w"]["sgd.momentum_buffer"], gradient + weights)
    np.testing.assert_allclose(opt.state["w"]["sgd.2.momentum_buffer"], 2 * gradient)
    np.testing.assert_allclose(opt.params["w"], -4 * gradient)


def test_an_imported_rule_keeps_its_defaults():
    spec = calling(
        "lion", body="hyper lr = 0.1\nhyper weight_decay = 0.5\nparam += lion(grad, lr=lr + 0 * weight_decay)"
    )
    assert list(load_spec(spec).settings) == ["lr", "weight_decay"]
    assert_same_weights(run(spec), run("lion", lr=0.1))


@pytest.mark.parametrize("call", ["muon(grad)", "through(grad)"])
def test_a_caller_has_the_options_that_describe_the_tensors(call):
    """Or through optax, a called rule would take a kernel's first axis for its outputs."""
    spec = calling("muon", body=f"param += {call}") + "def through(g):\n    return muon(g)\n"
    assert list(load_spec(spec).settings) == ["stacked", "stacked_names", "output_axis"]
    settings = {"shapes": {"kernel": (3, 3, 2, 8)}, "output_axis": -1}
    assert_same_weights(run(spec, **settings), run("muon", **settings))


def test_a_setting_may_be_computed_in_the_step():
    opt = run(calling("adamw", body="param += adamw(grad, lr=norm(grad), eps=0, weight_decay=0)"), steps=1)
    np.testing.assert_allclose(
        opt.params["w"], arrays(0)["w"] - np.linalg.norm(arrays(1)["w"]) * np.sign(arrays(1)["w"])
    )


def test_a_wrapper_has_the_settings_that_its_calls_do_not_give(save):
    pair = (
        "optimizer pair(a, b):\n    hyper size = 2\n    param += size * a(grad, eps=1) + lr * b(grad, nesterov=false)\n"
    )
    settings = load_spec(f"{save('pair', pair)}(adamw, sgd)").settings
    assert list(settings) == ["size", "lr", "betas", "weight_decay", "amsgrad", "momentum", "dampening"]
    assert settings["weight_decay"].default == 0.01


def test_one_setting_has_the_range_that_both_rules_allow(save):
    narrow = save("narrow", "optimizer narrow:\n    hyper lr = 0.5 in (0.1, 1]\n    param -= lr * grad\n")
    rate = load_spec(f"graft(sgd, {narrow})").settings["lr"]
    assert (rate.default, str(rate.bounds)) == (0.5, "(0.1, 1]")


@pytest.mark.parametrize(
    ("second", "name", "value"), [("adan", "betas", (0.5, 0.6, 0.7)), ("adafactor", "eps", (0.5, 0.25))]
)
def test_settings_of_different_forms_stay_apart(second, name, value):
    first = {"betas": (0.8, 0.9), "eps": 0.1}[name]
    opt = run(f"graft(adam, {second})", **{name: first, f"direction_{name}": value})
    shared = "eps=1e-8" if name == "betas" else "lr=1e-3"
    body = f"size, way = adam(grad, {name}={first}), {second}(grad, {name}={value}, {shared})\n"
    by_hand = run(calling("adam", second, body=body + "param += norm(size) / norm(way) * way"))
    np.testing.assert_allclose(opt.params["w"], by_hand.params["w"], rtol=1e-12)
    assert load_spec(f"graft(adam, {second})").settings[f"direction_{name}"].default == (
        load_spec(second).settings[name].default
    )


def test_a_wrappers_own_setting_must_suit_its_rule(save):
    wrapper = save("single", "optimizer single(rule):\n    hyper betas = 0.9\n    param += betas * rule(grad)\n")
    with pytest.raises(optgen.SpecError, match="`betas` cannot be one setting"):
        load_spec(f"{wrapper}(adam)")


def test_a_wrappers_names_do_not_meet_its_rules_settings(save):
    rule = calling(body="hyper decay = 2\nhyper mean = 3\nhyper rule = 4\nparam -= decay * mean * rule * grad")
    opt = run(f"cautious({save('r', rule)})", steps=1, decay=1)
    np.testing.assert_allclose(opt.params["w"], arrays(0)["w"] - 12 * arrays(1)["w"])


def test_a_file_applies_wrappers():
    text = "from wrappers import agc, lookahead\n" + calling("lion", body="param += lookahead(agc(lion))(grad, lr=0.1)")
    assert_same_weights(run(text, steps=6), run("lookahead(agc(lion))", steps=6, lr=0.1))


def test_a_wrapper_applies_wrappers_to_its_rule(save):
    both = save(
        "both", "from wrappers import agc, cautious\noptimizer both(rule):\n    param += agc(cautious(rule))(grad)\n"
    )
    settings = {"lr": 0.1, "agc_clipping": 0.5}
    assert_same_weights(run(f"{both}(lion)", **settings), run("agc(cautious(lion))", **settings))


def test_inputs_reports_skips_and_defaults_reach_through_a_wrapper(save):
    text = """optimizer inner:
    hyper limit = 100
    input loss per model
    default max_grad_norm = limit
    report doubled = 2 * loss
    if loss < 0:
        skip
    param -= loss * grad
"""
    opt = optgen.load(f"lookahead({save('inner', text)})")([np.zeros(4)], limit=1, backend="numpy")
    assert opt.step([np.ones(4)], loss=3.0)
    assert not opt.step([np.ones(4)], loss=-1.0)
    assert opt.reports["rule.doubled"] == -2
    np.testing.assert_allclose(opt.params[0], -1.5, rtol=1e-5)


def test_a_callers_evaluate_holds_wherever_it_stands():
    opt = run(calling("asgd", body="evaluate 2 * param\nparam += asgd(grad)"))
    expected = 2 * opt.params["w"]
    opt.eval()
    np.testing.assert_array_equal(opt.params["w"], expected)


def test_a_view_ends_with_its_call():
    text = """def flat_norm(x):
    view (1, -1)
    return x / norm(x, per=row)

optimizer caller:
    param -= ndim * flat_norm(grad)
"""
    shapes = {"w": (2, 3, 4)}
    gradient = arrays(1, shapes)["w"]
    expected = arrays(0, shapes)["w"] - 3 * gradient / np.linalg.norm(gradient)
    np.testing.assert_allclose(run(text, steps=1, shapes=shapes).params["w"], expected)


def test_a_product_leaves_its_view_with_the_tensors_shape():
    text = "def f(x):\n    view (4, -1)\n    return x @ transpose(x) @ x\n" + calling(body="param = f(grad)")
    shapes = {"w": (2, 3, 4)}
    matrix = arrays(1, shapes)["w"].reshape(4, 6)
    np.testing.assert_allclose(run(text, 1, shapes).params["w"].reshape(4, 6), matrix @ matrix.T @ matrix)


def test_rules_that_view_a_tensor_differently_are_refused():
    shapes = {"kernel": (4, 2, 3, 3)}
    with pytest.raises(optgen.SpecError, match=r"(?s)differently \('kernel' has shape \(4, 2, 3, 3\)\).*flatten_k"):
        run("agc(adafactor)", shapes=shapes)
    assert_same_weights(run("agc(adafactor)", shapes=shapes, unclipped_names="kernel"), run("adafactor", shapes=shapes))
    assert_same_weights(run("agc(muon)", shapes=shapes, agc_clipping=1e9), run("muon", shapes=shapes))


@pytest.mark.parametrize("wrapper", ["agc", "centralize"])
@pytest.mark.parametrize(("output_axis", "flat"), [(0, (4, 36)), (-1, (48, 3))])
def test_flattened_kernels_are_stepped_as_matrices(wrapper, output_axis, flat):
    kernel = run(f"{wrapper}(flatten_kernels(adafactor))", shapes={"w": (4, 4, 3, 3)}, output_axis=output_axis)
    matrix = run(f"{wrapper}(adafactor)", shapes={"w": flat}, output_axis=output_axis)
    np.testing.assert_allclose(kernel.params["w"].reshape(flat), matrix.params["w"], rtol=1e-12)
    assert kernel.state["w"]["row_var"].shape == (flat[0], 1)


def test_a_requirement_of_a_bundled_rule_points_at_the_call():
    with pytest.raises(optgen.SpecError) as caught:
        run(calling("muon", body="param += muon(grad)"))
    (fault,) = caught.value.diagnostics
    assert fault.span.source.text[fault.span.start : fault.span.end] == "muon(grad)"
    assert fault.notes[0][0].source.path == "specs/muon.opt"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("param += adamw(grad, lr=-1)", r"`lr` must be in \[0, inf\)"),
        ("param += adamw(grad, betas=0.9)", "`betas` must be a tuple of 2"),
        ("param += adamw(grad, amsgrad=3)", "`amsgrad` must be true or false"),
        ("param += adamw(grad, lr=none)", r"(?s)this is none.*<spec>:3:14.*it arises here.*specs/adamw.opt"),
        ("param += adamw(grad) as self + adamw(grad) as self", "another state is saved as `exp_avg` too"),
        ("if norm(grad) > 1:\n    param += adamw(grad)", "a state can stand under conditions on options"),
    ],
)
def test_bad_calls(body, message):
    with pytest.raises(optgen.SpecError, match=message):
        run(calling("adamw", body=body))


@pytest.mark.parametrize(
    ("update", "factor"),
    [
        ("param *= 1 - 0.25\nparam -= grad", -0.25),
        ("param -= grad\nparam *= 0.5", -0.5),
        ("param = (param - grad) / 2", -0.5),
        ("param -= 0.5 * (grad + 0.25 * param) / 2", -0.0625),
        ("param -= grad + (0.25 * param if step > 0 else 0)", -0.25),
        ("grad += 0.25 * param\nparam -= grad", 0),
        ("state m = 0\nm += grad + 0.25 * param\nparam -= m", 0),
        ("param -= 0.5 * param * grad", 0),
        ("param = lerp(param, grad, 0.25)", 0),
    ],
)
def test_split_decay(save, update, factor):
    inner = save("inner", calling(body=update))
    parts = "state decay = 0\nstate rest = 0\ndecay, rest = split_decay(rule(grad))\nparam += decay + rest"
    wrapper = save("parts", calling(body=parts).replace("caller", "parts(rule)"))
    opt = run(f"{wrapper}({inner})", steps=1)
    np.testing.assert_allclose(opt.state["w"]["decay"], factor * arrays(0)["w"])
    np.testing.assert_allclose(opt.params["w"], run(inner, steps=1).params["w"])


def test_same_sign():
    values = np.array([-np.inf, -1e-30, 0, 1e-30, 2, np.nan], "float32")
    weights, gradient = (np.ascontiguousarray(each) for each in np.meshgrid(values, values))
    expected = np.sign(weights) * np.sign(gradient) > 0
    opt = optgen.load(calling(body="param = same_sign(param, grad)"))([weights], backend="numpy")
    opt.step([gradient])
    np.testing.assert_array_equal(opt.params[0], expected)


def test_as_self_is_an_ordinary_prefix_for_a_def_as_in_old_checkpoints():
    text = "def f(g):\n    state m = 0\n    m += g\n    return m\noptimizer old:\n    param -= f(grad) as self\n"
    opt = optgen.load(text)(arrays(0), backend="numpy")
    opt.step(arrays(1))
    assert set(opt.state["w"]) == {"self.m", "step"}


@pytest.mark.parametrize("kind", ["hyper", "option"])
def test_a_setting_called_stats_hides_the_step_option(kind):
    text = f"optimizer old:\n    {kind} stats = 2\n    param -= stats * grad\n"
    for stats in (2, 3):
        opt = run(text, steps=1, **{"stats": stats} if stats != 2 else {})
        np.testing.assert_array_equal(opt.params["w"], arrays(0)["w"] - stats * arrays(1)["w"])
        assert not opt.reports
    if kind == "option":
        with pytest.raises(optgen.CheckpointError, match="stats=3"):
            run(text).load_state_dict(opt.state_dict())


@pytest.mark.parametrize("name", ["grad_norms", "param_norms"])
def test_stats_does_not_overwrite_a_report_of_the_rule(name):
    text = f"optimizer own:\n    report {name} = amax(grad)\n    param -= grad\n"
    assert run(text, steps=1).reports[name]["w"] == arrays(1)["w"].max()
    with pytest.raises(optgen.SpecError, match="reported twice"):
        run(text, stats=True)


def test_a_spec_has_only_the_calls_that_it_can_reach():
    assert {callee.name.text for callee in load_spec("cautious(lion)").callees.values()} == {"lion"}
