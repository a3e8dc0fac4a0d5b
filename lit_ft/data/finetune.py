"""The data module for dialogues, pairs and text."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.data.base import PlannedData
from lit_ft.data.encoding.encode import Encoder
from lit_ft.data.encoding.formats import COLUMNS
from lit_ft.data.encoding.prepare import Preparation, default_cache
from lit_ft.data.io.readers import Row
from lit_ft.data.io.sources import Source, find_sources
from lit_ft.data.sampling.collate import Collator
from lit_ft.data.sampling.loaders import TrainLoader
from lit_ft.data.sampling.streaming import RowStream, StreamLoader
from lit_ft.data.sets import SequenceSet

_TEXT_WINDOW, _SAMPLED_ROWS = 1024, 500


class FineTuneData(PlannedData):
    """Dialogues, prompts with completions, or plain text.

    Args:
        train: A file, folder, glob or Hub data set; a list of them; or a map from name to one. From Python, also a
            list of rows or a `datasets.Dataset`. `self` is text that the starting model writes.
        val: Validation sets, given like `train`. Each is scored apart.
        test: Test sets, given like `train`.
        predict: Sets to generate answers for, given like `train`. Their rows need no targets.
        columns: Your names for our columns, such as `{prompt: mr, completion: ref}`.
        batch_size: Examples per device and micro-batch.
        eval_batch_size: The same for validation, testing and generation. If set, no more rows are answered at once.
        max_length: The most tokens in a sequence. The default is the model's context length, and 1,024 for the
            windows into which plain text is split.
        shuffle: Whether each epoch has an order of its own.
        weights: Each training set's share of an epoch, by name. By default every example comes once.
        val_split: A share (below 1) or a number of rows to hold out of each training set for validation.
        eval_size: The most rows of each validation set that are scored: a seeded sample.
        replay: Earlier or general data, given like `train`, that is mixed into every step.
        replay_share: The share of each step's examples that is replayed. The default is a quarter. In a sequence,
            setting it turns on the replay of earlier tasks.
        replay_memory: The most examples that are kept of each replay set, or a share of it if below 1.
        replay_source: In a sequence, whether an earlier task's own `examples` are replayed, or rows that the model
            has `generated` in their likeness.
        long_rows: What to do with a row that is longer than `max_length`. Cut and skipped rows are listed.
        bad_rows: What to do with a row that is broken or has nothing to train.
        raw_prompts: Join prompts and completions as they are, even if the model has a chat template.
        documents: Whether each line of a `.txt` file is a document, or the whole file is. A `.md` file always is.
        streaming: Read and encode the training sets as the run goes, for corpora that are too large to encode first.
            It needs `trainer.max_steps`.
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
        eval_batch_size: int | None = None,
        max_length: int | None = None,
        shuffle: bool = True,
        weights: dict[str, float] | None = None,
        val_split: int | float | None = None,
        eval_size: int | None = None,
        replay: Any = None,
        replay_share: float | None = None,
        replay_memory: int | float = 1000,
        replay_source: Literal["examples", "generated"] = "examples",
        long_rows: Literal["cut", "skip", "error"] = "cut",
        bad_rows: Literal["error", "skip"] = "error",
        raw_prompts: bool = False,
        documents: Literal["lines", "files"] = "lines",
        streaming: bool = False,
        seed: int | None = None,
        num_workers: int = 0,
        cache_dir: str | Path | None = None,
        train_collator: Collator | None = None,
        eval_collator: Collator | None = None,
        test_collator: Collator | None = None,
    ) -> None:
        super().__init__(locals())
        for ours in columns or {}:
            check_choice("data.columns maps our names to yours", ours, COLUMNS)
        check_choice("data.documents", documents, ("lines", "files"))
        ways = {"val_split": "name data.val", "replay": "mix by data.weights", "num_workers": "remove it"}
        if streaming and (name := next((name for name in ways if getattr(self, name, replay)), None)):
            raise UsageError(f"data.streaming takes no data.{name}: {ways[name]}.")
        self.columns, self.raw_prompts, self.documents = dict(columns or {}), raw_prompts, documents
        self.cache_dir = Path(cache_dir).expanduser() if cache_dir else default_cache()

    def read(self, given: Any, stage: str) -> list[SequenceSet]:
        spec, given = self.spec, self._with_own_rows(given, stage)
        max_length = self.max_length or spec.context_length or 2**31 - 1
        window = self.max_length or min(max_length, _TEXT_WINDOW)
        encoder = Encoder(spec, max_length, window, self.long_rows, self.raw_prompts)
        preparation = Preparation(
            encoder,
            self.columns,
            self.bad_rows == "skip",
            stage == "predict",
            spec.rows,
            stage in ("val", "test"),
            spec.kept_columns,
        )
        streams = self.streaming and stage == "train"
        sources = [replace(one, whole_files=self.documents == "files") for one in find_sources(given, stage, streams)]
        if streams and sources:
            self._stream = self._stream_of(sources, preparation)
            sources = [source.sample(self.columns, _SAMPLED_ROWS) for source in sources]
        return [preparation.load(source, self.cache_dir) for source in sources]

    def read_reference(self, given: Any, option: str) -> list[SequenceSet]:
        """The starting model answers any prompts that have no answers."""
        sets = []
        for source in find_sources(self._with_own_rows(given, option), option):
            given = {source.name: source.files or source.objects}
            if source.has_only_prompts(self.columns):
                [prompts] = self.read(given, "predict")
                given = {source.name: self._kept(self.model.author.answers(prompts, self))}
            sets += super().read_reference(given, option)
        return sets

    def _with_own_rows(self, given: Any, stage: str) -> Any:
        """With a file of the starting model's own text wherever `self` is named."""
        if isinstance(given, str) and given == "self":
            return self._kept(self.model.author.own_text(self, held_out=stage in ("val", "test", "predict")))
        if type(given) is dict:
            return {name: self._with_own_rows(one, stage) for name, one in given.items()}
        is_several = isinstance(given, list | tuple) and any(isinstance(one, str) for one in given[:100])
        return [self._with_own_rows(one, stage) for one in given] if is_several else given

    def _kept(self, path: Path) -> Path:
        self.written += [] if path in self.written else [path]
        return path

    def _stream_of(self, sources: list[Source], preparation: Preparation) -> RowStream:
        if self.spec.vision is not None:
            raise UsageError("data.streaming takes no images. Without it, only their paths are kept anyway.")
        if len(sources) > 1 and self.weights is None:
            raise UsageError("The sizes of streamed sets are not known. Give their shares in data.weights.")

        def rows(source: Source, epoch: int) -> Iterator[Row]:
            return (source.reordered([self.seed, epoch]) if self.shuffle else source).rows(self.columns)

        weights = [(self.weights or {}).get(source.name, 1) for source in sources]
        self._sizes = [[path.stat().st_size for path in source.files] for source in sources]
        return RowStream([partial(rows, one) for one in sources], weights, self.seed, self.shuffle, preparation.groups)

    def setup(self, stage: str) -> None:
        if self.streaming and stage == "fit" and self.trainer is not None and self.trainer.max_steps < 1:
            raise UsageError("A stream has no epochs, so data.streaming needs trainer.max_steps.")
        super().setup(stage)

    def train_loader(self, *arguments: Any) -> TrainLoader:
        assert self.trainer is not None
        return (
            StreamLoader(self._stream, self.trainer.max_steps, *arguments)
            if self.streaming
            else TrainLoader(*arguments)
        )

    def identity(self) -> dict[str, Any]:
        """A stream is known by the tokens of its first rows, and by the sizes of its files."""
        return (
            super().identity()
            | ({"the size of the streamed files": self._sizes} if self.streaming else {})
            | {"data.streaming": self.streaming}
        )

    def check(self, loaded: dict[str, list[SequenceSet]]) -> None:
        super().check(loaded)
        sets = [data for own in loaded.values() for data in own]
        mapped = {ours for data in sets for ours in data.summary.mapped_columns}
        if missing := [repr(theirs) for ours, theirs in self.columns.items() if ours not in mapped]:
            found = dict.fromkeys(name for data in sets for name in data.summary.columns)
            raise UsageError(f"data.columns names {', '.join(missing)}, but the columns are {', '.join(found)}.")
