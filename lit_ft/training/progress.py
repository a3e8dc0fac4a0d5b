"""One progress bar for the optimizer steps of the whole run, with the loss, the speed and the time left."""

import math
import sys

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm

from lit_ft.training.run import run_of

_FORMAT = "{desc} {bar} {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]"
_AVERAGED_STEPS = 10


class Progress(ProgressBar):
    """Shows a fit's steps on one bar. Its validations show in the label, and evaluations outside a fit get a bar."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._bar: tqdm | None = None
        self._is_training = False
        self._evaluated_batches = 0
        self._total_batches: float = 0

    def disable(self) -> None:
        """Hide the bars that are opened from now on. Lightning calls this on all ranks but the first."""
        self._is_enabled = False

    def enable(self) -> None:
        """Show the bars that are opened from now on."""
        self._is_enabled = True

    def print(self, *args: object, **kwargs: object) -> None:
        """Print a line above the bar."""
        tqdm.write(" ".join(map(str, args)))

    def _open_bar(self, label: str, total: float, initial: int = 0, leave: bool = False) -> None:
        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc=label,
            total=total if 0 <= total < math.inf else None,
            initial=initial,
            leave=leave,
            disable=not self._is_enabled,
            bar_format=_FORMAT,
            dynamic_ncols=True,
            smoothing=0.05,
            mininterval=0.2 if is_interactive else 30,  # a log file gets a line now and then
            maxinterval=60,
        )

    def _close_bar(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
        self._is_training = False

    on_train_end = on_exception = _close_bar

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Open the fit's bar, at the step that it starts or resumes from."""
        self._open_bar("Training", trainer.estimated_stepping_batches, trainer.global_step, leave=True)
        self._is_training = True

    def between_steps(self, trainer: Trainer) -> None:
        """Move the bar to the present step, and show the mean loss or reward and the speed of the last few steps."""
        assert self._bar is not None
        latest = run_of(trainer).history.records[-_AVERAGED_STEPS:]
        if taken_steps := [metrics for metrics in latest if metrics.get("train/skipped") == 0]:
            # A policy gradient's loss is about 0 however training goes.
            name = "reward" if all("train/reward" in metrics for metrics in taken_steps) else "loss"
            value = sum(metrics[f"train/{name}"] for metrics in taken_steps) / len(taken_steps)
            speed = sum(metrics["train/tokens_per_second"] for metrics in taken_steps) / len(taken_steps)
            self._bar.set_postfix_str(f"{name} {value:.3f}, {speed:,.0f} tokens/s", refresh=False)
        self._bar.update(trainer.global_step - self._bar.n)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start counting the batches of a validation."""
        batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._start_evaluation("Validating", batches)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start counting the batches of a test."""
        self._start_evaluation("Testing", trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start counting the batches of prompts."""
        self._start_evaluation("Generating", trainer.num_predict_batches)

    def _start_evaluation(self, label: str, batches: float | list[float]) -> None:
        """Reset the count of evaluated batches, and open a bar for them unless the fit's is showing."""
        self._evaluated_batches = 0
        self._total_batches = sum(batches) if isinstance(batches, list) else batches
        if not self._is_training:
            self._open_bar(label, self._total_batches)

    def _count_evaluated_batch(self, *_: object, **__: object) -> None:
        assert self._bar is not None
        self._evaluated_batches += 1
        if self._is_training:
            self._bar.set_description_str(f"Validating {self._evaluated_batches}/{self._total_batches}", refresh=False)
            self._bar.update(0)  # redraws the label, if it is time to
        else:
            self._bar.update(1)

    def _end_evaluation(self, *_: object) -> None:
        if self._is_training and self._bar is not None:
            self._bar.set_description_str("Training", refresh=False)
        else:
            self._close_bar()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _count_evaluated_batch
    on_validation_end = on_test_end = on_predict_end = _end_evaluation
