"""Bugs written into the emitted source, which the harness must find, shrink and report truthfully."""

import json
import re

import numpy as np
import pytest

from optgen.check import check_spec, replay
from optgen.check.arrays import draw_values
from optgen.check.case import Case, CaseTensor, decode, encode
from optgen.check.harness import check_cases
from optgen.emit import python_module
from optgen.emit.support_folder import shared_files
from optgen.language.resolve import load_spec, spec_from_text
from optgen.lowering import access
from optgen.runtime.native import cpu, emulated
from optgen.torch.optimizer import Optimizer as TorchOptimizer
from tests.support.matrix_rules import LOW_RANK, ROTATED, TRIANGULAR

RULE = """
optimizer planted:
    hyper lr = 0.1 in (0, inf)
    hyper eps = 1e-8 in (0, inf)
    state total = 0.5
    total += grad * grad
    param -= lr * grad / (sqrt(total) + eps)
"""
EMITTERS = {
    "numpy": (python_module, "emit_module"),
    "xla": (python_module, "emit_module"),
    "cpu": (cpu, "emit_cpp"),
    "emulated": (emulated, "emit_cuda"),
}
MISPLACED_EPS = (r"\(((?:\w+\.)?sqrt)\((total\w*)\) \+ (\S*eps\S*)\)", r"\1(\2 + \3)")


def self_contained(unit, flavor, has_shards):
    """The module with its own copy of the support code, where a bug reaches no other test."""
    functions, table, modules, _ = python_module.Emitter(unit, flavor, has_shards).emit()
    batches = ["jax_batches"] if "jax_dense" in modules else []
    names = [f"{module}.py" for module in dict.fromkeys(["core", "linalg", *batches, *modules])]
    support = re.sub(r"(?m)^from \..*", "", "".join(map(shared_files(names).get, names)))
    return "\n\n".join([support, *functions, table])


@pytest.fixture
def plant(monkeypatch):
    def plant(backend, pattern, replacement):
        module, name = EMITTERS["xla" if backend == "optax" else backend]
        emit = self_contained if module is python_module else getattr(module, name)

        def emit_with_bug(*arguments):
            source = emit(*arguments)
            # One emitter serves XLA and NumPy, and the reference must stay right.
            is_spared = backend in ("xla", "optax") and "import jax" not in source
            return source if is_spared else re.sub(pattern, replacement, source)

        monkeypatch.setattr(module, name, emit_with_bug)

    return plant


def fresh(text=RULE):
    """Modules are cached by spec, so a new one is emitted anew, and its bug reaches no other test."""
    return spec_from_text(text)


def failure(backend):
    (result,) = check_spec(fresh(), [backend], examples=8).results
    assert result.status == "failed" and result.case in result.text, result.text
    return result, decode(result.case)[1]


def replayed(case, text=RULE, backend="numpy"):
    (result,) = replay(fresh(text), encode(backend, case)).results
    assert result.status == "failed"
    return result.text


def found(text, backend, examples=8, **settings):
    """What a check reports by its own cases, with no hint of where to look."""
    (result,) = check_spec(fresh(text), [backend], examples, settings=settings).results
    assert result.status == "failed" and result.case, result.text
    return result.text


def rule(*lines):
    return "optimizer planted:\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize("backend", EMITTERS)
def test_a_wrong_operator_is_shrunk_and_reported_with_the_right_numbers(plant, monkeypatch, backend):
    plant(backend, r"(total\w*) \+ (grad\w* \*)", r"\1 - \2")
    result, case = failure(backend)
    (tensor,) = case.tensors
    assert case == Case((CaseTensor(seed=tensor.seed),))

    pattern = r"in step 1, layer0.weight's total is (\S+), but should be in \[(\S+), (\S+)\]\n.*grad was (\S+)"
    found, low, high, grad = map(float, re.match(pattern, result.text, re.DOTALL).groups())
    assert grad == draw_values("normal", (), "float32", np.random.default_rng([tensor.seed, 1]))
    assert found == pytest.approx(0.5 - grad**2, abs=1e-6)
    assert low <= 0.5 + grad**2 <= high < low * (1 + 1e-6)

    assert replay(fresh(), result.case).results == (result,)
    monkeypatch.undo()
    assert replay(fresh(), result.case).passed


