"""The part of every data module that checks its options, and loads, splits and samples its sets.

A *set* is one named data set, and a *stage* is the option that lists it, such as `train`. *Replay* mixes examples of
earlier or general data into every step, so that the model forgets less.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, cast

import numpy as np
from lightning.pytorch import LightningDataModule

from lit_ft.common.batch import Encoded
from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.options import run_seed, to_serializable
from lit_ft.data.preview import NoSamples, Preview
from lit_ft.data.sampling.collate import Collator
from lit_ft.data.sampling.loaders import Stream
from lit_ft.data.set_messages import describe_set, warn_of_unused_labels
from lit_ft.data.sets import SequenceSet, Summary
from lit_ft.generation.self_generated import SelfGenerator
from lit_ft.objectives.objective import RunData
from lit_ft.processing.chat import Chat
from lit_ft.processing.inputs import InputSpec
from lit_ft.reporting.rewards import ShownGroup

SetsByStage = dict[str, list[SequenceSet]]
"""Sets under the name of the option that gives them: `train`, `val`, `test`, `predict` or `replay`."""

# The sets that each of a trainer's calls loads. It can't do without the first.
_STAGES_OF_CALL = {"fit": ("train", "val", "replay"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}
_MINIMUMS = {"batch_size": 1, "eval_batch_size": 1, "max_length": 2, "eval_size": 1, "num_workers": 0, "seed": 0}
_ADVICE_FOR_KIND = {
    "examples": "Leave model.objective out, or give rows with chosen and rejected, or for KTO with a label",
    "pairs": "Set model.objective to DPO, ORPO or SimPO",
    "verdicts": "Set model.objective to KTO, or remove the column label or kto_tag to train every answer",
}
_ADVICE_FOR_TEXT = "They are plain text. If that is the prompt, set data.columns='{prompt: text}'"


class HasInputSpec(Protocol):
    """What encoding needs of a model."""

    def input_spec(self, default_tokenizer: str | None = None) -> InputSpec:
        """Return the facts that decide how rows are encoded. `default_tokenizer` is for a model that has none."""

    def drop_restored_objective(self) -> bool:
        """Go back to the default objective if the present one came from a checkpoint, and return whether it did."""

    def adapt_to_data(self, sets: Mapping[str, Sequence[SequenceSet]], is_streaming: bool) -> None:
        """Choose whatever of the model follows from the sets of each stage, as a classifier's classes do."""

    def check_sets(self, sets: Sequence[SequenceSet], stage: str) -> None:
        """Refuse sets that the model, as the data has made it, can't score."""

    @property
    def self_generator(self) -> SelfGenerator:
        """The object that has the starting model write self-generated data."""

    def sample_for_preview(self, data: RunData, prompt: Encoded, may_use_gpu: bool) -> ShownGroup | NoSamples | None:
        """Return the scored samples of a prompt, or why there are none, or None if the objective has no rewards."""


