"""The CPU kernels at each vector width that this machine has."""

import contextlib
import platform
import shlex

import numpy as np
import pytest

import optgen
from optgen.runtime import toolchain
from optgen.runtime.native import cpu
from tests.support.rules import contents, normal, rule

# On a machine without AVX-512, the first two are the same.
NARROWER = ["", "-mno-avx512f", "-mno-avx"] if platform.machine() == "x86_64" else [""]
FUNCTIONS = ["exp(grad)", "expm1(grad)", "log(grad)", "log1p(grad)", "tanh(grad)", "sin(grad)", "cos(grad)"]
FUNCTIONS += ["atan2(grad, param)", "grad ** 1.7", "grad ** power", "grad ** param", "log(sum(grad, per=row))"]
Functions = rule(
    "hyper power = 0.3\n"
    + "".join(f"state x{k} = 0\nx{k} = {function}\n" for k, function in enumerate(FUNCTIONS))
    + "param -= 0"
)


@contextlib.contextmanager
def compiled_with(flag):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", f"{shlex.join(toolchain.require_cxx().command)} {flag}")
        patch.setattr(cpu, "build", cpu.build.__wrapped__)
        yield


@pytest.mark.parametrize("flag", NARROWER)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_functions_bits_do_not_depend_on_an_elements_place(flag, dtype):
    """The same numbers lie in long rows, in rows with every length of tail, and alone."""
    grad = np.linspace(0.1, 40, 561, dtype=dtype)
    cuts = [[], np.cumsum(np.arange(1, 33)), np.arange(1, len(grad))]
    grads = [part for each in cuts for part in np.split(grad, each)]
    with compiled_with(flag):
        opt = Functions([np.sqrt(part) for part in grads] + [np.ones((len(grad), 2), dtype)], backend="cpu")
        opt.step([*grads, np.stack([grad, 0 * grad], axis=1)])
    *parts, by_rows = opt.state
    for k in range(len(FUNCTIONS) - 1):
        whole, pieces, alone = np.concatenate([state[f"x{k}"] for state in parts]).reshape(3, -1)
        assert whole.tobytes() == pieces.tobytes() == alone.tobytes(), FUNCTIONS[k]
    last = f"x{len(FUNCTIONS) - 1}"
    assert by_rows[last][:, 0].tobytes() == np.concatenate([state[last] for state in parts[-len(grad) :]]).tobytes()


@pytest.mark.parametrize(
    ("name", "dtype", "settings"), [("adafactor", "float16", {}), ("lamb", "bfloat16", {"state_dtype": "int8"})]
)
def test_arithmetic_sums_and_codecs_have_the_same_bits_at_every_width(name, dtype, settings):
    shapes = [(9, 288), (3, 37)]
    results = []
    for flag in NARROWER[:2]:
        with compiled_with(flag):
            opt = optgen.load(name)(normal(*shapes, dtype=dtype), backend="cpu", **settings)
            for seed in (1, 2):
                opt.step(normal(*shapes, seed=seed, dtype=dtype))
        results.append(contents(opt))
    assert results[0] == results[-1]
