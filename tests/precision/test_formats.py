"""The format that each way of using a state gets with state_dtype="int8"."""

import numpy as np
import pytest

import optgen
from tests.support.rules import rule

SHAPE = (2, 32)
SETTINGS = """
hyper lr = 0.01 in [0, inf)
hyper beta = 0.9 in [0, 1)
hyper eps = 1e-8 in [0, inf)
state a = 0
state b = 0
"""
MOMENTS = "a = beta * a + (1 - beta) * grad; b = beta * b + (1 - beta) * grad ** 2"
DIVIDE = "param -= lr * grad / (sqrt(a) + eps)"

# What the rule does, its lines, and the formats of its states.
RULES = {
    "moments": (f"{MOMENTS}; param -= lr * a / (sqrt(b) + eps)", {"a": "int8", "b": "uint8"}),
    "a signed lerp": ("a = lerp(a, grad, 1 - beta); param -= lr * a", {"a": "int8"}),
    "a lerp of squares": ("a = lerp(a, grad * grad, 0.001); param -= lr * grad * rsqrt(a + eps)", {"a": "uint8"}),
    "increments": ("a += (1 - beta) * (grad ** 2 - a); " + DIVIDE, {"a": "uint8"}),
    "moments of some elements": ("a = beta * a + grad if grad != 0 else a; param -= lr * a", {"a": "int8"}),
    "a first value from the gradient": ("state c = grad; c = beta * c + grad; param -= lr * c", {"c": "int8"}),
    "a decayed gradient": ("a = beta * a + grad + 0.1 * param; param -= lr * a", {"a": "int8"}),
    "a sum of squares": ("a += grad ** 2; " + DIVIDE, {"a": "uint8"}),
    "a mean magnitude": ("a = beta * a + (1 - beta) * abs(grad); param -= lr * grad / (a + eps)", {"a": "uint8"}),
    "the largest gradient": ("a = max(a, abs(grad)); param -= lr * grad / (a + eps)", {"a": "uint8"}),
    "the largest moment": ("b = beta * b + grad ** 2; a = max(a, b); " + DIVIDE, {"a": "uint8", "b": "bfloat16"}),
    "a slow average": ("a = 0.999 * a + 0.001 * grad; param -= lr * a", {"a": "bfloat16"}),
    "a slow lerp": ("a = lerp(a, grad, 1e-4); param -= lr * a", {"a": "bfloat16"}),
    "a mean of all gradients": ("a += (grad - a) / step; param -= lr * a", {"a": "bfloat16"}),
    "a signed sum": ("a += grad; param -= lr * (grad + eps * a)", {"a": "bfloat16"}),
    "a decay with no default": ("hyper slow = none; a = slow * a + grad; param -= lr * a", {"a": "bfloat16"}),
    "a decay for each element": ("a = sigmoid(grad) * a + grad; param -= lr * a", {"a": "bfloat16"}),
    "an undeclared decay under a root": ("hyper c = 0.9; a = c * a + (1 - c) * grad ** 2; " + DIVIDE, {"a": "uint8"}),
    "an undeclared factor": ("hyper c = 1; a += c * grad ** 2; param -= grad / (9 + a)", {"a": "bfloat16"}),
    "a negative factor": ("hyper c = -1; a += c * grad ** 2; param -= grad / sqrt(9 + a)", {"a": "bfloat16"}),
    "a negative share": ("a += (0.5 - beta) * grad ** 2; param -= grad / (9 + a)", {"a": "bfloat16"}),
    "an undeclared term": ("hyper c = 1; a += grad ** 2 + c; " + DIVIDE, {"a": "bfloat16"}),
    "an undeclared floor": ("hyper c = 0; a = max(beta * a + grad, c); param -= grad / (9 + a)", {"a": "bfloat16"}),
    "an extrapolation": ("a = lerp(a, grad ** 2, 1.5); param -= grad / (9 + a)", {"a": "bfloat16"}),
    "a negative first value": ("state c = -1; c += grad ** 2; param -= grad / (9 + c)", {"c": "bfloat16"}),
    "an infinite first value": ("state c = inf; c = min(c, abs(grad)); param -= grad / (1 + c)", {"c": "bfloat16"}),
    "a variance": (f"{MOMENTS}; param -= grad / sqrt(b - a ** 2 + eps)", {"a": "float32", "b": "float32"}),
    "a variance's magnitude": (f"{MOMENTS}; param -= grad / sqrt(abs(b - a * a))", {"a": "float32", "b": "float32"}),
    "a complement": ("a = beta * a + (1 - beta) * tanh(grad) ** 2; param -= grad / (1 - a)", {"a": "float32"}),
    "a spread": ("b = lerp(b, grad, 0.1); a = beta * a + (grad - b) ** 2; " + DIVIDE, {"a": "uint8", "b": "bfloat16"}),
    "a secant": ("param -= lr * grad / (abs(grad - a) + eps); a = grad", {"a": "bfloat16"}),
    "the last sign": ("param -= lr * grad * (grad * a > 0); a = grad", {"a": "bfloat16"}),
    "a counter": ("a += grad != 0; param -= lr * grad / max(a, 1)", {"a": "float32"}),
    "a time stamp": ("param -= lr * grad * beta ** (step - a); a = step if grad != 0 else a", {"a": "float32"}),
    "a gain": ("state c = 1; c *= exp(eps * grad * a); a = grad; param -= c * grad", {"a": "bfloat16", "c": "float32"}),
    "a stepped gain": ("a = a + 0.05 if grad * b > 0 else 0.95 * a; b = grad; param -= a * grad", {"a": "float32"}),
    "an average of the weights": ("param -= lr * grad; a = lerp(a, param, 0.1)", {"a": "float32"}),
    "a second iterate": ("state c = param; c -= lr * grad; param = lerp(param, c, 0.1)", {"c": "float32"}),
    "dual averaging": ("a += grad; param = -lr * a", {"a": "float32"}),
    "dual averaging, at times": ("if lr > 0:;     a += grad;     param = clip(-lr * a, -1, 1)", {"a": "float32"}),
    "momentum, and pruning": ("a = beta * a + grad; param = 0 if abs(param) < eps else param - lr * a", {"a": "int8"}),
}  # fmt: skip


