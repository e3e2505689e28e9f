import math
import subprocess
import sys

import numpy as np
import pytest

import optgen
from optgen.check import check_spec, replay
from optgen.check.admission import admit, kernels
from optgen.check.arrays import LAYOUTS, PARAM_LAYOUTS, VALUES, Placed
from optgen.check.case import IDS, OFFSETS, POOLED, WEIGHTS, Case, CaseTensor, decode, encode
from optgen.check.cases import CASES_PER_SETUP, draw_cases
from optgen.dtypes import FLOATS
from optgen.ir.cut import MAX_PASSES
from optgen.ir.program import Access
from optgen.language.resolve import load_spec, spec_from_text
from optgen.rows import PADDING_ID


def rule(*lines):
    return spec_from_text("optimizer mine:\n" + "".join(f"    {line}\n" for line in lines))


PLAIN = rule("hyper lr = 0.1", "param -= lr * grad")


@pytest.fixture(scope="module")
def cases():
    return draw_cases(load_spec("tpu_momentum"), 8 * CASES_PER_SETUP, 0, {})


def test_cases_cover_shapes_layouts_values_and_storage(cases):
    tensors = [tensor for case in cases for tensor in case.tensors]
    assert {tensor.layout for tensor in tensors} == set(PARAM_LAYOUTS)
    assert {tensor.grad_layout for tensor in tensors} == set(LAYOUTS)
    assert {kind for tensor in tensors for kind in tensor.grads} == {*VALUES, None}
    assert {tensor.dtype for tensor in tensors} == set(FLOATS)
    assert {len(tensor.shape) for tensor in tensors} == {0, 1, 2, 3, 4}
    assert min(sizes := [math.prod(tensor.shape) for tensor in tensors]) == 0 and max(sizes) > 16384
    programs = {p for case in cases for programs in kernels(load_spec("tpu_momentum"), case) for p in programs}
    assert {Access.DENSE, Access.LAZY} <= {program.access for program in programs}
    assert any(
        PADDING_ID in case.draw(position, 0, {}).get(IDS, ()) for case in cases for position in range(len(case.tensors))
    )
    drawn = {name for case in cases for position in range(len(case.tensors)) for name in case.draw(position, 0, {})}
    assert {OFFSETS, POOLED, WEIGHTS} <= drawn
    assert any(operand.block > 1 for program in programs for operand in program.states)


def test_the_cases_of_a_setup_share_their_kernels(cases):
    spec = load_spec("tpu_momentum")
    for start in range(0, len(cases), CASES_PER_SETUP):
        assert len({frozenset(kernels(spec, case)) for case in cases[start : start + CASES_PER_SETUP]}) == 1


def test_a_case_survives_its_text(cases):
    assert [decode(encode("cpu", case)) for case in cases] == [("cpu", case) for case in cases]


def test_a_seed_repeats_its_cases():
    assert draw_cases(PLAIN, 3, 1, {}) == draw_cases(PLAIN, 3, 1, {}) != draw_cases(PLAIN, 3, 2, {})


@pytest.mark.parametrize("layout", PARAM_LAYOUTS[1:])
def test_a_layout_moves_the_values_but_keeps_them(layout):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    array = Placed(values, layout, on_gpu=False).array
    assert (array == values).all()
    assert not array.flags.c_contiguous or array.ctypes.data % 16


def test_required_settings_ranges_and_requirements_are_respected():
    spec = rule(
        "hyper lr in (20, 30]",
        "hyper betas in [0, 1)",
        "input curvature",
        "first, second = betas",
        'require ndim == 2 and columns % 32 == 0, "whole blocks only"',
        'require first <= second, "in order"',
        "param -= lr * first * grad / (second + abs(curvature) + 1)",
    )
    cases = draw_cases(spec, 2 * CASES_PER_SETUP, 0, {})
    assert all(len(t.shape) == 2 and t.shape[1] % 32 == 0 for case in cases for t in case.tensors)
    assert len({case.settings["lr"] for case in cases}) > 1
    assert check_spec(spec, ["numpy"], len(cases)).passed


def test_given_settings_hold_in_every_case():
    for case in draw_cases(load_spec("adamw"), 2 * CASES_PER_SETUP, 0, {"amsgrad": True, "lr": 0.125}):
        assert (case.settings["amsgrad"], case.settings["lr"]) == (True, 0.125)
        assert not {"amsgrad", "lr"} & {*case.group, *(name for step in case.steps for name in step)}


def test_a_rule_that_rounding_decides_fails_as_too_wide():
    report = check_spec(rule("param = sign(grad / 3 * 3 - grad)"), ["numpy"], 4)
    assert not report.passed
    assert "the bounds for `param` are too wide" in str(report)