@pytest.mark.parametrize("backend", EMITTERS)
def test_a_misplaced_eps_shows_at_the_large_values_drawn(plant, backend):
    plant(backend, *MISPLACED_EPS)
    result, case = failure(backend)
    assert "'s param" in result.text
    assert {**case.settings, **case.steps[-1]}["eps"] >= 1e-3


@pytest.mark.parametrize(
    ("backend", "pattern", "replacement"),
    [
        ("cpu", r"index < end; index \+= Pass::WIDTH", "index + Pass::WIDTH <= end; index += Pass::WIDTH"),
        ("emulated", r"minimum\(length - start, Pass::WIDTH\)", "(length - start < Pass::WIDTH ? 0 : Pass::WIDTH)"),
    ],
)
def test_a_dropped_tail(plant, backend, pattern, replacement):
    plant(backend, pattern, replacement)
    result, _ = failure(backend)
    assert "total is 0.5, but should be in" in result.text


def test_a_second_chunk_that_never_runs_is_shrunk_to_its_first_element(plant):
    plant(
        "numpy",
        r"arrays\[name\]\[\.\.\.\] = value",
        "arrays[name].flat[:4096] = np.broadcast_to(value, arrays[name].shape).flat[:4096]",
    )
    result, case = failure("numpy")
    assert case.tensors[0].shape == (4097,)
    assert "total[4096] is 0.5," in result.text and "wrong: 1 of 4,097" in result.text


def test_a_write_past_the_end(plant):
    overrun = "np.lib.stride_tricks.as_strided(tensors[0].param, (4,))[3] = 1"
    plant("numpy", r"    if applied:", f"    {overrun}\n        if applied:")
    text = replayed(Case((CaseTensor((3,)),)))
    assert re.search(r"the memory around layer0.weight\[\d+\] must not change, but went from 7.0 to 1.0", text)


def test_a_gradient_used_as_scratch(plant):
    plant("numpy", r"    return bool\(applied\)", "    tensors[0].grad[...] *= -1\n        return bool(applied)")
    assert "the buffer of layer0.weight's grad" in replayed(Case((CaseTensor((3,)),)))


def test_a_skipped_step_that_writes(plant):
    plant("numpy", r"    if applied:", "    if True:")
    assert "layer0.weight's param[0] must not change" in replayed(
        Case((CaseTensor((3,)),), steps=({"update_signal": 0},))
    )


def test_a_wrong_flag(plant):
    plant("numpy", r"return bool\(applied\)", "return True")
    case = Case((CaseTensor((9,), grads=("nonfinite",)),), {"skip_nonfinite": True})
    assert "step() returned True, but should have returned False" in replayed(case)


def test_a_wrong_report(plant):
    plant("numpy", r"bool\(applied\), reports", "bool(applied), {name: x * 1.000001 for name, x in reports.items()}")
    assert "the report grad_norm is" in replayed(Case((CaseTensor((3,)),), {"max_grad_norm": 1.0}))


@pytest.mark.parametrize("lazy", [False, True])
def test_repeated_ids_that_are_not_summed(plant, lazy):
    plant("numpy", r"np\.add\.at\(summed, slots, np\.float64\(values\)\)", "summed[slots] = values")
    assert "'s total[" in replayed(Case((CaseTensor((3, 2), id_dtype="int64"),), {"lazy": lazy}))


def test_narrow_state_that_is_a_code_or_two_off(plant):
    plant("numpy", r"(total\w*) \+ (grad\w* \*)", r"1.25 * \1 + \2")
    assert "'s total[" in replayed(Case((CaseTensor((1, 32)),), {"state_dtype": "int8"}))


def test_a_slightly_wrong_coefficient_inside_newton_schulz(plant):
    muon, case = load_spec("muon").source.text, Case((CaseTensor((8, 17)),), {"lr": 1.0, "matmul_dtype": "float32"})
    assert replay(fresh(muon), encode("numpy", case)).passed
    plant("numpy", r"(tensor\.hypers\[.ns_coefficients.\]\[2\])", r"(\1 * 1.003)")
    assert "'s param[" in replayed(case, muon)


