"""As much of CuPy as optgen, its tests and its example use: NumPy over the fake driver's memory."""

import math
import sys
import threading
import types

import numpy as np

from tests.support.fake_driver import GPU, Allocation

_thread = threading.local()


def _streams():
    return _thread.__dict__.setdefault("streams", [])


class Device:
    def __init__(self, number=None):
        self.id = (GPU.primary.index(GPU.context) if GPU.stack else 0) if number is None else number

    def __enter__(self):
        GPU.stack.append(GPU.primary[self.id])

    def __exit__(self, *error):
        GPU.stack.pop()

    def synchronize(self):
        GPU.synchronize()


class Stream:
    def __init__(self, non_blocking=False):
        self.device_id = Device().id
        self.ptr = GPU.new_stream(GPU.primary[self.device_id])

    def __enter__(self):
        _streams().append(self)
        return self

    def __exit__(self, *error):
        _streams().pop()

    def synchronize(self):
        GPU.synchronize()

    def begin_capture(self):
        GPU.graphs[self.ptr] = []

    def end_capture(self):
        launches = GPU.graphs.pop(self.ptr)
        return types.SimpleNamespace(launch=lambda: GPU.replay(launches))


def get_current_stream(device_id):
    null = types.SimpleNamespace(ptr=0)
    return next((stream for stream in reversed(_streams()) if stream.device_id == device_id), null)


def _on_host(value):
    """Whatever reads an array runs after the launches before it."""
    if isinstance(value, list | tuple):
        return type(value)(map(_on_host, value))
    if isinstance(value, ndarray):
        GPU.drain()
        return value.view(np.ndarray)
    return value


def _computed(function, *arguments, **keywords):
    result = function(*_on_host(arguments), **{name: _on_host(value) for name, value in keywords.items()})
    if (out := keywords.get("out")) is not None:
        return out[0] if isinstance(out, tuple) else out
    return asarray(result) if isinstance(result, np.ndarray | np.generic) else result


class ndarray(np.ndarray):
    __module__ = "cupy"

    def __array_finalize__(self, source):
        self._allocation, self._device = getattr(source, "_allocation", None), getattr(source, "_device", 0)

    def __array_ufunc__(self, ufunc, method, *arguments, **keywords):
        return _computed(getattr(ufunc, method), *arguments, **keywords)

    def __array_function__(self, function, kinds, arguments, keywords):
        return _computed(function, *arguments, **keywords)

    def __setitem__(self, index, value):
        _on_host(self)[_on_host(index)] = _on_host(value)

    def __float__(self):
        return float(self.get())

    def __bool__(self):
        return bool(self.get())

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.ctypes.data if self.size else 0, device_id=self._device)

    @property
    def device(self):
        return Device(self._device)

    def get(self):
        GPU.synchronize()
        return _on_host(self).copy()

    def fill(self, value):
        _on_host(self).fill(value)

    def astype(self, dtype, copy=True):
        return self if dtype == self.dtype and not copy else asarray(_on_host(self).astype(dtype))


def empty(shape, dtype):
    device = Device().id
    allocation = Allocation(GPU, math.prod(shape) * np.dtype(dtype).itemsize, GPU.primary[device])
    array = allocation.bytes.view(dtype).reshape(shape).view(ndarray)
    array._allocation, array._device = allocation, device
    return array


def asarray(value, blocking=False):
    if isinstance(value, ndarray):
        return value
    value = np.asarray(value)
    array = empty(value.shape, value.dtype)
    array.view(np.ndarray)[...] = value
    return array


def as_strided(array, shape, strides):
    view = np.lib.stride_tricks.as_strided(array.view(np.ndarray), shape, strides).view(ndarray)
    view._allocation, view._device = array._allocation, array._device
    return view


def install():
    module = sys.modules["cupy"] = sys.modules["array_api_compat.cupy"] = types.ModuleType("cupy")
    module.ndarray, module.empty, module.asarray = ndarray, empty, asarray
    module.cuda = types.SimpleNamespace(Device=Device, Stream=Stream, get_current_stream=get_current_stream)
    module.linalg, module.int8, module.int64 = np.linalg, np.int8, np.int64
    module.lib = types.SimpleNamespace(stride_tricks=types.SimpleNamespace(as_strided=as_strided))

    def from_numpy(name):
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *arguments, **keywords: _computed(getattr(np, name), *arguments, **keywords)

    module.__getattr__ = from_numpy
