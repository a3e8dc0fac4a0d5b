"""The tests of resuming and stopping share this small run, and these ways to kill it and to read its folder."""

from pathlib import Path

from lightning import Callback

from lit_ft import CausalLM, FineTuneData
from lit_ft.reporting.history import History
from tests import tiny

ROWS = tiny.rows(14)  # four steps an epoch, the last one short


class Killed(Exception):
    """Stands for the sudden death of a run's process."""

    pass


class KillAt(Callback):
    """Ends the run inside the step after `step`, with no chance to save."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *arguments):
        if trainer.global_step == self.step:
            raise Killed


def fit(llama, folder, callbacks=(), model=None, data=None, ckpt_path=None, **options):
    """Train three epochs with dropout, shuffling, accumulation, clipping and a schedule, and return the module.

    `model`, `data` and `options` override the arguments of the module, the data module and the trainer.
    """
    defaults = {
        "lora": {"r": 2, "dropout": 0.2},
        "optim": {"lr": 1e-2, "warmup": 2},
        "generation": {"max_new_tokens": 1},
    }
    module = CausalLM(llama, **{**defaults, **(model or {})})
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0, **options}
    data = FineTuneData(**{"train": ROWS, "val": ROWS[:3], "batch_size": 2, **(data or {})})
    tiny.trainer(folder, callbacks=list(callbacks), **options).fit(module, data, ckpt_path=ckpt_path)
    return module


def history(folder):
    """Return the records of a run's `metrics.csv` without the speed, which differs between equal runs."""
    records = History.from_run_folder(Path(folder)).records
    return [{key: value for key, value in record.items() if key != "train/tokens_per_second"} for record in records]


def saved_steps(folder):
    """Return the steps at which a run has checkpoints, in order."""
    return sorted(int(path.stem[len("step-") :]) for path in Path(folder, "checkpoints").iterdir())