def test_a_crash_is_a_failure_with_its_traceback(plant):
    plant("numpy", r"    if applied:", "    if applied and tensors[0].param.shape[0] >= 0:")
    (result,) = replay(fresh(), json.dumps({"backend": "numpy", "tensors": [{}]})).results
    assert result.status == "failed" and "IndexError" in result.text


MUON_IN_BFLOAT16 = Case((CaseTensor((16, 48)),), {"lr": 0.1, "matmul_dtype": "bfloat16"}, later_steps=9)


@pytest.mark.parametrize(("backend", "whose"), [("xla", ""), ("numpy", "the reference's ")])
def test_the_run_decides_where_bfloat16_products_leave_the_intervals_too_wide(plant, backend, whose):
    muon = load_spec("muon").source.text
    (result,) = replay(fresh(muon), encode(backend, MUON_IN_BFLOAT16)).results
    assert result.status == "passed" and "the runs decide where intervals are too wide: `param` (100%)" in result.text
    plant(backend, r"(tensor\.hypers\[.ns_coefficients.\]\[2\])", r"(\1 * 1.05)")
    assert replayed(MUON_IN_BFLOAT16, muon, backend).startswith(f"after 10 steps, {whose}layer0.weight's param[")


def test_a_fault_after_the_checked_steps_is_shrunk_and_reported_with_the_right_numbers(plant):
    plant("xla", r"0\.5 \* grad", "0.5 * grad * f32(jnp.where(step == 6, 1.01, 1))")
    spec = fresh(rule("param -= 0.5 * grad * (step > 0)"))
    result = check_cases(spec, "xla", [Case((CaseTensor((3,)),), later_steps=9)], print)
    text, (_, case) = result.text, decode(result.case)
    assert case.length == 6 and case.tensors[0].shape == ()

    pattern = r"after 6 steps, layer0.weight's param is (\S+), but the float64 reference gives (\S+)\n.*off by (\S+)"
    got, wanted, distance = map(float, re.match(pattern, text).groups())
    grads = [float(case.draw(0, index, {})["grad"]) for index in range(6)]
    assert wanted == pytest.approx(float(case.first_param(0)) - 0.5 * sum(grads), abs=1e-12)
    assert got == pytest.approx(wanted - 0.005 * grads[-1], rel=1e-6)
    assert distance == pytest.approx(abs(got - wanted), rel=0.01)


def test_state_that_is_rounded_between_two_products(plant):
    text = rule(
        "state v = 1",
        "R = grad @ transpose(grad) @ grad",
        "v = 0.999 * v + 0.001 * R * R",
        "param -= (R / sqrt(v)) @ transpose(grad) @ grad",
    )
    plant("numpy", r"v = (0\.999 \* v .*)", r"v = f32((\1).astype('bfloat16'))")
    assert "'s v" in found(text, "numpy", matmul_dtype="bfloat16")


def test_a_maximum_that_drops_a_nan(plant):
    plant("numpy", r"np\.(a?max)\(", r"np.nanmax(")
    text = found(rule("state top = 0 per tensor", "top = amax(abs(grad))", "param -= grad"), "numpy")
    assert re.search(r"'s top is \S+, but should be NaN", text)


def test_repeats_of_an_id_that_share_their_noise(plant):
    plant("numpy", r"part\.repeats\.astype", "(0 * part.repeats).astype")
    case = Case((CaseTensor((2, 8), id_dtype="int32"),), {"lazy": True, "use_gradient_accumulation": False})
    assert "'s param[" in replayed(case, rule("param -= grad + uniform()"))


@pytest.mark.parametrize(("noise", "way"), [("0x8000", "to the nearer"), ("0", "outwards")])
def test_stochastic_rounding_that_is_biased(plant, noise, way):
    plant("numpy", r"(np\.where\(param == param, param, np\.nan\)\)\.view\(u32\)) \+ .*", rf"\1 + u32({noise})")
    text = replayed(Case((CaseTensor((1000,), dtype="bfloat16"),)), rule("param -= grad"))
    assert "'s param is rounded with a bias" in text and way in text


def test_a_rule_that_turns_lazy_where_that_changes_the_result(monkeypatch):
    monkeypatch.setattr(access, "_ignores_untouched_rows", lambda *_: True)
    case = Case((CaseTensor((30, 2), id_dtype="int64"),), {"weight_decay_factor": 0.01})
    assert "with lazy rows, layer0.weight's param[" in replayed(case)


