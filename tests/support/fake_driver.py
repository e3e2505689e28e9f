"""A CUDA driver over host memory, which NVIDIA's real bindings load in place of libcuda.so.1.

It checks each call as the driver would. Launches copy their arguments and wait in a queue, or in the graph being
captured; they run on the emulator only when something has to see their results.
"""

import collections
import ctypes
import functools
import itertools
import re
import threading
import traceback
import weakref
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from optgen.runtime import toolchain
from optgen.runtime.native import cuda, emulated

INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, INVALID_CONTEXT, NO_BINARY = 1, 2, 101, 201, 209
INVALID_HANDLE, NOT_FOUND, CAPTURE_UNSUPPORTED, UNKNOWN = 400, 500, 900, 999
LEGACY_STREAM = 1
MOST_ARGUMENT_BYTES = 32764
POISON = 0xA5
OUT_WORD, OUT_INT = POINTER(c_uint64), POINTER(c_int)
_CALLS = {}


class Refused(Exception):
    """With the CUresult to return."""


def require(condition, status):
    if not condition:
        raise Refused(status)


def driver_call(*types):
    def declare(method):
        _CALLS[method.__name__] = ctypes.CFUNCTYPE(c_int, *types)
        return method

    return declare


@dataclass
class Launch:
    context: int
    stream: int
    name: str
    blocks: int
    arguments: list
    source: str

    def __call__(self):
        addresses = (c_void_p * len(self.arguments))(*map(ctypes.addressof, self.arguments))
        assert emulated.emulate(_emulator(self.source), self.name, self.blocks, addresses) is None


_emulator = functools.cache(emulated.build_emulator)


def argument_sizes(source, name):
    def words(struct):
        if upload := re.fullmatch(r"Upload<(\d+)>", struct):
            return 2 + int(upload[1])
        body = re.search(rf"^struct {struct} {{\n(.*?)^}};", source, re.MULTILINE | re.DOTALL)[1]
        lengths = re.findall(r"^[^/\n]*?(?:\[(\w+)\])?;", body, re.MULTILINE)
        return sum(int(re.search(rf"\b{x} = (\d+)", source)[1] if x.isupper() else x or 1) for x in lengths)

    parameters = re.search(rf"^KERNEL\S* {name}\((.*?)\)", source, re.MULTILINE)[1]
    return [8 * words(parameter.split()[-2]) for parameter in parameters.split(",")]


class Allocation:
    """Device memory. Once dropped it is poisoned in stream order, and never reused."""

    def __init__(self, gpu, size, context, on_free=lambda: None):
        raw = np.full(size + 256, POISON, np.uint8)
        self.bytes = raw[-raw.ctypes.data % 256 :][:size]
        self.address = self.bytes.ctypes.data
        gpu.memory.append((self.bytes, context))
        weakref.finalize(self, gpu.free, self.bytes, on_free).atexit = False

    def __int__(self):
        return self.address


