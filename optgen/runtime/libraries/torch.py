"""torch tensors, on the CPU or a CUDA device."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from optgen.dtypes import numpy_dtype
from optgen.errors import ArrayError
from optgen.plan.tensors import Layout, dense_strides
from optgen.rows import Rows
from optgen.runtime.libraries.base import Array, Library, Locator
from optgen.runtime.libraries.torch_pooled import PooledGradient

_kind = operator.attrgetter("shape", "dtype", "device")
_shard_of = operator.attrgetter("_local_tensor")
_dense_strides = functools.lru_cache(maxsize=4096)(dense_strides)
_BLOCK = 128  # So many tensors are checked at a time, and are still in the cache when their addresses are read.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor has memory of its own, unlike a subclass that dispatches for itself, such as a DTensor."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _is_deferred(tensor: torch.Tensor) -> bool:
    """Whether autograd has left a negation, or a fill with zeros, to whatever reads the tensor."""
    return tensor.is_neg() or tensor._is_zerotensor()


def _needed_bytes(tensor: torch.Tensor) -> int:
    """Returns the fewest bytes that the tensor's storage must have."""
    if not (count := tensor.numel()):
        return 0
    if not tensor.is_contiguous():
        count = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + count) * tensor.element_size()


def from_numpy(array: npt.NDArray[Any]) -> torch.Tensor:
    """Wraps an array in a tensor without a copy. torch's own function does not know bfloat16."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _guards(tensors: Sequence[torch.Tensor]) -> Any:
    """Builds torch.compile's check of types, devices, dtypes, sizes and strides, whose C++ is ten times faster."""
    sizes: list[Any] = [list(tensor.shape) for tensor in tensors]
    strides: list[Any] = [list(tensor.stride()) for tensor in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)


@functools.lru_cache(maxsize=64)
def _bits_of(number: str, dtype: torch.dtype) -> object:
    """Returns a number's bits in this dtype. It comes as text, since the cache would take -0.0 for 0.0."""
    return (
        torch.full((), float(number), device="cpu", dtype=torch.float64)
        .to(dtype)
        .view(_INTEGERS[dtype.itemsize])
        .item()
    )


