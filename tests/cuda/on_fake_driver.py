"""What the host asks of the driver. test_fake_driver.py runs this file in a process that has the fake one."""

import collections
import gc
from concurrent.futures import ThreadPoolExecutor

import cupy
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pycuda import gpuarray

import optgen
from optgen.runtime.native import cuda
from scripts.gpu import planted, smoke
from tests.support import fake_driver
from tests.support.fake_driver import LEGACY_STREAM

AdamW = optgen.load("adamw")
ONE_STEP = 1 - 1e-3 * (1 + 0.01)  # of a weight of 1, with a positive gradient


def ones(put, count=1, shape=(5,)):
    return [put(np.ones(shape, np.float32)) for _ in range(count)]


def launches_of(driver, step):
    start = len(driver.launches)
    step()
    return driver.launches[start:]


def names(launches):
    """With every upload under one name."""
    return ["upload" if "upload" in each.name else each.name for each in launches]


def test_the_launches_do_not_grow_with_tensors_or_groups_and_only_changes_are_uploaded(gpu, driver):
    single, opt = AdamW(ones(gpu.put)), AdamW(ones(gpu.put, 600), groups=[{"params": [0], "lr": 0.5}])
    grads, moved = ones(gpu.put, 600), ones(gpu.put, 600)
    single.step(grads[:1])
    opt.step(grads)
    np.testing.assert_allclose([gpu.get(param)[0] for param in opt.params], [0.495] + [ONE_STEP] * 599, rtol=1e-6)
    passes = names(launches_of(driver, lambda: single.step(grads[:1])))
    assert passes and "upload" not in passes

    def launched(*arguments, **hypers):
        return names(launches_of(driver, lambda: opt.step(*arguments, **hypers)))

    assert launched(grads) == passes
    assert launched(grads, lr=0.1) == ["upload", *passes]
    assert launched(moved, lr=0.1) == ["upload", *passes]


def test_a_step_neither_waits_nor_allocates_through_the_driver(gpu, driver):
    opt = AdamW(ones(gpu.put), max_grad_norm=1.0)
    grads, rate = ones(gpu.put), gpu.put(np.array(0.5, np.float32))
    opt.step(grads, lr=rate)
    gc.collect()
    syncs = driver.syncs
    driver.calls.clear()
    for _ in range(3):
        opt.step(grads, lr=rate)
    assert driver.syncs == syncs
    assert set(driver.calls) == {"cuCtxGetCurrent", "cuLaunchKernel"}
    assert gpu.get(opt.grad_norm) == pytest.approx(5**0.5)


def test_launches_go_to_the_callers_stream(gpu, driver):
    opt, grads = AdamW(ones(gpu.put)), ones(gpu.put)
    with gpu.side_stream() as (handle, on_stream):
        assert {each.stream for each in launches_of(driver, lambda: opt.step(grads, **on_stream))} == {handle}
    assert {each.stream for each in launches_of(driver, lambda: opt.step(grads))} == {LEGACY_STREAM}


@pytest.mark.parametrize("shape", [(5,), (0,)], ids=["owned", "no_owner"])
def test_arrays_on_another_device_are_stepped_there_from_any_thread(driver, shape):
    with cupy.cuda.Device(1):
        params, grads = (ones(cupy.asarray, 1, shape) + ones(cupy.asarray) for _ in range(2))
    opt = AdamW(params)
    with cupy.cuda.Stream():  # of device 0
        launches = launches_of(driver, lambda: opt.step(grads))
    np.testing.assert_allclose(params[1].get(), ONE_STEP, rtol=1e-6)
    with ThreadPoolExecutor(1) as pool:
        launches += launches_of(driver, lambda: pool.submit(opt.step, grads).result())
    assert {(each.context, each.stream) for each in launches} == {(driver.primary[1], LEGACY_STREAM)}
    with pytest.raises(optgen.ArrayError, match="is on cuda:0"):
        opt.step([grads[0], *ones(cupy.asarray)])


def test_pycuda_arrays_keep_to_their_own_context(driver):
    context = driver.new_context(0)
    driver.stack.append(context)
    params, grads = ones(gpuarray.to_gpu), ones(gpuarray.to_gpu)
    opt = AdamW(params)
    assert {each.context for each in launches_of(driver, lambda: opt.step(grads))} == {context}
    driver.stack.pop()
    for refused in (lambda: opt.step(grads), lambda: AdamW(params)):
        with pytest.raises(optgen.BackendError, match="another CUDA context is current"):
            refused()
    with ThreadPoolExecutor(1) as pool, pytest.raises(optgen.BackendError, match="no CUDA context is current"):
        pool.submit(opt.step, grads).result()
    np.testing.assert_allclose(params[0].get(), ONE_STEP, rtol=1e-6)


