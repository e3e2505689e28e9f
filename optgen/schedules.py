"""Values that change with the number of earlier steps. Give one to any hyper, as in `lr=cosine(1e-3, 10_000, 100)`."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from optgen.errors import SettingError, UsageError

__all__ = ["Schedule", "cosine", "linear", "warmup_polynomial", "warmup_stable_decay"]

# The few array functions that a schedule needs, for plain numbers.
_PLAIN = SimpleNamespace(
    clip=lambda x, lower, upper: min(max(x, lower), upper),
    sin=math.sin,
    where=lambda condition, a, b: a if condition else b,
)


@dataclass(frozen=True)
class Schedule:
    """Rises from 0 to `peak` until `warmup_steps`, holds until `decay_start`, and reaches `end` at `decay_end`."""

    peak: float
    end: float
    warmup_steps: float
    decay_start: float
    decay_end: float
    power: float | None  # of the share of the decay that remains; None for half a cosine wave

    def __call__(self, count: Any) -> Any:
        """Returns the value after `count` steps: a float for a number, and an array for a NumPy or JAX array."""
        if isinstance(count, int | float) or not hasattr(count, "__array_namespace__"):
            count, xp = float(count), _PLAIN
        else:
            xp = count.__array_namespace__()
        remaining = xp.clip((self.decay_end - count) / (self.decay_end - self.decay_start), 0.0, 1.0)
        share = xp.sin(math.pi / 2 * remaining) ** 2 if self.power is None else remaining**self.power
        value = share * self.peak + (1 - share) * self.end
        if not self.warmup_steps:
            return value
        return xp.where(count < self.warmup_steps, count / self.warmup_steps * self.peak, value)


def warmup_polynomial(
    init_lr: float, num_train_steps: int, num_warmup_steps: int = 0, min_lr_ratio: float = 0.0, power: float = 1.0
) -> Schedule:
    """Warms up linearly from 0 to `init_lr`, then decays by a power, as transformers' `create_optimizer` does."""
    return _rate(init_lr, num_train_steps, num_warmup_steps, None, min_lr_ratio, _positive("power", power))


def cosine(init_lr: float, num_train_steps: int, num_warmup_steps: int = 0, min_lr_ratio: float = 0.0) -> Schedule:
    """Warms up linearly from 0 to `init_lr`, then falls along half a cosine wave (Loshchilov and Hutter, 2017)."""
    return _rate(init_lr, num_train_steps, num_warmup_steps, None, min_lr_ratio, None)


def warmup_stable_decay(
    init_lr: float, num_train_steps: int, num_warmup_steps: int, num_decay_steps: int, min_lr_ratio: float = 0.0
) -> Schedule:
    """Warms up linearly, holds the rate, and decays linearly over the last `num_decay_steps` (Hu et al., 2024)."""
    decay_steps = _positive("num_decay_steps", num_decay_steps)
    return _rate(init_lr, num_train_steps, num_warmup_steps, decay_steps, min_lr_ratio, 1.0)


def linear(start: float, end: float, num_steps: int) -> Schedule:
    """Goes in a straight line from `start` to `end`, up or down, and then holds."""
    return Schedule(_number("start", start), _number("end", end), 0.0, 0.0, _positive("num_steps", num_steps), 1.0)


def _rate(
    init_lr: float,
    num_train_steps: int,
    num_warmup_steps: int,
    decay_steps: float | None,
    min_lr_ratio: float,
    power: float | None,
) -> Schedule:
    """Checks the arguments of a rate's schedule. Without `decay_steps`, the decay follows the warm-up at once."""
    peak = _number("init_lr", init_lr, lower=0)
    total = _positive("num_train_steps", num_train_steps)
    warmup = _number("num_warmup_steps", num_warmup_steps, lower=0)
    end = peak * _number("min_lr_ratio", min_lr_ratio, lower=0, upper=1)
    if warmup >= total:
        raise SettingError(f"`num_warmup_steps` ({warmup:g}) must be less than `num_train_steps` ({total:g})")
    if decay_steps is not None and decay_steps > total - warmup:
        raise SettingError(f"`num_decay_steps` ({decay_steps:g}) is more than the {total - warmup:g} after the warm-up")
    return Schedule(peak, end, warmup, warmup if decay_steps is None else total - decay_steps, total, power)


def _number(name: str, value: object, lower: float = -math.inf, upper: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise UsageError(f"`{name}` must be a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number):
        raise SettingError(f"`{name}` must be finite, not {value}")
    if not lower <= number <= upper:
        raise SettingError(f"`{name}` must be in [{lower:g}, {upper:g}], not {value}")
    return number


def _positive(name: str, value: object) -> float:
    number = _number(name, value)
    if number <= 0:
        raise SettingError(f"`{name}` must be above 0, not {value}")
    return number
