"""Pooled sparse gradients. Each is judged against the `Rows` that it stands for."""

import jax
import numpy as np
import pytest

import optgen
from optgen import PADDING_ID, Bags, Rows
from optgen.plan import geometry
from tests.support.rules import BACKENDS, NATIVE, contents, normal, rule

Last = rule("default lazy = true\nparam = 0.5 * param + grad")


def draw(count, rows, width, dtype="f4"):
    """Weighted bags with repeats, padding and empty ones at both ends; and the bag of each id."""
    random = np.random.default_rng(count)
    ids = np.where(random.random(count) < 0.1, PADDING_ID, random.zipf(1.3, count) % rows)
    offsets = np.array([0, 0, *np.sort(random.integers(count + 1, size=count // 3)), count], "i4")
    values, weights = normal((len(offsets), width), count, dtype=dtype)
    weights[ids == PADDING_ID] = np.nan
    return Bags(ids, offsets, values, weights), np.repeat(np.arange(len(offsets)), np.diff(offsets, append=count))


def stepped(optimizer, shape, grads, **settings):
    opt = optimizer(normal(shape), **settings)
    for grad in grads:
        opt.step([grad])
    return contents(opt)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("settings", [{}, {"lazy": False}, {"use_gradient_accumulation": False}], ids=str)
def test_every_form_has_the_bits_of_its_rows(backend, settings):
    weighted, owners = draw(600, 40, 19)
    ids, offsets, values, weights = weighted
    pairs = [
        (weighted, Rows(ids, weights[:, None] * values[owners])),
        (Bags(ids, np.append(offsets, 600), values), Rows(ids, values[owners])),
        (Bags(ids.reshape(100, 6), None, values[:100]), Rows(ids, values[:100].repeat(6, 0))),
        (Bags(ids[:0], offsets[:2], values[:2]), Rows(ids[:0], values[:0])),
        (Bags(ids[:0], offsets[:0], values[:0]), Rows(ids[:0], values[:0])),
    ]
    by_bags, by_rows = (
        stepped(Last, (40, 19), grads, backend=backend, **settings) for grads in zip(*pairs, strict=True)
    )
    assert by_bags == by_rows


@pytest.mark.parametrize("count", [5000, 66_000])
def test_both_devices_agree_with_every_way_of_sorting(count):
    weighted, owners = draw(count, 300, 2, "bfloat16")
    rows = Rows(weighted.indices, np.float32(weighted.weights)[:, None] * np.float32(weighted.values)[owners])
    plain = weighted._replace(weights=None)
    cpu, emulated = (stepped(Last, (300, 2), [weighted, plain], backend=backend) for backend in NATIVE)
    assert cpu == emulated == stepped(Last, (300, 2), [rows, Rows(plain.indices, plain.values[owners])], backend="cpu")


@pytest.mark.parametrize(("name", "settings"), [("rowwise_adagrad", {}), ("tpu_adagrad", {"max_grad_norm": 1})])
def test_kernels_built_for_one_width_give_the_same_bits(monkeypatch, name, settings):
    """These rules read the sums twice: within a chunk, and in another pass."""
    shape, grads = (4000, 84), [draw(count, 4000, 84)[0] for count in (9000, 3000)]
    for_any = stepped(optgen.load(name), shape, grads, backend="cpu", **settings)
    monkeypatch.setattr(geometry, "_SMALLEST_OWN_BUILD", 0)
    assert geometry.known_columns([shape]) == 84
    assert stepped(optgen.load(name), shape, grads, backend="cpu", **settings) == for_any


@pytest.mark.parametrize("backend", BACKENDS)
def test_bad_offsets_change_nothing(backend):
    opt, (values,) = Last(normal((5, 2), (5, 2)), backend=backend), normal((3, 2))
    ids, before = np.arange(4), contents(opt)
    for offsets in ([1, 2, 3], [0, 3, 2], [0, 1, 5], [0, -1, 2], [0, 1, 2**32], [0, 1, 2, 3], [0, 1, 2, 5]):
        with pytest.raises(optgen.ArrayError, match="the offsets for parameter 1 do not rise"):
            opt.step([Rows(ids[:3], values), Bags(ids, np.array(offsets), values)])
        assert contents(opt) == before
    assert opt.step([None, Bags(ids, np.array([0, 1, 2, 4]), values)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offsets": None}, "1-D ids with offsets, or 2-D ids without"),
        ({"indices": np.zeros((2, 2), int)}, "1-D ids with offsets"),
        ({"offsets": np.zeros(2)}, "must be 1-D int32 or int64"),
        ({"offsets": np.zeros(4, int)}, r"4 bags need values of shape \(4, 3\)"),
        ({"values": np.ones((2, 2), "f4")}, r"need values of shape \(2, 3\)"),
        ({"offsets": np.zeros(1, int), "values": np.ones((0, 3), "f4")}, "no bag for them"),
        ({"weights": np.ones(3, "f4")}, r"of shape \(4,\) like the ids"),
        ({"weights": np.ones(4)}, "must be float32 like the values"),
        ({"offsets": [0, 2]}, "must all be NumPy arrays"),
        ({"values": None}, "needs both indices and values"),
    ],
)
def test_arrays_that_do_not_fit_are_named(changes, message):
    bags = Bags(np.arange(4), np.array([0, 2]), np.ones((2, 3), "f4"))
    with pytest.raises(optgen.Error, match=message):
        Last(normal((5, 3)), backend="numpy").step([bags._replace(**changes)])


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_weights_that_are_being_stepped_are_read_as_they_were(backend):
    weights, table = np.float32([2, 4]), np.zeros((2, 1), "f4")
    bags = Bags(np.arange(2), np.array([0]), np.ones((1, 1), "f4"), weights)
    Last([weights, table], backend=backend).step([np.ones(2, "f4"), bags])
    assert table.tolist() == [[2], [4]]


def test_optax_takes_bags_under_jit_and_skips_bad_offsets():
    (bags, owners), params = draw(50, 9, 3), {"table": normal((9, 3))[0]}
    tx = optgen.optax.load("tpu_adagrad")(learning_rate=0.1)

    def step(grad, wrap=jax.jit):
        return wrap(tx.step)({"table": grad}, tx.init(params), params)

    rows = Rows(bags.indices, bags.weights[:, None] * bags.values[owners])
    assert np.array_equal(step(bags)[0]["table"], step(rows)[0]["table"])
    kept, state = step(bad := bags._replace(offsets=bags.offsets[::-1]))
    assert np.array_equal(kept["table"], params["table"]) and state.skipped == 1
    with pytest.raises(optgen.ArrayError, match="do not rise"):
        step(bad, wrap=lambda function: function)


@pytest.mark.parametrize("name", ["rowwise_adagrad", "tpu_adagrad"])
def test_rows_that_are_wider_than_a_tile(name):
    bags, results = draw(20, 7, 40_000)[0], []
    for backend in ("cpu", "numpy"):
        (opt := optgen.load(name)(normal((7, 40_000)), backend=backend)).step([bags])
        results += opt.params
    np.testing.assert_allclose(*results, rtol=1e-5, atol=1e-6)
