"""What every data module does once it has its sets: hold out, sample, plan and load."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Self, cast

import numpy as np
from lightning.pytorch import LightningDataModule

from lit_ft.common.console import count, log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.options import run_seed, to_serializable
from lit_ft.data.preview import Preview
from lit_ft.data.sampling.collate import Collator, pad_left, pad_right
from lit_ft.data.sampling.loaders import EvalLoader, LoaderConfig, Stream, TrainLoader
from lit_ft.data.sampling.plan import Plan
from lit_ft.data.sets import SequenceSet, Summary
from lit_ft.processing.chat import Chat
from lit_ft.processing.inputs import InputSpec

_STAGES = {"fit": ("train", "val", "replay"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}
_LEAST = {"batch_size": 1, "eval_batch_size": 1, "max_length": 2, "eval_size": 1, "num_workers": 0, "seed": 0}
_REPLAY_SHARE = 0.25
_OBJECTIVES = {
    "examples": "Leave model.objective out, or give rows with chosen and rejected, or for KTO with a label",
    "pairs": "Set model.objective to DPO, ORPO or SimPO",
    "verdicts": "Set model.objective to KTO, or remove the column label or kto_tag to train every answer",
    "choices": "Those are scored in data.val and data.test, and not trained on",
}


class HasInputSpec(Protocol):
    def input_spec(self, default_tokenizer: str | None = None) -> InputSpec: ...

    @property
    def author(self) -> Any:
        """What has the starting model write rows."""


class PlannedData(LightningDataModule):
    """A subclass documents the options and reads the sets. Options that it doesn't have keep these defaults."""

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
        vars(self).update({name: arguments[name] for name in PlannedData.__annotations__ if name in arguments})
        check_choice("data.long_rows", self.long_rows, ("cut", "skip", "error"))
        check_choice("data.bad_rows", self.bad_rows, ("error", "skip"))
        check_choice("data.replay_source", self.replay_source, ("examples", "generated"))
        if self.replay_source == "generated" and (self.replay_memory < 1 or not self.replay_share):
            raise UsageError("data.replay_source=generated needs data.replay_share, and replay_memory as a number.")
        for name, least in _LEAST.items():
            if arguments.get(name) is not None and arguments[name] < least:
                raise UsageError(f"data.{name} must be at least {least}, not {arguments[name]}.")
        for name, value in (("val_split", self.val_split), ("replay_memory", self.replay_memory)):
            if value is not None and (value < 0 or (value >= 1 and value != int(value))):
                raise UsageError(f"data.{name} must be a share below 1 or a whole number, not {value}.")
        if self.replay_memory == 1 and isinstance(self.replay_memory, float):
            raise UsageError("data.replay_memory=1.0 could mean one example or all. Give a number of examples.")
        if self.replay_share is not None and not (self.replay_share == 0 or 0.001 <= self.replay_share <= 0.99):
            raise UsageError(f"data.replay_share must be 0, or from 0.001 to 0.99, not {self.replay_share}.")
        self.sets: dict[str, list[SequenceSet]] = {}
        self.streams: dict[str, Stream] = {}
        """Data that callbacks send along with each step, by name."""
        self.written: list[Path] = []
        """The files that the model has written for this run."""
        self._said: set[str] = set()

    def connect(self, model: HasInputSpec, default_tokenizer: str | None = None) -> None:
        """Learn what is needed of the model, which takes its tokenizer and no weights."""
        self.spec, self.model = model.input_spec(default_tokenizer), model
        if self.max_length and (context := self.spec.context_length) and self.max_length > context:
            raise UsageError(f"data.max_length is {self.max_length:,}, but the model takes {context:,} tokens at most.")

    def read(self, given: Any, stage: str) -> list[SequenceSet]:
        """Check and encode the sets that an option names."""
        raise NotImplementedError

    def read_reference(self, given: Any, option: str) -> list[SequenceSet]:
        sets = self.read(given, option)
        for data in sets:
            self.describe("reference", data)
        return sets

    def changed(self, **arguments: Any) -> Self:
        """A new module with some other options."""
        if unknown := arguments.keys() - self._arguments.keys():
            raise UsageError(f"{type(self).__name__} has no option {min(unknown)}.")
        return type(self)(**{**self._arguments, **arguments})

    def set_batch_size(self, size: int) -> None:
        self.batch_size = self._arguments["batch_size"] = self.options["batch_size"] = size

    @property
    def seed(self) -> int:
        return run_seed() if self._arguments["seed"] is None else self._arguments["seed"]

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self.streams = {}
        self.load(cast(HasInputSpec, self.trainer.lightning_module), _STAGES[stage])
        needed = _STAGES[stage][0]
        if not self.sets[needed]:
            raise UsageError(f"There is nothing to {stage} on: set data.{needed}.")
        if stage == "fit" and self.replay_source == "generated":
            raise UsageError("data.replay_source is for `lit-ft sequence`. For one fit, there is data.replay=self.")
        if stage == "fit" and self.replay_share is not None and not self.sets["replay"]:
            raise UsageError("data.replay_share has nothing to replay. Set data.replay, or use `lit-ft sequence`.")

    def load(self, model: HasInputSpec, stages: tuple[str, ...]) -> None:
        self.connect(model)
        if self.val_split and stages == ("val",):
            stages = ("train", "val")
        loaded = {stage: self.read(self.sources[stage], stage) for stage in stages}
        if loaded.get("train"):
            self.check(loaded)
            if self.val_split:
                self._hold_out(loaded["train"], loaded.setdefault("val", []))
        if self.eval_size and "val" in loaded:
            loaded["val"] = [data.split(self.eval_size, self.seed)[0] for data in loaded["val"]]
        if "replay" in loaded:
            loaded["replay"] = [self.remember(data) for data in loaded["replay"]]
        self.sets.update(loaded)
        for sets in loaded.values():  # scores of different kinds have no mean
            for data in sets if any(one.kind == self.spec.rows for one in sets) else ():
                data.in_overall_loss &= data.kind == self.spec.rows
        for stage, sets in loaded.items():
            for data in sets:
                self.describe(stage, data)

    def preview(self, model: HasInputSpec, examples: int = 3) -> Preview:
        """Sequences with their trained tokens marked, lengths, and every row that is cut or skipped."""
        stages = tuple(stage for stage, given in self.sources.items() if given is not None)
        if not stages:
            raise UsageError("There is nothing to preview: set data.train.")
        self.load(model, ("train", *(stage for stage in stages if stage != "train")))
        return Preview(self.sets, self.spec.tokenizer, examples)

    def check(self, loaded: dict[str, list[SequenceSet]]) -> None:
        for data in [*loaded["train"], *loaded.get("replay", [])]:
            if data.kind != self.spec.rows:
                raise UsageError(
                    f"model.objective takes {self.spec.rows}, and the rows of {data.name} are {data.kind}. "
                    f"{_OBJECTIVES[data.kind]}."
                )
            if "text" in data.summary.used_columns and "label" in {*data.summary.columns} - {
                *data.summary.used_columns
            }:
                log.warning(
                    f"The rows of {data.name} are trained as plain text, and their label is not. To train the model "
                    "to answer with it, set data.columns='{prompt: text, completion: label}'."
                )
        names = [data.name for data in loaded["train"]]
        if self.weights is not None and sorted(self.weights) != sorted(names):
            raise UsageError(f"data.weights must name each training set and no other. The sets are {', '.join(names)}.")
        if self.weights is not None and (min(self.weights.values()) < 0 or not sum(self.weights.values()) > 0):
            raise UsageError("data.weights can't be negative, and one must be above 0.")

    def held_out_count(self, total: int, what: str | None) -> int:
        """How many of `total` things `val_split` takes. If it says `what` they are, taking all is an error."""
        split = self.val_split or 0
        taken = int(split) if split >= 1 or not split else max(1, round(split * total))
        if what and taken >= total:
            raise UsageError(f"data.val_split would take all {total:,} {what}.")
        return taken

    def split(self, data: SequenceSet) -> tuple[SequenceSet, list[SequenceSet]]:
        """What is left of a training set, and the validation sets that are held out of it."""
        rows = self.held_out_count(data.row_count, f"rows of {data.name}")
        held_out, train = data.split(rows, self.seed)
        held_out.summary = Summary(
            rows, kinds=data.summary.kinds, placeholder=data.summary.placeholder
        )  # cuts are reported with the rest
        return train, [held_out]

    def _hold_out(self, train: list[SequenceSet], val: list[SequenceSet]) -> None:
        for index, data in enumerate(train):
            train[index], held_out = self.split(data)
            if twice := {one.name for one in held_out} & {one.name for one in val}:
                raise UsageError(f"data.val_split makes a set called {min(twice)!r}, and data.val has one. Rename it.")
            val += held_out

    def remember(self, data: SequenceSet) -> SequenceSet:
        """A seeded sample. It leaves out the rows that `val_split` held out while the set was trained on."""
        if 0 < self.held_out_count(data.row_count, None) < data.row_count:
            data = self.split(data)[0]
        return data.sample(self.memory_size(data), self.seed)

    def memory_size(self, data: SequenceSet) -> int:
        size = int(self.replay_memory if self.replay_memory >= 1 else self.replay_memory * len(data))
        if not size:
            raise UsageError(f"data.replay_memory keeps none of the {count(len(data), 'example')} of {data.name}.")
        return size

    def describe(self, stage: str, data: SequenceSet) -> None:
        is_sample = self.streaming and stage == "train"
        line = f"{stage} set {data.name}: {'a stream that begins with ' * is_sample}{count(data.row_count, 'row')}"
        if len(data) != data.row_count:
            line += f" in {count(len(data), 'sequence')}"
        if stage != "predict":
            line += f", {count(int(data.lengths.sum()), 'token')}, {data.trained.sum():,} trained"
        if unused := [name for name in data.summary.columns if name not in data.summary.used_columns]:
            line += f" (columns not used: {', '.join(unused)})"
        for action in dict.fromkeys(note[0] for note in data.summary.notes):
            notes = list(
                {place: f"{place}: {why}" for kind, place, why in data.summary.notes if kind == action}.values()
            )
            more = [f"and {len(notes) - 5:,} more, which `lit-ft preview` lists"] if len(notes) > 5 else []
            line += "\n    ".join([f"\n  {count(len(notes), 'row')} {action}:", *notes[:5], *more])
        if line not in self._said:
            self._said.add(line)
            log.info(line)

    def leaks(self) -> dict[str, int]:
        """For each validation set that has any, the number of its rows that are trained on too."""
        trained = [own for one in (*self.sets["train"], *self.sets["replay"]) if (own := one.hashes()) is not None]
        scored = ((one, one.hashes()) for one in self.sets["val"] if trained)
        found = {
            one.name: len(np.unique(one.rows[np.isin(own, np.concatenate(trained))]))
            for one, own in scored
            if own is not None
        }
        return {name: rows for name, rows in found.items() if rows}

    @property
    def _replay_share(self) -> float:
        return 0 if not self.sets.get("replay") else _REPLAY_SHARE if self.replay_share is None else self.replay_share

    def plan(self, step_size: int) -> Plan:
        sets, memory = self.sets["train"], self.sets.get("replay", [])
        return Plan(
            sizes=[len(data) for data in sets],
            step_size=step_size,
            seed=self.seed,
            shuffle=self.shuffle,
            weights=[self.weights[data.name] for data in sets] if self.weights else None,
            replay_size=sum(map(len, memory)),
            replay_share=self._replay_share,
        )

    def train_dataloader(self) -> TrainLoader:
        assert self.trainer is not None
        sharing, config = (
            self.spec.sequence_parallel,
            self.loader_config(self.batch_size, self.trainer.accumulate_grad_batches),
        )
        plan = self.plan(config.batch_size * config.micro_batches * config.ranks)
        config = replace(
            config,
            batch_size=config.batch_size * sharing,
            rank=config.rank // sharing,
            ranks=max(1, config.ranks // sharing),
        )
        sets = [*self.sets["train"], *self.sets.get("replay", [])]
        config.mismatches = self.spec.rows == "verdicts"
        return self.train_loader(sets, plan, config, self.train_collator or pad_right, self.streams)

    def train_loader(self, *arguments: Any) -> TrainLoader:
        return TrainLoader(*arguments)

    def val_dataloader(self) -> list[EvalLoader]:
        return [self.eval_loader(data, "val") for data in self.sets["val"]]

    def test_dataloader(self) -> list[EvalLoader]:
        return [self.eval_loader(data, "test") for data in self.sets["test"]]

    def predict_dataloader(self) -> list[EvalLoader]:
        return [self.eval_loader(data, "predict") for data in self.sets["predict"]]

    def eval_loader(self, data: SequenceSet, stage: str = "val") -> EvalLoader:
        config, collator = self.loader_config(self.eval_batch_size or self.batch_size), self.eval_collator or pad_right
        loader = EvalLoader(data, config, None if stage == "predict" else collator, self.test_collator or pad_left)
        loader.most_rows, loader.limit = self.eval_batch_size, getattr(self.trainer, f"limit_{stage}_batches")
        return loader

    def example_loader(self, data: SequenceSet) -> EvalLoader:
        """Each sequence once, in batches that are made as in training."""
        return EvalLoader(data, self.loader_config(self.batch_size), self.train_collator or pad_right, None)

    @property
    def pad_id(self) -> int:
        tokenizer = self.spec.tokenizer
        return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def loader_config(self, batch_size: int, micro_batches: int = 1) -> LoaderConfig:
        assert self.trainer is not None
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        return LoaderConfig(batch_size, self.pad_id, rank, ranks, micro_batches, self.num_workers, self.spec.vision)

    @property
    def chat_template(self) -> str | None:
        """The template that training rows were rendered with, which the export must carry."""
        used = any(data.summary.used_template for data in self.sets.get("train", []))
        return Chat(self.spec.tokenizer).template if used else None

    @property
    def template_tokens(self) -> list[int]:
        sets = self.sets.get("train") or self.sets.get("val", [])
        return sorted({token for data in sets for token in data.summary.template_tokens})

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to be resumed."""
        sets = self.sets["train"]
        return {
            **{f"{stage}_hash": _digest(self.sets[stage]) for stage in ("train", "val", "replay")},
            **{f"{name}_hash": _digest(stream.sets) for name, stream in self.streams.items()},
            "data.seed": self.seed,
            "data.shuffle": self.shuffle,
            "data.weights": self.weights and [self.weights[data.name] for data in sets],
            "data.replay_share": self._replay_share,
        }


def _digest(sets: Sequence[SequenceSet]) -> str | None:
    return hashlib.sha256(" ".join(data.fingerprint for data in sets).encode()).hexdigest()[:16] if sets else None
