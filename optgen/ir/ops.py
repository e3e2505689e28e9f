"""The elementwise operations. Each is defined here once, by its types and its NumPy meaning; backends spell them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np


class Type(Enum):
    REAL = "real"  # the rule's working dtype at the element level, float64 at every other
    BOOL = "bool"
    BITS = "bits"  # uint32, wrapping


@dataclass(frozen=True)
class Op:
    arguments: tuple[Type, ...]
    result: Type
    evaluate: Callable[..., Any]


def _family(arguments: tuple[Type, ...], result: Type, **functions: Callable[..., Any]) -> dict[str, Op]:
    return {name: Op(arguments, result, function) for name, function in functions.items()}


REAL, BOOL, BITS = Type.REAL, Type.BOOL, Type.BITS
UNARY_FUNCTIONS = ("abs", "sign", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "floor", "ceil")

OPS: dict[str, Op] = {
    **_family((REAL,), REAL, neg=np.negative, **{name: getattr(np, name) for name in UNARY_FUNCTIONS}),
    **_family((REAL, REAL), REAL, add=np.add, sub=np.subtract, mul=np.multiply, div=np.divide, mod=np.remainder),
    **_family((REAL, REAL), REAL, pow=np.power, atan2=np.arctan2, min=np.minimum, max=np.maximum),
    **_family((REAL, REAL), BOOL, lt=np.less, le=np.less_equal, eq=np.equal, ne=np.not_equal),
    "isfinite": Op((REAL,), BOOL, np.isfinite),
    "not": Op((BOOL,), BOOL, np.logical_not),
    "and": Op((BOOL, BOOL), BOOL, np.logical_and),
    "or": Op((BOOL, BOOL), BOOL, np.logical_or),
    "number": Op((BOOL,), REAL, np.float64),
    "select": Op((BOOL, REAL, REAL), REAL, np.where),
    **_family((BITS, BITS), BITS, bits_add=np.add, bits_mul=np.multiply, bits_xor=np.bitwise_xor),
    **_family((BITS, BITS), BITS, bits_sub=np.subtract, bits_and=np.bitwise_and, bits_or=np.bitwise_or),
    **_family((BITS, BITS), BITS, bits_min=np.minimum, bits_max=np.maximum),
    **_family((BITS, BITS), BITS, shift_left=np.left_shift, shift_right=np.right_shift),
    "pattern": Op((REAL,), BITS, lambda x: np.float32(x).view(np.uint32)),  # of the nearest float32
    "from_pattern": Op((BITS,), REAL, lambda bits: np.uint32(bits).view(np.float32)),
    "to_bits": Op((REAL,), BITS, np.uint32),  # of a whole number in [0, 2**32)
    "from_bits": Op((BITS,), REAL, np.float64),
    # This returns its argument, which is the same throughout an 8-bit block and nearly always 0: see `guess.py`.
    "seldom": Op((BITS,), BITS, np.uint32),
}

ARITHMETIC_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "pow": "**"}  # as a spec writes them
PRODUCT_OPS = ("matmul", "transpose", "recast", "rounded")
DECOMPOSITIONS = ("eigh", "qr", "svd")
SOLVES = ("solve_triangular", "solve_transposed")
REORDERINGS = ("argsort", "take_rows", "take_columns")
BLOCK_OPS = ("into_blocks", "from_blocks")
# A pass over the elements cannot do the MATRIX_OPS. The COSTLY_OPS are skipped in a branch that is not taken.
MATRIX_OPS = (
    *PRODUCT_OPS,
    *DECOMPOSITIONS,
    *SOLVES,
    *REORDERINGS,
    *BLOCK_OPS,
    "part",
    "triu",
    "diagonal",
    "eye",
    "place",
)
COSTLY_OPS = ("matmul", *DECOMPOSITIONS, *SOLVES)
WITNESSED_OPS = (*DECOMPOSITIONS, *SOLVES, "argsort")  # whose results `optgen check` judges by their residuals
BLOCK = 32  # consecutive elements that share one scale in 8-bit state

# A reduction's name, and how its partial results combine. All of them accumulate in float64.
REDUCTIONS = {"sum": "add", "sum_squares": "add", "amax": "max", "amin": "min"}
IDENTITIES = {"add": 0.0, "max": -np.inf, "min": np.inf}