class FakeDriver:
    def __init__(self):
        self.capabilities = [90, 90]
        self.version = 13000
        self.is_out_of_memory = False
        self.calls = collections.Counter()
        self.launches = []  # those that were queued, not captured
        self.syncs = 0
        self.faults = []  # of this file, which cannot raise through the driver's C interface
        self.memory = []
        self.graphs = {}  # by the stream being captured
        self._stacks = {}  # by thread; a threading.local would not last from one call to the next in a thread of XLA's
        self._handles = itertools.count(0x1000, 0x10)
        self._devices, self._streams, self._modules, self._functions, self._sources = {}, {}, {}, {}, {}
        self._queue, self._freed, self._owned = collections.deque(), [], []
        self.primary = [self.new_context(device) for device in (0, 1)]

    def install(self):
        """Before anything has loaded the real driver."""
        self._callbacks = {name: kind(functools.partial(self._call, name)) for name, kind in _CALLS.items()}
        self._finder = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._callbacks.get(name.decode()), c_void_p).value
        )
        source = Path(__file__).with_name("fake_libcuda.cpp").read_text()
        toolchain.build_library(source, ["-Wl,-soname,libcuda.so.1"]).fake_install(self._finder)

        def build_and_note(source, architecture, revise=None):
            image = toolchain.build_cuda(source, architecture, revise)
            self._sources[image] = source, architecture
            return image

        cuda.build_cuda = build_and_note

    # ---- For the stand-in libraries and the tests

    @property
    def stack(self):
        return self._stacks.setdefault(threading.get_ident(), [])

    @property
    def context(self):
        require(self.stack, INVALID_CONTEXT)
        return self.stack[-1]

    def new_context(self, device):
        return self._register(self._devices, device)

    def new_stream(self, context):
        return self._register(self._streams, context)

    def drain(self):
        while self._queue:
            self._queue.popleft()()

    def synchronize(self):
        require(not self.graphs, CAPTURE_UNSUPPORTED)
        self.syncs += 1
        self.drain()

    def replay(self, graph):
        self._queue.extend(graph)

    def free(self, memory, on_free):
        self._queue.append(lambda: (memory.fill(POISON), self._freed.append(memory)))
        on_free()

    def has_written_freed_memory(self):
        self.drain()
        freed, self._freed = self._freed, []
        return any((memory != POISON).any() for memory in freed)

    def _register(self, table, value):
        handle = next(self._handles)
        table[handle] = value
        return handle

    def _call(self, name, *arguments):
        self.calls[name] += 1
        try:
            getattr(self, name)(*arguments)
        except Refused as refusal:
            return refusal.args[0]
        except Exception:
            self.faults.append(traceback.format_exc())
            return UNKNOWN
        return 0

    def _allocate(self, size):
        require(not self.graphs, CAPTURE_UNSUPPORTED)
        require(not self.is_out_of_memory, OUT_OF_MEMORY)
        self._owned.append(Allocation(self, size, self.context))
        return self._owned[-1].address

    def _check_stream(self, stream):
        # 0 is refused because its meaning depends on the bindings' settings.
        require(stream == LEGACY_STREAM or self._streams.get(stream) == self.context, INVALID_HANDLE)

    # ---- The driver API

    @driver_call(c_uint)
    def cuInit(self, flags):
        require(flags == 0, INVALID_VALUE)

    @driver_call(OUT_INT)
    def cuDriverGetVersion(self, out):
        out[0] = self.version

    @driver_call(c_int, POINTER(c_char_p))
    def cuGetErrorString(self, status, out):
        out[0] = b"refused by the fake driver"

    @driver_call(OUT_INT)
    def cuDeviceGetCount(self, out):
        out[0] = len(self.capabilities)

    @driver_call(OUT_INT, c_int)
    def cuDeviceGet(self, out, number):
        require(0 <= number < len(self.capabilities), INVALID_DEVICE)
        out[0] = number

    @driver_call(c_void_p, c_int, c_int)
    def cuDeviceGetName(self, out, size, device):
        ctypes.memmove(out, b"fake driver\0", min(size, 12))

    @driver_call(OUT_WORD, c_int)
    def cuDeviceTotalMem(self, out, device):
        out[0] = 8 * 2**30

    @driver_call(OUT_INT, c_int, c_int)
    def cuDeviceGetAttribute(self, out, attribute, device):
        out[0] = dict(zip((75, 76), divmod(self.capabilities[device], 10), strict=True))[attribute]

    @driver_call(OUT_WORD, c_int)
    def cuDevicePrimaryCtxRetain(self, out, device):
        out[0] = self.primary[device]

    @driver_call(OUT_WORD)
    def cuCtxGetCurrent(self, out):
        out[0] = self.stack[-1] if self.stack else 0

    @driver_call(c_uint64)
    def cuCtxPushCurrent(self, context):
        require(context in self._devices, INVALID_CONTEXT)
        self.stack.append(context)

    @driver_call(OUT_WORD)
    def cuCtxPopCurrent(self, out):
        out[0] = self.context
        self.stack.pop()

    @driver_call()
    def cuCtxSynchronize(self):
        self.synchronize()

    @driver_call(OUT_INT)
    def cuCtxGetDevice(self, out):
        out[0] = self._devices[self.context]

    @driver_call(c_uint64, OUT_WORD)
    def cuCtxGetId(self, context, out):
        require(context in self._devices, INVALID_CONTEXT)
        out[0] = context // 0x10

    @driver_call(OUT_WORD, c_int, c_uint64)
    def cuPointerGetAttribute(self, out, attribute, address):
        owners = [context for memory, context in self.memory if 0 <= address - memory.ctypes.data < memory.size]
        require(attribute == 1 and owners, INVALID_VALUE)
        out[0] = owners[0]

    @driver_call(OUT_WORD, c_size_t)
    def cuMemAlloc(self, out, size):
        out[0] = self._allocate(size)

    @driver_call(OUT_WORD, c_size_t, c_uint)
    def cuMemHostAlloc(self, out, size, flags):
        require(flags & 2, INVALID_VALUE)
        out[0] = self._allocate(size)

    @driver_call(OUT_WORD, c_uint64, c_uint)
    def cuMemHostGetDevicePointer(self, out, address, flags):
        require(self.context and flags == 0, INVALID_VALUE)
        out[0] = address

    @driver_call(c_uint64, OUT_WORD)
    def cuStreamGetCtx(self, stream, out):
        require(stream in self._streams, INVALID_HANDLE)
        out[0] = self._streams[stream]

    @driver_call(c_uint64, OUT_INT)
    def cuStreamIsCapturing(self, stream, out):
        self._check_stream(stream)
        out[0] = stream in self.graphs

    @driver_call(OUT_WORD, c_uint64)
    def cuModuleLoadData(self, out, address):
        require(not self.graphs, CAPTURE_UNSUPPORTED)
        # A piece at a time, so as not to read past the end of a shorter image.
        (image,) = (
            image
            for image in self._sources
            if all(
                ctypes.string_at(address + at, len(image[at : at + 64])) == image[at : at + 64]
                for at in range(0, len(image), 64)
            )
        )
        source, architecture = self._sources[image]
        kind, _, number = architecture.partition("_")
        capability = self.capabilities[self._devices[self.context]]
        require(int(number) == capability if kind == "sm" else int(number) <= capability, NO_BINARY)
        require(image.startswith(b"\x7fELF") if kind == "sm" else b"\0" in image, INVALID_VALUE)
        out[0] = self._register(self._modules, (self.context, image, source))

    @driver_call(OUT_WORD, c_uint64, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        context, image, source = self._modules[module]
        require(context == self.context, INVALID_CONTEXT)
        require(re.search(rb"\b" + name + rb"\b", image), NOT_FOUND)
        out[0] = self._register(
            self._functions, (context, name.decode(), source, argument_sizes(source, name.decode()))
        )

    @driver_call(c_uint64, *[c_uint] * 7, c_uint64, POINTER(c_void_p), c_void_p)
    def cuLaunchKernel(self, function, blocks, *rest):
        *dimensions, stream, addresses, extra = rest
        context, name, source, sizes = self._functions[function]
        require(context == self.context, INVALID_HANDLE)
        self._check_stream(stream)
        require(0 < blocks < 2**31 and dimensions == [1, 1, 256, 1, 1, 0] and not extra, INVALID_VALUE)
        require(sum(sizes) <= MOST_ARGUMENT_BYTES, INVALID_VALUE)
        arguments = [ctypes.create_string_buffer(ctypes.string_at(addresses[i], size)) for i, size in enumerate(sizes)]
        launch = Launch(context, stream, name, blocks, arguments, source)
        if stream in self.graphs:
            self.graphs[stream].append(launch)
        else:
            require(not self.graphs, CAPTURE_UNSUPPORTED)
            self.launches.append(launch)
            self._queue.append(launch)


GPU = FakeDriver()
