"""Training on a user's own `DataLoader`s or data module, with batches of `input_ids` and `labels`.

The batches are unpadded and collated again as lit-ft's own. Each training batch then carries its step's *totals*: the
counts over all ranks and micro-batches, such as of trained tokens, that divide the loss.
"""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any, Self, cast

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DistributedSampler

from lit_ft._compat.lightning.trainer import data_sources
from lit_ft.common.batch import MAIN, Batch, Encoded, EvalBatch, Group
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.overrides import Override
from lit_ft.data.base import PlannedData
from lit_ft.data.encoding.example import RowError
from lit_ft.data.encoding.formats import tokenized
from lit_ft.data.encoding.values import Cells
from lit_ft.data.sampling.collate import pad_right
from lit_ft.data.sampling.loaders import LoaderConfig, StepShare, count_totals
from lit_ft.data.sets import GroupInfo, SequenceSet
from lit_ft.data.staged import HasInputSpec

UserBatch = list[Group]
"""One batch of the user's loader. A `Group` lists the sequences that a loss compares, and here each has only one."""

_COLUMNS = ("input_ids", "labels", "attention_mask")
_WHAT_IS_GIVEN_UP = (
    "Batches come from your own loader. The loss is still a mean over each step's tokens, and padding costs nothing. "
    "With a FineTuneData you would also get: the same steps for any batch size and device count, a resume that is "
    "checked against the data, checked rows, memory planned for the longest of them, answers and their scores, "
    "replay and EWC."
)


def for_own_loaders(trainer: Trainer) -> Iterator[Override]:
    """Yield the overrides that put `OwnLoaders` between a trainer and data that is not one of our data modules.

    Each is an (object, attribute, value) that is set for the length of a run.
    """
    datamodule = getattr(trainer, "datamodule", None)
    sources = data_sources(trainer)
    if isinstance(datamodule, PlannedData):
        return

    # Copies, because the originals are about to point at the new data module.
    user_sources = {stage: copy.copy(source) for stage, source in sources.items() if source.is_defined()}
    data = OwnLoaders(datamodule, user_sources)
    data.trainer = trainer
    yield trainer, "datamodule", data
    for stage, source in sources.items():
        yield source, "instance", data
        yield source, "name", f"{stage}_dataloader"


