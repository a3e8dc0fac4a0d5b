"""A user's own `DataLoader`s or data module, with batches of `input_ids` and `labels`."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DistributedSampler

from lit_ft._compat.lightning.trainer import data_sources
from lit_ft.common.batch import MAIN, Batch, Encoded, EvalBatch, Group, totals_of
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.overrides import Override
from lit_ft.data.base import HasInputSpec, PlannedData
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.formats import tokenized
from lit_ft.data.encoding.values import Cells
from lit_ft.data.sampling.collate import pad_right
from lit_ft.data.sampling.loaders import LoaderConfig
from lit_ft.data.sets import GroupInfo, SequenceSet

_COLUMNS = ("input_ids", "labels", "attention_mask")
_GIVEN_UP = (
    "Batches come from your own loader. The loss is still a mean over each step's tokens, and padding costs nothing. "
    "With a FineTuneData you would also get: the same steps for any batch size and device count, a resume that is "
    "checked against the data, checked rows, memory planned for the longest of them, answers and their scores, "
    "replay and EWC."
)


def for_own_loaders(trainer: Trainer) -> Iterator[Override]:
    """Put `OwnLoaders` between the trainer and any data that is not planned."""
    given, sources = getattr(trainer, "datamodule", None), data_sources(trainer)
    if not isinstance(given, PlannedData):
        data = OwnLoaders(given, {stage: copy.copy(one) for stage, one in sources.items() if one.is_defined()})
        data.trainer = trainer
        yield trainer, "datamodule", data
        for stage, source in sources.items():
            yield from ((source, "instance", data), (source, "name", f"{stage}_dataloader"))


class OwnLoaders(PlannedData):
    def __init__(self, module: LightningDataModule | None, sources: Mapping[str, Any]) -> None:
        super().__init__({"seed": None})
        self._module, self._sources = module, sources
        self.sets = {"train": [], "val": [], "replay": []}

    def prepare_data(self) -> None:
        if self._module is not None:
            self._module.prepare_data()

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        if stage == "predict":
            raise UsageError("Prompts must come from a FineTuneData. In a notebook, there is also model.generate.")
        if {"fit": "train", "validate": "val"}.get(stage, stage) not in self._sources:
            raise UsageError(f"There is nothing to {stage} on. Pass a FineTuneData.")
        self.connect(cast(HasInputSpec, self.trainer.lightning_module))
        if self.spec.rows != "examples" or self.spec.sequence_parallel > 1:
            raise UsageError("Preferences and model.sequence_parallel need planned steps. Pass a FineTuneData.")
        if self._module is not None:
            self._module.setup(stage)
        self._loaders = {
            name: getattr(one.instance, one.name)() if one.is_module() else one.instance
            for name, one in self._sources.items()
        }
        first = next(iter(self._named(next(iter(self._loaders))).values())).first()
        self.batch_size, self.max_length = len(first), max(len(group[0].input_ids) for group in first)
        log.info(_GIVEN_UP)

    def teardown(self, stage: str) -> None:
        if self._module is not None:
            self._module.teardown(stage)

    def read(self, given: Any, stage: str) -> list[SequenceSet]:
        raise UsageError(f"{stage} is encoded as the training data is, which takes a FineTuneData.")

    def _named(self, stage: str) -> dict[str, "_Batches"]:
        assert self.trainer is not None
        given = self._loaders.get(stage, {})
        is_several = isinstance(given, list | tuple) and not any(isinstance(one, Mapping) for one in given[:1])
        named = {f"{stage}_{at}": one for at, one in enumerate(given)} if is_several else given
        named = named if isinstance(named, dict) else {stage: named}
        if stage == "train" and len(named) != 1:
            raise UsageError("Training takes one loader. To mix sets, give them to a FineTuneData.")
        config = self.loader_config(1, self.trainer.accumulate_grad_batches if stage == "train" else 1)
        kind, steps = (_Steps, self.trainer.max_steps) if stage == "train" else (_Batches, -1)
        return {name: kind(name, loader, config, self.seed, steps) for name, loader in named.items()}

    def train_dataloader(self) -> Any:
        return next(iter(self._named("train").values()))

    def val_dataloader(self) -> Any:
        return list(self._named("val").values())

    def test_dataloader(self) -> Any:
        return list(self._named("test").values())

    def identity(self) -> dict[str, Any]:
        return {"data.seed": self.seed, "the loader's batch size": self.batch_size}


class _Batches:
    """Every rank reads every batch, in an order that the seed decides, and computes its share of them."""

    def __init__(self, name: str, loader: Any, config: LoaderConfig, seed: int, max_steps: int) -> None:
        self.name, self._loader, self._config, self._seed, self._epoch = name, loader, config, seed, 0
        self._per_step = config.ranks * config.micro_batches
        if isinstance(getattr(loader, "sampler", None), DistributedSampler):
            raise UsageError(f"lit-ft deals the batches of {name} to the ranks. Remove its DistributedSampler.")
        self._is_sized = isinstance(getattr(loader, "dataset", loader), Sized)
        if not self._is_sized and max_steps < 1:
            raise UsageError(f"The loader {name} has no length. Give it one, or for training set trainer.max_steps.")
        self.steps = math.ceil(len(loader) / self._per_step) if self._is_sized else max_steps

    def __len__(self) -> int:
        return self.steps * self._config.micro_batches

    def first(self) -> list[Group]:
        if (batch := next(self._read(), None)) is None:
            raise UsageError(f"The loader {self.name} has no batches.")
        return batch

    def _read(self) -> Iterator[list[Group]]:
        batches = None
        for number in itertools.count():
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(hash((self._seed, self._epoch, number)) % 2**63)
                batches = iter(self._loader) if batches is None else batches
                if (batch := next(batches, None)) is None:
                    return
            try:
                yield [[sequence] for sequence in _sequences(batch)]
            except RowError as error:
                raise UsageError(f"Batch {number + 1} of the loader {self.name}: {error}.") from None

    def _shares(self, skipped: int = 0) -> Iterator[tuple[list[Batch], list[Group]]]:
        """For each step: this rank's micro-batches, and the sequences of all ranks."""
        config, batches = self._config, itertools.islice(self._read(), skipped * self._per_step, None)
        for _ in range(skipped, self.steps):
            if not (step := list(itertools.islice(batches, self._per_step))):
                raise UsageError(f"The loader {self.name} has run out. Repeat its data, or lower trainer.max_steps.")
            own = (step + [[]] * (self._per_step - len(step)))[config.rank :: config.ranks]
            collated = [config.collate(pad_right, groups, [MAIN] * len(groups), step[0][0][0]) for groups in own]
            yield collated, [group for groups in step for group in groups]

    def __iter__(self) -> Iterator[Any]:
        return (EvalBatch(self.name, scored=batch) for [batch], _ in self._shares())


