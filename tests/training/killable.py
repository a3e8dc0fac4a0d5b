"""Kills a run with SIGKILL again and again, then lets it finish. Each life is a fork, so imports are paid once."""

import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

from lightning import Callback

from lit_ft import Checkpoints
from lit_ft.checkpoints import checkpointer
from lit_ft.reporting import report
from tests.training.helpers import fit


class Announce(Callback):
    def __init__(self, started):
        self.started = started

    def on_train_start(self, *arguments):
        self.started.set()


def live(llama, folder, started):
    model = {"lora": None, "config": {"attention_dropout": 0.1}}
    fit(llama, folder, [Checkpoints(every_steps=1), Announce(started)], model, ckpt_path="last", max_epochs=25)


def main(llama, kills, one_file_bytes):
    checkpointer.ONE_FILE_BYTES["replicated"] = one_file_bytes
    report.write_report = lambda folder: None
    fork, rng, inside_a_save = multiprocessing.get_context("fork"), random.Random(0), 0
    live(llama, "unbroken", fork.Event())
    for kill in range(kills):
        started = fork.Event()
        process = fork.Process(target=live, args=(llama, "run", started))
        for stale in Path("run/checkpoints").glob(".*.partial"):
            os.utime(stale, (0, 0))
        process.start()
        assert started.wait(120)
        time.sleep(rng.uniform(0, 0.1))
        while kill % 2 and process.is_alive() and not is_saving():
            pass
        process.kill()
        process.join()
        assert process.exitcode == -9, "the run ended before it could be killed"
        inside_a_save += is_saving()
    live(llama, "run", fork.Event())
    print(inside_a_save)


def is_saving():
    try:
        return any(path.stat().st_mtime for path in Path("run/checkpoints").glob(".*.partial"))
    except FileNotFoundError:
        return False


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
