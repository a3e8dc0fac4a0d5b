"""The data module."""

import hashlib
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import LightningDataModule

from lit_ft.batch import run_seed
from lit_ft.chat import Chat
from lit_ft.console import count, log
from lit_ft.data.collate import Collator, pad_left, pad_right
from lit_ft.data.encode import Encoder
from lit_ft.data.formats import COLUMNS
from lit_ft.data.loaders import EvalLoader, Seat, TrainLoader
from lit_ft.data.plan import Plan
from lit_ft.data.prepare import Preparation, default_cache
from lit_ft.data.preview import Preview
from lit_ft.data.sources import find_sources
from lit_ft.data.store import EncodedSet
from lit_ft.errors import UsageError, check_choice
from lit_ft.options import plain

_TEXT_WINDOW = 1024
_STAGES = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}


class FineTuneData(LightningDataModule):
    """Dialogues, prompts with completions, or plain text.

    Args:
        train: A file, folder, glob or Hub data set; a list of them; or a map from name to one. From Python, also a
            list of rows or a `datasets.Dataset`.
        val: Validation sets, given like `train`. Each is scored apart.
        test: Test sets, given like `train`.
        predict: Sets to generate answers for, given like `train`. Their rows need no targets.
        columns: Your names for our columns, such as `{prompt: mr, completion: ref}`.
        batch_size: Examples per device and micro-batch.
        max_length: The most tokens in a sequence. The default is the model's context length, and 1,024 for the
            windows into which plain text is split.
        shuffle: Whether each epoch has an order of its own.
        weights: Each training set's share of an epoch, by name. By default every example comes once.
        val_split: A share (below 1) or a number of rows to hold out of each training set for validation.
        eval_size: The most rows of each validation set that are scored: a seeded sample.
        long_rows: What to do with a row that is longer than `max_length`. Cut and skipped rows are listed.
        bad_rows: What to do with a row that is broken or has nothing to train.
        raw_prompts: Join prompts and completions as they are, even if the model has a chat template.
        seed: Decides the order, the split and the sample. The default is the run's seed.
        num_workers: Processes that collate batches ahead of the model.
        cache_dir: Where encoded data is kept. The default is `$LIT_FT_CACHE`, or else `~/.cache/lit_ft`.
        train_collator: A function from sequences and the pad token's id to a right-padded batch with labels.
        eval_collator: The same, for the loss of validation and test sets.
        test_collator: The same, for the left-padded prompts that generation is given.
    """

    def __init__(
        self,
        train: Any = None,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        columns: dict[str, str] | None = None,
        batch_size: int = 8,
        max_length: int | None = None,
        shuffle: bool = True,
        weights: dict[str, float] | None = None,
        val_split: int | float | None = None,
        eval_size: int | None = None,
        long_rows: Literal["cut", "skip", "error"] = "cut",
        bad_rows: Literal["error", "skip"] = "error",
        raw_prompts: bool = False,
        seed: int | None = None,
        num_workers: int = 0,
        cache_dir: str | Path | None = None,
        train_collator: Collator | None = None,
        eval_collator: Collator | None = None,
        test_collator: Collator | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        super().__init__()
        self.options = plain(options)
        check_choice("data.long_rows", long_rows, ("cut", "skip", "error"))
        check_choice("data.bad_rows", bad_rows, ("error", "skip"))
        for ours in columns or {}:
            check_choice("data.columns maps our names to yours", ours, COLUMNS)
        least = {"batch_size": 1, "max_length": 2, "eval_size": 1, "num_workers": 0, "seed": 0}
        for (name, minimum), value in zip(
            least.items(), (batch_size, max_length, eval_size, num_workers, seed), strict=True
        ):
            if value is not None and value < minimum:
                raise UsageError(f"data.{name} must be at least {minimum}, not {value}.")
        if val_split is not None and (val_split < 0 or (val_split >= 1 and val_split != int(val_split))):
            raise UsageError(f"data.val_split must be a share below 1 or a number of rows, not {val_split}.")
        self.sources = {"train": train, "val": val, "test": test, "predict": predict}
        self.columns = dict(columns or {})
        self.batch_size, self.max_length, self.shuffle, self.weights = batch_size, max_length, shuffle, weights
        self.val_split, self.eval_size = val_split, eval_size
        self.long_rows, self.bad_rows, self.raw_prompts = long_rows, bad_rows, raw_prompts
        self._seed, self.num_workers = seed, num_workers
        self.cache_dir = Path(cache_dir).expanduser() if cache_dir else default_cache()
        self.train_collator = train_collator or pad_right
        self.eval_collator = eval_collator or pad_right
        self.test_collator = test_collator or pad_left
        self.sets: dict[str, list[EncodedSet]] = {}
        self._said: set[str] = set()

    @property
    def seed(self) -> int:
        return run_seed() if self._seed is None else self._seed

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self.load(self.trainer.lightning_module, _STAGES[stage])
        needed = _STAGES[stage][0]
        if not self.sets[needed]:
            raise UsageError(f"There is nothing to {stage} on: set data.{needed}.")

    def load(self, model: Any, stages: tuple[str, ...]) -> None:
        """Read, check and encode the sets of these stages. Of the model it needs the tokenizer, not the weights."""
        self.tokenizer = model.tokenizer
        if self.val_split and stages == ("val",):
            stages = ("train", "val")
        loaded = {stage: self._read(model, stage) for stage in stages}
        if loaded.get("train"):
            self._check_columns([data for sets in loaded.values() for data in sets])
            self._check_weights(loaded["train"])
            if self.val_split:
                self._hold_out(loaded["train"], loaded.setdefault("val", []))
        if self.eval_size and "val" in loaded:
            loaded["val"] = [data.split(self.eval_size, self.seed)[0] for data in loaded["val"]]
        self.sets.update(loaded)
        for stage, sets in loaded.items():
            for data in sets:
                self._describe(stage, data)

    def preview(self, model: Any, examples: int = 3) -> Preview:
        """Sequences with their trained tokens marked, lengths, and every row that is cut or skipped."""
        stages = tuple(stage for stage, given in self.sources.items() if given is not None)
        if not stages:
            raise UsageError("There is nothing to preview: set data.train.")
        self.load(model, ("train", *(stage for stage in stages if stage != "train")))
        return Preview(self.sets, self.tokenizer, examples)

    def _read(self, model: Any, stage: str) -> list[EncodedSet]:
        context = model.context_length
        if self.max_length and context and self.max_length > context:
            raise UsageError(f"data.max_length is {self.max_length:,}, but the model takes {context:,} tokens at most.")
        max_length = self.max_length or context or 2**31 - 1
        window = self.max_length or min(max_length, _TEXT_WINDOW)
        encoder = Encoder(self.tokenizer, max_length, window, self.long_rows, self.raw_prompts)
        preparation = Preparation(encoder, self.columns, self.bad_rows == "skip", prompts_only=stage == "predict")
        return [preparation.load(source, self.cache_dir) for source in find_sources(self.sources[stage], stage)]

    def _check_columns(self, sets: list[EncodedSet]) -> None:
        mapped = {ours for data in sets for ours in data.summary.mapped_columns}
        if missing := [repr(theirs) for ours, theirs in self.columns.items() if ours not in mapped]:
            found = dict.fromkeys(name for data in sets for name in data.summary.columns)
            raise UsageError(f"data.columns names {', '.join(missing)}, but the columns are {', '.join(found)}.")

    def _check_weights(self, sets: list[EncodedSet]) -> None:
        names = [data.name for data in sets]
        if self.weights is not None and sorted(self.weights) != sorted(names):
            raise UsageError(f"data.weights must name each training set and no other. The sets are {', '.join(names)}.")
        if self.weights is not None and (min(self.weights.values()) < 0 or not sum(self.weights.values()) > 0):
            raise UsageError("data.weights can't be negative, and one must be above 0.")

    def _hold_out(self, train: list[EncodedSet], val: list[EncodedSet]) -> None:
        assert self.val_split
        for index, data in enumerate(train):
            rows = int(self.val_split) if self.val_split >= 1 else max(1, round(self.val_split * data.row_count))
            if rows >= data.row_count:
                raise UsageError(f"data.val_split would take all {count(data.row_count, 'row')} of {data.name}.")
            if any(other.name == data.name for other in val):
                raise UsageError(f"data.val_split makes a set called {data.name!r}, and data.val has one. Rename it.")
            held_out, train[index] = data.split(rows, self.seed)
            held_out.summary = type(data.summary)(rows=rows)  # cuts are reported once, with the training set
            val.append(held_out)

    def _describe(self, stage: str, data: EncodedSet) -> None:
        line = f"{stage} set {data.name}: {count(data.row_count, 'row')}"
        if len(data) != data.row_count:
            line += f" in {count(len(data), 'sequence')}"
        if stage != "predict":
            line += f", {count(int(data.lengths.sum()), 'token')}, {data.trained.sum():,} trained"
        if unused := [name for name in data.summary.columns if name not in data.summary.used_columns]:
            line += f" (columns not used: {', '.join(unused)})"
        for action in ("cut", "skipped"):
            if notes := [f"{place}: {cause}" for kind, place, cause in data.summary.notes if kind == action]:
                more = [f"and {len(notes) - 5:,} more, which `lit-ft preview` lists"] if len(notes) > 5 else []
                line += "\n    ".join([f"\n  {count(len(notes), 'row')} {action}:", *notes[:5], *more])
        if line not in self._said:
            self._said.add(line)
            log.info(line)

    def train_dataloader(self) -> TrainLoader:
        assert self.trainer is not None
        sets, seat = self.sets["train"], self.seat(self.trainer.accumulate_grad_batches)
        weights = self.weights and [self.weights[data.name] for data in sets]
        step_size = seat.batch_size * seat.micro_batches * seat.ranks
        plan = Plan([len(data) for data in sets], step_size, self.seed, self.shuffle, weights or None)
        return TrainLoader(sets, plan, seat, self.train_collator)

    def val_dataloader(self) -> list[EvalLoader]:
        return [self.eval_loader(data) for data in self.sets["val"]]

    def test_dataloader(self) -> list[EvalLoader]:
        return [self.eval_loader(data) for data in self.sets["test"]]

    def predict_dataloader(self) -> list[EvalLoader]:
        return [EvalLoader(data, self.seat(), None, self.test_collator) for data in self.sets["predict"]]

    def eval_loader(self, data: EncodedSet) -> EvalLoader:
        return EvalLoader(data, self.seat(), self.eval_collator, self.test_collator)

    def seat(self, micro_batches: int = 1) -> Seat:
        assert self.trainer is not None
        pad_id = self.tokenizer.eos_token_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        return Seat(self.batch_size, pad_id, rank, ranks, micro_batches, self.num_workers)

    @property
    def chat_template(self) -> str | None:
        """The template that training rows were rendered with, which the export must carry."""
        used = any(data.summary.used_template for data in self.sets.get("train", []))
        return Chat(self.tokenizer).template if used else None

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to be resumed, under the names that a user knows."""
        sets = self.sets["train"]
        hashes = {
            f"the hash of the {kind} data's tokens": hashlib.sha256(
                " ".join(d.fingerprint for d in own).encode()
            ).hexdigest()[:16]
            for kind, own in (("training", sets), ("validation", self.sets["val"]))
            if own
        }
        return {
            **hashes,
            "data.seed": self.seed,
            "data.shuffle": self.shuffle,
            "data.weights": self.weights and [self.weights[data.name] for data in sets],
        }
