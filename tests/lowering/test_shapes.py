"""A reduction is over its argument's own shape, and that shape does not depend on how the value was made."""

import numpy as np
import pytest

import optgen
from optgen.emit.python import export_module
from optgen.emit.python_module import execute
from optgen.ir.node import Level, find
from optgen.ir.ops import REDUCTIONS
from optgen.ir.verify import verify
from tests.support.rules import BACKENDS, lowered, normal, rule, spec_of

KEEP = {"keepdims": True}
# For each state: its level, its value, and the same from the gradient's matrices and their row and column sums.
STATISTICS = {
    "of_rows": ("tensor", "sum(R)", lambda g, R, C: R.sum()),
    "of_columns": ("tensor", "norm(C)", lambda g, R, C: np.sqrt((C**2).sum())),
    "of_matrices": ("tensor", "sum(amax(grad, per=matrix))", lambda g, R, C: g.max((-2, -1)).sum()),
    "of_scalar": ("tensor", "sum(amax(grad))", lambda g, R, C: g.max()),
    "outer": ("tensor", "sum(R * C)", lambda g, R, C: (R * C).sum()),
    "repeated": ("tensor", "sum(spread ** 2)", lambda g, R, C: (R**2 + 0 * g).sum()),
    "down": ("matrix", "sum(R, per=column)", lambda g, R, C: R.sum(-2, **KEEP)),
    "across": ("matrix", "amin(C, per=row)", lambda g, R, C: C.min(-1, **KEEP)),
    "size": ("matrix", "rms(grad, per=matrix)", lambda g, R, C: np.sqrt((g**2).mean((-2, -1), **KEEP))),
    "weighed": ("matrix", "weight * mean(R, per=matrix)", lambda g, R, C: 2 * R.mean(-2, **KEEP)),
    "itself": ("row", "sum(R, per=row)", lambda g, R, C: R),
}
STATISTICS_RULE = "\n".join(
    [
        "input weight per matrix",
        "R, C = sum(grad, per=row), sum(grad, per=column)",
        "state spread = 0",
        "spread = R",
        *(f"state {name} = 0 per {level}\n{name} = {value}" for name, (level, value, _) in STATISTICS.items()),
        "report total = sum(norm(grad) ** 2, per=model)",
        "report typical = mean(amax(grad), per=model)",
        "report lines = mean(R, per=model)",
        "report count = sum(1, per=model)",
        "report again = sum(total, per=model)",
        "param = grad / size",
    ]
)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_reduces_as_numpy_does(backend):
    shapes = [(), (5,), (3, 70), (2, 3, 37, 5), (4, 1, 1)]
    grads = normal(*shapes, dtype="float64")
    weights = [np.full((*shape[:-2], *[1] * len(shape[-2:])), 2.0) for shape in shapes]
    opt = rule(STATISTICS_RULE)([np.zeros(shape) for shape in shapes], backend=backend)
    opt.step(grads, weight=weights)
    matrices = list(map(np.atleast_2d, grads))
    for g, weight, param, state in zip(matrices, weights, opt.params, opt.state, strict=True):
        expected = {name: f(g, g.sum(-1, **KEEP), g.sum(-2, **KEEP)) for name, (_, _, f) in STATISTICS.items()}
        for name, value in expected.items():
            np.testing.assert_allclose(np.ravel(state[name]), np.ravel(value), rtol=1e-10, err_msg=name)
        np.testing.assert_allclose(np.atleast_2d(param), g / expected["size"], rtol=1e-12)
        assert state["size"].shape == weight.shape
    total = sum((g**2).sum() for g in grads)
    assert {name: float(value) for name, value in opt.reports.items()} == pytest.approx(
        {
            "total": total,
            "typical": np.mean([g.max() for g in grads]),
            "lines": np.concatenate([g.sum(-1).ravel() for g in matrices]).mean(),
            "count": len(shapes),
            "again": total,
        }
    )


@pytest.mark.parametrize("interface", ["numpy", "jax", "optax"])
def test_exports_and_optax_keep_a_value_for_each_matrix(interface):
    spec = spec_of("state size = 0 per matrix\nsize += sum(amax(grad, per=row), per=matrix)\nparam -= grad / size")
    grads = [np.abs(grad) for grad in normal((2, 3, 4), (3, 4))]
    params = list(map(np.zeros_like, grads))
    if interface == "optax":
        tx = pytest.importorskip("optgen.optax.factory").spec_factory(spec)()
        params, _ = tx.update(grads, tx.init(params), params)
    else:
        module = execute(export_module(spec, interface, {}))
        params, _ = module.step(params, grads, module.init(params))
    for param, grad in zip(params, grads, strict=True):
        np.testing.assert_allclose(param, -grad / grad.max(-1, **KEEP).sum(-2, **KEEP), rtol=1e-6)