def formats(opt, names):
    return {name: opt.state[0][name].dtype.name for name in names}


def narrowed(optimizer, shape=SHAPE, **settings):
    return optimizer([np.ones(shape, np.float32)], state_dtype="int8", backend="numpy", **settings)


@pytest.mark.parametrize("name", RULES)
def test_a_users_rule(name):
    lines, expected = RULES[name]
    settings = {"slow": 0.5} if "hyper slow" in lines else {}
    assert formats(narrowed(rule(SETTINGS + lines.replace("; ", "\n")), **settings), expected) == expected


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("adadelta", {}, {"square_avg": "bfloat16", "acc_delta": "bfloat16"}),
        ("adamw", {}, {"exp_avg": "int8", "exp_avg_sq": "uint8"}),
        ("adamw", {"betas": (0.9999, 0)}, {"exp_avg": "int8", "exp_avg_sq": "uint8"}),
        ("adamw", {"amsgrad": True}, {"exp_avg_sq": "bfloat16", "max_exp_avg_sq": "uint8"}),
        ("adamw", {"ema_decay": 0.99, "clipping_limits": (-1, 1)}, {"exp_avg": "int8", "param_ema": "float32"}),
        ("adamw", {"max_grad_norm": 1, "maximize": True}, {"exp_avg": "int8", "exp_avg_sq": "uint8"}),
        ("ademamix", {}, {"m1": "int8", "m2": "bfloat16", "nu": "uint8"}),
        ("lion", {}, {"mu": "int8"}),
        ("madgrad", {}, {"s": "float32", "grad_sum_sq": "float32"}),
        ("muon", {"gradient_clipping_limits": (-0.3, None)}, {"momentum_buffer": "int8"}),
        ("prodigy", {}, {"p0": "float32", "s": "bfloat16", "exp_avg": "int8", "exp_avg_sq": "uint8"}),
        ("rmsprop", {"centered": True}, {"square_avg": "float32", "grad_avg": "float32"}),
        ("rprop", {}, {"prev": "bfloat16", "step_size": "float32"}),
        ("schedule_free_adamw", {}, {"z": "float32", "exp_avg_sq": "uint8"}),
        ("tpu_ftrl", {}, {"accumulators": "float32", "linears": "float32"}),
        ("cautious(tpu_ftrl)", {}, {"accumulators": "float32", "linears": "float32"}),
    ],
)
def test_the_catalogue(name, settings, expected):
    assert formats(narrowed(optgen.load(name), **settings), expected) == expected


@pytest.mark.parametrize("name", ["adamw", "cocob", "madgrad", "tpu_ftrl"])
def test_a_rule_has_the_same_formats_within_blocks(name):
    text = f"from {name} import {name}\ndef f():\n    view blocks(0, 32)\n    return {name}(grad) as self\n"
    blocked, whole = narrowed(optgen.load(text + "optimizer o:\n    param += f()\n")), narrowed(optgen.load(name))
    names = [key for key, array in whole.state[0].items() if array.ndim]
    assert list(formats(blocked, [f"f.{key}" for key in names]).values()) == list(formats(whole, names).values())


@pytest.mark.parametrize(
    "lines",
    [
        "view blocks(0, 32); state a = 0; a = lerp(a, param, 0.1); return param - grad + a",
        "view blocks(0, 32); state a = 0; a += grad; return -a",
        "state a = zeros(columns, rows); a = lerp(a, transpose(param), 0.1); return param - grad + transpose(a)",
    ],
)
def test_weights_are_recognized_in_another_shape(lines):
    text = "\n    ".join(["def f():", *lines.split("; ")]) + "\noptimizer o:\n    param = f()\n"
    assert formats(narrowed(optgen.load(text)), ["f.a"]) == {"f.a": "float32"}


@pytest.mark.parametrize("shape", [(), (64,), (32, 48)])
def test_a_tensor_without_whole_blocks_gets_bfloat16(shape):
    assert formats(narrowed(optgen.load("lion"), shape), ["mu"]) == {"mu": "bfloat16"}


def test_state_keeps_its_format_and_sign_when_an_input_comes_and_goes():
    opt = narrowed(optgen.load("sophia"))
    held, ones = opt.state[0]["exp_avg_hessian"], np.ones(SHAPE, np.float32)
    for inputs in ({}, {"hessian": [-5 * ones]}, {}):
        opt.step([ones], **inputs)
        assert opt.state[0]["exp_avg_hessian"] is held
    np.testing.assert_allclose(np.float32(held), -0.05, rtol=2**-7)
