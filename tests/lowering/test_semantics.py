"""What each construct means, on values small enough to work out by hand."""

import math

import numpy as np
import pytest

import optgen
from tests.support.rules import contents, normal, rule


def stepped(body, grads, functions="", start=0.0, **settings):
    """One tensor's optimizer, after a step for each gradient."""
    grads = [np.array(grad, float) for grad in grads]
    opt = rule(body, functions)([np.full(grads[0].shape, start)], backend="numpy", **settings)
    for grad in grads:
        opt.step([grad])
    return opt


def value_of(expression, grad, **settings):
    return stepped(f"param = {expression}", [grad], **settings).params[0].tolist()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("-grad ** 2", [-9, 0, -4]),
        ("grad % 2", [1, 0, 0]),
        ("grad % -2", [-1, 0, 0]),
        ("(grad > 0) + (grad >= 0)", [0, 1, 2]),
        ("-1 < grad <= 0", [0, 1, 0]),
        ("grad or 7", [-3, 7, 2]),
        ("grad and 7", [7, 0, 7]),
        ("not grad", [0, 1, 0]),
        ("sign(grad)", [-1, 0, 1]),
        ("clip(grad, none, 1)", [-3, 0, 1]),
        ("max(grad, -1, 1)", [1, 1, 2]),
        ("lerp(1e30, grad, 1)", [-3, 0, 2]),
        ("lerp(grad, 5, 0.25)", [-1, 1.25, 2.75]),
        ("sqrt(grad * 2) if grad >= 0 else 9", [9, 0, 2]),
        ("(1, 2, 3)[-1] + numel + shape[0] + ndim + rows", [11, 11, 11]),
        ("machine_eps", [2**-52] * 3),
        ("amax(grad) - amin(grad) + sum(1)", [6, 6, 6]),
        ("norm(grad)", [math.sqrt(13)] * 3),
    ],
)
def test_expression(expression, expected):
    assert value_of(expression, [-3, 0, 2]) == expected


def test_min_and_max_keep_nan():
    assert np.isnan(value_of("min(grad, 1) + 0 * max(1, 2)", [np.nan])).all()
    assert np.isnan(value_of("max(1, grad)", [np.nan])).all()


def test_rows_and_columns_are_the_last_two_axes():
    grad = np.arange(12.0).reshape(2, 2, 3)
    assert value_of("sum(grad, per=row)", grad) == (grad * 0 + grad.sum(-1, keepdims=True)).tolist()
    assert value_of("mean(grad, per=column)", grad) == (grad * 0 + grad.mean(-2, keepdims=True)).tolist()
    assert value_of("sum(sum(grad, per=row))", grad) == (grad * 0 + grad.sum()).tolist()


def test_view_reshapes_the_rule_but_not_the_state():
    body = (
        "view (shape[0], -1)\nstate m = 0\nstate r = 0 per row\nm = grad\nr = sum(grad, per=row)\nparam = r + columns"
    )
    opt = stepped(body, [np.ones((2, 3, 4))])
    assert (opt.params[0] == 24).all()
    assert {name: array.shape for name, array in opt.state[0].items()} == {"m": (2, 3, 4), "r": (2, 1), "step": ()}


def test_a_first_value_is_taken_where_it_stands_and_once():
    opt = stepped("param += 1\nstate first = param * grad\nparam += first", [[2], [100]])
    assert opt.params[0].tolist() == [6]


def test_state_under_a_hyper_exists_only_when_reached():
    body = "hyper k = 0\nif k > 0:\n    state x = grad\n    param += x\nparam += 0"
    opt = stepped(body, [[5]])
    assert "x" not in opt.state[0]
    opt.step([np.array([7.0])], k=1)
    opt.step([np.array([9.0])], k=1)
    assert opt.params[0].tolist() == [14]


def test_state_under_a_schedule_starts_when_first_reached():
    body = "hyper k = 0\nif k > 0:\n    state x = grad\n    param += x\nparam += 0"
    assert stepped(body, [[5], [7], [9]], k=lambda count: count).params[0].tolist() == [14]


def test_each_call_site_has_its_own_state_whatever_the_options():
    functions = "def total(x):\n    state s = 0\n    s += x\n    return s\ndef twice(x):\n    return total(total(x))"
    body = """
        option on = false
        a = total(grad) if on else 0
        b = total(1)
        c = total(2) as named
        param = a + b + c + twice(1)
    """
    opt = stepped(body, [[1], [1]], functions)
    assert set(opt.state[0]) == {"total.2.s", "named.s", "twice.total.s", "twice.total.2.s", "step"}
    assert opt.params[0].tolist() == [2 + 4 + 3]


