"""A compiled package's C API, called through ctypes. The CUDA form runs on the emulator."""

import ctypes
import re
from pathlib import Path

import numpy as np

from optgen.rows import Bags, Rows
from optgen.runtime.native import emulated
from optgen.runtime.toolchain import build_library

FAKE_RUNTIME = Path(__file__).with_name("fake_cudart.h")
ADDRESS, COUNT = ctypes.c_void_p, ctypes.c_int64
ALLOCATE = ctypes.CFUNCTYPE(ADDRESS, ADDRESS, ctypes.c_size_t)
RELEASE = ctypes.CFUNCTYPE(None, ADDRESS, ADDRESS)


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Tensor = struct(
    param=ADDRESS, grad=ADDRESS, ndim=ctypes.c_int, shape=COUNT * 8, group=ctypes.c_int, name=ctypes.c_char_p
)
Options = struct(allocate=ALLOCATE, release=RELEASE, context=ADDRESS, threads=ctypes.c_int)
State = struct(
    tensor=COUNT, name=ctypes.c_char_p, dtype=ctypes.c_char_p, data=ADDRESS, count=COUNT, bytes=ctypes.c_size_t
)


class ApiError(Exception):
    pass


def flattened(path):
    """With its own includes pasted in, so that the cache of builds sees all of it."""
    if not path.exists():  # A header that stands under an `#if` is there only if a package needs it.
        return f"#error {path.name} is missing"
    text = path.read_text(encoding="utf-8")
    return re.sub(r'(?m)^#include "(.*)"$', lambda line: flattened(path.parent / line[1]), text)


def emulated_source(folder):
    return emulated.emulator_source(FAKE_RUNTIME.read_text() + flattened(folder / "kernel.cu"))


def address(array):
    return ADDRESS(None if array is None else array.ctypes.data)


class Package:
    def __init__(self, folder, device, library=None):
        self.name, self.device = folder.name, device
        if library is None and device == "cuda":
            library = build_library(emulated_source(folder), emulated.FLAGS)
        self.library = library or build_library(flattened(folder / "cpu.cpp"), ["-fopenmp"])
        members = (folder / f"{self.name}.h").read_text().partition(f"}} {self.name}_hypers;")[0]
        found = re.findall(r"(?m)^ +double (\w+)(?:\[(\d+)\])?;", members)
        self.Hypers = struct(**{name: ctypes.c_double * int(n) if n else ctypes.c_double for name, n in found})

    def call(self, name, *arguments, result=ctypes.c_int):
        function = self.library[f"{self.name}_{name}"]
        function.restype = result
        return function(*arguments)

    def checked(self, name, *arguments, result=ctypes.c_int):
        """Calls a function of the device. A failure raises, with its code and its text."""
        value = self.call(f"{self.device}_{name}", *arguments, result=result)
        if code := value if result is ctypes.c_int else not value and self.call("last_error"):
            raise ApiError(code, self.call("error", code, result=ctypes.c_char_p).decode())
        return value

    def hypers(self, **values):
        hypers = self.call("defaults", result=self.Hypers)
        for name, value in values.items():
            getattr(hypers, name)  # raises unless it is a member
            setattr(hypers, name, value)
        return hypers


def tensors_of(params, second_group=()):
    listed = [
        Tensor(address(param), None, param.ndim, param.shape, name in second_group, name.encode())
        for name, param in params.items()
    ]
    return (Tensor * len(listed))(*listed)


class Optimizer:
    """Over a dict of NumPy arrays. Those named in `second_group` are in group 1."""

    def __init__(self, package, params, second_group=(), options=None):
        self.package, self.params, self.options = package, params, options
        self.stream = [None] * (package.device == "cuda")
        arguments = tensors_of(params, second_group), COUNT(len(params)), options and ctypes.byref(options)
        self.handle = ADDRESS(package.checked("create_with", *arguments, result=ADDRESS))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.package.call(f"{self.package.device}_destroy", self.handle, result=None)

    def __call__(self, name, *arguments, **result):
        return self.package.checked(name, self.handle, *arguments, **result)

    def step(self, grads, *groups, **hypers):
        for index, grad in enumerate(map(grads.get, self.params)):
            if isinstance(grad, Rows):
                sizes = ctypes.c_size_t(grad.indices.itemsize), COUNT(grad.indices.size)
                self("set_rows", COUNT(index), address(grad.values), address(grad.indices), *sizes)
            elif isinstance(grad, Bags):
                ids = address(grad.indices), ctypes.c_size_t(grad.indices.itemsize), COUNT(grad.indices.size)
                bags = address(grad.offsets), COUNT(len(grad.offsets)), address(grad.weights)
                self("set_bags", COUNT(index), address(grad.values), *ids, *bags)
            else:
                self("set_grad", COUNT(index), address(grad))
        if groups:
            each = (self.package.Hypers * len(groups))(*(self.package.hypers(**hypers | group) for group in groups))
            self("step_groups", each, COUNT(len(groups)), *self.stream)
        else:
            self("step", ctypes.byref(self.package.hypers(**hypers)), *self.stream)

    def report(self, name, count=1):
        values = np.zeros(count)
        self("report", name.encode(), address(values), COUNT(count), *self.stream)
        return values

    def updated(self):
        flag = ctypes.c_int()
        self("updated", ctypes.byref(flag), *self.stream)
        return bool(flag.value)

    def state(self, tensor, name):
        """A view of it; `tensor` is -1 for the model."""
        return _viewed(self("state", COUNT(tensor), name.encode(), result=ctypes.POINTER(State)).contents)

    def states(self):
        count = COUNT()
        states = self("states", ctypes.byref(count), result=ctypes.POINTER(State))[: count.value]
        return {(state.tensor, state.name.decode()): _viewed(state) for state in states}

    def contents(self):
        return [array.tobytes() for array in (*self.params.values(), *self.states().values())]


def _viewed(state):
    return np.frombuffer((ctypes.c_char * state.bytes).from_address(state.data), state.dtype.decode(), state.count)
