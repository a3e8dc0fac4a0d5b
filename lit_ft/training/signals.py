"""SIGTERM as a flag, so that the ranks can finish their step and save together."""

import signal
import threading
from typing import Any, NoReturn

from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Trainer


class Sigterm:
    received = False

    def listen(self) -> None:
        """Replaces Lightning's handler, which exits without saving. Lightning restores the original at the end."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._receive)

    def _receive(self, *_: Any) -> None:
        self.received = True

    @staticmethod
    def exit(trainer: Trainer) -> NoReturn:
        # Lightning's own launcher kills rank 0 as soon as a process that it started exits with an error.
        own_launcher = isinstance(getattr(trainer.strategy, "cluster_environment", None), LightningEnvironment)
        raise SystemExit(0 if own_launcher and trainer.local_rank else 128 + signal.SIGTERM)
