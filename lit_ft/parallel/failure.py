"""An error on one rank ends all ranks, with that error's message.

The others may be blocked in a collective, where no exception can reach them. So the failing rank leaves its message in
the process group's store, and a thread on every rank looks there.
"""

import itertools
import os
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from lit_ft.common.errors import UsageError

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 3.0
_calls = itertools.count()


class FailureWatch:
    """Covers one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self) -> None:
        self._key = f"lit_ft/failure/{next(_calls)}"
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if _is_distributed():
            self._thread = threading.Thread(target=self._watch, args=[_store().clone()], daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._ended.set()
        if self._thread is not None:
            self._thread.join()

    def report(self, error: BaseException) -> None:
        """Tell the others, and stay until they know: this process may be the one that serves the store."""
        self.stop()
        if not _is_distributed() or not isinstance(error, Exception):
            return
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        with suppress(dist.DistError):  # the store's host may be gone
            _store().compare_set(self._key, "", f"rank {dist.get_rank()} failed: {cause}")
            self._wait_for_all(_store(), 3 * _GRACE_SECONDS)

    def _watch(self, store: dist.Store) -> None:
        with suppress(dist.DistError):
            while not self._ended.wait(_POLL_SECONDS):
                # A rank that meets the same error by itself raises it, and its caller can handle that.
                if store.check([self._key]) and not self._ended.wait(_GRACE_SECONDS):
                    print(f"error: {store.get(self._key).decode()}", file=sys.stderr, flush=True)
                    with suppress(dist.DistError):
                        self._wait_for_all(store, _GRACE_SECONDS)
                    os._exit(1)

    def _wait_for_all(self, store: dist.Store, seconds: float) -> None:
        deadline, informed = time.monotonic() + seconds, store.add(f"{self._key}/informed", 1)
        while informed < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.02)
            informed = store.add(f"{self._key}/informed", 0)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()