FUNCTIONS = """
def kept(x):
    state last = 0
    last = x
    return last

def one(x):
    if x > 0:
        return 1
    return 1
"""
# Each makes an `x` of ones for a tensor of shape (2, 3, 5), with this many values.
WAYS = [
    ("x = 1", 1),
    ("x = R", 6),
    ("state x = 0\nx = 1", 30),
    ("state x = 1 per column", 10),
    ("state x = 0 per row\nx = amax(grad)", 6),
    ("state x = R", 30),
    ("state s = 0\ns = 0\nx = exp(-s)", 30),
    ("grad = 1\nx = grad", 30),
    ("param = R\nx = param", 30),
    ("x = kept(1)", 30),
    ("x = one(R)", 6),
    ("x = mean(grad, per=matrix)", 2),
    ("x = mean(R, per=column)", 2),
    ("x = 1 if grad > 0 else 1", 30),
    ("x = 1\nif R > 0:\n    x = 1", 6),
    ("x = 1\nif R > 0:\n    y = 2", 1),
    ("x, y = (1, 2) if R > 0 else (1, 3)", 6),
    ("x = grad > 0 or true", 30),
    ("x = not (R > 0 and off)", 6),
    ("x = R if step == 1 else mean(grad, per=column)", 30),
    ("x = R if k > 0 else grad", 30),
    ("x = R if k > 0 else kept(1)", 30),
    ("x = R\nif k == 0:\n    state s = 0 per column\n    x = s", 30),
    ("x = grad if off else R", 6),
    ("x = grad if rows > columns else R", 6),
    ("x = grad @ transpose(mean(grad, per=column)) / 5", 6),
    ("state s = 0\ns = 1\nx = transpose(s) @ s / 3", 50),
    ("state s = 0\ns = R\nx = transpose(transpose(s))", 30),
]


@pytest.mark.parametrize("k", [1, lambda count: 1], ids=["number", "schedule"])
@pytest.mark.parametrize(("way", "count"), WAYS)
def test_a_shape_does_not_depend_on_how_the_value_was_made(way, count, k):
    body = f"hyper k = 1\noption off = false\nR = mean(grad, per=row)\n{way}\nparam = sum(x)"
    opt = rule(body, FUNCTIONS)([np.zeros((2, 3, 5))], backend="numpy", k=k)
    opt.step([np.ones((2, 3, 5))])
    assert (opt.params[0] == count).all()
    for variant in lowered(opt.spec):
        verify(variant.program)


def test_the_side_that_a_hyper_rules_out_leaves_no_trace():
    body = """
        hyper k = 0
        hyper absent = none
        if k > 0:
            state s = grad
            require ndim == 7, "never"
            param += sum(s, per=model) * absent
        param += 1
    """
    opt = rule(body)([np.zeros(2)], backend="numpy")
    opt.step([np.ones(2)])
    assert (opt.params[0].tolist(), set(opt.state[0])) == ([1, 1], {"step"})


def test_a_lone_matrix_is_reduced_as_a_tensor_is():
    stack, lone = (variant.program for variant in lowered(spec_of("param -= grad / norm(grad, per=matrix)")))
    (plain,) = lowered(spec_of("param -= grad / norm(grad)"))
    assert lone.stores == plain.program.stores
    assert [node.level for node in find(stack.roots, REDUCTIONS)] == [Level.MATRIX]


def test_a_matrix_may_be_reduced_under_its_own_condition():
    body = "if amax(grad, per=matrix) > 0:\n    param = sum(grad, per={})"
    opt = rule(body.format("matrix"))([np.zeros((2, 1, 2))], backend="numpy")
    opt.step([np.array([[[1.0, 2.0]], [[-1.0, -2.0]]])])
    assert opt.params[0].ravel().tolist() == [3, 3, 0, 0]
    with pytest.raises(optgen.SpecError, match="reads the whole tensor, but stands under a condition per matrix"):
        rule(body.format("tensor"))([np.zeros((2, 2))])


@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 2)])
def test_a_value_for_each_matrix_does_not_fit_a_tensors_state(shape):
    with pytest.raises(optgen.SpecError, match="one value per tensor, but this value is per matrix"):
        rule("state s = 0 per tensor\ns = norm(grad, per=matrix)\nparam -= s")([np.zeros(shape)])


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
def test_sparse_rows_reduce_as_a_dense_step_does(backend, lazy):
    body = """
        state seen = 0 per matrix
        seen += norm(sum(grad, per=row)) + norm(sum(grad, per=column)) + norm(grad, per=matrix)
        param -= grad / seen
    """
    ids, (values,) = np.array([4, 1, 4]), normal((3, 6), dtype="float64")
    dense = np.zeros((7, 6))
    np.add.at(dense, ids, values)
    opt = rule(body)([np.zeros((7, 6))], backend=backend, lazy=lazy)
    opt.step([optgen.Rows(ids, values)])
    seen = sum(map(np.linalg.norm, (dense.sum(0), dense.sum(1), dense)))
    np.testing.assert_allclose(opt.params[0], -dense / seen)
    np.testing.assert_allclose(opt.state[0]["seen"], [[seen]])