def test_a_state_that_is_all_rounding_error_is_left_to_the_runs():
    spec = rule("state lost = 0", "y = lost - 0.01 * grad", "t = param + y", "lost = y - (t - param)", "param = t")
    report = check_spec(spec, ["numpy", "cpu"], 4)
    assert report.passed
    assert (
        str(report).count("2 runs near the float64 reference; the runs decide where intervals are too wide: `lost`")
        == 2
    )


def test_a_gpu_is_expected_to_multiply_in_bfloat16():
    spec, case = load_spec("muon"), Case((CaseTensor((4, 8)),))
    for on_gpu, dtype in {False: "float32", True: "bfloat16"}.items():
        assert admit(spec, case, {}, on_gpu)[0].specialized.program.matmul_dtype == dtype


def test_bfloat16_products_and_stacks_of_matrices_are_drawn():
    cases = draw_cases(load_spec("muon"), 5 * CASES_PER_SETUP, 0, {})
    assert {case.settings.get("matmul_dtype") for case in cases} >= {"bfloat16", None}
    assert any(case.settings.get("stacked") for case in cases)
    cases = draw_cases(load_spec("muon"), 2 * CASES_PER_SETUP, 0, {"stacked": True})
    assert any(len(tensor.shape) > 2 for case in cases for tensor in case.tensors)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_xla_may_avoid_an_overflow_by_fusing_a_product(dtype):
    case = Case((CaseTensor((2000,), dtype=dtype, grad_dtype=dtype, values="extremes", grads=("extremes",)),))
    report = replay(rule("param = (param - 1.5 * grad) - grad / 0.5"), encode("xla", case))
    assert report.passed, str(report)


def test_xla_may_flush_row_state_as_it_narrows_it():
    spec = rule("state squares = 0 per row", "squares += mean(grad * grad, per=row)", "param -= squares")
    case = Case((CaseTensor((2, 3), grads=("tiny",) * 30),), steps=({},) * 30)
    assert replay(spec, encode("xla", case)).passed


def test_a_backend_that_refuses_the_rule_is_unavailable():
    spec = rule("x = grad", f"for _ in range({MAX_PASSES}):", "    x = x / norm(x + 1)", "param -= x")
    report = check_spec(spec, ["numpy", "cpu"], 1)
    assert [result.status for result in report.results] == ["passed", "unavailable"]


def test_no_compiler_is_unavailable_and_not_a_pass(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    report = check_spec(PLAIN, ["cpu"], 1)
    assert str(report).startswith("mine on cpu: unavailable: no C++ compiler") and not report.passed


def test_the_base_install_checks_and_leaves_nothing_behind(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "jax", "cupy", "cuda"]))
from optgen.check import check_spec
from optgen.language.resolve import load_spec
print(check_spec(load_spec("sgd"), examples=1, progress=lambda text: print(text, file=sys.stderr)))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [line.split(": ")[:2] for line in done.stdout.splitlines()] == [
        ["sgd on numpy", "passed"],
        ["sgd on cpu", "passed"],
        ["sgd on cuda (emulated)", "passed"],
        ["sgd on xla", "unavailable"],
    ]
    assert "sgd on cpu: case 1 of 1" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backends": ["tpu"]}, "must be one of"),
        ({"examples": 0}, "positive integer"),
        ({"seed": -1}, "`seed` must be"),
        ({"settings": {"rate": 1}}, "no setting `rate`"),
        ({"settings": {"backend": "cpu"}}, "name it in `backends`"),
        ({"settings": {"state_dtype": "int4"}}, "`state_dtype` must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(optgen.Error, match=message):
        check_spec(PLAIN, **{"backends": ["numpy"], **arguments})


def test_a_rule_that_accepts_no_tensor_says_why():
    with pytest.raises(optgen.Error, match="seven axes"):
        check_spec(rule('require ndim == 7, "seven axes, please"', "param -= grad"), ["numpy"])


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"backend": "numpy"}',
        '{"backend": "numpy", "tensors": []}',
        '{"backend": "numpy", "tensors": [{"layout": "diagonal"}]}',
        '{"backend": "numpy", "tensors": [{"shape": [-1]}]}',
        '{"backend": "numpy", "tensors": [{}], "steps": [{"rate": 1}]}',
        '{"backend": "numpy", "tensors": [{}], "settings": 3}',
        '{"backend": "numpy", "tensors": [{}], "later_steps": -1}',
    ],
)
def test_replay_refuses_what_is_not_a_case(text):
    with pytest.raises(optgen.UsageError):
        replay(PLAIN, text)
