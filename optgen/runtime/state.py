"""Makes a tensor's state what its program expects: allocates what is missing, and converts what came from elsewhere."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optgen.dtypes import numpy_dtype
from optgen.errors import ArrayError
from optgen.ir.codecs import HALF, SCALE_SUFFIX, ByteBlocks, Codec
from optgen.ir.evaluate import evaluate_elements
from optgen.ir.node import Operand
from optgen.ir.ops import BLOCK
from optgen.ir.program import FLAG_SUFFIX
from optgen.ir.shapes import stored_shape
from optgen.plan.binding import Binding, Buffer
from optgen.plan.placeholders import flags_of
from optgen.plan.tensors import row_major
from optgen.runtime.libraries import dtype_of, library_of, to_numpy
from optgen.runtime.libraries.base import Array, Library, refuse_freed
from optgen.runtime.memory import states_of
from optgen.runtime.tensor import Tensor
from optgen.runtime.unstarted import BLANK, BLANK_SCALE, is_blank

_SLICE = BLOCK << 15  # elements converted at a time, to bound the temporaries


def is_complete(library: Library, binding: Binding, tensors: Sequence[Tensor]) -> bool:
    """Tests quickly whether `tensor_state` would change nothing for any of these tensors."""
    wanted = {operand.name: layout for operand, layout, _ in binding.buffers}
    layouts = list(wanted.values())
    if any(len(t.state) + len(t.flags) * t.HIDES_FLAGS != len(layouts) for t in tensors):
        return False
    arrays = states_of(dict.fromkeys(tensors, tuple(wanted)))
    is_addressable = all(map(library.is_addressable, arrays))
    return is_addressable and library.layouts(arrays) == layouts * len(tensors) and not library.freed(arrays)


def tensor_state(
    library: Library, like: Array, binding: Binding, state: Mapping[str, Any], label: str
) -> dict[str, Array]:
    """Returns the entries that a tensor's state must gain or replace, and None for each that it must lose."""
    states = binding.program.tensor_states
    if not state:
        return {each.operand.name: _new_array(library, like, each, states) for each in binding.buffers}
    given = _with_flags(state, states, label)
    for variable, codec in binding.specialized.codecs.items():
        if variable.role == "state" and given.get(variable.name) is not None:
            given |= _recoded(codec, given, binding.shape_of(variable), label)
    arrays = {each.operand.name: _array(library, like, each, states, given, label) for each in binding.buffers}
    extras = (name + SCALE_SUFFIX for name in arrays)
    unused = dict.fromkeys((state.keys() - arrays) & {*extras, "param.remainder", "param.master"})
    return _changes(arrays, state, label) | unused


def model_state(library: Library, like: Array, states: Sequence[Operand], state: Mapping[str, Any]) -> dict[str, Array]:
    given = _with_flags(state, states, "the model")
    buffers = (Buffer(operand, row_major((), operand.dtype), ()) for operand in states)
    arrays = {each.operand.name: _array(library, like, each, states, given, "the model") for each in buffers}
    return _changes(arrays, state, "the model")


def looks_like_codes(value: Any, has_scales: bool = False) -> bool:
    """Whether floats are 8-bit codes that have been cast: bytes, whose every nonzero block has the highest byte."""
    shape = tuple(getattr(value, "shape", ()))
    if len(shape) < 2 or 0 in shape or math.prod(shape[1:]) % BLOCK or "float" not in dtype_of(value):
        return False
    if (library := library_of(value)) is None or library.is_sparse(value):
        return False
    for part in (value[:1], value):  # The first row nearly always settles it, and spares a copy from the device.
        blocks = to_numpy(part).reshape(-1, BLOCK).astype(np.float32)
        if not ((blocks == np.rint(blocks)).all() and blocks.min() >= -128 and blocks.max() <= 255):
            return False
    heights = (blocks.astype(np.int16) & 127).max(axis=1)
    # A block with an infinity ends one byte lower. The highest negative byte is -1, so without a large positive one
    # or scales beside them, these are far more likely to be small whole values.
    return bool(np.isin(heights, (0, 126, 127)).all() and (blocks.any() if has_scales else blocks.max() >= 64))


def _with_flags(state: Mapping[str, Any], states: Sequence[Operand], label: str) -> dict[str, Any]:
    """Returns a copy of the state, in which each flag says rightly whether its state has a value."""
    given = dict(state)
    for name in (operand.name for operand in states):
        if (library := library_of(value := given.get(name))) is not None and library.is_addressable(value):
            refuse_freed(library, [value], lambda _: f"the state `{name}` of {label}")  # noqa: B023
    for name, flag in flags_of(states).items():
        if given.get(name) is None:
            given[flag] = 0.0  # A state that was removed starts again.
            given.pop(name + SCALE_SUFFIX, None)
        elif given.get(flag) is None:  # torch's checkpoints have no flags.
            _check_numeric(name, given[name], label)
            given[flag] = float(not is_blank(given, name))
    return given


