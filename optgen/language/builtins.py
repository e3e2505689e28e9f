"""The names that every spec starts with."""

import math
from collections.abc import Callable

from optgen.language.syntax import Call, Expression, Statement, View

LEVELS = ("element", "row", "column", "matrix", "tensor", "model")
CONSTANTS = {"inf": math.inf, "pi": math.pi}
VALUES = ("param", "grad", "step", "shape", "ndim", "numel", "rows", "columns", "machine_eps")
REDUCTIONS = ("sum", "mean", "norm", "rms", "amax", "amin")

_UNARY = "abs sign sqrt rsqrt exp expm1 log log1p tanh sigmoid sin cos floor ceil isfinite transpose rounded"

# Each function's parameters. A reduction also takes `per=LEVEL`; `min` and `max` take any number from two.
FUNCTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_UNARY.split(), *REDUCTIONS), ("x",)),
    "atan2": ("y", "x"),
    "min": ("a", "b"),
    "max": ("a", "b"),
    "clip": ("x", "lo", "hi"),
    "lerp": ("a", "b", "t"),
    "same_sign": ("a", "b"),
    "split_decay": ("change",),
    "named": ("patterns",),
    **dict.fromkeys(("normal", "uniform", "zeros", "eye"), ("m", "n")),
    **dict.fromkeys(("eigh", "qr", "triu", "diagonal"), ("A",)),
    "svd": ("A", "rank"),
    "solve_triangular": ("U", "B", "transposed"),
    "argsort": ("x",),
    "take": ("A", "order"),
}
# How many of a function's last parameters may be left out, and are then none.
OPTIONAL = {"normal": 2, "uniform": 2, "eye": 1, "svd": 1, "solve_triangular": 1}
VARIADIC = ("min", "max")

RUNTIME_SETTINGS = (
    "backend",
    "seed",
    "state_dtype",
    "master_weights",
    "matmul_dtype",
    "lazy",
    "use_gradient_accumulation",
)
# These options describe the tensors, not the rule, so an optimizer inherits them from any rule that it calls.
LAYOUT_OPTIONS = ("stacked", "stacked_names", "output_axis")
# Stored specs of version 1 may have settings with these names. Such a setting hides the step option, which stays off.
HIDEABLE_STEP_OPTIONS = ("stats",)
# These are arguments of the constructor and of `step`, which a setting would collide with.
RESERVED_SETTINGS = ("params", "groups", "grads", "stream")


def block_sizes(statement: Statement, is_defined: Callable[[Call], bool]) -> tuple[Expression, ...] | None:
    """Returns the arguments of `view blocks(m, n)`, or None for another statement or a spec's own `blocks`."""
    match statement:
        case View(shape=Call() as call) if call.function.text == "blocks" and not is_defined(call):
            return call.arguments
    return None
