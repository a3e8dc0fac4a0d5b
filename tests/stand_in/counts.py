"""Count kernel launches and host syncs, each with the place in the source that caused it.

A launch is a call of an operator that has a CUDA kernel, a copy, or a compiled graph. A host sync is whatever makes the
host wait for the device: reading a value, a blocking copy, an output whose shape depends on values, or `synchronize`.
"""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_ROOT = f"{Path(__file__).resolve().parents[2]}/"
_OWN_CODE = tuple(f"{_ROOT}{folder}/" for folder in ("lit_ft", "tests", "benchmarks"))


class Site(NamedTuple):
    """What was launched or waited for, and where."""

    name: str
    place: str
    """The innermost line of this project, as `lit_ft/compute/head.py:12`, or `autograd` for a built-in backward."""


@dataclass
class Counts:
    """The launches and host syncs of all threads, by site. `counts.launches.total()` is their number."""

    launches: Counter[Site] = field(default_factory=Counter)
    syncs: Counter[Site] = field(default_factory=Counter)

    def take(self) -> "Counts":
        """Return the counts so far, and go on counting from zero."""
        taken = Counts(self.launches, self.syncs)
        self.launches = Counter()
        self.syncs = Counter()
        return taken

    def describe(self, most: int = 20) -> str:
        """Return the totals and the most frequent sites, as lines of text."""
        lines = []
        for title, counter in (("launches", self.launches), ("host syncs", self.syncs)):
            lines.append(f"{counter.total()} {title}")
            lines += [f"{count:7} {site.name} at {site.place}" for site, count in counter.most_common(most)]
        return "\n".join(lines)


class _Thread(threading.local):
    in_kernel = False


_thread = _Thread()
_active: dict[int, Counts] = {}
_sync_debug_mode = 0


@contextmanager
def counting() -> Iterator[Counts]:
    """Count the launches and host syncs of a block."""
    counts = Counts()
    _active[id(counts)] = counts
    try:
        yield counts
    finally:
        del _active[id(counts)]


@contextmanager
def launch(name: str) -> Iterator[None]:
    """Count a block as one launch. The operators inside it are the kernel's own work, and are not counted."""
    was_in_kernel = _thread.in_kernel
    if _active and not was_in_kernel:
        site = Site(name, _place())
        for counts in _active.values():
            counts.launches[site] += 1
    _thread.in_kernel = True
    try:
        yield
    finally:
        _thread.in_kernel = was_in_kernel


def sync(name: str) -> None:
    """Count a host sync, and warn or raise if `torch.cuda.set_sync_debug_mode` asks for that."""
    if _thread.in_kernel or not (_active or _sync_debug_mode):
        return
    site = Site(name, _place())
    for counts in _active.values():
        counts.syncs[site] += 1
    message = f"called a synchronizing CUDA operation: {site.name} at {site.place}"
    if _sync_debug_mode == 1:
        warnings.warn(message, stacklevel=2)
    elif _sync_debug_mode == 2:
        raise RuntimeError(message)


def set_sync_debug_mode(mode: int) -> None:
    """Ignore host syncs (0), warn of them (1) or raise at them (2)."""
    global _sync_debug_mode
    _sync_debug_mode = mode


def _place() -> str:
    frame = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        is_stand_in = path.startswith(f"{_ROOT}tests/stand_in/") and "/test_" not in path.removeprefix(_ROOT)
        if path.startswith(_OWN_CODE) and not is_stand_in:
            return f"{path.removeprefix(_ROOT)}:{frame.f_lineno}"
        frame = frame.f_back
    return "autograd"