def test_an_early_return_leaves_later_state_alone():
    functions = "def f(x):\n    state n = 0\n    if x > 0:\n        return -1\n    n += 1\n    return n"
    assert stepped("param = f(grad)", [[1, 0], [0, 0]], functions).params[0].tolist() == [1, 2]


def test_a_loop_unrolls_by_an_option():
    assert stepped("option n = 2\nfor i in range(n):\n    param = 2 * param + i", [[0]], start=1.0, n=3).params[0] == 12


def test_the_model_level_spans_the_tensors_that_reach_it():
    body = "total = 0\nif ndim == 1:\n    total = mean(grad, per=model)\nparam = total"
    opt = rule(body)([np.zeros(1), np.zeros(3), np.zeros((1, 1)), np.zeros(5)], backend="numpy")
    opt.step([np.full(1, 8.0), np.full(3, 4.0), np.full((1, 1), 100.0), None])
    assert [param.flat[0] for param in opt.params] == [5, 5, 0, 0]


def test_step_counts_the_optimizer_in_a_model_level_value():
    opt = rule("state n = 0 per model\nn = step\nparam += 10 * n\nparam += step")(
        [np.zeros(1), np.zeros(1)], backend="numpy"
    )
    opt.step([np.ones(1), None])
    opt.step([np.ones(1), np.ones(1)])
    assert [param[0] for param in opt.params] == [33, 21]


def test_a_model_level_value_needs_groups_to_agree():
    opt = optgen.load("sgd")(
        normal(2, 2), max_grad_norm=1, groups=[{"params": [0], "max_grad_norm": 2}], backend="numpy"
    )
    before = contents(opt)
    with pytest.raises(optgen.SettingError, match=r"`max_grad_norm` .* group 0 has 2.0 and group 1 has 1.0"):
        opt.step(normal(2, 2))
    assert contents(opt) == before


def test_named_matches_patterns_and_needs_names():
    Optimizer = rule("option chosen = []\nparam = named(chosen)")
    opt = Optimizer({"a.bias": np.zeros(1), "a.weight": np.zeros(1)}, chosen=["bias$"], backend="numpy")
    opt.step({"a.bias": np.ones(1), "a.weight": np.ones(1)})
    assert [param[0] for param in opt.params.values()] == [1, 0]
    Optimizer([np.zeros(1)])
    with pytest.raises(optgen.SettingError, match="need tensors with names"):
        Optimizer([np.zeros(1)], chosen=["bias"])


def test_a_requirement_under_a_condition_on_the_step_holds_from_the_start():
    body = 'hyper a = 1\nhyper b = 1\nif step > 5:\n    if b > 0:\n        require a < 2, "too large"\nparam += a'
    stepped(body, [[0, 0]], a=3, b=0)
    with pytest.raises(optgen.Error, match=r"\]: too large"):
        stepped(body, [[0, 0]], a=3)


def test_a_requirement_is_checked_again_when_its_hyper_changes():
    opt = stepped('hyper a = 1\nrequire a < numel, "a is too large"\nparam += a', [[0, 0]])
    with pytest.raises(optgen.SpecError, match="a is too large"):
        opt.step([np.zeros(2)], a=2)
    assert opt.params[0].tolist() == [1, 1]


def test_a_default_sets_a_step_option_unless_the_user_does():
    body = "hyper limit = 1\ndefault clipping_limits = (none, 2 * limit)\nparam += grad"
    assert stepped(body, [[9]], limit=2).params[0] == 4
    assert stepped(body, [[9]], clipping_limits=None).params[0] == 9


def test_skip_and_report():
    opt = stepped("report size = norm(grad, per=model)\nif size > 10:\n    skip\nparam += grad", [[3, 4]])
    assert not opt.step([np.array([30.0, 40.0])])
    assert (opt.params[0].tolist(), opt.reports["size"], opt.state[0]["step"]) == ([3, 4], 50, 1)


def test_products_check_shapes_at_their_line():
    Optimizer = rule("x = grad @ grad\nparam -= x")
    Optimizer([np.zeros((2, 2))])
    with pytest.raises(optgen.SpecError, match=r"(?s)unless columns equals rows .*shape \(2, 3\).*grad @ grad"):
        Optimizer([np.zeros((2, 3))])


def test_a_matrix_local_is_reduced_over_its_own_shape():
    grad = np.arange(6.0).reshape(2, 3)
    assert value_of("mean(transpose(grad) @ grad)", grad)[0][0] == (grad.T @ grad).mean()
    assert value_of("sum(2 * (grad @ transpose(sum(grad, per=column))))", grad)[0][0] == 2 * (grad @ grad.sum(0)).sum()
