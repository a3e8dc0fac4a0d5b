"""What glibc's malloc does with freed memory during a run on the CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

# The numbers of two parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_LARGEST_MMAP_THRESHOLD = 32 * 2**20


class _Thresholds(NamedTuple):
    """The sizes in bytes at which malloc returns freed memory to the system."""

    trim: int
    """Free memory at the top of the heap is returned once there is this much."""
    mmap: int
    """An allocation of at least this size is mapped by itself, and is returned as soon as it is freed."""


_KEEP_FREED = _Thresholds(trim=2**31 - 1, mmap=_LARGEST_MMAP_THRESHOLD)
_RETURN_FREED = _Thresholds(trim=2**17, mmap=2**18)
# These are set after a run, because glibc can't be asked for its earlier values. It arrives at these by itself once
# large allocations have been freed.
_GLIBC_SETTLED = _Thresholds(trim=2 * _LARGEST_MMAP_THRESHOLD, mmap=_LARGEST_MMAP_THRESHOLD)


@contextmanager
def tuned_malloc(sharded: bool) -> Iterator[None]:
    """Have malloc keep freed memory inside the `with` block, or return it at once if the run is `sharded`.

    Keeping it spares each forward pass a page fault for every page that it uses. But under sharding, gathered weights
    would leave holes in the heap between the shards that stay, and the holes would take most of what sharding saves.
    Nothing changes without glibc, or if the user has tuned malloc.
    """
    if _is_tuned_by_user() or platform.libc_ver()[0] != "glibc":
        yield
        return

    _set_thresholds(_RETURN_FREED if sharded else _KEEP_FREED)
    try:
        yield
    finally:
        _set_thresholds(_GLIBC_SETTLED)
        ctypes.CDLL(None).malloc_trim(0)


def _is_tuned_by_user() -> bool:
    """Return whether an environment variable sets one of malloc's parameters."""
    has_tunables = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return has_tunables or any(name.startswith("MALLOC_") for name in os.environ)


def _set_thresholds(thresholds: _Thresholds) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, thresholds.trim)
    libc.mallopt(_M_MMAP_THRESHOLD, thresholds.mmap)
