"""SIGTERM, Ctrl-C and SLURM's warning as a flag, so that the ranks can finish their step and save together."""

import os
import signal
import subprocess
import sys
import threading
from typing import NoReturn

from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch import Trainer

from lit_ft._compat.lightning.trainer import cluster_environment
from lit_ft.common.console import log


class Signals:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._cluster = trainer, getattr(trainer.strategy, "cluster_environment", None)
        self.received = 0
        """The number of the last signal."""

    def listen(self) -> None:
        """Replaces Lightning's handlers, which don't wait for the step. Lightning restores the originals at the end."""
        if threading.current_thread() is threading.main_thread() and not self.received:
            for number in filter(None, (signal.SIGTERM, signal.SIGINT, _requeue_signal(self._trainer))):
                if number != signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    signal.signal(number, self._receive)

    def _receive(self, number: int, _: object) -> None:
        self.received = number
        if number == signal.SIGINT:  # a notebook's kernel must outlive the second one
            signal.signal(number, signal.default_int_handler if "ipykernel" in sys.modules else signal.SIG_DFL)
            if self._trainer.is_global_zero:
                os.write(2, b"\nStopping at the end of this step. Press Ctrl-C again to stop at once.\n")

    def exit(self, number: int) -> NoReturn:
        if number == _requeue_signal(self._trainer) and self._trainer.is_global_zero:
            _requeue(str(requeued_job(self._trainer)))
        # Lightning's own launcher kills rank 0 as soon as a process that it started exits with an error.
        is_child = isinstance(self._cluster, LightningEnvironment) and self._trainer.local_rank
        raise SystemExit(0 if is_child else 128 + number)


def name_of(number: int) -> str:
    return "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name


def requeued_job(trainer: Trainer) -> str | None:
    """The id of the SLURM job, if it is one that is requeued when its time is up."""
    if _requeue_signal(trainer) is None:
        return None
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ.get("SLURM_JOB_ID")


def _requeue_signal(trainer: Trainer) -> int | None:
    cluster = cluster_environment(trainer)
    return cluster.requeue_signal if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue else None


def _requeue(job: str) -> None:
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning(f"The job could not be requeued: {error}")
