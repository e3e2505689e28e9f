"""XLA does the matrix work of equal shapes at once."""

import jax
import numpy as np
import pytest

from optgen.emit.support import jax_batches
from optgen.optax.factory import spec_factory
from tests.support.rules import normal, rule, spec_of
from tests.support.staged_rules import CLIPPED_BETWEEN, PRECONDITIONED


def traced(body, shapes):
    params, tx = normal(*shapes), spec_factory(spec_of(body))()
    return str(jax.make_jaxpr(tx.update)(params, tx.init(params), params))


@pytest.mark.parametrize(("shape", "batches"), [((4, 6), 1), ((130, 130), 3)])
def test_small_matrices_share_their_products_and_a_refresh_stays_a_branch(shape, batches):
    one, three = (traced(PRECONDITIONED, [shape] * count) for count in (1, 3))
    assert three.count("dot_general") == batches * one.count("dot_general") > 0
    assert three.count("cond[") == one.count("cond[") + batches - 1


def test_a_batch_is_bounded(monkeypatch):
    monkeypatch.setattr(jax_batches, "MOST_BYTES", 250)
    assert traced("param -= grad @ transpose(grad) @ grad", [(5, 3)] * 4).count("dot_general") == 4


def test_products_that_a_model_level_sum_reads_are_left_for_xla_to_share():
    assert "concatenate" not in traced(CLIPPED_BETWEEN, [(4, 6)] * 2)


def test_tensors_of_a_batch_keep_their_own_counts_hypers_and_noise():
    def stepped(backend):
        kind = rule("    hyper lr = 1" + PRECONDITIONED + "    param *= lr")
        opt = kind(normal(*[(4, 6)] * 3, dtype="f8"), groups=[{"params": [2], "lr": 0.5}], backend=backend)
        opt.state[1]["step"][...] = 1
        for seed in range(3):
            opt.step(normal(*[(4, 6)] * 3, seed=seed + 1, dtype="f8"))
        return opt.params

    np.testing.assert_allclose(stepped("xla"), stepped("numpy"), rtol=1e-9)


def test_a_batch_can_be_mapped_and_differentiated():
    tx = spec_factory(spec_of(PRECONDITIONED))()
    params = normal((4, 6), (4, 6))

    def loss(grads):
        updates, _ = tx.update(grads, tx.init(params), params)
        return updates[0].sum()

    slopes = jax.vmap(jax.grad(loss))([np.stack([each, 2 * each]) for each in params])
    assert np.asarray(slopes[0]).all() and not np.asarray(slopes[1]).any()
