"""Kill a run with SIGKILL again and again, then let it finish. Each attempt is a fork, so imports are paid once."""

import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

from lightning import Callback

from lit_ft import Checkpoints
from lit_ft.checkpoints import checkpointer
from lit_ft.reporting import report
from tests.training.helpers import fit


class Announce(Callback):
    """Sets an event when training starts."""

    def __init__(self, started):
        self.started = started

    def on_train_start(self, *arguments):
        self.started.set()


def train(llama, folder, started):
    """Start or resume the run in `folder`, which saves a checkpoint after every step."""
    model = {"lora": None, "config": {"attention_dropout": 0.1}}
    fit(llama, folder, [Checkpoints(every_steps=1), Announce(started)], model, ckpt_path="last", max_epochs=25)


def main(llama, kills, one_file_bytes):
    """Train in `unbroken/`, and in `run/` with kills, and print how many kills came in the middle of a save."""
    checkpointer.ONE_FILE_BYTES["replicated"] = one_file_bytes
    report.write_report = lambda folder: None
    fork = multiprocessing.get_context("fork")
    rng = random.Random(0)
    train(llama, "unbroken", fork.Event())

    inside_a_save = 0
    for kill in range(kills):
        started = fork.Event()
        process = fork.Process(target=train, args=(llama, "run", started))
        for stale in Path("run/checkpoints").glob(".*.partial"):
            os.utime(stale, (0, 0))  # so that `is_saving` overlooks what an earlier kill left
        process.start()
        assert started.wait(120)

        time.sleep(rng.uniform(0, 0.1))
        waits_for_a_save = kill % 2 == 1
        while waits_for_a_save and process.is_alive() and not is_saving():
            pass
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, "the run ended before it could be killed"
        if is_saving():
            inside_a_save += 1

    train(llama, "run", fork.Event())
    print(inside_a_save)


def is_saving():
    """Return whether the run has a partial checkpoint that is not marked as stale by a zero timestamp."""
    try:
        return any(path.stat().st_mtime for path in Path("run/checkpoints").glob(".*.partial"))
    except FileNotFoundError:
        return False


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