class OwnLoaders(PlannedData):
    """A data module that turns the batches of a user's loaders into ours.

    Args:
        datamodule: The user's data module, if the loaders come from one.
        sources: For each stage that has loaders, Lightning's record of where it takes them from.
    """

    def __init__(self, datamodule: LightningDataModule | None, sources: Mapping[str, Any]) -> None:
        super().__init__({"seed": None})
        self._datamodule = datamodule
        self._loader_sources = sources
        self.sets = {"train": [], "val": [], "replay": []}

    def prepare_data(self) -> None:
        """Pass Lightning's call on to the user's data module."""
        if self._datamodule is not None:
            self._datamodule.prepare_data()

    def setup(self, stage: str) -> None:
        """Get the user's loaders for a run, and take the batch size and the length from the first batch."""
        if stage == "predict":
            raise UsageError("Prompts must come from a FineTuneData. In a notebook, there is also model.generate.")
        needed = {"fit": "train", "validate": "val"}.get(stage, stage)
        if needed not in self._loader_sources:
            raise UsageError(f"There is nothing to {stage} on. Pass a FineTuneData.")

        assert self.trainer is not None
        model = cast(HasInputSpec, self.trainer.lightning_module)
        if model.input_spec().rows != "examples":
            model.drop_restored_objective()
        self.connect(model)
        if self.spec.rows != "examples" or self.spec.sequence_parallel > 1:
            raise UsageError("Preferences and model.sequence_parallel need planned steps. Pass a FineTuneData.")

        if self._datamodule is not None:
            self._datamodule.setup(stage)
        self._user_loaders = {
            name: getattr(source.instance, source.name)() if source.is_module() else source.instance
            for name, source in self._loader_sources.items()
        }

        first_loader = self.train_dataloader() if needed == "train" else self._eval_loaders(needed)[0]
        first_batch = first_loader.first_batch()
        self.batch_size = len(first_batch)
        self.max_length = max(len(sequence.input_ids) for [sequence] in first_batch)
        log.info(_WHAT_IS_GIVEN_UP)

    def teardown(self, stage: str) -> None:
        """Pass Lightning's call on to the user's data module."""
        if self._datamodule is not None:
            self._datamodule.teardown(stage)

    def read(self, sources: object, stage: str) -> list[SequenceSet]:
        """Refuse to read further data, such as a callback's, since how the user's own was encoded is not known."""
        raise UsageError(f"{stage} is encoded as the training data is, which takes a FineTuneData.")

    def _named_loaders(self, stage: str) -> dict[str, Iterable[object]]:
        """Return the user's loaders of a stage by name, whether they came as one loader, a list or a dict."""
        loaders = self._user_loaders.get(stage, {})
        if isinstance(loaders, dict):
            return loaders
        if isinstance(loaders, list | tuple):
            is_list_of_batches = bool(loaders) and isinstance(loaders[0], Mapping)
            if not is_list_of_batches:
                return {f"{stage}_{index}": loader for index, loader in enumerate(loaders)}
        return {stage: loaders}

    def train_dataloader(self) -> Any:
        """Return the loader of this rank's micro-batches."""
        assert self.trainer is not None
        loaders = self._named_loaders("train")
        if len(loaders) != 1:
            raise UsageError("Training takes one loader. To mix sets, give them to a FineTuneData.")

        [(name, loader)] = loaders.items()
        config = self.with_objective_hooks(self.loader_config(1, self.trainer.accumulate_grad_batches))
        return _TrainBatches(name, loader, config, self.seed, self.trainer.max_steps)

    def val_dataloader(self) -> Any:
        """Return a loader of this rank's batches for each of the user's validation loaders."""
        return self._eval_loaders("val")

    def test_dataloader(self) -> Any:
        """Return a loader of this rank's batches for each of the user's test loaders."""
        return self._eval_loaders("test")

    def _eval_loaders(self, stage: str) -> list["_EvalBatches"]:
        """Return a loader of this rank's batches for each of the user's loaders of a stage."""
        config = self.with_objective_hooks(self.loader_config(1))
        return [_EvalBatches(name, loader, config, self.seed) for name, loader in self._named_loaders(stage).items()]

    def identity(self) -> dict[str, object]:
        """Return what must stay the same for a run to be resumed. The batches themselves can't be checked."""
        return {"data.seed": self.seed, "the loader's batch size": self.batch_size}


class _SharedLoader:
    """A wrapper with which every rank reads all of a user's loader, in a seeded order, and keeps its own batches.

    A step takes one of the user's batches for each rank and micro-batch. If the loader has no length, an epoch has
    `max_steps` steps.
    """

    def __init__(
        self, name: str, loader: Iterable[object], config: LoaderConfig, seed: int, max_steps: int = -1
    ) -> None:
        self.name = name
        self._loader = loader
        self._config = config
        self._seed = seed
        self._epoch = 0
        self._batches_per_step = config.ranks * config.micro_batches

        if isinstance(getattr(loader, "sampler", None), DistributedSampler):
            raise UsageError(f"lit-ft deals the batches of {name} to the ranks. Remove its DistributedSampler.")
        has_length = isinstance(getattr(loader, "dataset", loader), Sized)
        if not has_length and max_steps < 1:
            raise UsageError(f"The loader {name} has no length. Give it one, or for training set trainer.max_steps.")
        self.steps = math.ceil(len(cast(Sized, loader)) / self._batches_per_step) if has_length else max_steps

    def __len__(self) -> int:
        """Return the number of batches that this rank gets in an epoch."""
        return self.steps * self._config.micro_batches

    def first_batch(self) -> UserBatch:
        """Return the loader's first batch, and refuse a loader that has none."""
        batch = next(self._read_batches(), None)
        if batch is None:
            raise UsageError(f"The loader {self.name} has no batches.")
        return batch

    def _read_batches(self) -> Iterator[UserBatch]:
        """Yield the epoch's batches, each made under a seed of its own, so that all ranks and a resume get the same."""
        batches = None
        for number in itertools.count():
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(hash((self._seed, self._epoch, number)) % 2**63)
                if batches is None:  # under the seed too, because a shuffling loader draws its order here
                    batches = iter(self._loader)
                batch = next(batches, None)
            if batch is None:
                return

            try:
                groups = [[sequence] for sequence in _unpad_sequences(batch)]
            except RowError as error:
                raise UsageError(f"Batch {number + 1} of the loader {self.name}: {error}.") from None
            yield groups

    def _read_steps(self, first_step: int = 0) -> Iterator[list[UserBatch]]:
        """Yield the user's batches of each step, for all ranks. The last step may have fewer."""
        batches = itertools.islice(self._read_batches(), first_step * self._batches_per_step, None)
        for _ in range(first_step, self.steps):
            step_batches = list(itertools.islice(batches, self._batches_per_step))
            if not step_batches:
                raise UsageError(f"The loader {self.name} has run out. Repeat its data, or lower trainer.max_steps.")
            yield step_batches

    def _collate_share(self, step_batches: list[UserBatch]) -> list[Batch]:
        """Return this rank's micro-batches of a step as `Batch`es, given the user's batches for all ranks.

        Where the last step has too few, a rank gets a filler: one untrained token that keeps it in step with the rest.
        """
        config = self._config
        any_sequence = step_batches[0][0][0]
        collated = []
        for index in range(config.rank, self._batches_per_step, config.ranks):
            groups = step_batches[index] if index < len(step_batches) else []
            collated.append(config.collate(pad_right, groups, [MAIN] * len(groups), any_sequence))
        return collated


