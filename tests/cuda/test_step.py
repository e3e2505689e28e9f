"""`opt.step` on a GPU, against the NumPy reference. test_fake_driver.py runs part of this file without one."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import optgen
from optgen.runtime.native.cuda_driver import driver
from tests.cuda.kinds import Pair, draw
from tests.support.rules import rule
from tests.support.staged_rules import CLIPPED_BETWEEN, PRECONDITIONED, ROTATED_ADAM

pytestmark = pytest.mark.gpu

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_layouts(gpu):
    """Misaligned, transposed and strided, in one buffer whose other elements must not change."""
    params = [(1, (5000,), (1,)), (5004, (40, 50), (1, 40)), (7010, (30, 20), (64, 3))]
    grads = [(0, (5000,), (2,)), (3, (40, 50), (50, 1)), (2, (30, 20), (1, 30))]
    flat, flat_grads = draw(0, [(10_000,)] * 2)
    on_gpu, grads_on_gpu = gpu.put(flat), gpu.put(flat_grads)
    opt = optgen.load("adamw")([gpu.view(on_gpu, *place) for place in params], lr=0.1)
    opt.step([gpu.view(grads_on_gpu, *place) for place in grads])

    def views(array, places):
        strided = np.lib.stride_tricks.as_strided
        return [strided(array[start:], shape, 4 * np.array(strides)) for start, shape, strides in places]

    optgen.load("adamw")(views(flat, params), lr=0.1, backend="numpy").step(views(flat_grads, grads))
    np.testing.assert_allclose(gpu.get(on_gpu), flat, rtol=1e-5, atol=1e-5)


@pytest.mark.whole_gpu
def test_more_than_2_to_the_31_elements(gpu):
    import torch

    size = 2**31 + 5
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 5 * size:
        pytest.skip("needs 10 GiB of free GPU memory")
    param, grad = (gpu.put(np.full(size, value, np.float16)) for value in (1, 0.5))
    opt = optgen.load("sgd")([param], lr=1.0, max_grad_norm=1e9)
    opt.step([grad])
    assert gpu.get(opt.grad_norm) == pytest.approx(0.5 * size**0.5, rel=1e-9)
    bits = gpu.get(param).view(np.uint16)
    assert bits.min() == bits.max() == np.float16(0.5).view(np.uint16)


def test_a_bad_row_id_skips_its_step_and_raises_at_a_later_one(gpu):
    pair = Pair(gpu, "adamw", draw(0, [(50, 4)]), lr=0.1, lazy=True)
    good, bad = (optgen.Rows(np.array([3, last]), *draw(1, [(2, 4)])) for last in (49, 50))
    pair.step([good])
    assert not gpu.get(pair.opt.step([pair.put(bad)]))
    with pytest.raises(optgen.ArrayError, match="an earlier step changed nothing"):
        pair.opt.step([pair.put(good)])
    pair.check()
    assert gpu.get(pair.step([good]))
    pair.check()


@pytest.mark.parametrize("count", [300, 5000, 66_000])
def test_bags_and_bad_offsets(gpu, count):
    """Each way of sorting is here. The weights and values are such that their sums are exact."""
    pair = Pair(gpu, "adamw", draw(0, [(50, 4)]), lr=0.1, lazy=True)
    random = np.random.default_rng(0)
    ids, offsets = random.integers(50, size=count), np.arange(0, count, 7)
    values, weights = (random.integers(-3, 4, shape).astype("f4") for shape in ((len(offsets), 4), count))
    for bags in (optgen.Bags(ids, offsets, values), optgen.Bags(ids, offsets, values, weights)):
        pair.step([bags])
    assert not gpu.get(pair.opt.step([pair.put(bags._replace(offsets=offsets + 1))]))
    with pytest.raises(optgen.ArrayError, match=r"offsets .* an earlier step changed nothing"):
        pair.opt.step([pair.put(bags)])
    pair.check()


def test_a_bfloat16_product_whose_result_is_not_rounded(gpu):
    if gpu.name == "pycuda":
        pytest.skip("PyCUDA has no matrix products")
    Optimizer, shapes = rule("param -= (grad @ transpose(grad)) @ grad"), [(16, 24), (16, 24), (40, 8)]
    # Small integers, so that each product and the operand that it becomes are exact in bfloat16.
    grads = [np.clip(np.round(grad), -2, 2) for grad in draw(1, shapes)]
    opt = Optimizer([gpu.put(np.zeros_like(grad)) for grad in grads], matmul_dtype="bfloat16")
    opt.step(list(map(gpu.put, grads)))
    for param, grad in zip(opt.params, grads, strict=True):
        np.testing.assert_allclose(gpu.get(param), -grad @ grad.T @ grad, rtol=2**-8)


@pytest.mark.parametrize(
    "body", [ROTATED_ADAM, CLIPPED_BETWEEN, PRECONDITIONED], ids=["rotated Adam", "clipped between", "preconditioned"]
)
def test_kernels_between_stages_of_products(gpu, body):
    if gpu.name == "pycuda":
        with pytest.raises(optgen.BackendError, match="no matrix products"):
            rule(body)([gpu.put(np.ones((2, 3)))]).step([gpu.put(np.ones((2, 3)))])
        return
    params, grads = (draw(seed, [(16, 24), (16, 24), (2, 40, 8)], "float64") for seed in (0, 1))
    opt, reference = rule(body)(list(map(gpu.put, params))), rule(body)([x.copy() for x in params], backend="numpy")
    for _ in range(2):
        opt.step(list(map(gpu.put, grads)))
        reference.step(grads)
    for param, expected in zip(opt.params, reference.params, strict=True):
        np.testing.assert_allclose(gpu.get(param), expected, rtol=1e-9, atol=1e-12)


def test_a_checkpoint_resumes(gpu, tmp_path):
    pair = Pair(gpu, "adamw", draw(0), lr=0.1)
    pair.step(draw(1))
    snapshot = pair.opt.state_dict()
    pair.opt.save(tmp_path / "state")
    for seed, resume in enumerate(
        [lambda opt: opt.load_state_dict(snapshot), lambda opt: opt.restore(tmp_path / "state")]
    ):
        pair.opt = optgen.load("adamw")(pair.opt.params)
        resume(pair.opt)
        pair.reference.restore(tmp_path / "state")
        pair.step(draw(2 + seed))
        pair.check()


def test_a_step_waits_its_turn_on_a_side_stream_and_never_syncs(gpu):
    import torch

    pair = Pair(gpu, "adamw", draw(0, [(4099,)]), lr=0.1, max_grad_norm=1.0, skip_nonfinite=True)
    (grad,) = draw(1, [(4099,)])
    source, target = gpu.put(grad), gpu.put(grad)
    with gpu.side_stream() as (handle, on_stream):
        stream = torch.cuda.ExternalStream(handle)
        for _ in range(3):  # compiles, and fills the allocator's pools
            pair.opt.step([target], **on_stream)
        driver().cuMemsetD8Async(gpu.address(target), 0, grad.nbytes, handle)
        stream.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(2 * 10**9)
        driver().cuMemcpyDtoDAsync(gpu.address(target), gpu.address(source), grad.nbytes, handle)
        pair.opt.step([target], **on_stream)
        assert not stream.query()
    for _ in range(4):
        pair.reference.step([grad])
    pair.check()


def test_a_graph_replays_with_a_live_rate(gpu):
    pair = Pair(gpu, "adamw", draw(0), max_grad_norm=1.0)
    grads, rate = list(map(gpu.put, draw(1))), gpu.put(np.array(0.5, np.float32))
    pair.opt.step(grads, lr=rate)
    pair.reference.step(draw(1), lr=0.5)
    replay = gpu.capture(lambda: pair.opt.step(grads, lr=rate))
    for value in (0.25, 0.125):
        rate[...] = value
        replay()
        pair.reference.step(draw(1), lr=value)
        # A step between replays, with other gradients and another rate, must not leak into the graph.
        pair.step(draw(2))
    pair.check()


def test_a_graph_needs_a_step_before_it_and_no_schedule(gpu):
    opt = optgen.load("adamw")(list(map(gpu.put, draw(0))), lr=lambda step: 0.1)
    grads = list(map(gpu.put, draw(1)))
    with pytest.raises(optgen.UsageError, match="take one step"):
        gpu.capture(lambda: opt.step(grads))
    opt.step(grads)
    with pytest.raises(optgen.UsageError, match="schedule would freeze"):
        gpu.capture(lambda: opt.step(grads))


def test_the_example_learns(gpu):
    if gpu.name == "torch":
        pytest.skip("optgen.torch has examples of its own")
    losses = runpy.run_path(str(EXAMPLES / f"{gpu.name}_loop.py"))["main"](steps=60)
    assert losses[-1] < 0.2 * losses[0]
