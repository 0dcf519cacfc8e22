"""Having the C library keep freed memory for reuse while a CPU trains.

By default glibc gives each large tensor back to the system when it is freed, and the system zeroes those pages again
for the next one. That can be half of the time of a step.
"""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

# The options of `mallopt`, from malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
# Setting an option stops glibc from adapting its thresholds, so afterwards they stay at the most that it adapts to.
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}

_users = 0  # a probe may fit inside a fit


@cache
def _glibc() -> ctypes.CDLL | None:
    """The C library, if it is glibc and the user has neither tuned its allocator nor chosen another."""
    is_tuned = any(name.startswith(("MALLOC_", "THP_MEM_ALLOC")) and name != "MALLOC_ARENA_MAX" for name in os.environ)
    if platform.libc_ver()[0] != "glibc" or is_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return None
    glibc, in_use = ctypes.CDLL("libc.so.6"), ctypes.CDLL(None)
    return glibc if len({ctypes.cast(lib.malloc, ctypes.c_void_p).value for lib in (glibc, in_use)}) == 1 else None


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep freed memory inside this context, and hand it back on leaving."""
    global _users
    if (glibc := _glibc()) is None:
        yield
        return
    _users += 1
    try:
        for option, value in KEEPING.items():
            glibc.mallopt(option, value)
        yield
    finally:
        _users -= 1
        if not _users:
            for option, value in USUAL.items():
                glibc.mallopt(option, value)
            glibc.malloc_trim(0)
