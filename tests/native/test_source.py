"""How the emitted C++ reads, and that the spec's names and text cannot change what it means."""

import re
from dataclasses import replace

import numpy as np
import pytest

from optgen.emit.native.module import Export, emit_cpp, emit_cuda
from optgen.language import builtins
from tests.support.rules import NATIVE, native_step, normal, rule, spec_of

LOOP = "x = grad\nfor _ in range(4):\n    y = x * x\n    x = x - 0.125 * y\nparam -= x"


def source_of(spec, emit=emit_cuda, **given):
    return emit(replace(native_step(spec, **given).schedule, has_layouts=True), export=Export("rule", "support"))


def holds(source, *lines):
    return "\n".join(lines) in "\n".join(map(str.strip, source.splitlines()))


@pytest.mark.parametrize("emit", [emit_cuda, emit_cpp])
def test_the_rule_has_the_specs_names_and_lines(emit):
    assert holds(
        source_of("adamw", emit=emit),
        "// exp_avg = beta1 * exp_avg + (1 - beta1) * grad",
        "exp_avg = beta1 * exp_avg + one_minus_beta1 * grad;",
    )


@pytest.mark.parametrize("backend", NATIVE)
def test_a_loop_stays_a_loop(backend):
    assert holds(source_of(spec_of(LOOP)), "REPEAT(3) {", "// y = x * x", "y = x * x;", "// x = x - 0.125 * y")
    native, reference = (rule(LOOP)(normal((70,)), backend=name) for name in (backend, "numpy"))
    for opt in (native, reference):
        opt.step(normal((70,), seed=1))
    np.testing.assert_array_equal(native.params[0], reference.params[0])


@pytest.mark.parametrize("backend", NATIVE)
def test_a_spec_may_use_any_name_that_the_kernels_have(backend):
    narrow = source_of("adafactor", dtype="bfloat16", grad_dtype="float16", state_dtype="int8")
    code = re.sub("//.*", "", narrow + source_of("tpu_ftrl", is_sparse=True, lazy=True))
    language = "param grad in is if else for and or not return true false none inf state hyper option input per view"
    found = {*re.findall(r"\b[A-Za-z]\w*", code), "linux", "NULL", "M_PI", "round", "lane_end", "total"}
    names = sorted(found - {*language.split(), *builtins.VALUES, *builtins.FUNCTIONS, "kept"})
    # Each is an element's value, and then a tensor's, on a line that ends as a comment must not.
    elements = [f"{name} = kept * 0.5 + 1\nkept = {name}  # ??/ \\" for name in names]
    scalars = [f"{name} = step + {index}\nkept += {name}" for index, name in enumerate(names)]
    text = "\n".join(["state kept = 0", *elements, *scalars, "param -= exp(grad) ** param + kept + sum(grad, per=row)"])
    native, reference = (rule(text)([np.ones((2, 32), "f4")], backend=name) for name in (backend, "numpy"))
    for opt in (native, reference):
        opt.step(normal((2, 32)))
    np.testing.assert_allclose(native.params[0], reference.params[0], rtol=1e-6)
