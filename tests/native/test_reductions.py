"""Sums in the native kernels: their range, their order, and how many passes they take."""

import re
import subprocess

import numpy as np
import pytest

import optgen
from optgen.runtime.native import cpu
from optgen.runtime.native.blueprint import WORD
from tests.support.rules import NATIVE, blueprint_of, contents, normal, rule

every_backend = pytest.mark.parametrize("backend", NATIVE)

# Logarithms, since float32 state could not hold the sums themselves.
Tiled = rule("""
    state rows_ = 0 per row
    state columns_ = 0 per column
    state row_sums = 0 per row
    state column_sums = 0 per column
    state whole = 0 per tensor
    rows_, columns_, whole = log(norm(grad, per=row)), log(norm(grad, per=column)), norm(grad)
    row_sums, column_sums = log(sum(abs(grad), per=row)), log(sum(abs(grad), per=column))
    param -= 0
""")
Flat = rule("""
    state length = 0 per tensor
    state total = 0 per tensor
    length, total = norm(grad), sum(abs(grad))
    param -= 0
""")


def extremes(shape):
    """Gradients whose squares or sums leave float32's range: everywhere, in some rows or columns, or in one place."""
    (base,) = normal(shape, dtype="float64")
    scales = [1, 1e20, 1e-30, 1e-42, 5e37]
    scales += [np.resize([1e20, 1, 1e-30, 1, 1], shape[-1]), np.resize([1, 1e-30, 1e25], shape[-2])[:, None]]
    scales.append(np.where(np.arange(base.size).reshape(shape) == base.size // 2, 1e30, 1e-20))
    return [np.float32(base * scale) for scale in scales]


@every_backend
@pytest.mark.parametrize("shape", [(70, 132), (37, 5), (3, 4, 3), (9000, 4)])
def test_sums_are_right_far_outside_float32s_range(backend, shape):
    grads = extremes(shape)[:: 1 if shape[0] < 1000 else 5]
    tiled, flat = (kind([np.zeros(shape, "f4") for _ in grads], backend=backend) for kind in (Tiled, Flat))
    tiled.step(grads)
    flat.step(grads)
    for grad, by_tiles, by_chunks in zip(map(np.float64, grads), tiled.state, flat.state, strict=True):
        found = [by_tiles["whole"], by_chunks["length"], by_chunks["total"]]
        np.testing.assert_allclose(found, [np.linalg.norm(grad)] * 2 + [np.abs(grad).sum()], rtol=1e-6)
        for axis, norms, sums in ((-1, "rows_", "row_sums"), (-2, "columns_", "column_sums")):
            expected = np.linalg.norm(grad, axis=axis, keepdims=True), np.abs(grad).sum(axis, keepdims=True)
            np.testing.assert_allclose([by_tiles[norms], by_tiles[sums]], np.log(expected), rtol=1e-7, atol=1e-6)


def shifted(array, elements):
    """A copy that starts so many elements past an aligned address."""
    memory = np.zeros(array.size + 64, array.dtype)
    start = -memory.ctypes.data % 64 // array.itemsize + elements
    copy = memory[start : start + array.size].reshape(array.shape)
    copy[...] = array
    return copy


@every_backend
@pytest.mark.parametrize(
    ("name", "dtype", "settings"),
    [("lamb", "float32", {}), ("adafactor", "bfloat16", {}), ("lamb", "bfloat16", {"state_dtype": "int8"})],
)
def test_no_bit_depends_on_which_arrays_are_aligned(backend, name, dtype, settings):
    shapes = [(40, 160), (7, 133)]

    def run(param_shift, grad_shift):
        params = [shifted(x, param_shift) for x in normal(*shapes, dtype=dtype)]
        opt = optgen.load(name)(params, backend=backend, **settings)
        for seed in (1, 2):
            grads = normal(*shapes, seed=seed, dtype=dtype)
            grads[0][3] *= 1e-25
            opt.step([shifted(x, grad_shift) for x in grads])
        return contents(opt)

    assert run(0, 0) == run(0, 1) == run(3, 0) == run(2, 2)


ByRows = rule("""
    state scale = 1 per row
    centered = grad - mean(grad, per=row)
    scale = lerp(scale, rms(centered, per=row), 0.5)
    param -= centered / (scale + amax(abs(param), per=row))
""")
ROW_SHAPES = [(70, 33), (5,), (), (3, 1100), (2, 20_000), (5, 7, 40), (40, 9, 3, 3), (0, 4), (4, 0), (1, 70_000)]


@every_backend
def test_reductions_per_row_match_the_reference_at_any_width(backend):
    found, expected = (ByRows(normal(*ROW_SHAPES), backend=each) for each in (backend, "numpy"))
    for opt in (found, expected):
        opt.step(normal(*ROW_SHAPES, seed=1))
    for a, b, state, other in zip(found.params, expected.params, found.state, expected.state, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-6)
        np.testing.assert_allclose(state["scale"], other["scale"], rtol=1e-6)


def test_reductions_per_row_take_one_pass(launched):
    opt = ByRows(normal(*ROW_SHAPES[:7]), backend="emulated")
    for _ in range(2):
        launched.clear()
        opt.step(normal(*ROW_SHAPES[:7], seed=1))
    schedule = blueprint_of(opt).schedule
    assert [str(stage.level) for stage in schedule.passes] == ["tensor", "element"]
    assert [name for name in launched if "upload" not in name] == ["pass_0", "pass_1"]
    assert {schedule.bytes_per_element(variant) for variant in range(len(schedule.unit.variants))} == {12}


@every_backend
def test_small_matrices_keep_their_partial_sums_out_of_scratch(backend):
    shapes = [(90, 30, 3, 3), (5, 3, 7, 7), (70, 32, 2), (3, 1, 32)]
    found, expected = (optgen.load("adafactor")(normal(*shapes), backend=each) for each in (backend, "numpy"))
    for opt in (found, expected):
        opt.step(normal(*shapes, seed=1))
    for a, b in zip(found.params, expected.params, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=5e-7)
    assert WORD * blueprint_of(found).size < sum(param.nbytes for param in found.params)


def test_each_cpu_module_has_its_own_room_for_partial_sums():
    """GCC gives every module in a process the same copy of an inline function's static, whatever size each wants."""
    opt = ByRows(normal((4, 3, 3)), backend="cpu")
    module = cpu.build(blueprint_of(opt).schedule)._name
    symbols = subprocess.run(["nm", module], capture_output=True, text=True, check=True).stdout
    assert re.findall(r" (\w) \w*parts_of\w*local$", symbols, re.MULTILINE) == ["b"]


@every_backend
def test_a_skipped_step_leaves_a_chain_before_it_folds_sums_that_were_not_made(backend):
    skipping = rule("""
        state scale = 1 per row
        param -= grad
        scale = amax(abs(param), per=row)
    """)
    opt = skipping(normal((4, 3, 3)), skip_nonfinite=True, backend=backend)
    before = contents(opt)
    opt.step([np.full((4, 3, 3), np.inf, "f4")])
    assert contents(opt) == before


@every_backend
def test_a_total_in_float32_ends_after_32_rows_though_they_lie_in_many_tiles(backend):
    """One thread takes every 1,024th element of this row, and in float32 each after its first would be lost."""
    grad = np.zeros((1, 2**16), "f4")
    grad[0, ::1024], grad[0, 0] = 2**-24, 1
    summing = rule("state total = 0 per tensor\ntotal = sum(grad)\nparam -= amax(grad, per=row)")
    opt = summing([np.zeros_like(grad)], backend=backend)
    opt.step([grad])
    assert opt.state[0]["total"] >= 1 + 32 * 2**-24
