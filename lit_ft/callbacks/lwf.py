"""Learning without Forgetting (Li and Hoiem, 2016): distillation from the model as it was before the fit.

A stream is the sequences in a batch that are there for one loss: `MAIN` for the training data, and another for LwF's
reference data. The replay memory is `data.replay`: earlier data that is kept so that the model doesn't forget it.
"""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lit_ft.common.batch import MAIN
from lit_ft.common.errors import UsageError, check_shapes
from lit_ft.compute.frozen import Snapshot
from lit_ft.data.base import PlannedData
from lit_ft.data.finetune import FineTuneData
from lit_ft.data.sampling.loaders import Stream
from lit_ft.data.sets import SequenceSet
from lit_ft.modules.causal import CausalLM
from lit_ft.objectives.distillation import MatchTeacher
from lit_ft.objectives.forward import StreamLoss
from lit_ft.training.extension import Extension
from lit_ft.training.run import callbacks_of, run_of

_LOSS_NAME = "lwf"
"""The name of the term among the training step's losses. It is logged as `train/lwf`."""
_REFERENCE_STREAM = "reference"
"""The stream of the reference sequences, which marks them in a batch as there for this term alone."""


class LwF(Extension, Callback):
    """Keep the model's predictions near those that it made when this fit began.

    It adds `strength × temperature² × KL(teacher ‖ student)`, averaged over tokens like the loss. The teacher is the
    starting model, frozen, and the student is the model in training.

    Args:
        strength: The weight of the term. At 0 the run is the plain one.
        temperature: Both models' logits are divided by this.
        reference: Data to distil on, given like `data.train`, or `replay` for the data's replay memory. The default
            is the trained tokens of the step itself.
        examples_per_step: How many reference examples go along with each step, besides the step's own.
    """

    guard_name = "LwF"

    def __init__(
        self, strength: float = 1.0, temperature: float = 2.0, reference: Any = None, examples_per_step: int = 2
    ) -> None:
        if not (strength >= 0 and temperature > 0 and examples_per_step >= 1):
            raise UsageError(
                "LwF needs a strength of at least 0, a temperature above 0 and examples_per_step of at least 1."
            )
        self.strength = strength
        self.temperature = temperature
        self.reference = reference
        self.examples_per_step = examples_per_step

        self._teacher: Snapshot | None = None
        self._resumed_teacher_weights: Mapping[str, Tensor] | None = None

    @property
    def weight_copies(self) -> int:
        """The number of copies of the trained weights that LwF holds, for the memory estimate."""
        return 1 if self.strength > 0 else 0

    @property
    def distills_from_snapshot(self) -> bool:
        """Whether that copy runs as a teacher, for the memory estimate."""
        return self.strength > 0

    @property
    def wants_replay(self) -> bool:
        """Whether the reference data is the data module's replay memory."""
        return isinstance(self.reference, str) and self.reference == "replay"

    def setup(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        """Read the reference data, if any, and have some of its examples added to every training step."""
        self._teacher = None
        self._resumed_teacher_weights = None
        if stage != "fit":
            return
        if sum(isinstance(callback, LwF) for callback in callbacks_of(trainer)) > 1:
            raise UsageError("A run takes one LwF. For several reference sets, give it a list.")
        if self.reference is None:
            return

        data = run_of(trainer).data
        sets = _replay_examples(data) if self.wants_replay else data.read_reference(self.reference, "LwF.reference")
        if not sets:
            raise UsageError("LwF.reference has no data. Set data.replay, or name a file.")
        if self.strength:
            data.streams[_REFERENCE_STREAM] = Stream(sets, self.examples_per_step)

    def state_dict(self) -> dict[str, object]:
        """Return the teacher's weights, for a checkpoint."""
        return {} if self._teacher is None else {"teacher": self._teacher.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Keep a checkpoint's teacher weights until `on_fit_start` builds the teacher from them."""
        self._resumed_teacher_weights = state_dict["teacher"]

    def on_fit_start(self, trainer: Trainer, pl_module: CausalLM) -> None:
        """Freeze the teacher, and add the distillation term to the training step's losses.

        The teacher is a `Snapshot`: a copy of the trainable weights, which shares the frozen ones with the model. A
        resume loads the checkpoint's weights only after this hook, so the model is the right teacher even if the
        checkpoint holds none.
        """
        if not self.strength:
            return
        if self._resumed_teacher_weights is not None:
            check_shapes("The checkpoint's teacher", self._resumed_teacher_weights, pl_module.engine.shapes())
        self._teacher = Snapshot(pl_module.engine, self._resumed_teacher_weights)
        self._resumed_teacher_weights = None

        objective = MatchTeacher(self._teacher, self.strength, self.temperature)
        stream = MAIN if self.reference is None else _REFERENCE_STREAM
        pl_module.step.losses[_LOSS_NAME] = StreamLoss(objective, stream)

    def teardown(self, trainer: Trainer, pl_module: CausalLM, *_: object, **__: object) -> None:
        """Remove the distillation term and release the teacher, whether the run ended well or in an exception."""
        if self._teacher is not None:
            del pl_module.step.losses[_LOSS_NAME]
        self._teacher = None

    on_exception = teardown


def _replay_examples(data: PlannedData) -> list[SequenceSet]:
    """Return the replay memory. If it holds prompts, which have no token to distil on, the teacher answers them."""
    sets = data.sets["replay"]
    if not (isinstance(data, FineTuneData) and data.spec.rows == "prompts"):
        return sets
    return [answered for prompts in sets for answered in data.with_answers(prompts, "LwF.reference")]
