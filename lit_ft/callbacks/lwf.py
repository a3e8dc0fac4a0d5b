"""Learning without Forgetting (Li and Hoiem, 2016)."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lit_ft.common.batch import MAIN
from lit_ft.common.errors import UsageError, check_shapes
from lit_ft.compute.frozen import FrozenModel
from lit_ft.data.sampling.loaders import Stream
from lit_ft.modules.causal import CausalLM
from lit_ft.objectives.distillation import MatchTeacher
from lit_ft.objectives.forward import StreamLoss
from lit_ft.training.run import callbacks_of, run_of


class LwF(Callback):
    """Keeps the model's predictions near those that it made when this fit began.

    It adds `strength × temperature² × KL(teacher ‖ student)`, averaged over tokens like the loss.

    Args:
        strength: The weight of the term. At 0 the run is the plain one.
        temperature: Both models' logits are divided by this.
        reference: Data to distil on, given like `data.train`, or `replay` for the data's replay memory. The default
            is the trained tokens of the step itself.
        examples_per_step: How many reference examples go along with each step, besides the step's own.
    """

    def __init__(
        self, strength: float = 1.0, temperature: float = 2.0, reference: Any = None, examples_per_step: int = 2
    ) -> None:
        if not (strength >= 0 and temperature > 0 and examples_per_step >= 1):
            raise UsageError(
                "LwF needs a strength of at least 0, a temperature above 0 and examples_per_step of at least 1."
            )
        self.strength, self.temperature, self.reference, self.examples_per_step = (
            strength,
            temperature,
            reference,
            examples_per_step,
        )
        self._teacher: FrozenModel | None = None
        self._stored: Mapping[str, Tensor] | None = None

    @property
    def weight_copies(self) -> int:
        return int(self.strength > 0)

    @property
    def wants_replay(self) -> bool:
        return isinstance(self.reference, str) and self.reference == "replay"

    def setup(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        self._teacher = self._stored = None
        if stage != "fit":
            return
        if sum(isinstance(callback, LwF) for callback in callbacks_of(trainer)) > 1:
            raise UsageError("A run takes one LwF. For several reference sets, give it a list.")
        if self.reference is not None:
            data = run_of(trainer).data
            sets = data.sets["replay"] if self.wants_replay else data.read_reference(self.reference, "LwF.reference")
            if not sets:
                raise UsageError("LwF.reference has no data. Set data.replay, or name a file.")
            if self.strength:
                data.streams["reference"] = Stream(sets, self.examples_per_step)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._teacher is None else {"teacher": self._teacher.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored = state_dict["teacher"]

    def on_fit_start(self, trainer: Trainer, pl_module: CausalLM) -> None:
        """A resumed model has its starting weights at this point, for a checkpoint that holds no teacher."""
        if not self.strength:
            return
        if self._stored is not None:
            check_shapes("The checkpoint's teacher", self._stored, pl_module.engine.shapes())
        self._teacher, self._stored = FrozenModel(pl_module.engine, self._stored), None
        objective = MatchTeacher(self._teacher, self.strength, self.temperature)
        pl_module.step.losses["lwf"] = StreamLoss(objective, MAIN if self.reference is None else "reference")

    def teardown(self, trainer: Trainer, pl_module: CausalLM, *_: object, **__: object) -> None:
        if self._teacher is not None:
            del pl_module.step.losses["lwf"]
        self._teacher = None

    on_exception = teardown