def _changes(arrays: Mapping[str, Array], state: Mapping[str, Any], label: str) -> dict[str, Array]:
    changes = {name: array for name, array in arrays.items() if array is not state.get(name)}
    for name, array in changes.items():
        library = library_of(old := state.get(name))
        if library is not None and library is library_of(array) and library.is_shared(old):
            layout = library.layout(array)
            raise ArrayError(
                f"the state `{name}` of {label} is in shared memory, where other processes would not see a converted "
                f"copy: make it {layout.dtype} with strides {layout.strides} on {layout.device}, or clone it"
            )
    return changes


def _array(
    library: Library, like: Array, buffer: Buffer, states: Sequence[Operand], given: Mapping[str, Any], label: str
) -> Array:
    operand, (shape, *_), order = buffer
    if (value := given.get(operand.name)) is None:
        return _new_array(library, like, buffer, states)
    _check_shape(operand.name, value, shape, label)
    if library_of(value) is library and library.is_as_made(value, like, shape, operand.dtype, order):
        return value
    host = to_numpy(value)
    if operand.dtype == "int16" and host.dtype.name == "bfloat16":
        host = host.view(np.int16)  # A torch state dict holds these bits as bfloat16.
    elif "int" in operand.dtype and host.dtype.kind == "f" and not (host == np.rint(host)).all():
        raise ArrayError(f"the state `{operand.name}` of {label} holds bits that have been cast to {host.dtype}")
    array = library.full(like, shape, operand.dtype, None, order)
    return library.assign(array, host.astype(numpy_dtype(operand.dtype), copy=False).reshape(shape))


def _new_array(library: Library, like: Array, buffer: Buffer, states: Sequence[Operand]) -> Array:
    """Allocates a state. One whose first value is computed is filled with a placeholder."""
    operand, fill = buffer.operand, buffer.operand.fill
    if operand.kind != "flag" and (operand.of or operand.name) in flags_of(states):
        fill = BLANK_SCALE if operand.kind == "scale" else BLANK if "float" in operand.dtype else 0
    return library.full(like, buffer.layout.shape, operand.dtype, fill, buffer.order)


def _check_numeric(name: str, value: object, label: str) -> None:
    if library_of(value) is None and not isinstance(value, int | float | np.number):
        raise ArrayError(f"the state `{name}` of {label} is a {type(value).__name__}, not an array")


def _check_shape(name: str, value: object, shape: tuple[int, ...], label: str) -> None:
    _check_numeric(name, value, label)
    found = tuple(getattr(value, "shape", ()))
    if found != shape and (shape or math.prod(found) != 1):
        raise ArrayError(f"the state `{name}` of {label} has shape {found}, but should have {shape}")


def _recoded(codec: Codec, given: Mapping[str, Any], shape: tuple[int, ...], label: str) -> dict[str, Any]:
    """Converts a variable to or from 8-bit blocks, rounding to nearest, if it is not in the codec's format."""
    name = codec.variable.name
    _check_shape(name, given[name], shape, label)
    dtype = dtype_of(given[name])
    source = (ByteBlocks if dtype in ("int8", "uint8") else Codec)(codec.variable, dtype)
    if isinstance(source, ByteBlocks):
        if (scale := source.operands[1]).name not in given:
            raise ArrayError(f"the state `{name}` of {label} is {dtype}, but `{scale.name}` is missing")
        _check_shape(scale.name, given[scale.name], stored_shape(scale, shape), label)
    elif name + SCALE_SUFFIX in given and looks_like_codes(given[name], has_scales=True):
        raise ArrayError(
            f"the state `{name}` of {label} holds 8-bit codes that have been cast to {dtype}: keep its dtype, "
            f"or if these are values, remove `{name}{SCALE_SUFFIX}`"
        )
    if source == codec or not (isinstance(source, ByteBlocks) or isinstance(codec, ByteBlocks)):
        return {}
    if name + FLAG_SUFFIX in given and is_blank(given, name):
        return dict.fromkeys(operand.name for operand in codec.operands)
    arrays = {operand: to_numpy(given[operand.name]).reshape(-1) for operand in source.operands}
    arrays |= {o: array.view(np.int16) for o, array in arrays.items() if o.block > 1 and array.dtype.itemsize == 2}
    results = {
        operand: np.empty(math.prod(shape) // operand.block, numpy_dtype(operand.dtype)) for operand in codec.operands
    }
    roots = codec.encode(source.decode(), HALF)
    for start in range(0, math.prod(shape), _SLICE):
        parts = {o: array[start // o.block : (start + _SLICE) // o.block] for o, array in arrays.items()}
        for (operand, result), value in zip(results.items(), evaluate_elements(roots, parts), strict=True):
            result[start // operand.block : (start + _SLICE) // operand.block] = value[:: operand.block]
    return {operand.name: result.reshape(stored_shape(operand, shape)) for operand, result in results.items()}
