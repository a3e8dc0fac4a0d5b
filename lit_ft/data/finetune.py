"""The data module for dialogues, pairs and text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.remote import default_cache
from lit_ft.data.base import PlannedData
from lit_ft.data.encoding.encode import Encoder
from lit_ft.data.encoding.formats import COLUMNS
from lit_ft.data.encoding.prepare import DatasetEncoder
from lit_ft.data.encoding.scored import ScoredEncoder
from lit_ft.data.encoding.scored_rows import ScoredRowsEncoder
from lit_ft.data.encoding.values import normalize_name
from lit_ft.data.io.readers import Row
from lit_ft.data.io.sources import Source, find_sources
from lit_ft.data.openings import Openings
from lit_ft.data.sampling.collate import Collator
from lit_ft.data.sampling.loaders import LoaderConfig, TrainLoader
from lit_ft.data.sampling.plan import Plan
from lit_ft.data.sampling.stream_record import StreamRecord
from lit_ft.data.sampling.streaming import StreamingLoader, StreamingRows
from lit_ft.data.self_questions import SELF_QUESTIONS, TURNS, beginning_prompts, question_prompts, read_rows
from lit_ft.data.sets import SequenceSet
from lit_ft.data.staged import SetsByStage
from lit_ft.data.task_turns import sample_turns
from lit_ft.generation.self_generated import QUESTIONS
from lit_ft.processing.chat import Chat

_DEFAULT_TEXT_WINDOW = 1024
_NO_LENGTH_LIMIT = 2**31 - 1
_STREAMING_SAMPLE_ROWS = 500
_ENTRIES_CHECKED_FOR_NAMES = 100
_CLASS_NAMES_LOGGED = 20


class FineTuneData(PlannedData):
    """Dialogues, prompts with completions, plain text, preferences, or rows with a label.

    Args:
        train: A file, folder, glob or Hub data set; a list of them; or a map from name to one. From Python, also a
            list of rows or a `datasets.Dataset`. `self` is text that the starting model writes.
        val: Validation sets, given like `train`. Each is scored apart.
        test: Test sets, given like `train`. A fit scores them with the starting model, and with its result.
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
        replay_source: In a sequence, whether an earlier task's own `examples` are replayed, or it distils on rows
            that the model has `generated` in their likeness.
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
        for our_name in columns or {}:
            check_choice("data.columns maps our names to yours", our_name, COLUMNS)
        check_choice("data.documents", documents, ("lines", "files"))
        if streaming:
            self._check_streaming_options()

        self.columns = dict(columns or {})
        self.raw_prompts = raw_prompts
        self.documents = documents
        self.cache_dir = Path(cache_dir).expanduser() if cache_dir else default_cache()

    def _check_streaming_options(self) -> None:
        """Refuse the options that streaming data can't have, and say what to do instead."""
        advice_by_option = {"val_split": "name data.val", "replay": "mix by data.weights", "num_workers": "remove it"}
        for name, advice in advice_by_option.items():
            if self._arguments[name]:
                raise UsageError(f"data.streaming takes no data.{name}: {advice}.")

    @property
    def takes_scored_rows(self) -> bool:
        """Whether the data module can read rows for a classifier or a reward model, which this one can."""
        return True

    def read(self, sources: object, stage: str) -> list[SequenceSet]:
        """Check and encode the sets that the value of an option such as `train` names.

        Of streaming data, only the first rows are encoded here. They stand for it in checks, messages and hashes.
        """
        if _is_named(sources, SELF_QUESTIONS) and stage == "replay" and self._distils_on_prompts:
            sources = self._general_prompts()
        sources = self._with_self_generated_data(sources, stage)
        dataset_encoder = self._dataset_encoder(stage)
        is_streaming = self.streaming and stage == "train"
        set_sources = [
            replace(source, whole_files=self.documents == "files")
            for source in find_sources(sources, stage, is_streaming, self.cache_dir)
        ]

        if is_streaming and set_sources:
            sets = self._start_streaming(set_sources, dataset_encoder)
        else:
            sets = [dataset_encoder.load(source, self.cache_dir) for source in set_sources]
        for source, data in zip(set_sources, sets, strict=True):
            self._explain_class_labels(source, data)
        return sets

    def _explain_class_labels(self, source: Source, data: SequenceSet) -> None:
        """Log what the numbers stand for in each column of class labels that a set has used."""
        for column, names in source.class_names().items():
            if normalize_name(column) in data.summary.used_columns and self.spec.scored is None:
                meanings = [f"{number} = {name}" for number, name in enumerate(names[:_CLASS_NAMES_LOGGED])]
                if len(names) > _CLASS_NAMES_LOGGED:
                    meanings.append(f"and {len(names) - _CLASS_NAMES_LOGGED:,} more")
                self._log_once(f"In {data.name}, {column} is read as a number: {', '.join(meanings)}.")

    @property
    def _length_limit(self) -> int:
        """The most tokens of a sequence."""
        return self.max_length or self.spec.context_length or _NO_LENGTH_LIMIT

    def _dataset_encoder(self, stage: str) -> DatasetEncoder:
        """Return the encoder for the sets of a stage, such as `train` or `predict`."""
        max_length = self._length_limit
        if (scored := self.spec.scored) is not None:
            return ScoredRowsEncoder(
                ScoredEncoder(self.spec, max_length, self.long_rows, self.raw_prompts),
                self.columns,
                skip_bad_rows=self.bad_rows == "skip",
                prompts_only=stage == "predict",
                is_scored=stage in ("val", "test"),
                listed_labels=scored.labels,
                scores_answers=scored.is_reward_model and stage == "predict",
                keeps_other_cells=stage in ("test", "predict"),
            )

        text_window = self.max_length or min(max_length, _DEFAULT_TEXT_WINDOW)
        # A callback's data is for that callback's own loss, and is not sampled from.
        row_kind = "examples" if self.spec.rows == "prompts" and stage not in self.sources else self.spec.rows
        return DatasetEncoder(
            Encoder(self.spec, max_length, text_window, self.long_rows, self.raw_prompts),
            self.columns,
            skip_bad_rows=self.bad_rows == "skip",
            prompts_only=stage == "predict",
            row_kind=row_kind,
            is_scored=stage in ("val", "test"),
            kept_columns=self.spec.kept_columns,
        )

    def read_reference(self, sources: object, option: str) -> list[SequenceSet]:
        """Check, encode and log the sets that a callback's option, such as `LwF.reference`, names.

        A set that has only prompts is completed with the starting model's answers to them.
        """
        sets = []
        for source in find_sources(self._with_self_generated_data(sources, option), option, cache=self.cache_dir):
            if self.spec.scored is None and source.has_only_prompts(self.columns):
                [prompts] = self.read({source.name: source}, "predict")
                sets += self.with_answers(prompts, option)
            else:
                sets += super().read_reference({source.name: source}, option)
        return sets

    def read_openings(self, option: str) -> list[SequenceSet]:
        """Return `self:questions` as the reference data of a callback's `option`."""
        generator = self.model.self_generator
        if not generator.is_chat_model:
            return self.read_reference("self", option)

        questions = read_rows(self._note_generated(generator.questions_file(self)))
        turns = sample_turns(self.sets["train"], self.spec.tokenizer, TURNS, self.seed)
        return [Openings.compose(questions, turns, Chat(self.spec.tokenizer), self._length_limit, self.seed)]

    def _general_prompts(self) -> dict[str, object]:
        """Return `self:questions` as a named source of tokenized prompts."""
        generator, tokenizer = self.model.self_generator, self.spec.tokenizer
        if generator.is_chat_model:
            questions = read_rows(self._note_generated(generator.questions_file(self)))
            turns = sample_turns(self.read(self.sources["train"], "train"), tokenizer, TURNS, self.seed)
            prompts = question_prompts(questions, turns, Chat(tokenizer), self._length_limit)
        else:
            documents = read_rows(self._note_generated(generator.general_text_file(self, held_out=False)))
            prompts = beginning_prompts([row["text"] for row in documents], tokenizer)
        return {QUESTIONS: [{"input_ids": prompt} for prompt in prompts]}

    def with_answers(self, prompts: SequenceSet, option: str) -> list[SequenceSet]:
        """Return a set of prompts as reference data for a callback's `option`, with the starting model's answers."""
        rows = self._note_generated(self.model.self_generator.answers_file(prompts, self))
        return super().read_reference({prompts.name: rows}, option)

    def _with_self_generated_data(self, sources: object, stage: str) -> object:
        """Return an option's value with each `self` in it replaced by a file of text that the starting model writes."""
        if _is_named(sources, SELF_QUESTIONS):
            raise UsageError(
                f"{SELF_QUESTIONS} has no answers to train on or score. It can only be the whole of LwF.reference, or "
                "of data.replay under an objective that distils on prompts alone. Use `self` instead."
            )
        if _is_named(sources, "self"):
            if (
                self.spec.rows == "prompts"
                and not self._distils_on_prompts
                and stage in ("train", "replay", "val", "test")
            ):
                raise UsageError(
                    f"data.{stage}=self is general text, which the objective's rewards can't score. Remove it. "
                    "`-c keep` guards against forgetting with such text, and the Drift callback measures it."
                )
            is_held_out = stage in ("val", "test", "predict")
            return self._note_generated(self.model.self_generator.general_text_file(self, held_out=is_held_out))
        if type(sources) is dict:  # a `DatasetDict` is a subclass, and names no sources
            return {name: self._with_self_generated_data(source, stage) for name, source in sources.items()}

        # A list without strings can't name `self`. It may hold a great many rows, so only its start is looked at.
        if isinstance(sources, list | tuple) and any(
            isinstance(entry, str) for entry in sources[:_ENTRIES_CHECKED_FOR_NAMES]
        ):
            return [self._with_self_generated_data(source, stage) for source in sources]
        return sources

    @property
    def _distils_on_prompts(self) -> bool:
        """Whether the objective samples answers that a teacher judges, so that any prompt suits it."""
        objective = self._trained_module.objective
        return objective.rows == "prompts" and not objective.has_rewards

    def _note_generated(self, path: Path) -> Path:
        """Record a file that the model has written in `self_generated_files`, and return its path."""
        if path not in self.self_generated_files:
            self.self_generated_files.append(path)
        return path

    def _start_streaming(self, sources: list[Source], dataset_encoder: DatasetEncoder) -> list[SequenceSet]:
        """Set up the endless mixture of the training sources' rows, and return a set of each one's first rows."""
        if self.spec.vision is not None:
            raise UsageError("data.streaming takes no images. Without it, only their paths are kept anyway.")
        if len(sources) > 1 and self.weights is None:
            raise UsageError("The sizes of streamed sets are not known. Give their shares in data.weights.")

        def rows_in_epoch(source: Source, epoch: int) -> Iterator[Row]:
            ordered = source.with_shuffled_shards([self.seed, epoch]) if self.shuffle else source
            return ordered.rows(self.columns)

        heads = (source.head(self.columns, _STREAMING_SAMPLE_ROWS) for source in sources)
        sets: list[SequenceSet] = [dataset_encoder.load(head, self.cache_dir) for head in heads]
        if self.spec.scored is not None:  # a classifier takes whichever kind its first rows have
            dataset_encoder = replace(dataset_encoder, row_kind=sets[0].kind)
        set_of_origin = {
            str(origin): index for index, source in enumerate(sources) for origin in (*source.files, source.name)
        }
        template_has_tokens = bool(dataset_encoder.encoder.chat.markup_tokens)
        self._streaming_rows = StreamingRows(
            sources=[partial(rows_in_epoch, source) for source in sources],
            weights=[(self.weights or {}).get(source.name, 1) for source in sources],
            seed=self.seed,
            shuffle=self.shuffle,
            encode=dataset_encoder.encode_streaming_row,
            record=StreamRecord([data.summary for data in sets], set_of_origin, template_has_tokens),
            file_sizes=[[path.stat().st_size for path in source.files] for source in sources],
        )
        return sets

    def setup(self, stage: str) -> None:
        """Load the sets of a trainer's call, and refuse a fit on streaming data that would never end."""
        if self.streaming and stage == "fit" and self.trainer is not None and self.trainer.max_steps < 1:
            raise UsageError("A stream has no epochs, so data.streaming needs trainer.max_steps.")
        super().setup(stage)

    def train_loader(
        self, sets: Sequence[SequenceSet], plan: Plan, config: LoaderConfig, collator: Collator
    ) -> TrainLoader:
        """Build the training loader, which for streaming data encodes rows as it goes."""
        if not self.streaming:
            return super().train_loader(sets, plan, config, collator)
        assert self.trainer is not None
        if isinstance(previous := self._reloaded_loader(), StreamingLoader):
            return previous  # a new one would not know how far the rows have been read

        steps = self.trainer.max_steps
        loader = StreamingLoader(self._streaming_rows, steps, sets, plan, config, collator, self.streams)
        loader.limit = self.trainer.limit_train_batches
        return loader

    def identity(self) -> dict[str, object]:
        """Return what must stay the same for a run to be resumed.

        Streaming data is never read whole, so only its first rows count here. Its loader checks the later ones.
        """
        identity = super().identity()
        identity["data.streaming"] = self.streaming
        return identity

    def check(self, loaded: SetsByStage) -> None:
        """Make the checks of every data module, and refuse a column in `columns` that no set has."""
        super().check(loaded)
        summaries = [data.summary for sets in loaded.values() for data in sets]
        mapped = {our_name for summary in summaries for our_name in summary.mapped_columns}
        missing = [repr(their_name) for our_name, their_name in self.columns.items() if our_name not in mapped]
        if missing:
            present = dict.fromkeys(name for summary in summaries for name in summary.columns)
            raise UsageError(f"data.columns names {', '.join(missing)}, but the columns are {', '.join(present)}.")


def _is_named(sources: object, name: str) -> bool:
    """Return whether an option's value is this name. It may also be a data set, which `==` would compare row by row."""
    return isinstance(sources, str) and sources == name
