"""One progress bar: optimizer steps of the whole run, with loss, speed and time left."""

import math
import sys
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from lit_ft.training.run import run_of

_FORMAT = "{desc} {bar} {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"


class Progress(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: tqdm | None = None
        self._training = False

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def _open(self, what: str, total: float, initial: int = 0, leave: bool = False) -> None:
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc=what,
            total=total if 0 <= total < math.inf else None,
            initial=initial,
            leave=leave,
            disable=not self._enabled,
            bar_format=_FORMAT,
            dynamic_ncols=True,
            smoothing=0.05,
            mininterval=0.2 if watched else 30,  # a log file gets a line now and then
            maxinterval=60,
        )

    def _close(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._training = None, False

    on_train_end = on_exception = _close

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open("Training", trainer.estimated_stepping_batches, trainer.global_step, leave=True)
        self._training = True

    def between_steps(self, trainer: Trainer) -> None:
        assert self._bar is not None
        rows = [row for row in run_of(trainer).history.rows[-10:] if not row.get("train/skipped", 1)]
        if rows:
            loss, speed = (
                sum(row[f"train/{name}"] for row in rows) / len(rows) for name in ("loss", "tokens_per_second")
            )
            self._bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)

    def _begin(self, what: str, batches: float | list[float]) -> None:
        self._done, self._total = 0, sum(batches) if isinstance(batches, list) else batches
        if not self._training:
            self._open(what, self._total)

    def _advance(self, *_: object, **__: object) -> None:
        assert self._bar is not None
        self._done += 1
        if self._training:
            self._bar.set_description_str(f"Validating {self._done}/{self._total}", refresh=False)
        self._bar.update(0 if self._training else 1)

    def _end(self, *_: object) -> None:
        if self._training and self._bar is not None:
            self._bar.set_description_str("Training", refresh=False)
        else:
            self._close()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin(
            "Validating", trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        )

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("Testing", trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._begin("Generating", trainer.num_predict_batches)

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _advance
    on_validation_end = on_test_end = on_predict_end = _end

    def print(self, *args: Any, **kwargs: Any) -> None:
        tqdm.write(" ".join(map(str, args)))
