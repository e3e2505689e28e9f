"""The host library's calls in torch, which has bfloat16 products and adds a scaled matrix within one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import array_api_compat.torch
import torch

from optgen.runtime.libraries.base import Array
from optgen.runtime.native.algebra import Algebra
from optgen.runtime.native.cublas_lt import add_product
from optgen.runtime.native.torch_streams import side_by_side

_LEAST_SINGLE_WORK = 128**3  # multiplications, from which a CPU is faster with one matrix at a time


class TorchAlgebra(Algebra):
    def __init__(self, like: Array) -> None:
        super().__init__(array_api_compat.torch, like)
        self._failure, self._placement = self.xp.linalg.LinAlgError, {"device": like.device}
        # On AMD's processors torch's BLAS, which is MKL, leaves AVX-512 unused. oneDNN, which torch also has, does not.
        cpu = torch.cpu.get_capabilities()
        is_amd = cpu.get("sse4a") and cpu.get("avx512_f")
        self._has_slow_blas = bool(like.is_cpu and is_amd and torch.backends.mkldnn.is_available())  # type: ignore[no-untyped-call]
        # A processor without bfloat16 instructions is many times faster if the rounded factors are widened again.
        self._lacks_bfloat16 = like.is_cpu and not any(map(cpu.get, ("avx512_bf16", "amx_bf16", "bf16")))

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self._like.device.type, enabled=False):
            yield

    def cast(self, dtype: str, value: Array | float) -> Array:
        kind = getattr(torch, dtype)
        return self._like.new_full((), value, dtype=kind) if isinstance(value, float) else value.to(kind)

    def decompose(self, op: str, rank: int, parts: Collection[int], matrices: Array) -> list[Array]:
        return list(side_by_side(functools.partial(super().decompose, op, rank, parts), matrices))

    def product(self, dtype: str, target: Array, left: Array, right: Array, *terms: Any) -> Array:
        is_native = left.dtype is getattr(torch, dtype) and not (self._lacks_bfloat16 and dtype == "bfloat16")
        if not is_native or not all(isinstance(scale, float) for scale in terms[1:]):
            return super().product(dtype, target, left, right, *terms)
        if left.ndim > 3:
            flat = (x.flatten(end_dim=-3) if hasattr(x, "ndim") else x for x in (target, left, right, *terms))
            result = self.product(dtype, *flat)
            return result.view((*left.shape[:-1], right.shape[-1])) if target is None else target
        if left.is_cpu and len(left) and left.shape[1] * left.shape[2] * right.shape[2] >= _LEAST_SINGLE_WORK:
            return self._one_at_a_time(target, left, right, *terms)
        if not terms:
            return torch.bmm(left, right, out=target)
        addend, alpha, beta = terms
        if left.is_cuda:
            target = left.new_empty((*left.shape[:-1], right.shape[-1])) if target is None else target
            if add_product(target, left, right, addend, alpha, beta):
                return target
        return torch.baddbmm(addend, left, right, alpha=alpha, beta=beta, out=target)

    def _triangle(self, matrices: Array) -> Array:
        return torch.linalg.qr(matrices, mode="r").R

    def _band_count(self, left: Array, right: Array) -> int:
        if not self._uses_onednn(left):
            return super()._band_count(left, right)
        # oneDNN takes only dense arrays, so bands of columns would be copied.
        is_dense = left.is_contiguous() and right.mT.is_contiguous()
        return min(left.shape[-2] // 128, 8) if is_dense and left.shape[-1] >= 512 else 0

    def _uses_onednn(self, left: Array) -> bool:
        return self._has_slow_blas and left.dtype is torch.float32 and bool(torch.backends.mkldnn.enabled)

    def _one_at_a_time(self, target: Array, left: Array, right: Array, *terms: Any) -> Array:
        if target is None and len(left) == 1:
            return self._single(None, left[0], right[0], *(terms and (terms[0][0], *terms[1:])))[None]
        target = left.new_empty((*left.shape[:-1], right.shape[-1])) if target is None else target
        for index, each in enumerate(target):
            self._single(each, left[index], right[index], *(terms and (terms[0][index], *terms[1:])))
        return target

    def _single(self, target: Array, left: Array, right: Array, *terms: Any) -> Array:
        addend, alpha, beta = terms or (None, 1, 0)
        if not self._uses_onednn(left):
            if addend is None:
                return torch.mm(left, right, out=target)
            return torch.addmm(addend, left, right, alpha=alpha, beta=beta, out=target)
        if not (right.is_contiguous() or right.mT.is_contiguous()):  # oneDNN has only a plain loop for other layouts.
            right = right.mT.contiguous().mT if right.stride(0) == 1 else right.contiguous()
        result = torch.ops.mkldnn._linear_pointwise(left, right.mT, None, "none", [], "")  # as torch.compile calls it
        if addend is None:
            return result if target is None else target.copy_(result)
        result = result if alpha == 1 else result.mul_(alpha)
        return torch.add(result, addend, alpha=beta, out=result if target is None else target)

    def _substitute(self, is_transposed: bool, triangles: Array, right: Array) -> Array:
        return torch.linalg.solve_triangular(
            triangles.mT if is_transposed else triangles, right, upper=not is_transposed
        )

    def _wide_product(self, left: Array, right: Array, target: Array) -> Array:
        if left.dtype is not torch.bfloat16 or not left.is_cuda:
            return super()._wide_product(left, right, target)
        # Only on a GPU can torch multiply bfloat16 matrices into a float32 one.
        product = torch.bmm(left.flatten(end_dim=-3), right.flatten(end_dim=-3), out_dtype=torch.float32)
        return product.view((*left.shape[:-1], right.shape[-1]))
