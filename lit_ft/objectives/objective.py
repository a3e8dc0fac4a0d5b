"""The base class of objectives.

- A *group* is the sequences of one row that a loss compares, such as a preference pair, or else a single one.
- A *pass* is one forward and backward computation. An optimizer step may take many, over micro-batches and ranks.
- A *total* is a count over the whole step, such as its trained `tokens`, by which a sum is divided.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from torch import Tensor
from transformers import PreTrainedTokenizerBase, TrainerState

from lit_ft.common.batch import Batch, Encoded, Group
from lit_ft.compute.engine import Engine
from lit_ft.compute.head import LogitSum
from lit_ft.compute.output import ModelOutput
from lit_ft.models.spec import ModelSpec
from lit_ft.objectives.step_context import StepContext
from lit_ft.processing.tool_turns import OfferedTools

Term = tuple[Tensor | LogitSum, str]
"""Values to sum, and the name of the step's total that divides the sum, such as `tokens` or `pairs`."""
Terms = dict[str, Term | list[Term]]
"""An objective's terms by name. `loss` is minimised, and the others are reported. The terms of a list are added."""


class Mean(NamedTuple):
    """A mean that is not divided yet, so that it can be added up over batches."""

    total: float
    size: int
    by_prompt: Mapping[int, tuple[float, int]] | None = None
    """Each prompt's own total and size, by its index in the set. With those, a validation's mean has an interval."""


class Sampling(NamedTuple):
    """How much an objective samples for each prompt, for the memory estimate."""

    samples: int
    max_tokens: int
    """The most tokens that each sample adds to its prompt."""
    is_local: bool = True
    """Whether the samples are drawn on the training devices, which then need room for a KV cache."""


class PromptContents(NamedTuple):
    """What the prompts of a run come with."""

    columns: set[str]
    """The names of the columns that any row has, in lower case."""
    has_targets: bool
    """Whether any row has an answer of its own."""


class RunData(Protocol):
    """What an objective may ask of the data module before a run."""

    streaming: bool
    """Whether the training rows are read as the run goes, so that they can't be read ahead."""
    max_length: int | None
    """The most tokens that the user allows a sequence."""

    def prompt_contents(self) -> PromptContents:
        """Return what the loaded sets of prompts have beside the prompts. Of a stream, only the first rows count."""

    def trainer_state(self) -> TrainerState:
        """Return how far the run has come, in the form that TRL gives to reward functions."""

    @property
    def is_only_planned(self) -> bool:
        """Whether this is `lit-ft plan`'s dry run, which may be for another machine."""

    def run_folder(self) -> Path:
        """Return the run's folder, as an absolute path."""

    def all_batches(self, kind: str) -> Iterable[Batch]:
        """Return this rank's share of all the rows of one kind that a run or a later test will score."""

    def replayed_prompt(self, number: int) -> Encoded | None:
        """Return a row of the replay memory, around which the numbers wrap, or None if nothing is replayed."""


class Objective:
    """What a run minimises. A subclass defines `__call__`, and says in `rows` what data it takes.

    It is called once for each pass, however a step is divided. So it returns sums, and never compares two rows.
    """

    rows: Literal["examples", "pairs", "verdicts", "prompts"] = "examples"
    """The kind of rows that it takes: single sequences, preference pairs, unpaired preferences, or prompts alone."""
    columns: Sequence[str] = ()
    """The columns whose cells are kept in `Encoded.columns`. `*` stands for all that don't become tokens."""
    dropout = True
    """Whether the model's dropout is on in training."""
    has_rewards = False
    """Whether rewards score its samples. Its loss then says nothing of how well it learns."""
    default_lrs: tuple[float, float] | None = None
    """The default learning rates with and without LoRA, if they are not those of supervised training."""

    @property
    def weight_copies(self) -> int:
        """How many fp32 copies of the trainable weights the objective keeps, for the memory estimate."""
        return 0

    @property
    def sampling(self) -> Sampling | None:
        """How much the objective samples for each row, if it trains on samples."""
        return None

    @property
    def steps_per_batch(self) -> int:
        """For how many optimizer steps in a row the data plans the same rows."""
        return 1

    @property
    def compares_with_start(self) -> bool:
        """Whether its loss compares the model with its weights at the start of the fit, which a resume then needs."""
        return False

    def other_models(self, spec: ModelSpec) -> list[ModelSpec]:
        """Return the specs of the models that the objective runs beside the trained one, such as a teacher.

        This is called before any weights load, and may refuse the trained model.
        """
        return []

    def offered_tools(self, tokenizer: PreTrainedTokenizerBase) -> OfferedTools | None:
        """Return the tools that rows of `prompts` must show, if the objective runs the model's calls.

        This is called before the rows are encoded, and may refuse the tokenizer's chat template.
        """
        return None

    def check_data(self, data: RunData) -> None:
        """Refuse training data that the objective can't use. A fit calls this before any weights load."""

    def setup(self, engine: Engine, data: RunData, is_new_fit: bool) -> None:
        """Get ready for a run, on all ranks, while the model has the weights that it started with.

        `is_new_fit` is false for validation and testing, and for a fit that resumes this module's last one. What the
        objective kept from that fit then still holds.
        """

    def release(self) -> None:
        """Let go of whatever `setup` has kept of the model, which is about to be loaded again."""

    def prepare_step(self, groups: list[Group], context: StepContext) -> list[Group]:
        """Return the groups that this rank trains on in an optimizer step, given those that the data planned for it.

        All ranks call this together, once for each step, with their groups of all its micro-batches. That may be
        none. It may return other groups, more, fewer or none; the totals are counted from what it returns. With this
        method or `counts` overridden, batches are made in the training process, and not in `data.num_workers` others.
        """
        return groups

    def counts(self, group: Group) -> dict[str, int]:
        """Return what one group adds to each of the objective's own totals, which terms may name like built-in ones.

        Give every name for every group, even where its count is 0.
        """
        return {}

    @property
    def has_own_counts(self) -> bool:
        """Whether the class overrides `counts`."""
        return type(self).counts is not Objective.counts

    @property
    def prepares_steps(self) -> bool:
        """Whether the class overrides `prepare_step` or `counts`, and so must see each step's groups."""
        return self.has_own_counts or type(self).prepare_step is not Objective.prepare_step

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the terms of one pass, from the model's output for its sequences."""
        raise NotImplementedError

    def validate(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the terms that validation and testing report, which by default are those of training."""
        return self(output, batch)

    def validate_prompts(self, prompts: Mapping[int, Encoded]) -> dict[str, Mean]:
        """Sample and score answers, in place of `validate` for an objective whose `rows` are `prompts`.

        All ranks call this together, each with its own prompts by their index in the set. Each gets the scores of all.
        """
        raise NotImplementedError

    def step_metrics(self) -> dict[str, float]:
        """Return values of the latest step, besides its terms, to log as `train/<name>`. All ranks give the same."""
        return {}

    def step_state(self) -> dict[str, object]:
        """Return what the objective carries from step to step, for a checkpoint: plain values, equal on all ranks."""
        return {}

    def load_step_state(self, state: Mapping[str, object]) -> None:
        """Go back to what `step_state` returned, on a resume or a rollback."""

    def findings(self) -> dict[str, object]:
        """Return what the objective adds to a fit's `run.json`, by key."""
        return {}