def test_dropping_a_sparse_optimizer_cannot_spoil_a_capture(driver):
    opt = AdamW(ones(cupy.asarray, 1, (50, 4)), lazy=True)
    opt.step([optgen.Rows(cupy.asarray([3, 4]), *ones(cupy.asarray, 1, (2, 4)))])
    driver.calls.clear()
    del opt
    gc.collect()
    assert not driver.calls


def test_a_gpu_newer_than_nvrtc_gets_ptx(driver, monkeypatch):
    monkeypatch.setattr(driver, "capabilities", [90, 990])
    with cupy.cuda.Device(1):
        opt = AdamW(ones(cupy.asarray))
        opt.step(ones(cupy.asarray))
    np.testing.assert_allclose(opt.params[0].get(), ONE_STEP, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("capabilities", [61, 61], "compute capability 6.1"), ("version", 12080, "driver runs CUDA 12")],
)
def test_an_old_gpu_or_driver_is_named(driver, monkeypatch, name, value, message):
    monkeypatch.setattr(driver, name, value)
    cuda.image.cache_clear()
    opt = AdamW(ones(cupy.asarray))
    with pytest.raises(optgen.BackendError, match=message):
        opt.step(ones(cupy.asarray))
    assert (opt.params[0].get() == 1).all()


def test_a_refused_launch_is_named_and_the_next_step_is_whole(driver):
    opt, grads = AdamW(ones(gpuarray.to_gpu)), ones(gpuarray.to_gpu)
    with pytest.raises(optgen.BackendError, match="CUDA_ERROR_INVALID_HANDLE: refused by the fake driver"):
        opt.step(grads, stream=driver.new_stream(driver.primary[1]))
    opt.step(grads)
    np.testing.assert_allclose(opt.params[0].get(), ONE_STEP, rtol=1e-6)


def jax_training(count, steps):
    """Gives the function, and its argument."""
    tx = optgen.optax.load("adamw")(learning_rate=lambda done: 0.1 / (1 + done))

    def train(params):
        grads = [jnp.cos(param) for param in params]
        return jax.lax.fori_loop(0, steps, lambda _, x: tx.step(grads, x[1], x[0]), (params, tx.init(params)))[0]

    return jax.jit(train), [np.linspace(0, i + 1, 2500, dtype=np.float32) for i in range(count)]


def test_a_jitted_loop_uploads_its_tables_once_and_never_waits(driver, xla_stream):
    train, params = jax_training(20, steps=3)
    syncs, results = driver.syncs, []
    launches = launches_of(driver, lambda: results.extend(jax.block_until_ready(train(params))))
    counts = collections.Counter(names(launches))
    assert counts["upload"] == 1
    assert {count for name, count in counts.items() if name.startswith("optgen_pass")} == {3}
    assert {(each.context, each.stream) for each in launches} == {(driver.primary[1], xla_stream)}
    assert driver.syncs == syncs
    assert driver.calls["cuCtxPushCurrent"] == driver.calls["cuCtxPopCurrent"]

    again = train(params)  # in other buffers, since the first results are still held
    reference, grads = AdamW(params, lr=lambda done: 0.1 / (1 + done), backend="numpy"), list(map(np.cos, params))
    jax.block_until_ready(again)
    for _ in range(3):
        reference.step(grads)
    np.testing.assert_allclose([results, again], [params, params], rtol=1e-5, atol=1e-6)


def test_the_handler_reports_a_failure_and_recovers(driver, xla_stream, monkeypatch):
    train, params = jax_training(1, steps=1)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "is_out_of_memory", True)
        with pytest.raises(Exception, match="optgen: cuMemAlloc failed with error 2"):
            jax.block_until_ready(train(params))
    np.testing.assert_allclose(train(params)[0], 0.999 * params[0] - 0.1, atol=1e-6)


def test_lowering_for_cuda_picks_the_kernels_unless_the_gpus_differ(driver, monkeypatch):
    def lowered(count):
        train, params = jax_training(count, steps=1)
        return train.trace(params).lower(lowering_platforms=("cuda",)).as_text()

    assert "@optgen_step_cuda" in lowered(2)
    monkeypatch.setattr(driver, "capabilities", [90, 80])
    with pytest.warns(UserWarning, match="differ in compute capability"):
        assert "custom_call" not in lowered(3)


def test_the_smoke_test_for_jax(xla_stream, tmp_path, capsys):
    smoke.on_jax(smoke.compile_package(tmp_path), platform="cpu")
    assert capsys.readouterr().out.count("the loss went") == 2


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_a_planted_bug_is_launched(driver, monkeypatch, tool):
    monkeypatch.setattr(planted, "build_cuda", cuda.build_cuda)  # which tells the fake driver of the image
    monkeypatch.setattr(fake_driver, "argument_sizes", lambda source, name: [8])
    monkeypatch.setattr(fake_driver.Launch, "__call__", lambda launch: None)
    (launch,) = launches_of(driver, lambda: planted.launch(tool))
    assert launch.name == f"optgen_planted_for_{tool}"
    assert int.from_bytes(launch.arguments[0][:8], "little") == driver.memory[-1][0].ctypes.data
