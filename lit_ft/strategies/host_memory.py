"""Keeping a sharded run's memory small when its device is the CPU."""

import ctypes
import platform

_M_MMAP_THRESHOLD = -3


def return_freed_memory() -> None:
    """Have glibc give large blocks back when they are freed.

    By default it keeps them in its heap, where gathered weights leave holes between the shards that stay. The holes
    take most of what sharding saves. The price is a page fault for each page that is used again.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 * 1024)
