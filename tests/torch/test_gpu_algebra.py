"""Large stacks of matrices, for which a CUDA device has routes of its own, against float64."""

import pytest
import torch

import optgen
from optgen.runtime.native import cublas_lt
from optgen.runtime.native.torch_algebra import TorchAlgebra

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_product_is_too_small(monkeypatch):
    monkeypatch.setattr(cublas_lt, "_LEAST_WORK", 0)


def stack(*shape, dtype=torch.bfloat16, is_transposed=False):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to("cuda", dtype)
    return values.mT.contiguous().mT if is_transposed else values


def assert_is_rounded_once(result, left, right, addend):
    exact = 3 * addend.double() - 0.25 * left.double() @ right.double()
    torch.testing.assert_close(result.double(), exact, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("is_left_transposed", [False, True])
@pytest.mark.parametrize("is_right_transposed", [False, True])
@pytest.mark.parametrize("count, rows, inner, columns", [(3, 512, 96, 768), (2, 1001, 37, 531), (1, 1024, 64, 1032)])
def test_a_product_is_added_to_an_addend_that_stays_as_it_was(
    is_left_transposed, is_right_transposed, count, rows, inner, columns
):
    left = stack(count, rows, inner, is_transposed=is_left_transposed)
    right = stack(count, inner, columns, is_transposed=is_right_transposed)
    addend = stack(count, rows, columns)
    target = torch.full_like(addend, torch.nan)
    assert cublas_lt.add_product(target, left, right, addend, -0.25, 3.0)
    assert_is_rounded_once(target, left, right, stack(count, rows, columns))
    assert torch.equal(addend, stack(count, rows, columns))


@pytest.mark.parametrize(
    "make_addend",
    [
        lambda: stack(2, 768, 768, is_transposed=True),
        lambda: stack(1, 768, 768).expand(2, -1, -1),
        lambda: stack(2 * 768 * 768 + 1)[1:].view(2, 768, 768),
    ],
    ids=["transposed", "broadcast", "misaligned"],
)
def test_an_addend_of_another_layout_gives_the_same_sum(make_addend):
    left, right, addend = stack(2, 768, 64), stack(2, 64, 768), make_addend()
    result = TorchAlgebra(left).product("bfloat16", None, left, right, addend, -0.25, 3.0)
    assert_is_rounded_once(result, left, right, addend)


def test_a_graph_replays_an_added_product():
    left, right, addend = stack(2, 768, 64), stack(2, 64, 768), stack(2, 768, 768)
    algebra, graph = TorchAlgebra(left), torch.cuda.CUDAGraph()
    algebra.product("bfloat16", None, left, right, addend, -0.25, 3.0)
    with torch.cuda.graph(graph):
        result = algebra.product("bfloat16", None, left, right, addend, -0.25, 3.0)
    addend.neg_()
    graph.replay()
    assert_is_rounded_once(result, left, right, addend)


@pytest.mark.parametrize("batch", [(2,), (9,), (2, 3)])
def test_each_matrix_of_a_stack_gets_its_own_factors_with_the_same_bits_every_time(batch):
    with torch.cuda.stream(torch.cuda.Stream()):
        matrices = stack(*batch, 400, 300, dtype=torch.float32)
        torch.cuda._sleep(10**8)  # A stream that did not wait for this one would read the matrices too early.
        matrices.neg_()
        (q, r), again = (TorchAlgebra(matrices).decompose("qr", 300, {0, 1}, matrices) for _ in range(2))
        torch.testing.assert_close(q.double() @ r.double(), matrices.double(), rtol=0, atol=1e-4)
        assert all(map(torch.equal, (q, r), again))


def test_a_step_on_large_matrices_follows_the_cpu():
    def stepped(device, **settings):
        params = [torch.zeros(768, 1536, device=device) for _ in range(2)]
        grads = stack(2, 768, 1536, dtype=torch.float32).to(device)
        optgen.load("muon")(params, lr=1.0, **settings).step(list(grads))
        return torch.stack(params).cpu()

    exact = stepped("cpu", matmul_dtype="float32")
    assert (stepped("cuda") - exact).norm() < 0.03 * exact.norm()  # Five rounds in bfloat16 are off by about 1%.
