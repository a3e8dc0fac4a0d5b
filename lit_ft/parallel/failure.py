"""Ends all ranks when one of them fails, with that error's message.

The others may be blocked in a collective, where no exception can reach them. So the failing rank leaves its message in
the process group's store, and a thread on every rank watches for it there.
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

_FAILURE_POLL_SECONDS = 0.25
_INFORMED_POLL_SECONDS = 0.02
_GRACE_SECONDS = 3.0  # how long a rank may take to raise the same error by itself before it is ended
_call_numbers = itertools.count()


class FailureWatch(Callback):
    """Ends this process when another rank fails, during one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self) -> None:
        self._key = f"lit_ft/failure/{next(_call_numbers)}"
        self._call_ended = threading.Event()
        self._thread: threading.Thread | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Start the thread that watches for a failure, if there are other ranks."""
        if _is_distributed():
            self._thread = threading.Thread(target=self._watch, args=[default_store().clone()], daemon=True)
            self._thread.start()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Wait until all ranks have finished the call, and stop watching."""
        trainer.strategy.barrier()  # the next call may read what rank 0 has just written
        self._stop_watching()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, error: BaseException) -> None:
        """Tell the other ranks of the error, and wait until they know, as the store may end with this process."""
        self._stop_watching()
        if not _is_distributed() or not isinstance(error, Exception):
            return

        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        with suppress(dist.DistError):  # the store's host may be gone
            default_store().compare_set(self._key, "", f"rank {dist.get_rank()} failed: {cause}")  # the first one wins
            self._wait_until_all_know(default_store(), 3 * _GRACE_SECONDS)

    def _stop_watching(self) -> None:
        self._call_ended.set()
        if self._thread is not None:
            self._thread.join()

    def _watch(self, store: dist.Store) -> None:
        """Poll the store until the call ends. If another rank has failed, print its message and end the process."""
        with suppress(dist.DistError):
            while not self._call_ended.wait(_FAILURE_POLL_SECONDS):
                # A rank that meets the same error by itself raises it, and its caller can handle that.
                if store.check([self._key]) and not self._call_ended.wait(_GRACE_SECONDS):
                    print(f"error: {store.get(self._key).decode()}", file=sys.stderr, flush=True)
                    with suppress(dist.DistError):
                        self._wait_until_all_know(store, _GRACE_SECONDS)
                    os._exit(1)

    def _wait_until_all_know(self, store: dist.Store, seconds: float) -> None:
        """Count this rank as informed of the failure, and wait up to `seconds` until all ranks are."""
        deadline = time.monotonic() + seconds
        counter = f"{self._key}/informed"
        informed = store.add(counter, 1)
        while informed < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(_INFORMED_POLL_SECONDS)
            informed = store.add(counter, 0)  # adding 0 reads it


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
