import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from optgen.check import intervals, storage
from optgen.check.arithmetic import Arithmetic
from optgen.check.intervals import OPERATIONS, Interval, grid_of, point
from optgen.ir.codecs import ByteBlocks
from optgen.ir.node import Level, Operand
from optgen.ir.ops import OPS, Type

MAGNITUDES = [0.0, 1e-42, 1e-25, 0.3, 0.5, 1, 2, 3, 3.7, 1e25, 3e38, np.inf]
NUMBERS = np.array(sorted([*MAGNITUDES, *(-x for x in MAGNITUDES)]), np.float32)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def members(kind, count, random):
    """Values, and intervals that hold them."""
    if kind is Type.BOOL:
        low, x, high = np.sort(random.integers(2, size=(3, count)), axis=0)
        return x.astype(bool), Interval(low.astype(float), high.astype(float), np.zeros(count, bool))
    index = random.integers(len(NUMBERS), size=count)
    below, above = random.choice([0, 0, 1, 2, 9, 24], (2, count))
    low, high = (NUMBERS[np.clip(at, 0, len(NUMBERS) - 1)].astype(float) for at in (index - below, index + above))
    state = random.choice(["number", "number or NaN", "NaN or number", "NaN"], count, p=[0.85, 0.05, 0.05, 0.05])
    x = np.where(np.char.startswith(state, "NaN"), np.float32("nan"), NUMBERS[index])
    low, high = (np.where(state == "NaN", np.nan, bound) for bound in (low, high))
    return x, Interval(low, high, state != "number")


def rounded(op, arguments, dtype):
    return Arithmetic().apply(op, arguments, grid_of(dtype))


def test_every_operation_on_numbers_has_an_interval_form():
    assert set(OPERATIONS) == {name for name, op in OPS.items() if Type.BITS not in (*op.arguments, op.result)}


@pytest.mark.parametrize("op", OPERATIONS)
def test_an_interval_holds_the_result_of_every_member(op):
    random = np.random.default_rng(0)
    values, arguments = zip(*(members(kind, 40_000, random) for kind in OPS[op].arguments), strict=True)
    # float64 values may stand in a float32 interval: the optimizer can move an operation to a coarser level.
    for computed, allowed in (("float32", "float32"), ("float64", "float32"), ("float64", "float64")):
        result = OPS[op].evaluate(*(x if x.dtype == bool else x.astype(computed) for x in values))
        missed = ~rounded(op, list(arguments), allowed).holds(np.asarray(result, float))
        assert not missed.any(), [x[missed][:3] for x in values]


@pytest.mark.parametrize("op", OPERATIONS)
def test_points_give_a_few_ulps_at_most(op):
    random = np.random.default_rng(0)
    drawn = (
        random.integers(2, size=500) if kind is Type.BOOL else random.normal(size=500) for kind in OPS[op].arguments
    )
    result = rounded(op, [point(x.astype(np.float32)) for x in drawn], "float32")
    assert (result.nan == np.isnan(result.low)).all()
    assert not (result.high - result.low > 12 * 2.0**-23 * result.magnitude).any()


def test_counting_is_exact():
    step = rounded("add", [point(2.0**24), point(1)], "float64")
    tripled = rounded("mul", [point(7), point(3)], "float64")
    assert rounded("mod", [step, point(2)], "float64")[:2] == (1, 1)
    assert tripled[:2] == (21, 21)


def test_folding_two_constants_is_within_rounding():
    complement = rounded("sub", [point(1), point(0.001)], "float64")
    assert rounded("sub", [complement, point(1)], "float64").holds(-0.001)


def test_the_root_of_minus_infinity_is_either_librarys():
    result = rounded("pow", [point(-np.inf), point(0.5)], "float32")
    assert result.holds(np.inf) and result.holds(np.nan)


