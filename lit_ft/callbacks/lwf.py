"""Learning without Forgetting (Li and Hoiem, 2016): distillation from the model as it was before the fit.

A stream is the sequences in a batch that are there for one loss: `MAIN` for the training data, and another for LwF's
reference data. The replay memory is `data.replay`: earlier data that is kept so that the model doesn't forget it.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lit_ft.common.batch import MAIN
from lit_ft.common.errors import UsageError, check_shapes
from lit_ft.compute.frozen import Snapshot
from lit_ft.data.base import PlannedData
from lit_ft.data.finetune import FineTuneData
from lit_ft.data.openings import Openings
from lit_ft.data.sampling.loaders import Stream
from lit_ft.data.self_questions import SELF_QUESTIONS
from lit_ft.data.sets import SequenceSet
from lit_ft.generation.self_generated import QUESTIONS
from lit_ft.modules.causal import CausalLM
from lit_ft.objectives.distillation import MatchTeacher
from lit_ft.objectives.forward import StreamLoss
from lit_ft.training.extension import Extension
from lit_ft.training.run import Run, callbacks_of, run_of

# On the openings of answers, the strength is multiplied by a factor that follows the recent divergence.
_LEAST_FACTOR, _MOST_FACTOR = 0.1, 1.5
_HIGH_DIVERGENCE = 0.25  # from which on the factor is at its most
_FIRST_DIVERGENCE = 0.5  # a run's first steps pull hardest, so it starts at full strength
_MAX_DIVERGENCE = 1.0  # that one step counts with, so that a spike is soon forgotten
_MEMORY_STEPS = 15


class LwF(Extension, Callback):
    """Keep the model's predictions near those that it made when this fit began.

    It adds `strength × temperature² × KL(teacher ‖ student)`, averaged over tokens like the loss. The teacher is the
    starting model, frozen, and the student is the model in training.

    Args:
        strength: The weight of the term. At 0 the run is the plain one. On a chat model's `self:questions` it is
            multiplied by 0.1 to 1.5, the more the larger the recent divergence is.
        temperature: Both models' logits are divided by this.
        reference: Data to distil on, given like `data.train`; `replay` for the data's replay memory; or
            `self:questions`, of which an example is a few questions that the model asks itself. The default is the
            trained tokens of the step itself.
        examples_per_step: How many reference examples go along with each step, besides the step's own.
    """

    guard_name = "LwF"
    _loss_name = "lwf"
    """The name of the term among the training step's losses. It is logged as `train/<name>`."""
    _stream_name = "reference"
    """The stream of the reference sequences, which marks them in a batch as there for this term alone."""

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

        self._recent_divergence: float | None = None
        """On the openings of answers, a moving average of the steps' divergence. Otherwise it is None."""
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

    @property
    def wants_questions(self) -> bool:
        """Whether the reference data is the openings of the model's answers to its own questions."""
        return isinstance(self.reference, str) and self.reference == SELF_QUESTIONS

    def setup(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        """Read the reference data, if any, and have some of its examples added to every training step."""
        self._teacher = None
        self._resumed_teacher_weights = None
        self._recent_divergence = None
        if stage != "fit":
            return
        if not pl_module.spec.generates:
            raise UsageError("LwF distils a language model's next tokens. For a classifier, use EWC or replay.")
        loss_names = [callback._loss_name for callback in callbacks_of(trainer) if isinstance(callback, LwF)]
        if loss_names.count(self._loss_name) > 1:
            raise UsageError("A run takes one LwF. For several reference sets, give it a list.")
        if self.reference is None:
            return

        data = run_of(trainer).data
        sets = self._read_reference(run_of(trainer))
        if any(isinstance(reference_set, Openings) for reference_set in sets):
            self._recent_divergence = _FIRST_DIVERGENCE
        if not sets:
            raise UsageError("LwF.reference has no data. Set data.replay, or name a file.")
        if self.strength:
            data.streams[self._stream_name] = Stream(sets, self.examples_per_step)

    def _read_reference(self, run: Run) -> list[SequenceSet]:
        data = run.data
        if self.wants_replay:
            return _replay_examples(data)
        if not self.wants_questions:
            return data.read_reference(self.reference, "LwF.reference")
        if isinstance(data, FineTuneData) and not _began_on_whole_answers(run.resumed_from):
            return data.read_openings("LwF.reference")
        return data.read_reference("self", "LwF.reference")

    def state_dict(self) -> dict[str, object]:
        """Return the teacher's weights and any recent divergence, for a checkpoint."""
        if self._teacher is None:
            return {}
        adaptation = {} if self._recent_divergence is None else {"recent_divergence": self._recent_divergence}
        return {"teacher": self._teacher.state_dict(), **adaptation}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Keep a checkpoint's teacher weights until `on_fit_start` builds the teacher from them."""
        self._resumed_teacher_weights = state_dict["teacher"]
        if self._recent_divergence is not None:
            self._recent_divergence = state_dict.get("recent_divergence", _FIRST_DIVERGENCE)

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

        has_weights = self._recent_divergence is not None
        objective = MatchTeacher(self._teacher, self._present_strength, self.temperature, has_weights)
        stream = MAIN if self.reference is None else self._stream_name
        pl_module.step.losses[self._loss_name] = StreamLoss(objective, stream)

    @property
    def _present_strength(self) -> float:
        """The weight of the term in the next step.

        Once the openings are held, a constant pull would mostly add noise, and slow the task's learning down.
        """
        if self._recent_divergence is None:
            return self.strength
        factor = _MOST_FACTOR * (self._recent_divergence / _HIGH_DIVERGENCE) ** 2
        return self.strength * min(max(factor, _LEAST_FACTOR), _MOST_FACTOR)

    def on_train_batch_end(self, trainer: Trainer, pl_module: CausalLM, *_: object) -> None:
        """Adapt the strength to the divergence of the step that has ended, which all ranks have logged alike."""
        run = run_of(trainer)
        if self._recent_divergence is None or self._teacher is None or not run.loop.is_last_micro_batch:
            return
        objective = cast(MatchTeacher, pl_module.step.losses[self._loss_name].terms)
        divergence = run.history.records[-1][f"train/{self._loss_name}"] / objective.strength
        if math.isfinite(divergence):
            self._recent_divergence += (min(divergence, _MAX_DIVERGENCE) - self._recent_divergence) / _MEMORY_STEPS
        objective.strength = self._present_strength

    def teardown(self, trainer: Trainer, pl_module: CausalLM, *_: object, **__: object) -> None:
        """Remove the distillation term and release the teacher, whether the run ended well or in an exception."""
        if self._teacher is not None:
            del pl_module.step.losses[self._loss_name]
        self._teacher = None

    on_exception = teardown


class GeneratedReplay(LwF):
    """The LwF that a task sequence adds for the rows that its model has generated, beside any of the user's.

    Such a row's answer is only the model's best guess, at a prompt that may have no clear answer. Trained on as a
    label, it would make the model sure of that guess, and move its answers to real prompts.
    """

    guard_name = "generated replay"
    _loss_name = "replay"
    _stream_name = "generated"


def _began_on_whole_answers(run_folder: Path | None) -> bool:
    """Return whether the run that is resumed has the rows of `self`, as `-c keep` of an earlier release gave it."""
    if run_folder is None:
        return False
    return (run_folder / "self.jsonl").exists() and not (run_folder / f"{QUESTIONS}.jsonl").exists()


def _replay_examples(data: PlannedData) -> list[SequenceSet]:
    """Return the replay memory. If it holds prompts, which have no token to distil on, the teacher answers them."""
    sets = data.sets["replay"]
    if not (isinstance(data, FineTuneData) and data.spec.rows == "prompts"):
        return sets
    return [answered for prompts in sets for answered in data.with_answers(prompts, "LwF.reference")]