def test_an_adapter_that_folds_a_product_with_zero(plant):
    text = rule("hyper k = 0 in [0, 0]", "state v = 0", "param -= grad + k * (1 / v)")
    assert check_spec(fresh(text), ["optax"], 1).passed
    plant("optax", r" \+ f32\(k\) \* \(1\.0 / v\)", "")
    assert "but the float64 reference gives nan" in replayed(Case((CaseTensor((2,)),)), text, "optax")


def test_an_adapter_that_wipes_the_state(monkeypatch):
    step = TorchOptimizer.step

    def forgetful_step(self):
        self.state.clear()
        step(self)

    monkeypatch.setattr(TorchOptimizer, "step", forgetful_step)
    assert "after 2 steps, layer0.weight's step is 1.0, but the float64 reference gives 2.0" in found(RULE, "torch", 1)


OBLONG = Case((CaseTensor((2, 24, 5), seed=3),), later_steps=5)  # whose Gram matrices have 19 eigenvalues of zero
MATRIX_BUGS = {
    "smallest first": (ROTATED, r"xp\.flip\(part, axis=-1\)", "part", "`eigh` is wrong: the eigenvalues do not"),
    "no sign convention": (
        ROTATED,
        r"vectors \* column_signs\(xp, vectors\)",
        "vectors",
        "column of Q is not positive",
    ),
    "a rounded matrix": (ROTATED, r"\(a \+ a\.mT\) / 2", "f32(a.astype('float16'))", r"A @ Q - Q \* values is up to"),
    "long eigenvectors": (ROTATED, r"(vectors \* column_signs)", r"1.0001 * \1", "misses being orthonormal"),
    "a negative diagonal": (ROTATED, r"diagonal\(xp, r\) < 0", "diagonal(xp, r) > 0", "`qr` is wrong: R is not upper"),
    "signs for R alone": (ROTATED, r"q \* signs", "q", "Q @ R - A is up to"),
    "a descending order": (ROTATED, r"xp\.argsort\(x,", "xp.argsort(-x,", "`argsort` is wrong: it is not ascending"),
    "a refresh that is missed": (ROTATED, r"== 0\.0", "== 0.5", "in step 3, .* is wrong"),
    "an order that is ignored": (
        ROTATED,
        r"return xp\.take_along_axis\(a, .*",
        "return a",
        "qr#. argument 1.* should be",
    ),
    "signs for U alone": (LOW_RANK, r"(vt\.mT\S* :rank\]) \* signs", r"\1", r"`svd` is wrong: A @ V - U \* S"),
    "the smallest singular values": (LOW_RANK, r":rank\]", "-rank:]", "less the largest singular values"),
    "the same noise for each matrix": (
        LOW_RANK,
        r"matrices \* m \+",
        "matrices * 0 +",
        "in step 1, .*'s P.* should be",
    ),
    "no transpose": (TRIANGULAR, r", transposed=True", "", "`solve_transposed` is wrong: U @ X - B"),
    "an unstable order": (TRIANGULAR, r"xp\.argsort\(x,", "xp.argsort(x - np.arange(24)[:, None] / 99,", "not stable"),
}


@pytest.mark.parametrize("bug", MATRIX_BUGS)
def test_a_wrong_decomposition_is_found_by_its_residuals(plant, bug):
    body, pattern, replacement, report = MATRIX_BUGS[bug]
    plant("numpy", pattern, replacement)
    assert re.search(report, text := replayed(OBLONG, f"optimizer planted:{body}")), text


def test_another_basis_for_a_repeated_eigenvalue_is_no_fault(plant):
    turned = "(lambda w, q: (w, q[..., ::-1, :]))(*xp.linalg.eigh(a[..., ::-1, ::-1]))"
    plant("numpy", r"xp\.linalg\.eigh\(\(a \+ a\.mT\) / 2\)", turned)
    assert replay(fresh(f"optimizer planted:{ROTATED}"), encode("numpy", OBLONG)).passed


def test_a_wrong_decomposition_in_an_adapter_is_found_by_its_run(plant):
    plant("optax", r":rank\]", "-rank:]")
    assert "the float64 reference gives" in replayed(OBLONG, f"optimizer planted:{LOW_RANK}", "optax")
