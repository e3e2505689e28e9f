"""Steps the torch adapter and torch.optim on the same numbers."""

import io

import torch

SHAPES = ((5, 7), (33,), (), (3, 1, 4))


def random(shape, seed, dtype=torch.float64, device="cpu"):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, dtype=wide, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def make_params(shapes=SHAPES, dtype=torch.float64, device="cpu"):
    return [torch.nn.Parameter(random(shape, index, dtype, device)) for index, shape in enumerate(shapes)]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(params, step, sparse=False):
    for index, param in enumerate(params):
        grad = random(param.shape, 1000 * (step + 1) + index, param.dtype, param.device)
        if sparse:
            grad[step % 2 :: 2] = 0
        param.grad = grad.to_sparse(1) if sparse else grad


def run(optimizer, steps, sparse=False, **inputs):
    """`steps` is a count, or the numbers of the steps, which pick their gradients."""
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(params_of(optimizer), step, sparse)
        optimizer.step(**inputs)
    return optimizer


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def copies_of(optimizer):
    return [torch.nn.Parameter(param.detach().clone()) for param in params_of(optimizer)]


def assert_same_weights(ours, theirs, tolerance=1e-12):
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=tolerance, atol=tolerance, check_dtype=False)
