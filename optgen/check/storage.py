"""Reads variables from their stored formats, and says what storing a value may turn it into."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from optgen.check.intervals import Array, Grid, Interval, grid_of, point
from optgen.ir.codecs import ByteBlocks, Codec, MasterWeights
from optgen.ir.evaluate import evaluate_elements
from optgen.ir.ops import BLOCK

Arrays = Mapping[str, Array]  # by operand name

_BYTE_GRID = Grid(2.0**-3, grid_of("float32").tiny, 1.875 * 2.0**127)
_CODES_BELOW_TOP = {"int8": 126, "uint8": 254}


def decode(codec: Codec, arrays: Arrays) -> Array:
    """Returns the variable's values, in float64."""
    first = arrays[codec.variable.name]
    if type(codec) is Codec:
        return first.astype(np.float64)
    (decoded,) = evaluate_elements([codec.decode()], {operand: arrays[operand.name] for operand in codec.operands})
    return decoded.astype(np.float64).reshape(first.shape)


def values(codec: Codec, arrays: Arrays) -> Array:
    """Decodes a variable that another variant may have left in another format than this codec's."""
    dtype = arrays[codec.variable.name].dtype.name
    if dtype != codec.dtype or not all(operand.name in arrays for operand in codec.operands):
        codec = (ByteBlocks if dtype in _CODES_BELOW_TOP else Codec)(codec.variable, dtype)
    return decode(codec, arrays)


def read(codec: Codec, arrays: Arrays, shape: tuple[int, ...]) -> Interval:
    """Bounds what a step will load, once the runtime has allocated the variable or converted it to this codec."""
    variable = codec.variable
    if variable.name not in arrays:
        return stored(codec, point(np.full(shape, variable.fill)))
    value = point(values(codec, arrays))
    return value if arrays[variable.name].dtype.name == codec.dtype else stored(codec, value)


def grid_for(codec: Codec) -> Grid:
    if isinstance(codec, ByteBlocks):
        return _BYTE_GRID
    return grid_of("float32" if isinstance(codec, MasterWeights) else codec.dtype)


def stored(codec: Codec, value: Interval) -> Interval:
    """Bounds a value of full shape once it is stored: rounding may pick either neighbour in the format."""
    if not isinstance(codec, ByteBlocks):
        return grid_for(codec).outward(value)
    rounded = _BYTE_GRID.outward(value).map(lambda part: part.reshape(-1, BLOCK))
    low, high, nan = rounded
    finite = np.where(rounded.has_finite, np.minimum(rounded.magnitude, _BYTE_GRID.largest), 0)
    # A block that holds an infinity or a NaN gives up two codes for them, and its other elements keep the rest.
    reserved = np.int32(2 << 20) * (nan | rounded.has_infinite).any(1, keepdims=True)
    top = finite.astype(np.float32).view(np.int32).max(1, keepdims=True) + reserved
    smallest = np.maximum(top - (_CODES_BELOW_TOP[codec.dtype] << 20), 0).view(np.float32).astype(np.float64)
    if codec.dtype == "uint8":
        high = np.where(high > 0, np.maximum(high, smallest), high)
    else:
        low, high = np.where((low > 0) & (low < smallest), 0, low), np.where((high < 0) & (high > -smallest), 0, high)
    return Interval(low, high, nan).map(lambda part: part.reshape(value.low.shape))