def test_an_undecided_branch_joins_its_sides_and_a_decided_one_leaks_nothing():
    around_zero = Interval(np.array(-1e-9), np.array(1e-9), np.array(False))
    assert intervals.select(OPERATIONS["lt"](around_zero, point(0)), point(-1), point(2)) == (-1, 2, False)
    assert intervals.select(OPERATIONS["lt"](around_zero, point(1)), point(-1), point(np.nan)) == (-1, -1, False)


def test_only_a_backend_that_flushes_may_lose_a_subnormal():
    subnormal, grid = point(np.float32(1e-40)), grid_of("float32")
    assert Arithmetic(flushes=True).cast(subnormal, grid).holds(0)
    assert not Arithmetic().cast(subnormal, grid).holds(0)


def test_a_sum_holds_in_any_order():
    pool = [1.0, -1.0, 1e-17, 0.1, 1.5e308, -1.5e308, np.inf, -np.inf, np.nan, 0.0]
    terms = np.array(list(itertools.product(pool, repeat=4)))
    result = intervals.total(point(terms), (1,)).map(np.ravel)
    a, b, c, d = terms.T
    assert result.holds(a + b + c + d).all() and result.holds((a + b) + (c + d)).all()
    assert intervals.total(point([0.1, 0.2, 0.3]), (0,)).high - 0.6 < 1e-15


def test_a_product_holds_the_exact_and_the_rounded_result():
    a, b = np.random.default_rng(0).normal(size=(2, 9, 9)).astype(np.float32)
    exact = np.vectorize(lambda x: Fraction(float(x)))
    result = intervals.product(point(a), point(b), grid_of("float32"))
    assert result.holds(a @ b).all() and result.holds((exact(a) @ exact(b)).astype(float)).all()
    assert (result.high - result.low).max() < 2e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_grid_rounds_out_to_the_two_nearest_numbers(dtype):
    random = np.random.default_rng(0)
    x = random.normal(size=5000) * 2.0 ** random.integers(-160, 135, 5000)
    low, high, _ = grid_of(dtype).outward(point(x))
    assert ((low <= x) & (x <= high) & (low.astype(dtype) == low) & (high.astype(dtype) == high)).all()
    assert (np.nextafter(low.astype(dtype), np.array(np.inf, dtype)) == high).all()
    assert high.max() == np.inf and low.max() == float(ml_dtypes.finfo(dtype).max)


@pytest.mark.parametrize(("dtype", "underflow"), [("int8", 0.0), ("uint8", 1.25 * 2.0**-32)])
def test_blocks_allow_their_own_underflow_only(dtype, underflow):
    codec = ByteBlocks(Operand("state", "x", Level.ELEMENT, "float32"), dtype)
    allowed = storage.stored(codec, point([[1.0, 0.3, 1e-20, *[0.0] * 29]])).map(lambda part: part[0, :4])
    assert allowed.holds(np.array([1, 0.3125, underflow, 0])).all()
    assert not allowed.holds(np.array([1.125, 0.25, 1e-9 if dtype == "int8" else 0, 1e-30])).any()


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("outlier", [np.inf, np.nan])
def test_a_value_that_is_not_finite_may_not_swamp_its_block(dtype, outlier):
    codec = ByteBlocks(Operand("state", "x", Level.ELEMENT, "float32"), dtype)
    allowed = storage.stored(codec, point([[outlier, *[1.0] * 31]]))
    assert (allowed.low[0, 1:] == 1).all() and (allowed.high[0, 1:] == 1).all()


def test_only_the_cuda_kernels_may_add_short_runs_in_float32():
    terms = np.float32([1, *[2**-24] * 31])  # Each addition is a tie that rounds down.
    found = np.add.accumulate(terms)[-1]
    for backend, is_allowed in {"cuda": True, "emulated": True, "cpu": False, "numpy": False, "xla": False}.items():
        total = Arithmetic.of(backend).total(point(terms), (0,), grid_of("float32"))
        assert total.holds(found) == is_allowed
        assert not total.holds(1 - 2.0**-23)
        assert not Arithmetic.of(backend).total(point(terms), (0,), grid_of("float64")).holds(found)
