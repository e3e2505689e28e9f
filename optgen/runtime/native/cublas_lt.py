"""Computes `beta * addend + alpha * left @ right` on a GPU, from the addend where it lies.

torch's `baddbmm` first copies the addend into the result, which is a sixth of a Newton-Schulz iteration's time.
"""

import ctypes
import functools
from ctypes import byref, c_float, c_int32, c_int64, c_size_t, c_void_p

import torch

from optgen.errors import BackendError
from optgen.runtime.libraries.torch import LIBRARY

_LEAST_WORK = 2**32  # multiplications; with fewer the host sets the pace, and torch's call is quicker than this one
_ALIGNMENT = 256  # bytes, which the library assumes when it chooses a kernel by itself
_WORKSPACE_BYTES = 32 * 2**20  # as NVIDIA recommends for an H100
# These are from cublasLt.h and library_types.h.
_FLOAT32, _BFLOAT16, _COMPUTE_FLOAT32, _NOT_SUPPORTED = 0, 14, 68, 15
_TRANSPOSES_FIRST, _TRANSPOSES_SECOND, _BATCH_COUNT, _BATCH_STRIDE = 3, 4, 5, 6


def add_product(
    target: torch.Tensor, left: torch.Tensor, right: torch.Tensor, addend: torch.Tensor, alpha: float, beta: float
) -> bool:
    """Writes the result for these stacks of matrices to `target`, or returns False if they are better left to torch.

    Their device must be the current one, as it is during a step.
    """
    stacks = (right, left, addend, target)  # The library goes by columns, so it sees the product of the transposes.
    if not _is_suitable(stacks):
        return False
    operation = _operation(*(each.stride(2) != 1 for each in stacks[:2]))
    operands = [x for each in stacks for x in (c_void_p(each.data_ptr()), _layout(each.shape, each.stride()))]
    workspace, device = target.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8), target.get_device()
    status = _library().cublasLtMatmul(
        _handle(device),
        operation,
        byref(c_float(alpha)),
        *operands[:4],
        byref(c_float(beta)),
        *operands[4:],
        None,  # The library chooses the kernel.
        c_void_p(workspace.data_ptr()),
        c_size_t(_WORKSPACE_BYTES),
        c_void_p(LIBRARY.stream(device)),
    )
    if status != _NOT_SUPPORTED:
        _check("Matmul", status)
    return not status


def _is_suitable(stacks: tuple[torch.Tensor, ...]) -> bool:
    right, left, addend, target = stacks
    return (
        target.dtype is torch.bfloat16
        and target.numel() * left.shape[2] >= _LEAST_WORK
        and addend.shape == target.shape
        and addend.is_contiguous()
        and target.is_contiguous()
        and all(each.is_contiguous() or each.mT.is_contiguous() for each in (left, right))
        and all(min(each.shape[1:]) > 1 and each.data_ptr() % _ALIGNMENT == 0 for each in stacks)
        # The library's own choice of a kernel may round partial sums, which this setting of torch's can forbid.
        and torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    )


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib  # It comes with NVIDIA's bindings, which a CPU does without.

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


def _check(name: str, status: int) -> None:
    if status:
        raise BackendError(f"cublasLt{name} failed with status {status}")


def _call(name: str, *arguments: object) -> None:
    _check(name, getattr(_library(), f"cublasLt{name}")(*arguments))


@functools.cache
def _handle(device: int) -> c_void_p:
    """Makes a handle for the current device, which must be this one."""
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


@functools.cache
def _operation(transposes_first: bool, transposes_second: bool) -> c_void_p:
    operation = c_void_p()
    _call("MatmulDescCreate", byref(operation), _COMPUTE_FLOAT32, _FLOAT32)
    for attribute, value in ((_TRANSPOSES_FIRST, transposes_first), (_TRANSPOSES_SECOND, transposes_second)):
        _call("MatmulDescSetAttribute", operation, attribute, byref(c_int32(value)), c_size_t(4))
    return operation


@functools.cache
def _layout(shape: tuple[int, ...], strides: tuple[int, ...]) -> c_void_p:
    """Describes a dense stack as the library sees it, with the axis that is contiguous as its rows."""
    count, *sides = shape
    rows, columns = reversed(sides) if strides[2] == 1 else sides
    layout = c_void_p()
    _call("MatrixLayoutCreate", byref(layout), _BFLOAT16, c_int64(rows), c_int64(columns), c_int64(rows))
    for attribute, value in ((_BATCH_COUNT, c_int32(count)), (_BATCH_STRIDE, c_int64(rows * columns))):
        _call("MatrixLayoutSetAttribute", layout, attribute, byref(value), c_size_t(ctypes.sizeof(value)))
    return layout
