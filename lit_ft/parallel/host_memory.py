"""What glibc does with freed memory, when a run's device is the CPU. Either choice lasts for the process."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_chosen: dict[int, int] = {}


def keep_freed_memory() -> None:
    """By default each backward pass gives its memory back, and the next forward pass has a page fault for each page."""
    by_user = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(n.startswith("MALLOC_") for n in os.environ)
    if not (_chosen or by_user):
        _set({_M_TRIM_THRESHOLD: 2**31 - 1, _M_MMAP_THRESHOLD: 32 * 2**20})  # the largest values that glibc takes


def return_freed_memory() -> None:
    """Have glibc give large blocks back when they are freed.

    By default it keeps them in its heap, where gathered weights leave holes between the shards that stay. The holes
    take most of what sharding saves. The price is a page fault for each page that is used again.
    """
    _set({_M_TRIM_THRESHOLD: 128 * 1024, _M_MMAP_THRESHOLD: 256 * 1024})


def _set(options: dict[int, int]) -> None:
    _chosen.update(options)
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
