"""The state of one call of `fit`, `validate`, `test` or `predict`, which its callbacks share."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer

from lit_ft._compat.lightning.loop import StepLoop
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.checkpoints.checkpointer import Checkpointer
from lit_ft.parallel import backend_for
from lit_ft.reporting.history import History
from lit_ft.training.checkpoints import Checkpoints

if TYPE_CHECKING:
    from lit_ft.data.base import PlannedData
    from lit_ft.modules.causal import CausalLM


class Run:
    loop: StepLoop

    def __init__(self, module: "CausalLM") -> None:
        self.module, self.trainer, self.backend = module, module.trainer, backend_for(module.trainer)
        self.history = History()
        self.restarts: list[dict[str, Any]] = []
        self.scores: dict[str, float] = {}
        """The scores of the validation or test that has just ended."""
        self.skipped_in_a_row = 0
        self.status = ""
        self.drift: dict[str, Any] = {}
        self.cost: dict[str, float] = {}
        self.export_from: Checkpoint | None = None
        """A checkpoint whose weights are to be exported in place of the last ones."""
        self.keeps_shards = False
        """Whether a checkpoint that is being made goes to the checkpointer, which needs nothing gathered."""
        self.changes = ExitStack()
        """What is undone or released when the run ends."""
        self.resumed_from: Path | None = None
        """The folder of the run whose checkpoint this one starts from."""
        self.is_over = False

    @cached_property
    def data(self) -> "PlannedData":
        return vars(self.trainer)["datamodule"]

    @property
    def folder(self) -> Path:
        return Path(self.trainer.default_root_dir)

    @cached_property
    def checkpointer(self) -> Checkpointer:
        return Checkpointer(self.folder, self.backend)

    @property
    def checkpoints(self) -> Checkpoints | None:
        return next((one for one in callbacks_of(self.trainer) if isinstance(one, Checkpoints)), None)

    @property
    def is_fit(self) -> bool:
        return self.trainer.state.fn == "fit"

    @property
    def is_stuck(self) -> bool:
        """Whether too many steps in a row were not finite. An fp16 loss scale skips some while it finds its level."""
        return self.skipped_in_a_row >= (30 if self.trainer.precision == "16-mixed" else 10)

    @property
    def keeps_files(self) -> bool:
        return not (self.trainer.barebones or getattr(self.trainer, "fast_dev_run", False))

    @property
    def writes(self) -> bool:
        return self.keeps_files and self.trainer.is_global_zero

    def facts(self) -> dict[str, Any]:
        """What a model card says of the run, besides the model's options."""
        sets = {
            stage: {one.name: one.row_count for one in self.data.sets.get(stage, [])} for stage in ("train", "replay")
        }
        ours = (type(one) for one in callbacks_of(self.trainer))
        guards = [kind.__name__ for kind in ours if kind.__name__ in ("EWC", "LwF")]
        identity = self.identity()
        return {
            "data": {} if self.data.streaming else sets["train"],
            "streamed": list(sets["train"]) if self.data.streaming else [],
            "replay": sets["replay"],
            "objective": identity["model.objective"],
            "guards": guards,
            "global_batch_size": identity["global_batch_size"],
            "precision": str(self.trainer.precision),
        }

    def identity(self) -> dict[str, Any]:
        """What decides the examples of each step, and the meaning of the optimizer's state."""
        micro_batches, limit = self.trainer.accumulate_grad_batches, self.trainer.limit_train_batches
        return {
            **self.data.identity(),
            "global_batch_size": self.data.batch_size * micro_batches * self.trainer.world_size,
            "step_limit": limit // micro_batches if type(limit) is int else limit,
            "model.objective": type(self.module.objective).__name__,
            "model.optim.name": self.module.optim.name,
        }


class RunCallback(Callback):
    """One of the callbacks that every run has. They are added for the run and removed after it."""

    def __init__(self, run: Run) -> None:
        self.run = run


def run_of(trainer: Trainer) -> Run:
    """The trainer's present or last run."""
    return vars(trainer)["lit_ft_run"]


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return vars(trainer)["callbacks"]
