"""Arrays that move, change or lose their memory between steps. No address may outlive the step that read it."""

import signal
import threading
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import optgen
from optgen.runtime.native.products import MatrixProducts
from optgen.runtime.native.runner import NativeRunner
from tests.support.rules import NATIVE, contents, normal, rule

AdamW, Prodigy = optgen.load("adamw"), optgen.load("prodigy")
SHAPES = ((6, 6), (5,))


def tensors(seed=0):
    return [torch.from_numpy(array) for array in normal(*SHAPES, seed=seed)]


def everything(opt):
    return [*opt.params, *(array for state in (*opt.state, opt.model_state) for array in state.values())]


@pytest.fixture
def plans(monkeypatch):
    built, build = [], NativeRunner.__init__
    monkeypatch.setattr(NativeRunner, "__init__", lambda *arguments: built.append(build(*arguments)))
    return built


def repoint(tensor):
    old, tensor.data = tensor.data, tensor.data.clone()
    return old


def share(tensor):
    tensor.share_memory_()


def swap(tensor):
    torch.utils.swap_tensors(tensor, other := tensor.clone())
    return other


@pytest.mark.parametrize("backend", NATIVE)
@pytest.mark.parametrize("move", [repoint, share, swap])
def test_all_torch_memory_can_move_without_a_new_plan(backend, move, plans):
    rate = torch.tensor(1.0)
    moved, plain = Prodigy(tensors(), lr=rate, d0=0.1, backend=backend), Prodigy(tensors(), d0=0.1, backend=backend)
    left = []
    for seed in range(1, 5):
        moved.step(tensors(seed))
        plain.step(tensors(seed))
        left += [old.fill_(7) for old in map(move, [rate, *everything(moved)]) if old is not None]
    assert contents(moved) == contents(plain)
    assert all((old == 7).all() for old in left)
    assert len(plans) == 2


@pytest.mark.parametrize("position", [0, 127, 128, 299])
def test_a_change_is_seen_in_any_of_many_tensors(position):
    changed, plain = (AdamW([torch.ones(2, 2) for _ in range(300)]) for _ in range(2))
    grad = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
    for step in range(6):
        grads = [grad] * 300
        plain.step(grads)
        if step == 3:
            left = repoint(changed.state[position]["exp_avg"]).fill_(7)
        if step == 5:
            grads[position] = grad.T.contiguous().T
        changed.step(grads)
    assert contents(changed) == contents(plain) and (left == 7).all()


def reallocate(array):
    values = array.copy()
    array.resize(100_000, refcheck=False)
    array.resize(values.shape, refcheck=False)
    array[...] = values


def unpickle_into(array):
    array.__setstate__(array.__reduce__()[2])


def transpose_strides(array):
    values = array.copy()
    array.strides = array.strides[::-1]
    array[...] = values


@pytest.mark.filterwarnings("ignore:Setting the strides")
@pytest.mark.parametrize("change", [reallocate, unpickle_into, transpose_strides])
def test_numpy_arrays_can_be_given_other_memory_or_strides(change):
    changed, plain = (AdamW(normal(*SHAPES), lr=0.1, backend="cpu") for _ in range(2))
    for seed in range(1, 4):
        for opt in (changed, plain):
            opt.step(normal(*SHAPES, seed=seed))
        for state in changed.state:
            state["exp_avg"] = state["exp_avg"].copy()  # now it owns its memory
        changed.step([None, np.zeros(5, "f4")])
        plain.step([None, np.zeros(5, "f4")])
        for array in (*changed.params, *(state["exp_avg"] for state in changed.state)):
            change(array)
    assert contents(changed) == contents(plain)


@pytest.mark.filterwarnings("ignore:Setting the")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda opt: opt.params[0].resize(2, refcheck=False), r"has shape \(6, 6\), but should have \(2,\)"),
        (lambda opt: setattr(opt.params[0], "shape", (4, 9)), "should have"),
        (lambda opt: setattr(opt.params[0], "dtype", "i4"), "is int32"),
        (lambda opt: opt.params[1].setflags(write=False), "read-only"),
        (lambda opt: setattr(opt.state[1]["exp_avg"], "shape", (1, 5)), "`exp_avg` of parameter 1 has shape"),
        (lambda opt: opt.state[1].update(exp_avg=opt.params[1]), "share memory"),
        (lambda opt: opt.state[1].update(exp_avg=opt.state[1]["exp_avg_sq"]), "share memory"),
    ],
)
def test_an_array_that_no_longer_fits_is_refused(change, message):
    opt, grads = AdamW(normal(*SHAPES), backend="cpu"), normal(*SHAPES)
    for _ in range(3):
        opt.step(grads)
    change(opt)
    with pytest.raises(optgen.ArrayError, match=message):
        opt.step(grads)
    assert opt.state[0]["step"] == 3


