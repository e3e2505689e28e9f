"""The harness at work: on the catalogue, and on random rules."""

import functools
import itertools
import zlib
from pathlib import Path

import pytest

import optgen
from optgen.check import check_spec
from optgen.check.admission import admit, kernels
from optgen.check.case import CaseTensor
from optgen.check.cases import CASES_PER_SETUP, draw_cases
from optgen.check.harness import check_cases
from optgen.check.strategies import Setup, sample
from optgen.cli.listing import families
from optgen.ir.node import BATCH_AXIS, COLUMN_AXIS, ROW_AXIS, Level, in_order
from optgen.ir.program import Access
from optgen.ir.simplify import simplify
from optgen.ir.verify import verify
from optgen.language.resolve import load_spec, spec_from_text
from optgen.plan.specialize import localize
from tests.check.programs import programs
from tests.support.rules import lowered
from tests.support.sampling import one_in

BACKENDS = ["numpy", "cpu", "emulated", "xla", pytest.param("cuda", marks=pytest.mark.gpu)]
RANDOM_RULES = 16
COMPILED_RULES = 4  # the rest run on NumPy alone

SPECS = Path(__file__).parents[2] / "specs"
OPTAX_SPECS = [f"optax/{path.stem}" for path in sorted(SPECS.glob("optax/*.opt")) if path.stem != "momentum"]
EVERY_SPEC = [*optgen.catalogue(), *OPTAX_SPECS]
STEP_OPTIONS = (
    {},
    {"max_grad_norm": (0.5,)},
    {"maximize": (True,), "gradient_clipping_limits": ((-1.0, 2.0),)},
    {"skip_nonfinite": (True,), "grad_scale": (2.0,)},
    {"weight_decay_factor": (0.1,), "ema_decay": (0.5,)},
)


def seed_of(name):
    return zlib.crc32(name.encode())


@functools.cache
def spec_named(name):
    return load_spec(SPECS / f"{name}.opt" if name in OPTAX_SPECS else name)


@functools.cache
def catalogue_cases(name):
    return draw_cases(spec_named(name), 2, seed_of(name), {})


def in_turn(name, choices):
    """Spreads the choices over the specs by name, so that a new spec changes no other's tests."""
    return choices[seed_of(name) // 6 % len(choices)]  # The remainder picks the formats.


def constructs(name):
    """Each operation of the rule, with the levels that it reads and gives."""
    nodes = in_order([root for variant in lowered(name) for root in variant.program.roots])
    return {
        (node.op, str(node.level), *sorted({str(each.level) for each in node.arguments if each.level != Level.MODEL}))
        for node in nodes
    }


def covering_rules():
    """A few rules that have, between them, every construct of the catalogue. A rule with a new one joins them."""
    # The other matrix rules take a dozen compiles each, and tests/lowering has their operations on every backend.
    costly = {spec.name for spec in families()["Matrices"]} - {"muon", "normuon"}
    untested, chosen = {name: constructs(name) for name in optgen.catalogue() if name not in costly}, []
    while any(untested.values()):
        chosen.append(max(untested, key=lambda name: len(untested[name])))
        untested = {name: own - untested[chosen[-1]] for name, own in untested.items()}
    return chosen


@functools.cache
def varied_cases(name):
    """An ordinary and a wild case, with other options than the rule's defaults, narrow formats and a sparse table."""
    spec = spec_named(name)
    options = {
        key: tuple(choice for choice in setting.choices or (True, False) if choice != setting.default)
        for key, setting in spec.settings.items()
        if setting.kind == "option" and (setting.choices or isinstance(setting.default, bool))
    }
    for key in ("use_muon", "use_adamw", "polar_express"):  # Two turn the rule into another, and one excludes `gram`.
        options.pop(key, None)
    if spec.name == "galore":
        options["rank"] = (1,)  # Beyond a sparse gradient's own rank, any singular vectors are right.
    rows = in_turn(
        name, ({"lazy": (True,)}, {"lazy": (False,)}, {"lazy": (True,), "use_gradient_accumulation": (False,)})
    )
    formats = {"state_dtype": ("int8",), "matmul_dtype": ("bfloat16",), "master_weights": (seed_of(name) % 2 == 1,)}
    half = "float16" if seed_of(name) % 3 == 0 else "bfloat16"
    tensors = CaseTensor(id_dtype="int64"), CaseTensor(dtype=half, grad_dtype=half)
    inputs = frozenset(key for key, setting in spec.settings.items() if setting.kind == "input")
    setup = Setup(in_turn(name, STEP_OPTIONS) | options | formats | rows, {}, tensors, (inputs,))
    return draw_cases(spec, 2, seed_of(name), {}, setup)


@functools.cache
def random_rule(index, matrix_states=0):
    """The rule, and an ordinary and a wild case from a drawn setup."""
    spec = spec_from_text(sample(programs(matrix_states), 1, index)[0])
    return spec, draw_cases(spec, CASES_PER_SETUP + 2, index, {})[CASES_PER_SETUP:]


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "numpy") for name in optgen.catalogue()),
        # Each of these costs a compile. The other rules get theirs from the test of options below.
        *itertools.product(covering_rules(), ("cpu", "emulated", "xla", "torch")),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in optgen.catalogue()),
    ],
)
def test_the_catalogue(name, backend):
    assert_passes(name, backend, catalogue_cases(name))


