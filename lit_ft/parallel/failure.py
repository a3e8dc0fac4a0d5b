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

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_ft._compat.torch import default_store
from lit_ft.common.errors import UsageError

_POLL_SECONDS = 0.25
_GRACE_SECONDS = 3.0
_calls = itertools.count()


class FailureWatch(Callback):
    """Covers one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self) -> None:
        self._key = f"lit_ft/failure/{next(_calls)}"
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if _is_distributed():
            self._thread = threading.Thread(target=self._watch, args=[default_store().clone()], daemon=True)
            self._thread.start()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.strategy.barrier()  # the next call may read what rank 0 has just written
        self._stop()

    def _stop(self) -> None:
        self._ended.set()
        if self._thread is not None:
            self._thread.join()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, error: BaseException) -> None:
        """Tell the others, and stay until they know: this process may be the one that serves the store."""
        self._stop()
        if not _is_distributed() or not isinstance(error, Exception):
            return
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        with suppress(dist.DistError):  # the store's host may be gone
            default_store().compare_set(self._key, "", f"rank {dist.get_rank()} failed: {cause}")
            self._wait_for_all(default_store(), 3 * _GRACE_SECONDS)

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
