"""A step for each kind of CUDA kernel. `make gpu` also runs each of them under compute-sanitizer."""

from typing import NamedTuple

import numpy as np

import optgen
from optgen.rows import Sparse, map_arrays

SHAPES = [(), (0, 3), (1,), (7, 33), (64, 96), (4099,)]
MATRICES = [(1, 1), (7, 33), (64, 96), (300, 5), (9, 2051), (3, 20, 24)]
HIDDEN = [(32, 48), (32, 48), (64, 16)]
BLOCKS = [(64, 96), (4099,)]  # large enough for 8-bit state


class Kind(NamedTuple):
    spec: str
    settings: dict = {}  # noqa: RUF012
    shapes: list = SHAPES
    dtype: str = "float32"
    ids: int = 0  # in each sparse gradient
    offset: int = 0  # of the gradients from an aligned address, in elements
    stride: int = 1  # between the gradients' elements
    tolerance: float | None = 1e-5  # None where the storage rounds with noise
    steps: int = 3


LAZY = {"lazy": True}
KINDS = {
    "plain": Kind("adamw"),
    "many_tensors": Kind("adamw", shapes=[(5,)] * 600),
    "misaligned": Kind("adamw", offset=1),
    "strided": Kind("adamw", offset=3, stride=3),
    "float64": Kind("adamw", dtype="float64", tolerance=1e-12),
    "noise": Kind("sgld"),
    "clipped": Kind("adamw", {"max_grad_norm": 1.0, "skip_nonfinite": True}, [*SHAPES, (70_001,)]),
    "tensor_sums": Kind("lamb"),
    "model_sums": Kind("prodigy"),
    "row_sums": Kind("rowwise_adagrad", shapes=MATRICES),
    "long_row_sums": Kind("rowwise_adagrad", shapes=[(3, 70_001)]),
    "stacks": Kind("adafactor", shapes=[(64, 16, 3, 3), (40, 30, 1, 1), (5, 40, 70)]),
    "rows_and_columns": Kind("adafactor", shapes=[*MATRICES, (), (4099,)]),
    "narrow_rows_and_columns": Kind(
        "adafactor", shapes=MATRICES[2:], dtype="bfloat16", offset=1, tolerance=None, steps=2
    ),
    "bfloat16": Kind("adamw", shapes=BLOCKS, dtype="bfloat16", tolerance=None, steps=2),
    "master_weights": Kind("adamw", {"master_weights": True}, BLOCKS, "float16", tolerance=None, steps=2),
    "int8": Kind("adamw", {"state_dtype": "int8"}, [*BLOCKS, (7, 33)], tolerance=None, steps=2),
    "sparse": Kind("adamw", LAZY, [(700, 12), (50, 1)], ids=3000),
    "sparse_wide": Kind("adamw", LAZY, [(90, 771)], ids=200),
    "sparse_many_ids": Kind("adamw", LAZY, [(100_000, 4)], ids=150_000),
    "sparse_row_sums": Kind("rowwise_adagrad", LAZY, [(700, 128)], ids=3000),
    "sparse_every_row": Kind("adamw", {"lazy": False}, [(700, 12)], ids=3000),
    "sparse_unsummed": Kind("tpu_adagrad", LAZY | {"use_gradient_accumulation": False}, [(700, 12)], ids=300),
    "products": Kind("muon", {"matmul_dtype": "float32"}, HIDDEN, tolerance=1e-4, steps=1),
    "narrow_products": Kind("muon", {"matmul_dtype": "bfloat16"}, HIDDEN, tolerance=1e-2, steps=1),
}


def draw(seed, shapes=SHAPES, dtype="float32"):
    random = np.random.default_rng(seed)
    return [np.asarray(random.standard_normal(shape), dtype) for shape in shapes]


class Pair:
    """One optimizer on the GPU, and the reference beside it."""

    def __init__(self, gpu, name, params, **settings):
        self.gpu = gpu
        self.opt = optgen.load(name)(list(map(gpu.put, params)), **settings)
        self.reference = optgen.load(name)([param.copy() for param in params], backend="numpy", **settings)

    def put(self, array, offset=0, stride=1):
        if isinstance(array, Sparse):
            return map_arrays(self.gpu.put, array)
        if array is None:
            return None
        if (offset, stride) == (0, 1) or array.size <= 1:
            return self.gpu.put(array)
        flat = np.zeros(offset + stride * array.size, array.dtype)
        flat[offset::stride] = array.ravel()
        strides = [stride * step // array.itemsize for step in array.strides]
        return self.gpu.view(self.gpu.put(flat), offset, array.shape, strides)

    def step(self, grads, offset=0, stride=1):
        self.reference.step(grads)
        return self.opt.step([self.put(grad, offset, stride) for grad in grads])

    def check(self, tolerance=1e-5):
        for actual, expected in zip(self.opt.params, self.reference.params, strict=True):
            actual = self.gpu.get(actual)
            assert actual.dtype == expected.dtype
            actual, expected = actual.astype(float), expected.astype(float)
            if tolerance is None:
                # Both sides round with the same noise, so all but a few values, which fall near a tie, are the same.
                assert np.quantile(abs(actual - expected), 0.99) < 1e-5
                assert abs(actual - expected).max() < 0.05
            else:
                np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
