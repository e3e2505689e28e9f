"""The adapter rewrites a rule for speed and for deltas. Its weights and state must still be those of the backends."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgen
import optgen.optax
from optgen.optax.factory import spec_factory
from tests.support.whole_array import optimizer, spec_of

RULES = {
    "zero times an infinite state": "state v = 0\nparam -= grad + k * (1 / v)",
    "zero times an infinite weight": "state m = 0\nm += k * param\nparam -= grad",
    "zero times an infinite hyper": "hyper limit = inf\nparam *= 1 - k * limit",
    "the sign of a sum with zero": "param -= atan2(grad + k, -1)",
    "decay of an infinite weight": "param *= 0.5 - k\nparam -= grad",
    "rounding by a large number": "hyper big = 1024\nparam = param - grad + big - big",
    "a compensated sum": """state lost = 0
param -= sqrt(abs(grad))
total = param + (lost - grad)
lost -= grad + (total - param)
param = total""",
}


@pytest.mark.parametrize("name", RULES)
def test_update_lands_where_a_backend_does(name):
    body = "hyper k = 0\n" + RULES[name]
    params, grads = np.float32([1.3, 0.9, 1.7, 1.1, -np.inf]), np.float32([-0.0, 0.013, 1e-5, 0.07, 0.1])
    if name in ("rounding by a large number", "a compensated sum"):
        params[-1] = 1.9  # no delta leads away from an infinity
    opt, tx = optimizer(body, [params.copy()], "xla"), spec_factory(spec_of(body))()
    opt.step([grads])
    updates, state = tx.update(grads, tx.init(params), params)
    np.testing.assert_array_equal(params + updates, opt.params[0])
    for key, array in state.tensors.items():
        np.testing.assert_array_equal(array, opt.state[0][key])


def test_without_params_a_zero_decay_is_none_but_no_other_term_is_dropped():
    grads = jnp.ones(1)
    for body in ("param -= grad + k * sign(param)", "param *= 1 - k\nparam -= grad"):
        tx = spec_factory(spec_of("hyper k = 0\n" + body))()
        assert tx.update(grads, tx.init(grads))[0] == -1
    tx = spec_factory(spec_of("hyper k = 0\nparam -= grad + k * log(param)"))()
    with pytest.raises(optgen.UsageError, match="needs the params"):
        tx.update(grads, tx.init(grads))


@pytest.mark.parametrize("make", [lambda o: o.adam(0.1), lambda o: o.adamw(0.1, mask=False)])
def test_a_leaf_without_decay_may_hold_infinities_as_in_optax(make):
    params = jnp.array([-jnp.inf, 1])
    ours, theirs = (tx.update(jnp.ones(2), tx.init(params), params)[0] for tx in map(make, (optgen.optax, optax)))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "settings"), [("float32", {}), ("bfloat16", {"master_weights": True})])
def test_deltas_narrow_only_where_a_conditional_wrapper_needs_it(dtype, settings):
    tx, params, grads = optgen.optax.adamw(0.25, **settings), jnp.ones(2, dtype), jnp.ones(2, jnp.bfloat16)
    guarded = optax.apply_if_finite(optax.chain(optax.identity(), tx), 1)
    update = jax.jit(lambda grads: guarded.update(grads, guarded.init(params), params)[0])
    assert [update(each).tolist() for each in (grads, grads / 0)] == [[-0.25] * 2, [0] * 2]
    assert tx.update(grads, tx.init(params), params)[0].dtype == jnp.float32