class _Steps(_Batches):
    _first_step = 0

    @property
    def sampler(self) -> "_Steps":
        return self  # Lightning announces epochs through `sampler.set_epoch`

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def seek(self, epoch: int, step: int, *_: object) -> None:
        self._epoch, self._first_step = epoch, step

    def position(self, step: int) -> None:
        """A resume reads the epoch's earlier batches again."""

    def __iter__(self) -> Iterator[Batch]:
        first, self._first_step = self._first_step, 0
        for batches, groups in self._shares(first):
            trained = np.array([GroupInfo.of(group).trained[0] for group in groups])
            totals = {MAIN: totals_of(trained, np.full(len(groups), ""), len(groups))}
            yield from (replace(batch, step_totals=totals) for batch in batches)


def _sequences(batch: Any) -> Iterator[Encoded]:
    if not (isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys()):
        raise RowError("it must be a dict with input_ids and labels")
    if others := sorted(batch.keys() - _COLUMNS):
        raise RowError(f"{others[0]} would not reach the model. Give padded rows of {', '.join(_COLUMNS)} only")
    columns = {name: torch.as_tensor(batch[name]) for name in _COLUMNS if name in batch}
    if any(value.ndim != 2 for value in columns.values()):
        raise RowError("its values must have a row for each example")
    for row in zip(*(value.long().tolist() for value in columns.values()), strict=True):
        yield cast(Encoded, tokenized(Cells(dict(zip(columns, row, strict=True)), {})).tokens)