class TorchLibrary(Library):
    name = "torch"
    array_type = torch.Tensor
    has_graph_memory = True

    def signatures(self, arrays: Sequence[Array]) -> list[Hashable]:
        return list(zip(map(_kind, arrays), map(torch.Tensor.stride, arrays), strict=True))

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def layout_from(signature: Any) -> Layout:
        (shape, dtype, device), strides = signature
        return Layout(tuple(shape), strides, str(dtype).removeprefix("torch."), str(device))

    def locator(self, arrays: Sequence[Array]) -> Locator:
        count, blocks = len(arrays), [slice(start, start + _BLOCK) for start in range(0, len(arrays), _BLOCK)]
        checks = [(block, _guards(arrays[block]).check) for block in blocks]

        def locate(others: Sequence[Any]) -> list[int] | None:
            addresses: list[int] = []
            for block, check in checks:
                if not check(*(tensors := others[block])):
                    return None
                addresses += map(torch.Tensor.data_ptr, tensors)
            return addresses

        return lambda others: locate(others) if len(others) == count else None

    def addresses(self, arrays: Sequence[Array]) -> list[int]:
        return list(map(torch.Tensor.data_ptr, arrays))

    def watcher(self, arrays: Sequence[Array]) -> Callable[[Sequence[Any]], object]:
        """Also takes DTensors and complex tensors, and watches the memory behind them."""
        is_wrapper = [not _is_plain(array) for array in arrays]
        is_plain, is_sharded = [not each for each in is_wrapper], any(is_wrapper)

        def unwrapped(values: Sequence[Any]) -> Sequence[Any]:
            if not is_sharded:
                return values
            return [*itertools.compress(values, is_plain), *map(_shard_of, itertools.compress(values, is_wrapper))]

        locate = self.locator(unwrapped(arrays))

        def watch(others: Sequence[Any]) -> object:
            try:
                others = unwrapped(others)
            except AttributeError:
                return None
            return locate(others)

        return watch

    def freed(self, arrays: Sequence[Array]) -> list[int]:
        return [index for index, array in enumerate(arrays) if array.untyped_storage().nbytes() < _needed_bytes(array)]

    def is_addressable(self, value: object) -> bool:
        is_dense = isinstance(value, torch.Tensor) and _is_plain(value) and value.layout == torch.strided
        return is_dense and not _is_deferred(value)  # type: ignore[arg-type]

    def is_sparse(self, array: Array) -> bool:
        return bool(array.layout != torch.strided)

    def is_shared(self, array: Array) -> bool:
        return bool(array.is_cpu and self.is_addressable(array) and array.is_shared())

    def holds_only(self, array: Array, number: float) -> bool:
        if not self.is_addressable(array):
            return super().holds_only(array, number)
        bits = array.detach().view(_INTEGERS[array.element_size()])
        return not array.numel() or all(end.item() == _bits_of(repr(number), array.dtype) for end in bits.aminmax())

    def brought_to(self, like: Array, scalar: Array) -> Array:
        return scalar.to(like.device, non_blocking=True) if like.is_cuda and scalar.is_cuda else scalar

    def full(
        self, like: Array, shape: tuple[int, ...], dtype: str, fill: float | None, order: Sequence[int] = ()
    ) -> Array:
        if torch.is_inference_mode_enabled():  # State that is made in that mode could not be changed outside it.
            with torch.inference_mode(False):
                return self.full(like, shape, dtype, fill, order)
        strides = _dense_strides(shape, tuple(order))
        array = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=like.device)
        return array if fill is None else array.fill_(fill)

    def to_numpy(self, array: Array) -> npt.NDArray[Any]:
        if not _is_plain(array):
            raise ArrayError(f"a {type(array).__name__} has no memory of its own: give a plain tensor in its place")
        tensor = array.detach().cpu()
        if not self.is_addressable(tensor):
            tensor = tensor.to_dense().clone()
        result = (
            tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
            if tensor.dtype == torch.bfloat16
            else tensor.numpy()
        )
        return np.asarray(result)

    def assign(self, target: Array, source: Array) -> Array:
        if isinstance(source, np.ndarray):
            source = from_numpy(np.array(source))  # torch takes neither read-only arrays nor negative strides.
        with torch.no_grad():
            return target.copy_(source)

    def are_dense(self, values: Sequence[Any]) -> bool:
        return super().are_dense(values) and not any(x.layout != torch.strided or _is_deferred(x) for x in values)

    def as_gradient(self, value: object) -> Any:
        if isinstance(value, PooledGradient):
            return value.bags() or self.as_gradient(value.expanded())
        if not isinstance(value, torch.Tensor) or not _is_plain(value):
            return None
        if value.layout == torch.strided:
            return value.clone() if _is_deferred(value) else value
        sparse = value if value.is_sparse else value.to_sparse()
        if sparse.sparse_dim() != 1:
            return sparse.to_dense()  # Its entries are single elements, not rows.
        return Rows(sparse._indices()[0], sparse._values())

    def check_param(self, array: Array, label: str) -> None:
        if not _is_plain(array):
            if hasattr(array, "device_mesh"):
                raise ArrayError(f"{label} is a {type(array).__name__}; DTensors go through optgen.torch")
            raise ArrayError(
                f"{label} is a {type(array).__name__}, a tensor subclass with no memory of its own for a kernel to "
                "update: give the optimizer the plain tensor that it wraps, or step it with torch.optim"
            )
        if _is_deferred(array):
            raise ArrayError(f"{label} is a negated or all-zero view that torch has not computed: clone it first")
        if array.layout != torch.strided:
            raise ArrayError(f"{label} has layout {array.layout}: parameters must be dense")

    def pin(self, arrays: Sequence[Array]) -> object:
        return [array.untyped_storage() for array in arrays]

    def mark_written(self, arrays: Sequence[Array]) -> None:
        torch.autograd.graph.increment_version(arrays)

    def read(self, arrays: Sequence[Array]) -> npt.NDArray[Any]:
        return self.to_numpy(torch.stack(list(arrays)))

    def versions(self, arrays: Sequence[Array]) -> list[int] | None:
        return None if any(map(torch.Tensor.is_inference, arrays)) else [array._version for array in arrays]

    def read_later(self, arrays: Sequence[Array]) -> Callable[[], npt.NDArray[Any] | None]:
        copy = torch.stack(list(arrays)).to("cpu", non_blocking=True)
        arrival = torch.cuda.current_stream(arrays[0].device).record_event()
        return lambda: self.to_numpy(copy) if arrival.query() else None

    def record_stream(self, arrays: Sequence[Array]) -> None:
        for array in arrays:
            if array.is_cuda:
                array.record_stream(torch.cuda.current_stream(array.device))

    def threads(self) -> int:
        return torch.get_num_threads()

    def stream(self, device: int) -> int:
        # Inductor's generated code calls this too. The public function builds a Stream object each time.
        return int(torch._C._cuda_getCurrentRawStream(device))


LIBRARY = TorchLibrary()
