"""Makes Lightning's `WeightAveraging` and `EMAWeightAveraging` callbacks work in a run.

By itself, such a callback would copy and average the whole model, frozen and quantized weights included, and hand the
average over only after the export. Here it says when and how to average, and the run averages each rank's shards of the
trained weights. The average is what is scored, exported and stored as a checkpoint's weights.
"""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from lit_ft._compat.lightning import averaging
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.overrides import Override
from lit_ft.training.run import Run, RunCallback, callbacks_of

UNAVERAGED_KEY = "unaveraged_weights"
"""The key of a checkpoint's weights as the optimizer left them, if its `state_dict` is their average."""
_COUNT_KEY = "averaged_count"


class WeightAverage(RunCallback):
    """Keeps a fit's average, and puts it into the model for each validation and at the end.

    A subclass stands for one of Lightning's callbacks, and decides when the average is updated.
    """

    _is_in_model = False
    """Whether the model holds the average, while the average's tensors hold the optimizer's weights."""

    def overrides(self) -> Iterator[Override]:
        """Yield the changes to Lightning's callback that leave the averaging to this one."""
        raise NotImplementedError

    def _build_average(self, weights: nn.Module) -> AveragedModel:
        """Return an average of a module's parameters, as Lightning's callback asks for it."""
        raise NotImplementedError

    def _seek(self, step: int) -> None:
        """Go on with the updates that follow `step`, although later steps may have been seen."""

    def on_fit_start(self, *_: object) -> None:
        """Make an average that has no updates yet."""
        self._average = self._build_average(self._as_module())
        self._tensors = dict(zip(self._masters(), (weight.data for weight in self._average.parameters()), strict=True))
        self._seek(self.run.trainer.global_step)

    def update_parameters(self, model: nn.Module) -> None:
        """Add the present weights to the average. Lightning's callback calls this when an update is due."""
        self._average.update_parameters(self._as_module())

    def on_validation_start(self, *_: object) -> None:
        """Put the average into the model, unless it has had no update, and so would be the starting model."""
        if self._average.n_averaged and not self._is_in_model:
            self._swap()

    on_train_end = on_validation_start

    def on_validation_end(self, *_: object) -> None:
        """Give the model the optimizer's weights back."""
        if self._is_in_model:
            self._swap()

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        """Make the average a checkpoint's weights, and store the optimizer's beside them for a resume."""
        count = int(self._average.n_averaged)
        checkpoint[_COUNT_KEY] = count
        if not count:
            return
        in_model = checkpoint["state_dict"]
        set_aside = in_model | self.run.backend.shards(self.run.module.engine.trainable(), self._tensors)
        checkpoint["state_dict"] = in_model if self._is_in_model else set_aside
        checkpoint[UNAVERAGED_KEY] = set_aside if self._is_in_model else in_model

    def restore(self, checkpoint: Checkpoint) -> None:
        """Put the average where it was at a checkpoint's step."""
        if _COUNT_KEY not in checkpoint.contents:
            log.warning(f"{checkpoint.path} holds no average of the weights, so the average starts at its step.")
        self._average.n_averaged.fill_(checkpoint.contents.get(_COUNT_KEY, 0))
        for name, parameter in self.run.module.engine.trainable().items():
            self._tensors[name].copy_(self.run.backend.shard_of(parameter, checkpoint.weights[name]))
        self._seek(checkpoint.step)

    def _masters(self) -> dict[str, Tensor]:
        """Return views of this rank's shards of the trained weights, by name."""
        trainable = self.run.module.engine.trainable()
        return {name: self.run.backend.master(parameter) for name, parameter in trainable.items()}

    def _as_module(self) -> nn.Module:
        """Return those views as a module's parameters, which is the form that torch averages."""
        return nn.ParameterList(nn.Parameter(master, requires_grad=False) for master in self._masters().values())

    def _swap(self) -> None:
        """Exchange the model's trained weights with the average's tensors. All ranks call this together."""
        for name, master in self._masters().items():
            from_model = master.clone()
            master.copy_(self._tensors[name])
            self._tensors[name].copy_(from_model)
        self.run.backend.sync_from_masters()
        self._is_in_model = not self._is_in_model


class RunningAverage(WeightAverage):
    """The average of a `WeightAveraging` callback, which itself says when an update is due."""

    def __init__(self, run: Run, callback: WeightAveraging) -> None:
        super().__init__(run)
        self._callback = callback

    def overrides(self) -> Iterator[Override]:
        """Yield the changes to Lightning's callback that leave the averaging to this one."""
        return averaging.scheduling_only(self._callback, self)

    def setup(self, trainer: Trainer, *_: object, **__: object) -> None:
        """Refuse a second average, since only one can be exported."""
        if sum(isinstance(callback, WeightAveraging) for callback in callbacks_of(trainer)) > 1:
            raise UsageError("A run takes one WeightAveraging callback. Remove the others.")

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *arguments: Any) -> None:
        """Make an epoch's update with its last step, so that its validation and its checkpoint have that update.

        The callback makes each update once, so Lightning's own calls of these hooks then do nothing.
        """
        loop = self.run.loop
        ends_epoch = trainer.global_step % loop.steps_per_epoch == 0 or loop.is_last_step
        if loop.is_last_micro_batch and ends_epoch:
            WeightAveraging.on_train_batch_end(self._callback, trainer, module, *arguments)
            WeightAveraging.on_train_epoch_end(self._callback, trainer, module)

    def _build_average(self, weights: nn.Module) -> AveragedModel:
        return averaging.build_average(self._callback, weights)

    def _seek(self, step: int) -> None:
        averaging.seek(self._callback, step)


def weight_average_of(run: Run) -> WeightAverage | None:
    """Return the average of a fit that is in progress, or None if it keeps none."""
    return next((callback for callback in callbacks_of(run.trainer) if isinstance(callback, WeightAverage)), None)
