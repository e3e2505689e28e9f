"""How the state of each of optax's rules differs from that of the spec which stands in for it."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

Entry = dict[str, Any]  # one leaf's states, by name

# Rules whose state means the same as another's, so that a run can go from one to the other.
SAME_STATE = dict.fromkeys(("adamw", "nadam", "nadamw", "lamb", "radam"), "adam") | {"adamaxw": "adamax"}
# The spec's name for each of optax's fields, where the two differ.
RENAMED = {
    "adadelta": {"e_g": "square_avg", "e_x": "acc_delta"},
    **{name: {"mu": "exp_avg", "nu": "exp_inf"} for name in ("adamax", "adamaxw")},
    **{name: {each: f"momo_update.{each}" for each in ("barf", "gamma", "lb")} for name in ("momo", "momo_adam")},
    **{f"optimistic_adam{v}": {"mu": "adam_direction.m", "nu": "adam_direction.v"} for v in ("", "_v2")},
}


def _adafactor(entry: Entry, param: Any) -> Entry:
    """Converts optax's factors: `v_row` lacks the longest axis, `v_col` the next, and an unused one is a dummy."""
    if "v_row" not in entry:
        return entry
    by_row, by_column = entry.pop("v_row"), entry.pop("v_col")
    if entry["v"].shape == param.shape:
        return entry
    del entry["v"]
    second, longest = np.argsort(param.shape)[-2:].tolist()
    means = {longest: jnp.expand_dims(by_row, longest), second: jnp.expand_dims(by_column, second)}
    return entry | {"v_row": means[max(means)], "v_col": means[min(means)]}


def _sm3(entry: Entry, param: Any) -> Entry:
    """Converts optax's list of the bounds along each axis into bounds for rows and columns."""
    if not isinstance(bounds := entry.pop("mu", None), list):
        return entry
    if len(bounds) < 2:
        return entry | {"sum_of_squares": bounds[0]}
    *leading, last = jnp.meshgrid(*bounds, indexing="ij", sparse=True)
    rows = functools.reduce(jnp.minimum, leading)
    return entry | {"row_max": rows, "column_max": jnp.broadcast_to(last, (*rows.shape[:-2], 1, last.size))}


def _galore(entry: Entry, _: Any) -> Entry:
    """Splits optax's one pair of moments between the projected leaves and AdamW's, which have an empty projector."""
    if entry.keys() != {"mu", "nu", "projector"}:
        return {}
    if entry["projector"].size == 0:
        return {"adam_direction.m": entry["mu"], "adam_direction.v": entry["nu"]}
    return {"low.exp_avg": entry["mu"], "low.exp_avg_sq": entry["nu"], "projector.P": entry["projector"]}


def _negated_trace(entry: Entry, _: Any) -> Entry:
    """Negates `trace`. optax sums the changes to the weights there, and the spec sums what it subtracts from them."""
    return {name: -x if name == "trace" else x for name, x in entry.items()}


# For each rule whose state optax lays out otherwise: its extra fields, and the function that converts a leaf's.
TRANSLATED: dict[str, tuple[tuple[str, ...], Callable[[Entry, Any], Entry]]] = {
    "adafactor": (("v_row", "v_col"), _adafactor),
    "galore": (("mu", "nu", "projector"), _galore),
    **dict.fromkeys(("lars", "rmsprop"), ((), _negated_trace)),
    "sm3": (("mu",), _sm3),
}
