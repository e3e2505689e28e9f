"""The narrow formats and their noise, stated by value in float64 and with none of optgen's code."""

import zlib

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
BLOCK = 32


def _mix(x, key=0):
    x = (x ^ x >> 16) * 0x7FEB352D % 2**32
    x = (x ^ x >> 15 ^ key) * 0x846CA68B % 2**32
    return x ^ x >> 16


def rounding_noise(shape, tensor, step=1, seed=0, variable=0):
    """16 bits an element. `variable` counts those that are rounded, the param first."""
    key = zlib.crc32(b"rounding")
    for part in (seed, tensor, step - 1):
        key = _mix((key + part) % 2**32)
    positions = np.arange(np.prod(shape), dtype=np.uint64).reshape(shape)
    words = _mix((positions * 0x9E3779B9 + key) % 2**32, _mix(key ^ 0x9E3779B9))
    for _ in range(variable // 2):
        words = words * 0x2C1B3C6D % 2**32
        words ^= words >> 16
    return words % 2**16 if variable % 2 else words // 2**16


def _spacing(x, mantissa_bits, least_exponent):
    exponent = np.frexp(x)[1] - 1
    return 2.0 ** (np.maximum(exponent, least_exponent) - mantissa_bits)


def _outward(x, spacing, chance):
    """Moves away from zero if the distance from the inner neighbour, plus a chance in [0, 1), makes a whole spacing."""
    return np.copysign(np.floor(np.abs(x) / spacing + chance) * spacing, x)


def _overflowed(x, limit):
    return np.where(np.abs(x) >= limit, np.copysign(np.inf, x), x)


def to_bfloat16(x, noise):
    return _overflowed(_outward(x, _spacing(x, 7, -126), noise / 2**16), 2.0**128)


def to_float16(x, noise):
    """It has 13 bits of noise. Subnormals lie on an even grid, and are rounded up it, in float32."""
    chance = noise // 8 / 2**13
    small = np.floor(np.float32(x * 2**24 + chance)) / 2.0**24
    return _overflowed(np.where(np.abs(x) < 2.0**-14, small, _outward(x, _spacing(x, 10, -14), chance)), 2.0**16)


# Every finite magnitude with 3 bits of mantissa, in order.
_MAGNITUDES = np.array(
    [k / 8 * 2.0**-126 for k in range(8)]
    + [(1 + k / 8) * 2.0**exponent for exponent in range(-126, 128) for k in range(8)]
)


def to_blocks(x, noise, is_signed):
    """The bytes, each block's scale, and the values that they stand for."""
    rounded = _overflowed(_outward(np.abs(x), _spacing(x, 3, -126), noise / 2**16), 2.0**128)
    blocks = rounded.reshape(len(x), -1, BLOCK)
    is_finite = np.isfinite(blocks)
    rank = np.searchsorted(_MAGNITUDES, np.where(is_finite, blocks, 0))
    is_marked = ~is_finite.all(axis=-1, keepdims=True)
    top = rank.max(axis=-1, keepdims=True) + 2 * is_marked
    top_byte = 127 if is_signed else 255
    height = np.maximum(top_byte - (top - rank), 0 if is_signed else 1)
    if not is_signed:  # a byte never exceeds the magnitude in units of the least float32, so zero is byte 0
        height = np.fmin(height, np.abs(x).reshape(rank.shape) * 2.0**149).astype(int)
    values = np.where(height > 0, _MAGNITUDES[np.maximum(top - top_byte + height, 0)], 0)
    values = np.where(is_finite, values, blocks).reshape(x.shape)
    height = np.where(is_finite, height, top_byte - 1 + np.isnan(blocks))
    stored = (height.reshape(x.shape) + 128 * (is_signed & np.signbit(x))).astype(np.uint8)
    return stored, (top + 2048 * is_marked)[..., 0], np.copysign(values, x) if is_signed else values
