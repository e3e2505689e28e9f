"""pytorch_optimizer's classes, with the changes that a comparison in float64 needs."""

import contextlib
import functools
import inspect
import types

import torch


def mended(subject, changes):
    """A class or function from a copy of its module in which each key of `changes` is replaced by its value.

    This spells out where a rule departs from its upstream. A key that is no longer in the source fails the test.
    """
    module = inspect.getmodule(subject)
    source = inspect.getsource(module)
    for old, new in changes.items():
        assert old in source, f"{module.__name__} no longer has {old!r}"
        source = source.replace(old, new)
    copy = types.ModuleType(module.__name__)
    exec(compile(source, module.__file__, "exec"), vars(copy))
    return getattr(copy, subject.__name__)


@contextlib.contextmanager
def float64_by_default():
    """For the sums that an optimizer keeps in torch's default dtype."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def iterate_in_float64(monkeypatch, peer_class):
    """For a class whose Newton-Schulz iteration runs in bfloat16."""
    module = inspect.getmodule(peer_class)
    in_float64 = functools.partial(module.zero_power_via_newton_schulz_5, dtype=torch.float64)
    monkeypatch.setattr(module, "zero_power_via_newton_schulz_5", in_float64)
