"""Adam-mini's blocks in each layout. test_peers.py compares its plain matrices with the authors' package."""

import numpy as np
import pytest

import optgen


def gradient(shape):
    return np.random.default_rng(0).normal(size=shape)


def first_step(name, grad, backend="numpy", **settings):
    opt = optgen.load("adam_mini")({name: np.zeros_like(grad)}, lr=1, eps=0, backend=backend, **settings)
    opt.step({name: grad})
    return -opt.params[name]


def normalized(grad, axes):
    return grad / np.sqrt(np.mean(grad**2, axes, keepdims=True))


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
@pytest.mark.parametrize(
    ("name", "shape", "settings", "block_axes"),
    [
        ("conv", (4, 5, 3), {}, (1, 2)),
        ("experts", (4, 5, 3), {"stacked_names": ["experts"]}, 2),
        ("experts", (2, 4, 5, 3), {"stacked": True}, 3),
        ("dense/kernel", (5, 3), {"output_axis": -1}, 0),
        ("conv/kernel", (3, 3, 5, 4), {"output_axis": -1}, (0, 1, 2)),
        ("conv/kernel", (3, 5, 4), {"output_axis": -1, "stacked": False}, (0, 1)),
        ("layers/kernel", (4, 5, 3), {"output_axis": -1, "stacked_names": ["layers"]}, 1),
        ("layers/bias", (4, 5), {"output_axis": -1, "stacked_names": ["layers"]}, 1),
        ("tokens/embedding", (5, 3), {"output_axis": -1}, 1),
    ],
)
def test_a_block_is_an_output_neuron_or_a_token(name, shape, settings, block_axes, backend):
    grad = gradient(shape)
    np.testing.assert_allclose(first_step(name, grad, backend, **settings), normalized(grad, block_axes), rtol=1e-12)


def test_each_matrix_of_a_stack_has_its_own_heads():
    grad = gradient((3, 4, 5))
    actual = first_step("q", grad, query_key_names=["q"], head_dim=2, stacked=True)
    np.testing.assert_allclose(actual, normalized(grad.reshape(3, 2, 2, 5), (2, 3)).reshape(3, 4, 5), rtol=1e-12)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [((4, 4, 6, 8), {}, "stacked_names"), ((4, 4), {"query_key_names": ["q"], "head_dim": 2}, "outputs first")],
)
def test_blocks_that_cannot_be_found_with_outputs_last_are_refused(shape, settings, message):
    with pytest.raises(optgen.SpecError, match=message):
        first_step("q", gradient(shape), output_axis=-1, **settings)


def test_optax_has_flaxs_layout():
    pytest.importorskip("optax")
    grads = {name: gradient((5, 3)).astype("float32") for name in ("kernel", "embedding")}
    tx = optgen.optax.adam_mini(1.0, eps=0.0)
    updates, _ = tx.update(grads, tx.init(grads), grads)
    for name, axis in (("kernel", 0), ("embedding", 1)):
        np.testing.assert_allclose(-updates[name], normalized(grads[name], axis), rtol=1e-5)