class StagedData(LightningDataModule):
    """A data module's options, and the sets of each stage as those options split and sample them.

    A subclass documents the options, passes its arguments here, and reads the sets. An option that it doesn't have
    keeps the default below.
    """

    batch_size: int = 8
    eval_batch_size: int | None = None
    max_length: int | None = None
    shuffle: bool = True
    weights: dict[str, float] | None = None
    val_split: float | None = None
    eval_size: int | None = None
    replay_share: float | None = None
    replay_memory: float = 1000
    replay_source: str = "examples"
    long_rows: str = "cut"
    bad_rows: str = "error"
    num_workers: int = 0
    streaming: bool = False
    train_collator: Collator | None = None
    eval_collator: Collator | None = None
    test_collator: Collator | None = None

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        self._arguments = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        self.options = to_serializable(self._arguments)
        self.sources = {stage: arguments.get(stage) for stage in ("train", "val", "test", "predict", "replay")}
        for name in StagedData.__annotations__:
            if name in arguments:
                setattr(self, name, arguments[name])
        self._check_options()

        self.sets: SetsByStage = {}
        self.streams: dict[str, Stream] = {}
        """Data that callbacks add to each step for a loss of their own, by the name that marks it in a batch."""
        self.self_generated_files: list[Path] = []
        """The files of self-generated data that the model has written for this run."""
        self._logged: set[str] = set()

    def _check_options(self) -> None:
        """Refuse options that are out of range or don't fit together."""
        check_choice("data.long_rows", self.long_rows, ("cut", "skip", "error"))
        check_choice("data.bad_rows", self.bad_rows, ("error", "skip"))
        check_choice("data.replay_source", self.replay_source, ("examples", "generated"))
        if self.replay_source == "generated" and (self.replay_memory < 1 or not self.replay_share):
            raise UsageError("data.replay_source=generated needs data.replay_share, and replay_memory as a number.")

        for name, minimum in _MINIMUMS.items():
            value = self._arguments.get(name)
            if value is not None and value < minimum:
                raise UsageError(f"data.{name} must be at least {minimum}, not {value}.")
        for name, value in (("val_split", self.val_split), ("replay_memory", self.replay_memory)):
            if value is not None and (value < 0 or (value >= 1 and value != int(value))):
                raise UsageError(f"data.{name} must be a share below 1 or a whole number, not {value}.")

        if self.replay_memory == 1 and isinstance(self.replay_memory, float):
            raise UsageError("data.replay_memory=1.0 could mean one example or all. Give a number of examples.")
        if self.replay_share and not 0.001 <= self.replay_share <= 0.99:
            raise UsageError(f"data.replay_share must be 0, or from 0.001 to 0.99, not {self.replay_share}.")

    def connect(self, model: HasInputSpec, default_tokenizer: str | None = None) -> None:
        """Learn what encoding needs to know of a model. This loads its tokenizer, and no weights."""
        self.spec = model.input_spec(default_tokenizer)
        self.model = model
        if self.spec.scored is not None and (self.test_collator or not self.takes_scored_rows):
            raise UsageError("A classifier takes its rows from a FineTuneData, with no data.test_collator.")
        context_length = self.spec.context_length
        if self.max_length and context_length and self.max_length > context_length:
            raise UsageError(
                f"data.max_length is {self.max_length:,}, but the model takes {context_length:,} tokens at most."
            )

    @property
    def takes_scored_rows(self) -> bool:
        """Whether the data module can read rows for a classifier or a reward model."""
        return False

    def read(self, sources: Any, stage: str, /) -> list[SequenceSet]:
        """Check and encode the sets that the value of an option such as `train` names."""
        raise NotImplementedError

    def read_reference(self, sources: object, option: str) -> list[SequenceSet]:
        """Check, encode and log the sets that a callback's option names.

        `sources` is the value of an option such as `LwF.reference`, and `option` is its name.
        """
        sets = self.read(sources, option)
        for data in sets:
            self.log_set("reference", data)
        return sets

    def changed(self, **arguments: object) -> Self:
        """Return a new data module with some other options."""
        if unknown := arguments.keys() - self._arguments.keys():
            raise UsageError(f"{type(self).__name__} has no option {min(unknown)}.")
        return type(self)(**{**self._arguments, **arguments})

    def set_batch_size(self, size: int) -> None:
        """Change the batch size, in the options that a run records too.

        The `Tuner`'s search for a batch size calls this.
        """
        self.batch_size = size
        self._arguments["batch_size"] = size
        self.options["batch_size"] = size

    @property
    def seed(self) -> int:
        """The seed of the order, the split and the samples: the data's own, or else the run's."""
        return run_seed() if self._arguments["seed"] is None else self._arguments["seed"]

    def setup(self, stage: str) -> None:
        """Load the sets of a trainer's call (`fit`, `validate`, `test` or `predict`), and refuse one that has none."""
        assert self.trainer is not None
        self.streams = {}
        self.load(cast(HasInputSpec, self.trainer.lightning_module), _STAGES_OF_CALL[stage])

        needed = _STAGES_OF_CALL[stage][0]
        if not self.sets[needed]:
            raise UsageError(f"There is nothing to {stage} on: set data.{needed}.")
        if stage == "fit" and self.replay_source == "generated":
            raise UsageError("data.replay_source is for `lit-ft sequence`. For one fit, there is data.replay=self.")
        if stage == "fit" and self.replay_share is not None and not self.sets["replay"]:
            raise UsageError("data.replay_share has nothing to replay. Set data.replay, or use `lit-ft sequence`.")
        if stage == "fit" and self.sources["predict"] is not None:
            log.info("A fit doesn't read data.predict. It is for `predict`, which you can run afterwards.")

    def load_for_fit(self, stage: str) -> None:
        """Add the sets of another stage to those that a fit has loaded. They change nothing about its model."""
        sets = self.read(self.sources[stage], stage)
        self.model.check_sets(sets, stage)
        self._leave_other_kinds_out_of_overall_loss(sets)
        self.sets[stage] = sets
        for data in sets:
            self.log_set(stage, data)

    def load(self, model: HasInputSpec, stages: tuple[str, ...]) -> None:
        """Encode the sets of some stages for a model into `sets`, hold out and sample as the options say, and log."""
        self.connect(model)
        if self.val_split and stages == ("val",):
            stages = ("train", "val")
        loaded = {stage: self.read(self.sources[stage], stage) for stage in stages}
        if self.spec.scored is not None and any(loaded.values()):
            model.adapt_to_data(loaded, self.streaming)
            self.connect(model)  # the rows have decided the objective

        has_other_kind = any(data.kind != self.spec.rows for data in loaded.get("train", []))
        if has_other_kind and model.drop_restored_objective():
            self.load(model, stages)
            return

        if loaded.get("train"):
            self.check(loaded)
            if self.val_split:
                self._hold_out(loaded["train"], loaded.setdefault("val", []))
        if self.eval_size and "val" in loaded:
            loaded["val"] = [data.split(self.eval_size, self.seed)[0] for data in loaded["val"]]
        if "replay" in loaded:
            loaded["replay"] = [self.replay_sample(data) for data in loaded["replay"]]
        self.sets.update(loaded)

        for stage, sets in loaded.items():
            self._leave_other_kinds_out_of_overall_loss(sets)
            for data in sets:
                self.log_set(stage, data)

    def _leave_other_kinds_out_of_overall_loss(self, sets: list[SequenceSet]) -> None:
        """Count only sets of the objective's kind of rows in the loss over all sets, if there are any such sets.

        Other kinds, such as multiple-choice questions, have another loss, and a mean over both would say nothing.
        """
        if any(data.kind == self.spec.rows for data in sets):
            for data in sets:
                if data.kind != self.spec.rows:
                    data.in_overall_loss = False

    def preview(self, model: HasInputSpec, examples: int = 3) -> Preview:
        """Return sequences with their trained tokens marked, lengths, and every row that is cut or skipped.

        Under GRPO it also has the samples of one prompt with their rewards, if the model fits this machine's memory.
        """
        preview = self.preview_rows(model, examples)
        preview.group = self.preview_group()
        return preview

    def preview_rows(self, model: HasInputSpec, examples: int) -> Preview:
        """Load all the sets, and return the part of the preview that needs no weights."""
        stages = [stage for stage, sources in self.sources.items() if sources is not None]
        if not stages:
            raise UsageError("There is nothing to preview: set data.train.")
        self.load(model, ("train", *(stage for stage in stages if stage != "train")))
        return Preview(self.sets, self.spec.tokenizer, examples, trains_tokens=self.spec.scored is None)

    def preview_group(self, may_use_gpu: bool = True) -> ShownGroup | NoSamples | None:
        """Have the model sample the first prompt of the loaded sets, if its objective trains on rewards."""
        for sets in self.sets.values():
            for data in sets:
                if data.kind == "prompts" and len(data):
                    [prompt] = data.group(0)
                    return self.model.sample_for_preview(cast(RunData, self), prompt, may_use_gpu)
        return None

    def check(self, loaded: SetsByStage) -> None:
        """Refuse training sets that don't suit the objective or `weights`, and warn of labels that go unused."""
        for data in [*loaded["train"], *loaded.get("replay", [])]:
            if data.kind != self.spec.rows:
                advice = _ADVICE_FOR_TEXT if self.spec.rows == "prompts" else _ADVICE_FOR_KIND[data.kind]
                raise UsageError(
                    f"model.objective takes {self.spec.rows}, and the rows of {data.name} are {data.kind}. {advice}."
                )
            warn_of_unused_labels(data)

        if self.weights is None:
            return
        names = [data.name for data in loaded["train"]]
        if sorted(self.weights) != sorted(names):
            raise UsageError(f"data.weights must name each training set and no other. The sets are {', '.join(names)}.")
        if min(self.weights.values()) < 0 or not sum(self.weights.values()) > 0:
            raise UsageError("data.weights can't be negative, and one must be above 0.")

    def held_out_count(self, total: int, what: str | None) -> int:
        """Return how many of `total` rows, or other units, `val_split` holds out.

        `what` names the units, for the error when all of them would be held out. With None, there is no such error.
        """
        split = self.val_split or 0
        is_share = 0 < split < 1
        held_out = max(1, round(split * total)) if is_share else int(split)
        if what and held_out >= total:
            raise UsageError(f"data.val_split would take all {total:,} {what}.")
        return held_out

    def split(self, data: SequenceSet) -> tuple[SequenceSet, list[SequenceSet]]:
        """Return what is left of a training set, and the validation sets that `val_split` holds out of it."""
        rows = self.held_out_count(data.row_count, f"rows of {data.name}")
        held_out, train = data.split(rows, self.seed)
        # Without the notes, because cut rows are reported with the training set.
        held_out.summary = Summary(rows, kinds=data.summary.kinds, placeholder=data.summary.placeholder)
        held_out.summary.source_digest = data.summary.source_digest
        return train, [held_out]

    def _hold_out(self, train: list[SequenceSet], val: list[SequenceSet]) -> None:
        """Move the held-out rows of each training set into new validation sets. Both lists are changed in place."""
        for index, data in enumerate(train):
            train[index], held_out = self.split(data)
            taken_names = {new_set.name for new_set in held_out} & {val_set.name for val_set in val}
            if taken_names:
                raise UsageError(
                    f"data.val_split makes a set called {min(taken_names)!r}, and data.val has one. Rename it."
                )
            val += held_out

    def replay_sample(self, data: SequenceSet) -> SequenceSet:
        """Return the replay memory of a set: the seeded sample of it from which replayed examples are drawn.

        It leaves out the rows that `val_split` held out while the set was trained on.
        """
        if 0 < self.held_out_count(data.row_count, None) < data.row_count:
            data, _ = self.split(data)
        return data.sample(self.replay_memory_size(data), self.seed)

    def replay_memory_size(self, data: SequenceSet) -> int:
        """Return the most examples of a set that the replay memory keeps."""
        size = int(self.replay_memory if self.replay_memory >= 1 else self.replay_memory * len(data))
        if not size:
            raise UsageError(
                f"data.replay_memory keeps none of the {format_count(len(data), 'example')} of {data.name}."
            )
        return size

    def log_set(self, stage: str, data: SequenceSet) -> None:
        """Log a set's size, its unused columns and its changed rows, unless the same has been logged before."""
        is_stream = self.streaming and stage == "train"
        self._log_once(describe_set(data, stage, is_stream, trains_tokens=self.spec.scored is None))

    def _log_once(self, message: str) -> None:
        """Log a message, unless an earlier run or loader of this data module has."""
        if message not in self._logged:
            self._logged.add(message)
            log.info(message)

    def leaked_rows(self) -> dict[str, int]:
        """Return for each validation set that has any the number of its rows that are trained on too."""
        hashes_by_set = [data.hashes() for data in (*self.sets["train"], *self.sets["replay"])]
        known_hashes = [hashes for hashes in hashes_by_set if hashes is not None]
        if not known_hashes:
            return {}

        trained_hashes = np.concatenate(known_hashes)
        leaked_rows = {}
        for data in self.sets["val"]:
            hashes = data.hashes()
            if hashes is not None:
                leaked_rows[data.name] = len(np.unique(data.rows[np.isin(hashes, trained_hashes)]))
        return {name: rows for name, rows in leaked_rows.items() if rows}

    @property
    def chat_template(self) -> str | None:
        """The template that training rows were rendered with, if any were. The export must carry it."""
        used_template = any(data.summary.used_template for data in self.sets.get("train", []))
        return Chat(self.spec.tokenizer).template if used_template else None

    @property
    def template_tokens(self) -> list[int]:
        """The ids of the chat template's own tokens that the training sets, or else the validation sets, have.

        The model may never have trained their embeddings, in which case LoRA trains those too.
        """
        sets = self.sets.get("train") or self.sets.get("val", [])
        return sorted({token for data in sets for token in data.summary.template_tokens})