def test_a_gradient_that_a_parameter_has_moved_onto_is_read_first():
    a, b, grad = torch.zeros(3), torch.zeros(3), torch.ones(3)
    opt = optgen.load("sgd")([a, b], lr=1)
    for _ in range(3):
        opt.step([grad, grad])
    a.data = grad
    opt.step([grad, grad])
    assert (a.tolist(), b.tolist()) == ([0] * 3, [-4] * 3)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize(
    ("pick", "named"),
    [
        (lambda opt, grads: opt.params[0], "parameter 0"),
        (lambda opt, grads: opt.params[1], "parameter 1"),
        (lambda opt, grads: opt.state[1]["s"], "the state `s` of parameter 1"),
        (lambda opt, grads: opt.model_state["d"], "the state `d` of the model"),
        (lambda opt, grads: grads[1], "the gradient of parameter 1"),
        (lambda opt, grads: opt.groups[0]["lr"], "`lr`"),
    ],
)
def test_freed_memory_is_named_and_the_run_goes_on_once_it_is_back(backend, pick, named):
    def offset(arrays):
        return [torch.cat([torch.zeros(3), array.flatten()])[3:].view(array.shape) for array in arrays]

    opt, plain = (Prodigy(offset(tensors()), lr=torch.tensor(1.0), d0=0.1, backend=backend) for _ in range(2))
    grads = offset(tensors(1))
    for each in (opt, plain) * 3:
        each.step(grads)
    array = pick(opt, grads)
    array.data = offset([array])[0].to(array.dtype) if array.ndim else array.clone()  # NumPy's views forbid resizing
    storage, kept = array.untyped_storage(), array.untyped_storage().clone()
    storage.resize_(0)
    with pytest.raises(optgen.ArrayError, match=f"the memory of {named} has been freed"):
        opt.step(grads)
    storage.resize_(kept.nbytes()).copy_(kept)
    for each in (opt, plain):
        each.step(grads)
    assert contents(opt) == contents(plain)


def test_a_tensor_that_sits_out_may_stay_offloaded():
    opt = AdamW([tensor.clone() for tensor in tensors()])
    opt.step(tensors())
    for array in (opt.params[0], *opt.state[0].values()):
        array.untyped_storage().resize_(0)
    opt.step([None, tensors()[1]])
    assert opt.state[1]["step"] == 2


def test_a_donated_jax_array_is_named():
    opt = AdamW([jnp.ones(3)])
    opt.step([jnp.ones(3)])
    opt.state[0]["exp_avg"].delete()
    with pytest.raises(optgen.ArrayError, match="`exp_avg` of parameter 0 has been freed"):
        opt.step([jnp.ones(3)])


def test_a_replaced_array_is_freed_at_once():
    opt = AdamW(tensors())
    for _ in range(3):
        opt.step(tensors())
    old = weakref.ref(opt.state[0]["exp_avg"].untyped_storage())
    opt.state[0]["exp_avg"] = opt.state[0]["exp_avg"].clone()
    assert old() is None


def test_a_wrapper_subclass_is_told_what_to_do():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *arguments):
            raise NotImplementedError

    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (2,))
    with pytest.raises(optgen.ArrayError, match="is a Wrapper, a tensor subclass with no memory of its own"):
        AdamW([wrapper])
    with pytest.raises(optgen.UsageError, match="Wrapper, not a plain dense array"):
        AdamW([torch.ones(2)]).step([wrapper])


PRODUCTS = "state m = 0\nm += grad\nparam -= m @ transpose(m) @ m"


def interrupt_products(monkeypatch, *signals):
    run = MatrixProducts.run

    def interrupted(*arguments):
        for number in signals:
            signal.raise_signal(number)
        run(*arguments)

    monkeypatch.setattr(MatrixProducts, "run", interrupted)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_end_of_the_step(monkeypatch, number):
    stopped, plain = (rule(PRODUCTS)(normal((3, 3)), backend="cpu") for _ in range(2))
    plain.step(normal((3, 3)))
    interrupt_products(monkeypatch, number)
    usual = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            stopped.step(normal((3, 3)))
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, usual)
    assert (contents(stopped), stopped.calls) == (contents(plain), 1)


def test_a_second_ctrl_c_gets_through(monkeypatch):
    opt = rule(PRODUCTS)(normal((3, 3)), backend="cpu")
    interrupt_products(monkeypatch, signal.SIGINT, signal.SIGINT)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            opt.step(normal((3, 3)))
    finally:
        signal.signal(signal.SIGINT, usual)
    monkeypatch.undo()
    with pytest.raises(optgen.BackendError, match=r"part of the way through \(KeyboardInterrupt\)"):
        opt.step(normal((3, 3)))
    assert opt.calls == 0
    with pytest.warns(RuntimeWarning, match="part of the way through"):
        opt.load_state_dict(opt.state_dict())
    assert opt.step(normal((3, 3)))


def test_another_thread_can_step():
    opt = AdamW(normal(3), backend="cpu")
    thread = threading.Thread(target=opt.step, args=[normal(3)])
    thread.start()
    thread.join()
    assert opt.calls == 1
