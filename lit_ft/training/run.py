"""The state of one call of `fit`, `validate`, `test` or `predict`, which its callbacks share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypedDict, runtime_checkable

from lightning.pytorch import Callback, Trainer

from lit_ft._compat.lightning.loop import StepLoop
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.checkpoints.checkpointer import Checkpointer
from lit_ft.checkpoints.record import RunRecord
from lit_ft.data.base import PlannedData
from lit_ft.models.classifier.head import StoredHead
from lit_ft.parallel import backend_for
from lit_ft.reporting.history import History
from lit_ft.training.extension import Extension
from lit_ft.training.module import TrainableModule

_MOST_SKIPPED_STEPS = 10
_MOST_SKIPPED_STEPS_FP16 = 30  # fp16's loss scaler skips steps until it has lowered the scale far enough


class Restart(TypedDict):
    """One rollback of a diverged run, as checkpoints and `run.json` store it."""

    at_step: int
    to_step: int
    cause: str
    checkpoint: str
    lr_factor: float


@runtime_checkable
class HasRewards(Protocol):
    """A callback that may score the answers of `predict` with rewards, which are given the rows' columns."""

    @property
    def rewards_predictions(self) -> bool:
        """Whether it does."""


class Run:
    """One call of a `Trainer` on one of our modules, from its set-up to its teardown."""

    loop: StepLoop
    """Lightning's training loop, which can be moved to any step."""

    def __init__(self, module: TrainableModule) -> None:
        self.module = module
        self.trainer = module.trainer
        self.backend = backend_for(module.trainer)
        self.status = ""
        """The status that the report shows, such as `running` or `finished after 10 steps`. Empty before training."""
        self.is_over = False

        self.history = History()
        """The rows of `metrics.csv`."""
        self.scores: dict[str, float] = {}
        """The scores of the validation or test that has just ended."""
        self.recorded_names = {"step", "epoch"}
        """The metrics that are written to the history directly, and so need not be copied from Lightning's log."""
        self.findings: dict[str, object] = {}
        """What callbacks add to `run.json`, by key."""
        self.restarts: list[Restart] = []
        self.skipped_in_a_row = 0
        """How many of the latest steps were skipped, because their loss or gradient was not finite."""

        self.earlier_seconds = 0.0
        """How long the steps before a resume took, or NaN if their checkpoint doesn't say."""
        self.resumed_from: Path | None = None
        """The folder of the run whose checkpoint this one starts from."""
        self.renews_objective = self.is_fit
        """Whether the objective must look at the starting model anew, and not use what it kept from an earlier run."""
        self.record: RunRecord | None = None
        """What a fit is, once it has started."""
        self.untrained_tokens: list[int] | None = None
        """The tokens that pretraining never saw, whose embeddings the adapter in that checkpoint trains."""
        self.score_head: StoredHead | None = None
        """The outputs of the classifier in that checkpoint."""
        self.export_from: Checkpoint | None = None
        """A checkpoint whose weights are to be exported in place of the last ones."""

        self.cleanup = ExitStack()
        """What is undone or released when the run ends."""
        self._is_saving_shards = False

    @cached_property
    def data(self) -> PlannedData:
        """The run's data module. A user's own loaders are wrapped in one."""
        return vars(self.trainer)["datamodule"]

    @property
    def folder(self) -> Path:
        """The folder of the run's checkpoints, metrics, report and model."""
        return Path(self.trainer.default_root_dir)

    @cached_property
    def checkpointer(self) -> Checkpointer:
        """The reader and writer of the checkpoints in the run's folder."""
        return Checkpointer(self.folder, self.backend)

    @property
    def is_fit(self) -> bool:
        """Whether the run trains, and does not only validate, test or predict."""
        return self.trainer.state.fn == "fit"

    @property
    def rewards_predictions(self) -> bool:
        """Whether the run predicts and a callback has rewards for that, so that rows are read as prompts for those."""
        scorers = [callback for callback in callbacks_of(self.trainer) if isinstance(callback, HasRewards)]
        return self.trainer.state.fn == "predict" and any(scorer.rewards_predictions for scorer in scorers)

    @property
    def training_seconds(self) -> float:
        """How long all of a fit's steps have taken, without its validations and saves."""
        step = vars(self.module).get("step") if self.is_fit else None
        return self.earlier_seconds + (step.totals["seconds"] if step else 0.0)

    @property
    def is_stuck(self) -> bool:
        """Whether so many steps in a row were not finite that the run won't recover by itself."""
        limit = _MOST_SKIPPED_STEPS_FP16 if self.trainer.precision == "16-mixed" else _MOST_SKIPPED_STEPS
        return self.skipped_in_a_row >= limit

    @property
    def keeps_files(self) -> bool:
        """Whether the run has a folder. A `barebones` or `fast_dev_run` trainer writes nothing."""
        return not (self.trainer.barebones or getattr(self.trainer, "fast_dev_run", False))

    @property
    def writes(self) -> bool:
        """Whether this process is the one that writes the run's files."""
        return self.keeps_files and self.trainer.is_global_zero

    @property
    def is_saving_shards(self) -> bool:
        """Whether the checkpoint being collected goes to our checkpointer, to which each rank gives its own shards."""
        return self._is_saving_shards

    @contextmanager
    def saving_shards(self) -> Iterator[None]:
        """Mark the checkpoint that Lightning collects in this block as one for our checkpointer.

        Lightning calls `on_save_checkpoint` for every kind of checkpoint, and passes no argument that tells them apart.
        """
        self._is_saving_shards = True
        try:
            yield
        finally:
            self._is_saving_shards = False

    def add_score(self, name: str, value: float) -> None:
        """Add a callback's own score to those of the validation that has just ended, and log it."""
        self.scores[name] = value
        self.history.records[-1][name] = value
        self.recorded_names.add(name)
        if not self.trainer.barebones:
            self.module.log(name, value)

    def facts(self) -> dict[str, Any]:
        """Return what a model card says of the run, besides the model's options.

        `replay` is earlier data that is mixed into training, and `guards` are the callbacks that work against
        forgetting.
        """
        train_rows, replay_rows = (
            {dataset.name: dataset.row_count for dataset in self.data.sets.get(stage, [])}
            for stage in ("train", "replay")
        )
        extensions = [callback for callback in callbacks_of(self.trainer) if isinstance(callback, Extension)]
        identity = self.identity()
        return {
            "data": {} if self.data.streaming else train_rows,
            "streamed": list(train_rows) if self.data.streaming else [],
            "replay": replay_rows,
            "objective": identity["model.objective"],
            "guards": [extension.guard_name for extension in extensions if extension.guard_name],
            "global_batch_size": identity["global_batch_size"],
            "precision": str(self.trainer.precision),
        }

    def identity(self) -> dict[str, object]:
        """Return what a resume must not change: each step's examples, and the meaning of the optimizer's state.

        A checkpoint stores this, and a resume compares its own with it.
        """
        micro_batches = self.trainer.accumulate_grad_batches
        batch_limit = self.trainer.limit_train_batches  # a number of micro-batches, or a fraction of the epoch
        return {
            **self.data.identity(),
            "global_batch_size": self.data.batch_size * micro_batches * self.trainer.world_size,
            "step_limit": batch_limit // micro_batches if type(batch_limit) is int else batch_limit,
            "model.objective": type(self.module.objective).__name__,
            "model.optim.name": self.module.optim.name,
        }


class RunCallback(Callback):
    """The base of the callbacks that every run has. They are added for one run, and removed after it."""

    def __init__(self, run: Run) -> None:
        self.run = run


def run_of(trainer: Trainer) -> Run:
    """Return the trainer's present run, or its last one."""
    return vars(trainer)["lit_ft_run"]


def active_run(trainer: Trainer | None) -> Run | None:
    """Return the run that the trainer is in the middle of, if there is one."""
    run: Run | None = getattr(trainer, "lit_ft_run", None)
    return None if run is None or run.is_over else run


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Return the trainer's list of callbacks, which Lightning sets without declaring it."""
    return vars(trainer)["callbacks"]
