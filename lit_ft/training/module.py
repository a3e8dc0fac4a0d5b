"""What the training callbacks may ask of the module that they run."""

from pathlib import Path
from typing import Any

from lit_ft._compat.lightning.trainer import NotesCheckpointPath
from lit_ft.compute.budget import MemoryOptions
from lit_ft.compute.engine import Engine, Packing
from lit_ft.models.spec import ModelSpec
from lit_ft.objectives.objective import Objective
from lit_ft.optim.options import Optim
from lit_ft.processing.inputs import InputSpec
from lit_ft.training.evaluation import Evaluation
from lit_ft.training.lineage import Lineage
from lit_ft.training.step import TrainingStep


class TrainableModule(NotesCheckpointPath):
    """The base of our Lightning modules, which declares the state that a run reads.

    The modules depend on the training callbacks. The callbacks import only this class, which avoids a cycle.
    """

    arguments: dict[str, Any]
    """The constructor's arguments, as they were given."""
    options: dict[str, Any]
    """The same arguments in a form that YAML and a checkpoint can hold."""
    spec: ModelSpec
    objective: Objective
    optim: Optim
    packing: Packing
    memory: MemoryOptions
    sequence_parallel: int
    """The number of ranks that each training sequence is split over."""
    generation: dict[str, Any]
    """Arguments of transformers' `GenerationConfig`."""
    evaluation: Evaluation
    step: TrainingStep
    """The training step of the present fit, or of the last one."""
    last_fit_folder: Path | None
    """The folder of the last fit that this module has run."""
    lineage: Lineage

    @property
    def engine(self) -> Engine:
        """The loaded model. Reading this loads the weights, if nothing has yet."""
        raise NotImplementedError

    @property
    def is_loaded(self) -> bool:
        """Whether the weights have been loaded."""
        raise NotImplementedError

    def unload(self) -> None:
        """Drop the weights, so that the next run loads them again as they were at the start."""
        raise NotImplementedError

    def input_spec(self, default_tokenizer: str | None = None) -> InputSpec:
        """Return what a data module needs to know of the model."""
        raise NotImplementedError

    def drop_restored_objective(self) -> bool:
        """Go back to the default objective if the present one came from a checkpoint, and return whether it did."""
        raise NotImplementedError

    def set_optim(self, optim: Optim) -> None:
        """Use other optimizer options from the next fit on."""
        raise NotImplementedError
