"""What glibc does with freed memory during a run on the CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 * 2**20


@contextmanager
def tuned_malloc(sharded: bool) -> Iterator[None]:
    """Keep freed memory, which spares each forward pass a page fault for every page that it uses.

    If `sharded`, return it at once instead: gathered weights would leave holes in the heap, between the shards that
    stay, and the holes would take most of what sharding saves.
    """
    by_user = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(n.startswith("MALLOC_") for n in os.environ)
    if by_user or platform.libc_ver()[0] != "glibc":
        yield
        return
    _set_thresholds(*((2**17, 2**18) if sharded else (2**31 - 1, _LARGEST_MMAP_THRESHOLD)))
    try:
        yield
    finally:  # glibc can't be asked for the old values; it arrives at these by itself once large blocks are freed
        _set_thresholds(2 * _LARGEST_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        ctypes.CDLL(None).malloc_trim(0)


def _set_thresholds(trim: int, mmap: int) -> None:
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, trim)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, mmap)
