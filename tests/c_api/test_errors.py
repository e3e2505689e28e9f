"""The C API answers a bad argument or a failed allocation with a code and a text, and changes nothing."""

import ctypes
import re

import numpy as np
import pytest

import optgen
from optgen.emit.c_api.patterns import posix_pattern
from optgen.errors import ExportError
from tests.support import c_package
from tests.support.c_package import ADDRESS, COUNT, ApiError, Optimizer, Package

BAD_ARGUMENT, BAD_HYPER, BAD_ID, OUT_OF_MEMORY = range(1, 5)
LIBC = ctypes.CDLL(None)
GUARDED = ("sgd", "--sparse", "--set=momentum=0.9", "--set=nesterov=true", "--set=max_grad_norm=1")
GRADS = {"table": np.ones((6, 2), "float32"), "bias": np.ones(2, "float32")}


@pytest.fixture(params=["cpu", "cuda"])
def package(request, compiled):
    return Package(compiled(*GUARDED), request.param)


def ones():
    return {name: grad.copy() for name, grad in GRADS.items()}


def refusal(call, *arguments, **keywords):
    with pytest.raises(ApiError) as caught:
        call(*arguments, **keywords)
    return caught.value.args


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"ndim": 9}, "tensor 1 has 9 axes"),
        ({"ndim": -1}, "tensor 1 has -1 axes"),
        ({"shape": (-2,)}, "tensor 1 has a negative length"),
        ({"ndim": 3, "shape": (2**40, 0, 2**40)}, "over 2^44 elements"),
        ({"param": None}, "the param of tensor 1 is null"),
        ({"grad": 2}, "the gradient of tensor 1 is misaligned"),
        ({"group": -1}, "the group of tensor 1"),
    ],
)
def test_a_bad_tensor(compiled, fields, text):
    tensors = c_package.tensors_of(params := ones())
    for name, value in fields.items():
        setattr(tensors[1], name, value)
    create = Package(compiled(*GUARDED), "cpu").checked
    code, message = refusal(create, "create", tensors, COUNT(len(params)), result=ADDRESS)
    assert code == BAD_ARGUMENT
    assert text in message


def test_arrays_that_share_memory_are_refused(compiled):
    package, memory = Package(compiled(*GUARDED), "cpu"), np.ones(9, "float32")
    tied = {"last": memory[5:], "empty": memory[2:2], "first": memory[:6]}
    assert refusal(Optimizer, package, tied) == (BAD_ARGUMENT, "tensors 2 and 0 share memory: give tied weights once")
    with Optimizer(package, tied | {"first": memory[:5]}) as opt:
        assert refusal(opt.step, {"last": memory[2:6]}) == (BAD_ARGUMENT, "the gradient of tensor 0 lies in its param")
        rows = optgen.Rows(np.array([0, 1]), memory[5:7])
        assert refusal(opt.step, {"last": rows}) == (BAD_ARGUMENT, "the gradient of tensor 0 lies in its param")
    with Optimizer(package, {"last": memory[5:]}) as opt:
        opt.step({"last": optgen.Bags(np.array([0, 1]), np.array([0]), memory[4:5])})
        assert (memory[5:] < 1).tolist() == [True, True, False, False]


def test_null_and_unknown_arguments(package):
    assert refusal(package.checked, "create", None, COUNT(1), result=ADDRESS)[0] == BAD_ARGUMENT
    assert refusal(package.checked, "step", None, None, None)[0] == BAD_ARGUMENT
    package.call(f"{package.device}_destroy", None, result=None)
    with Optimizer(package, ones(), ["bias"]) as opt:
        assert refusal(opt, "set_grad", COUNT(2), None) == (BAD_ARGUMENT, "there is no tensor 2")
        assert refusal(opt.state, 0, "velocity") == (BAD_ARGUMENT, "tensor 0 has no state `velocity`")
        assert refusal(opt.report, "loss")[0] == BAD_ARGUMENT
        assert refusal(opt.step, GRADS, {}) == (BAD_ARGUMENT, "there are 2 groups, but hypers for 1")
        short_ids = optgen.Rows(np.zeros(1, "int16"), np.ones((1, 2), "float32"))
        assert "4 or 8 bytes" in refusal(opt.step, {"table": short_ids})[1]
    assert package.call("error", 99, result=ctypes.c_char_p) == b"an unknown error"


