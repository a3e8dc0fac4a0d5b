"""Catching SIGTERM, Ctrl-C and SLURM's warning, so that the ranks can finish their step and save together."""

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

_SIGNAL_EXIT_BASE = 128  # a shell reports this plus the signal's number


class Signals:
    """Notes the signals that ask a run to stop, for the run to act on when it reaches a safe point."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._cluster = getattr(trainer.strategy, "cluster_environment", None)
        self.received = 0
        """The number of the last signal that was received, or 0."""

    def listen(self) -> None:
        """Replace Lightning's signal handlers, which don't wait for the step to end.

        Lightning restores the process's original handlers when the run ends.
        """
        if threading.current_thread() is not threading.main_thread() or self.received:
            return
        signal.signal(signal.SIGTERM, self._receive)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # a background job must go on ignoring Ctrl-C
            signal.signal(signal.SIGINT, self._receive)
        if requeue_signal := _requeue_signal(self._trainer):
            signal.signal(requeue_signal, self._receive)

    def _receive(self, number: int, _: object) -> None:
        """Note a signal. After a first Ctrl-C, a second one stops the run at once."""
        self.received = number
        if number != signal.SIGINT:
            return
        in_notebook = "ipykernel" in sys.modules  # whose kernel must outlive the second Ctrl-C
        signal.signal(number, signal.default_int_handler if in_notebook else signal.SIG_DFL)
        if self._trainer.is_global_zero:
            os.write(2, b"\nStopping at the end of this step. Press Ctrl-C again to stop at once.\n")

    def exit(self, number: int) -> NoReturn:
        """End the process because of signal `number`. If that was SLURM's time warning, requeue the job first."""
        if number == _requeue_signal(self._trainer) and self._trainer.is_global_zero:
            _requeue(str(requeued_job(self._trainer)))
        # Lightning's own launcher kills rank 0 as soon as a process that it started exits with an error.
        was_started_by_lightning = isinstance(self._cluster, LightningEnvironment) and self._trainer.local_rank > 0
        raise SystemExit(0 if was_started_by_lightning else _SIGNAL_EXIT_BASE + number)


def signal_name(number: int) -> str:
    """Return what a message calls a signal, such as `Ctrl-C` or `SIGTERM`."""
    return "Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name


def requeued_job(trainer: Trainer) -> str | None:
    """Return the id of the SLURM job, if it is one that is requeued when its time is up."""
    if _requeue_signal(trainer) is None:
        return None
    if array_job := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array_job}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _requeue_signal(trainer: Trainer) -> int | None:
    """Return the signal by which SLURM warns that the job's time is nearly up, if the job is to be requeued then."""
    cluster = cluster_environment(trainer)
    return cluster.requeue_signal if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue else None


def _requeue(job: str) -> None:
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning(f"The job could not be requeued: {error}")
