"""Has Linux move large tables to huge pages.

A lazy step goes to rows all over a table. On pages of 4 KB, looking up their addresses takes a quarter of its time.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable
from pathlib import Path

from optgen.runtime.overlap import Region, reach

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
# From Linux 6.1. It acts once, and only on memory that is in use, where MADV_HUGEPAGE would change all later faults.
_MADV_COLLAPSE = 25


@functools.cache
def _huge_page_bytes() -> int:
    """Returns the size of a huge page, or 0 where there are none or the system's owner has turned them off."""
    try:
        is_off = "[never]" in (_SETTINGS / "enabled").read_text()
        return 0 if is_off else int((_SETTINGS / "hpage_pmd_size").read_text())
    except OSError:
        return 0


def move_to_huge_pages(regions: Iterable[Region]) -> None:
    """Asks Linux to back these regions with huge pages. It may refuse, which costs only speed.

    Addresses and contents stay as they are.
    """
    size = _huge_page_bytes()
    for address, layout in regions if size else ():
        low, high = (address + offset for offset in reach(layout))
        start, end = low + -low % size, high - high % size
        if start < end:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