@pytest.mark.parametrize("backend", ["numpy", "optax"])
@pytest.mark.parametrize("name", OPTAX_SPECS)
def test_optaxs_own_rules(name, backend):
    assert_passes(name, backend, catalogue_cases(name))


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "numpy") for name in EVERY_SPEC),
        # Each of these costs a compile, so a rule gets one of them.
        *(
            one_in(8, name, in_turn(name, ("cpu", "emulated", "optax", "torch", "xla", "emulated", "cpu")))
            for name in EVERY_SPEC
        ),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in EVERY_SPEC[::8]),
    ],
)
def test_options_sparse_gradients_and_narrow_formats(name, backend):
    assert_passes(name, backend, varied_cases(name))


def test_the_varied_cases_are_what_they_claim():
    accesses = set()
    for name in EVERY_SPEC:
        case = varied_cases(name)[0]
        variants = [each.specialized.program for each in admit(spec_named(name), case, case.steps[0])]
        accesses |= {program.access for program in variants}
        assert case.is_ordinary and case.settings["state_dtype"] == "int8"
        assert any(tensor.id_dtype for tensor in case.tensors), name
        assert any(tensor.dtype.endswith("16") for tensor in case.tensors), name
    assert accesses == set(Access)
    assert varied_cases("adamw")[0].settings["amsgrad"] and varied_cases("muon")[0].settings["gram"]


def assert_passes(name, backend, cases):
    cases = cases[: 1 if backend == "xla" else None]  # XLA compiles for every case
    result = check_cases(spec_named(name), backend, cases, print)
    assert result.status == "passed", result.text


@pytest.mark.parametrize("name", ["adafactor", "muon", "prodigy", "sgd"])
def test_drawn_setups(name):
    report = check_spec(load_spec(name), ["numpy"], examples=3 * CASES_PER_SETUP, seed=seed_of(name))
    assert report.passed, str(report)


@pytest.mark.parametrize("index", range(RANDOM_RULES))
def test_every_pass_keeps_a_random_rule_valid(index):
    spec, cases = random_rule(index)
    for program in {program for variants in kernels(spec, cases[0]) for program in variants}:
        for stage in (
            program,
            simplify(program),
            localize(program),
            localize(program, BATCH_AXIS | ROW_AXIS | COLUMN_AXIS),
        ):
            verify(stage)
    assert_agrees(spec, "numpy", cases)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("index", range(COMPILED_RULES))
def test_random_rules(index, backend):
    spec, cases = random_rule(index)
    assert_agrees(spec, backend, cases)


@pytest.mark.parametrize(("index", "backend"), [(2, "cpu"), (3, "xla"), *((index, "numpy") for index in range(22, 28))])
def test_random_rules_with_a_matrix_state(index, backend):
    """Each way through the branches costs a compile, so only the ordinary case is run."""
    spec, cases = random_rule(index, matrix_states=1)
    assert_agrees(spec, backend, cases[:1])


def assert_agrees(spec, backend, cases):
    """A random rule may well be too ill-conditioned to check, which is no fault of the backend's."""
    result = check_cases(spec, backend, cases, print)
    assert result.status == "passed" or "too wide to say" in result.text, f"{result.text}\n{spec.source.text}"
