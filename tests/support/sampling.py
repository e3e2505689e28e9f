"""Leaves most cases of a costly test to `make thorough`."""

import zlib

import pytest


def one_in(count, name, *others):
    """A case that `make test` runs for one rule in `count`. It goes by name, so a new rule changes no other's tests."""
    is_sampled = zlib.crc32(name.encode()) // 1000 % count == 0
    return pytest.param(name, *others, marks=() if is_sampled else pytest.mark.thorough)