@pytest.mark.parametrize(
    ("hypers", "text"),
    [
        ({"lr": -1}, "`lr` must be in [0, inf), not -1"),
        ({"lr": np.inf}, "`lr` must be in [0, inf), not inf"),
        ({"lr": np.nan}, "`lr` needs a value"),
        ({"dampening": 0.5}, "nesterov needs a momentum and no dampening"),
        ({"momentum": 0}, "momentum"),
        ({"max_grad_norm": 2}, "every group must have the same one"),
    ],
)
def test_a_bad_hyper_changes_nothing(compiled, hypers, text):
    with Optimizer(Package(compiled(*GUARDED), "cpu"), ones(), ["bias"]) as opt:
        before = opt.contents()
        code, message = refusal(opt.step, GRADS, {}, hypers)
        assert (code, opt.contents(), opt.updated()) == (BAD_HYPER, before, False)
        assert text in message


def test_a_hyper_that_would_need_other_code_is_refused(compiled):
    with Optimizer(Package(compiled("sgd", "--name=down", "--set=lr=1"), "cpu"), ones()) as opt:
        assert re.search("`momentum`: compile it again", refusal(opt.step, GRADS, momentum=0.9)[1])


@pytest.mark.parametrize("offsets", [None, np.array([0, 3])])
def test_a_bad_id_or_offset_skips_the_whole_step_and_is_reported_once(package, offsets):
    values = np.ones((2, 2), "float32")
    bad = optgen.Rows(np.array([1, 6]), values) if offsets is None else optgen.Bags(np.array([1, 2]), offsets, values)

    def step():
        opt.step(GRADS | {"table": bad})
        if package.device == "cuda":  # which does not wait for its step
            opt.step(GRADS)

    with Optimizer(package, ones()) as opt:
        before = opt.contents()
        assert (refusal(step)[0], opt.contents()) == (BAD_ID, before)
        opt.step(GRADS)
        assert opt.updated()


class Allocator:
    """Grants `budget` requests, with memory that is full of NaNs."""

    def __init__(self, budget):
        self.budget, self.held = budget, {}
        self.options = c_package.Options(c_package.ALLOCATE(self.allocate), c_package.RELEASE(self.release))

    def allocate(self, _, size):
        self.budget -= 1
        if self.budget < 0:
            return None
        memory = np.full(size, 0xFF, "uint8")
        self.held[memory.ctypes.data] = memory
        return memory.ctypes.data

    def release(self, _, address):
        del self.held[address]


def test_each_allocation_may_fail_and_none_leaks(package):
    at_creation = 1 if package.device == "cuda" else 2
    for budget in range(at_creation):
        allocator = Allocator(budget)
        assert refusal(Optimizer, package, ones(), options=allocator.options)[0] == OUT_OF_MEMORY
        assert not allocator.held
    allocator = Allocator(at_creation)
    with Optimizer(package, ones(), options=allocator.options) as opt, Optimizer(package, ones()) as plain:
        assert (refusal(opt.step, GRADS)[0], opt.contents()) == (OUT_OF_MEMORY, plain.contents())
        allocator.budget = 1
        for each in (opt, plain, opt, plain):
            each.step(GRADS)
        assert opt.contents() == plain.contents()
    assert not allocator.held


@pytest.mark.parametrize(
    "pattern", [r"bias$", r"^h\.\d+\.ln_\d", r"(?:^|/)embed(ding)?s?$", r"[._]norm\W", r"[^a-m\d]{2,}?x", r"a\-\]|\s"]
)
def test_a_name_pattern_matches_in_c_as_in_python(pattern):
    names = ["fc.bias", "bias_k", "h.12.ln_1", "h..ln_1", "x/embeddings", "xembed", "a_norm.w", "_norms", "zzx", "a-]"]
    compiled = ctypes.create_string_buffer(1024)
    assert LIBC.regcomp(compiled, posix_pattern(pattern).encode(), 1) == 0
    found = [LIBC.regexec(compiled, name.encode(), 0, None, 0) == 0 for name in names]
    LIBC.regfree(compiled)
    assert any(found)
    assert found == [bool(re.search(pattern, name)) for name in names]


@pytest.mark.parametrize("pattern", [r"\bbias", r"(?i)norm", r"(?!x)y", r"(a)\1", "é", r"[\]]"])
def test_a_pattern_that_c_cannot_match_is_refused(pattern):
    with pytest.raises(ExportError, match="name pattern"):
        posix_pattern(pattern)
