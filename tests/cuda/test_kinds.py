"""Each kind of kernel on a GPU, against the NumPy reference."""

import numpy as np
import pytest

import optgen
from tests.cuda.kinds import KINDS, Pair, draw

pytestmark = pytest.mark.gpu


def gradients(kind, seed):
    if not kind.ids:
        grads = draw(seed, kind.shapes, kind.dtype)
        return [None if (seed, index) == (2, 3) else grad for index, grad in enumerate(grads)]
    ids = np.random.default_rng(seed).zipf(1.3, kind.ids)
    # Eighths, whose sums are exact in any order.
    values = [np.round(8 * each) / 8 for each in draw(seed, [(kind.ids, width) for _, width in kind.shapes])]
    return [optgen.Rows(ids % rows, each) for (rows, _), each in zip(kind.shapes, values, strict=True)]


@pytest.mark.parametrize("name", KINDS)
def test_matches_the_reference(gpu, name):
    kind = KINDS[name]
    pair = Pair(gpu, kind.spec, draw(0, kind.shapes, kind.dtype), lr=0.1, **kind.settings)
    if gpu.name == "pycuda" and "products" in name:
        with pytest.raises(optgen.BackendError, match="no matrix products"):
            pair.step(gradients(kind, 1))
        return
    for seed in range(1, 1 + kind.steps):
        pair.step(gradients(kind, seed), kind.offset, kind.stride)
    pair.check(kind.tolerance)