class _EvalBatches(_SharedLoader):
    """This rank's share of a user's validation or test loader."""

    def __iter__(self) -> Iterator[EvalBatch]:
        """Yield this rank's batches to score."""
        for step_batches in self._read_steps():
            [batch] = self._collate_share(step_batches)
            yield EvalBatch(self.name, scored=batch)


class _TrainBatches(_SharedLoader):
    """This rank's share of a user's training loader, with each step's totals."""

    _first_step = 0

    @property
    def sampler(self) -> Self:
        """The loader itself, because Lightning announces epochs through `sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch whose order the next iteration takes."""
        self._epoch = epoch

    def seek(self, epoch: int, step: int, *_: object) -> None:
        """Make the next iteration start at this step of this epoch. `TrainLoader.seek`'s other arguments are unused."""
        self._epoch = epoch
        self._first_step = step

    def position(self, step: int) -> None:
        """Return nothing for a checkpoint to store, because a resume reads the epoch's earlier batches again."""

    def can_read(self, step: int) -> bool:
        """Return True, since a user's loader is never read ahead."""
        return True

    def __iter__(self) -> Iterator[Batch]:
        """Yield the micro-batches of the rest of the epoch."""
        first_step = self._first_step
        self._first_step = 0
        for step_batches in self._read_steps(first_step):
            yield from self._micro_batches(step_batches)

    def _micro_batches(self, step_batches: list[UserBatch]) -> list[Batch]:
        """Return this rank's micro-batches of one step, each with the step's totals."""
        config = self._config
        step_groups = [GroupInfo.from_group(group) for batch in step_batches for group in batch]
        if config.prepare_step is None:
            totals = {MAIN: count_totals(step_groups)}
            return [replace(batch, step_totals=totals) for batch in self._collate_share(step_batches)]

        owners = [index % config.ranks for index, batch in enumerate(step_batches) for _ in batch]
        positions = [position for position, owner in enumerate(owners) if owner == config.rank]
        return config.prepare_step(StepShare(step_groups, positions, config, pad_right, like=step_batches[0][0][0]))


def _unpad_sequences(batch: object) -> Iterator[Encoded]:
    """Check one of the user's batches, and yield its sequences without their padding."""
    if not (isinstance(batch, Mapping) and {"input_ids", "labels"} <= batch.keys()):
        raise RowError("it must be a dict with input_ids and labels")
    if unknown := sorted(batch.keys() - _COLUMNS):
        raise RowError(f"{unknown[0]} would not reach the model. Give padded rows of {', '.join(_COLUMNS)} only")

    matrices = {name: torch.as_tensor(batch[name]) for name in _COLUMNS if name in batch}
    if any(matrix.ndim != 2 for matrix in matrices.values()):
        raise RowError("its values must have a row for each example")

    for values in zip(*(matrix.long().tolist() for matrix in matrices.values()), strict=True):
        cells = Cells(dict(zip(matrices, values, strict=True)), {})
        yield cast(Encoded, tokenized(cells).tokens)
