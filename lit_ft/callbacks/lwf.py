"""Learning without Forgetting (Li and Hoiem, 2016)."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lit_ft.checkpoints import checkpoint_file
from lit_ft.common.batch import IGNORE, Tensors
from lit_ft.common.errors import UsageError
from lit_ft.compute.frozen import Teacher
from lit_ft.compute.head import ClosedForm, Term
from lit_ft.compute.network import Network
from lit_ft.data.sampling.loaders import References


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
        self._teacher: Teacher | None = None
        self._stored: dict[str, Tensor] | None = None

    @property
    def wants_replay(self) -> bool:
        return isinstance(self.reference, str) and self.reference == "replay"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._teacher = self._stored = None
        pl_module.loss_terms.pop("lwf", None)
        if stage != "fit":
            return
        if sum(isinstance(callback, LwF) for callback in trainer.callbacks) > 1:
            raise UsageError("A run takes one LwF. For several reference sets, give it a list.")
        if self.reference is not None:
            data = trainer.datamodule
            sets = data.sets["replay"] if self.wants_replay else data.read(pl_module, self.reference, "LwF.reference")
            if not sets:
                raise UsageError("LwF.reference has no data. Set data.replay, or name a file.")
            for one in [] if self.wants_replay else sets:
                data.describe("reference", one)
            data.references = References(sets, self.examples_per_step) if self.strength else None

    def state_dict(self) -> dict[str, Any]:
        return {} if self._teacher is None else {"teacher": self._teacher.gather()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored = state_dict["teacher"]

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """A resumed model has its starting weights at this point, for a checkpoint that holds no teacher."""
        if not self.strength:
            return
        verbs, trainable, stored = pl_module.verbs, pl_module.trainable(), self._stored
        if stored is not None:
            checkpoint_file.check_fits("The checkpoint's teacher", stored, pl_module.shapes())
        sharded = verbs.shards_weights and not pl_module.assembly.has_adapter
        self._teacher, self._stored = Teacher(pl_module.network, verbs, trainable, stored, sharded), None
        pl_module.loss_terms["lwf"] = self._term

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # The step divides every term by its own tokens, and this one is a mean over the reference's.
        self._scale = 1 if self.reference is None else max(1, batch["step_tokens"]) / max(1, batch["reference_tokens"])

    def _term(self, network: Network, tokens: Tensors, labels: Tensor) -> Term:
        assert self._teacher is not None
        on_reference = self.reference is not None
        if on_reference:
            tokens = {**tokens, "labels": tokens["labels"].where(tokens["is_reference"][:, None], IGNORE)}
        hidden, head, *_ = self._teacher.states(tokens)

        @torch.no_grad()
        def logits(positions: slice) -> Tensor:
            return head(hidden[positions])

        return Term("lwf", _Distillation(self.temperature), logits, self.strength * self._scale, on_reference)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._teacher = None
        pl_module.loss_terms.pop("lwf", None)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")


class _Distillation(ClosedForm):
    def __init__(self, temperature: float) -> None:
        self.temperature = temperature

    def with_slope(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        heat = self.temperature
        student, teacher = (part.div_(heat).log_softmax(-1) for part in (logits, targets.to(torch.float32, copy=True)))
        wanted = teacher.exp()
        divergence = teacher.sub_(student).mul_(wanted).nansum()  # a model may give impossible tokens −inf
        return heat**2 * divergence, student.exp_().sub_(wanted).mul_(heat)
