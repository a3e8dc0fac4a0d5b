"""Self-generated data: general text that the starting model writes, or its answers to a user's prompts.

The starting model is the model as it was before this run's training, and training on its text holds a model close to
it. A user asks for the general text by giving `self` in place of a data file. A base model writes documents from its
start token. A chat model writes a question after the header of a user's turn (Magpie, Xu et al. 2024), and answers it.
"""

import gc
import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar, cast

import torch
from filelock import BaseFileLock, FileLock

from lit_ft.common.batch import Encoded, Query
from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError
from lit_ft.common.files import write_text
from lit_ft.common.options import run_seed
from lit_ft.compute.budget import free_memory
from lit_ft.compute.engine import Engine
from lit_ft.compute.memory import MemoryConfig, MemoryEstimator
from lit_ft.generation.across_ranks import sample_across_ranks
from lit_ft.generation.picking import fork_global_rng
from lit_ft.generation.questions import QuestionSizes, stand_in_questions, write_questions
from lit_ft.generation.sampler import FinishReason
from lit_ft.models.digest import digest_of_values
from lit_ft.models.factory import load_skeleton
from lit_ft.models.loaded import LoadedModel
from lit_ft.models.spec import ModelSpec, Purpose
from lit_ft.parallel import Backend, PlannedBackend, PlannedStrategy, Shard, backend_for, single_device
from lit_ft.processing.chat import PROBE, Chat, Message, start_ids
from lit_ft.processing.reasoning import Reasoning

SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
"""The generation settings that sample from a model's unchanged distribution."""

QUESTIONS = "self_questions"
"""The name of the file of a chat model's questions, without its suffix."""

_VERSION = 1  # part of the cache's key
_HELD_OUT = "self_held_out"
_HELD_OUT_ROWS = 32
_QUESTION_TOKENS = 40  # a question may have this many tokens, or half an answer's if that is more
_SIZES = {"small": (192, 48), "large": (1024, 256)}
"""For each size of model, how many rows it writes, and the most tokens of an answer."""
_QUESTION_SIZES = {"small": QuestionSizes(96, 24, 4, 32, 24), "large": QuestionSizes(1024, 64, 8, 256, 256)}
_LARGE_MODEL_PARAMETERS = 1e9
_MAX_WEIGHTS_SHARE = 0.8  # of the device's free memory

# Each kind of data has random numbers of its own, from one of these offsets to the run's seed.
_SEED_OFFSETS = _TRAINING_OFFSET, _HELD_OUT_OFFSET, _ANSWERS_OFFSET = range(3)

T = TypeVar("T")
Rows = list[Mapping[str, object]]


class HasCacheDir(Protocol):
    """A data module, of which only the folder of its cache is needed."""

    cache_dir: Path


class PromptSet(Protocol):
    """A named set of encoded rows that have prompts and no answers."""

    name: str

    def __len__(self) -> int: ...

    def query(self, index: int, number: int) -> tuple[Query, Encoded]:
        """Return the row at this index as a query, which is a row for generation to answer, and its encoded prompt.

        `number` only becomes `Query.number`, the place of the answer among those of its set.
        """


class _Sample(NamedTuple):
    """The text that the model wrote after a prompt, and why it ended."""

    text: str
    finish_reason: FinishReason


def check_fits_one_device(spec: ModelSpec, device: str, dtype: torch.dtype, free_bytes: float) -> None:
    """Refuse to have a model write rows if its weights would fill one device of this type, "cpu" or "cuda"."""
    if spec.has_files and not _fits(spec, device, dtype, free_bytes):
        raise UsageError("The model must fit one device to write its own text. Run `lit-ft predict` instead.")


def _fits(spec: ModelSpec, device: str, dtype: torch.dtype, free_bytes: float) -> bool:
    """Return whether the weights of a model that has files leave room to generate in this much memory."""
    # The skeleton is the model without weights. ASSIST means frozen, and outside any trainer.
    estimator = MemoryEstimator(load_skeleton(spec, Purpose.ASSIST, dtype), MemoryConfig(device, dtype))
    return estimator.weight_bytes <= _MAX_WEIGHTS_SHARE * free_bytes


class SelfGenerator:
    """Has the starting model write rows of data, and keeps them in JSONL files in the cache.

    Each rank loads a whole copy of the model and writes a share of the rows, which are the same under any strategy.
    """

    def __init__(
        self,
        spec: ModelSpec,
        dtype: torch.dtype,
        backend: Backend,
        folder: Path | None,
        changed_model: Engine | None = None,
    ) -> None:
        """`folder` is the run's. Rows that it already holds, as when the run is resumed, are not written again.

        `changed_model` is the model that the run starts from, if its weights are no longer those of its files.
        """
        self._changed_model = changed_model
        self._changed_weights: Mapping[str, torch.Tensor] = {}
        """The changed model's trained weights, which rank 0 alone has. The other ranks have None for each."""
        self._spec = spec
        self._dtype = dtype
        self._backend = backend
        self._writers = backend_for(None)
        """The backend of the ranks that write together: the run's, or that of a single process."""
        self._run_folder = folder
        self._chat = Chat(spec.tokenizer)

    @property
    def is_chat_model(self) -> bool:
        """Whether the model that writes is one that answers questions."""
        return self._spec.is_chat_model

    def _check_writes_text(self) -> None:
        if self._spec.vision is not None or self._spec.source.pretrained is None:
            raise UsageError("`self` is text that a pretrained text model writes. Name a file instead.")

    def general_text_file(self, data: HasCacheDir, held_out: bool) -> Path:
        """Return the file that `self` stands for: the rows for training, or with `held_out` others, for evaluation."""
        self._check_writes_text()
        name = _HELD_OUT if held_out else "self"
        return self._cached_file(data.cache_dir, name, "", lambda: self._write_general_rows(held_out))

    def questions_file(self, data: HasCacheDir) -> Path:
        """Return a file of short general questions that a chat model has asked itself, and has begun to answer."""
        self._check_writes_text()

        def write_rows(engine: Engine) -> Rows:
            sizes = _QUESTION_SIZES[_size_of(engine.loaded)]
            log.info(f"The starting model asks itself {format_count(sizes.questions, 'question')}.")
            return list(write_questions(engine, self._writers, sizes))

        return self._cached_file(data.cache_dir, QUESTIONS, "", lambda: self.with_model(_TRAINING_OFFSET, write_rows))

    def answers_file(self, prompts: PromptSet, data: HasCacheDir) -> Path:
        """Return a file in which the starting model has answered the prompts. Empty answers are left out."""
        if self._spec.vision is not None:
            raise UsageError(f"{prompts.name} has no answers. Have `lit-ft predict` write them, and name its file.")
        queries = [prompts.query(index, index) for index in range(len(prompts))]
        prompt_ids = [encoded.input_ids for _, encoded in queries]

        def sample_answers(engine: Engine) -> list[_Sample]:
            _, answer_tokens = _sizes_for(engine.loaded)
            return self._sample(engine, prompt_ids, answer_tokens)

        def write_rows() -> Rows:
            samples = self.with_model(_ANSWERS_OFFSET, sample_answers)
            return [
                {"prompt": query.prompt, "prediction": sample.text, "finish_reason": sample.finish_reason}
                for (query, _), sample in zip(queries, samples, strict=True)
                if sample.text.strip()
            ]

        return self._cached_file(data.cache_dir, f"{prompts.name}_answered", json.dumps(prompt_ids), write_rows)

    def with_model(self, seed_offset: int, generate: Callable[[Engine], T]) -> T:
        """Load a frozen, unsharded copy of the model on this rank's device, call `generate` with it, and free it.

        For that call, torch's global generator is seeded from the run's seed and `seed_offset`, which is 0, 1 or 2.
        """
        spec = self._spec_of_copy
        backend = single_device(self._backend, self._writers.local_ranks)
        check_fits_one_device(spec, backend.device.type, self._dtype, free_memory(backend.device))

        with fork_global_rng(backend.device):
            engine = Engine.build(spec, backend, Purpose.ASSIST, self._dtype)
            if self._changed_weights and spec.has_files:  # a model object has them already
                engine.release()  # the fused layers hold copies of the weights
                self._load_changed_weights(engine)
                engine.prepare("auto", training=False, quietly=True)
            torch.manual_seed(len(_SEED_OFFSETS) * run_seed() + seed_offset)
            generated = generate(engine)

        del engine
        gc.collect()  # the modules have reference cycles, and the trained model is about to need their memory
        return generated

    @property
    def _spec_of_copy(self) -> ModelSpec:
        """The model that is loaded to write. It has the run's adapter only if there are trained weights for that."""
        return self._spec if self._changed_weights and self._spec.has_files else self._spec.starting_model()

    @torch.no_grad()
    def _load_changed_weights(self, copy: Engine) -> None:
        """Put the changed model's weights into a copy of it. Of several writers, each gathers one tensor at a time."""
        model = copy.loaded.model
        if self._writers.world_size == 1:
            model.load_state_dict(self._changed_weights, strict=False)
            return

        assert self._changed_model is not None
        backend = self._changed_model.backend
        targets = model.state_dict()
        for name, weight in self._changed_model.weights().items():
            whole = backend.all_gather(weight.parameter, weight.values) if isinstance(weight, Shard) else weight
            if name in targets:
                targets[name].copy_(whole)

    def _cached_file(self, cache_dir: Path, name: str, prompts: str, write_rows: Callable[[], Rows]) -> Path:
        """Return a file with the rows, on this rank's node. All ranks call this together.

        `write_rows` is called if neither the run's folder nor the cache on rank 0's node has them. `prompts` is the
        JSON of the prompts that the rows answer, or empty for general text. It goes into the cache's key.
        """
        if isinstance(self._backend, PlannedBackend):
            return self._stand_in_file(name, len(json.loads(prompts or "[]")))
        if (engine := self._changed_model) is not None:
            self._changed_weights = engine.backend.gather(engine.weights()) or {}
        keyed_path = cache_dir / self._cache_key(prompts) / f"{name}.jsonl"

        on_rank_zero = self._backend.on_rank_zero
        text = on_rank_zero(_read_if_present, self._run_folder / keyed_path.name) if self._run_folder else None
        if text is None:
            with _lock_for(keyed_path) if self._backend.rank == 0 else nullcontext():  # another run may be writing it
                text = on_rank_zero(_read_if_present, keyed_path)
                if text is None:
                    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in self._share(write_rows))
                    on_rank_zero(write_text, keyed_path, text)

        # Each node has a cache of its own. Rows from the run's folder may be another model's, so this copy is filed
        # under the hash of its text, and never under this model's key.
        path = cache_dir / _short_hash(text) / keyed_path.name
        with _lock_for(path):
            if not path.exists():
                write_text(path, text)
        return path

    def _share(self, write_rows: Callable[[], Rows]) -> Rows:
        """Have all ranks write the rows if each can load a copy of the model, or else rank 0. All get the rows."""
        backend = self._backend
        # A model object is no copy, and may differ between the ranks until the strategy has been set up.
        can_load = backend.world_size > 1 and self._spec.has_files
        if can_load:
            free_bytes = free_memory(backend.device, backend.local_ranks)
            can_load = _fits(self._spec_of_copy, backend.device.type, self._dtype, free_bytes)

        if all(backend.all_gather_object(can_load)):
            self._writers = backend
            return write_rows()
        self._writers = backend_for(None)
        return backend.on_rank_zero(write_rows)

    def _stand_in_file(self, name: str, prompt_count: int) -> Path:
        """Return a file of rows for a run that is only planned, since writing real ones takes the weights.

        They are as long as the model's may be, which the memory depends on. `prompt_count` is the number of the user's
        prompts that the model would answer, or 0.
        """
        assert self._run_folder is not None
        skeleton = load_skeleton(self._spec.starting_model(), Purpose.ASSIST, self._dtype)
        rows: Rows
        if name == QUESTIONS:
            sizes = _QUESTION_SIZES[_size_of(skeleton)]
            rows = list(stand_in_questions(self._spec.tokenizer, sizes))
            written_tokens = sizes.questions * sizes.question_tokens + sum(sizes.answer_tokens)
        else:
            row_count, token_count = _sizes_for(skeleton)
            row_count = prompt_count or (_HELD_OUT_ROWS if name == _HELD_OUT else row_count)
            asks_questions = self._spec.is_chat_model and not prompt_count
            written_tokens = row_count * (token_count + asks_questions * _question_tokens(token_count))
            if self._spec.is_chat_model:
                empty_turn = self._chat.render([{"role": "user", "content": PROBE}], to_reply=True)
                token_count += _question_tokens(token_count) + len(self._encode(empty_turn))
            text = self._spec.tokenizer.decode(self._encode("Some text. " * token_count)[:token_count])
            rows = [{"text": text}] * row_count

        log.info(f"The model writes the set {name} when the run starts. Rows of the same length stand in for it here.")
        cast(PlannedStrategy, self._backend.strategy).written_tokens[name] = written_tokens
        path = self._run_folder / f"{name}.jsonl"
        write_text(path, "".join(f"{json.dumps(row)}\n" for row in rows))
        return path

    def _cache_key(self, prompts: str) -> str:
        """Return a hash of everything that decides the rows."""
        spec = self._spec
        adapter_files = spec.source.adapter.glob("adapter_model.*") if spec.source.adapter else ()
        adapter_hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in adapter_files]
        model = [spec.identity() | {"model.lora": None}, adapter_hashes, spec.source.commit or spec.source.base_digest]

        # A model that was given as an object has no files to be known by, so a random value takes their place.
        token = spec.has_files or spec.nonce
        key = [_VERSION, model, token, self._chat.source, spec.source.overrides, run_seed(), prompts]
        key += [_SIZES, _QUESTION_SIZES]
        if self._changed_weights:
            key += [spec.nonce, digest_of_values(self._changed_weights)]
        return _short_hash(json.dumps(key, default=str))

    def _write_general_rows(self, held_out: bool) -> Rows:
        """Return documents from a base model, or dialogues of one turn from a chat model."""

        def write_rows(engine: Engine) -> Rows:
            row_count, answer_tokens = _sizes_for(engine.loaded)
            if held_out:
                row_count = _HELD_OUT_ROWS

            log.info(f"The starting model writes {format_count(row_count, 'row')} of its own.")
            write = self._write_dialogues if self._spec.is_chat_model else self._write_documents
            return write(engine, row_count, answer_tokens)

        return self.with_model(_HELD_OUT_OFFSET if held_out else _TRAINING_OFFSET, write_rows)

    def _write_documents(self, engine: Engine, row_count: int, max_tokens: int) -> Rows:
        """Return rows of text that the model writes from its start token. Empty ones are left out."""
        tokenizer = self._spec.tokenizer
        start = start_ids(tokenizer)
        if not start:
            start = [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]

        samples = self._sample(engine, [start] * row_count, max_tokens)
        return [{"text": text, "finish_reason": reason} for text, reason in samples if text.strip()]

    def _write_dialogues(self, engine: Engine, row_count: int, answer_tokens: int) -> Rows:
        """Return rows in which the model asks a question and answers it. Those with an empty turn are left out."""
        chat = self._chat
        user_header = chat.render([{"role": "user", "content": PROBE}]).partition(PROBE)[0]
        samples = self._sample(engine, [self._encode(user_header)] * row_count, _question_tokens(answer_tokens))
        questions: list[Message] = [{"role": "user", "content": text.strip()} for text, _ in samples if text.strip()]

        prompts = [chat.render([question], to_reply=True) for question in questions]
        replies = self._sample(engine, [self._encode(prompt) for prompt in prompts], answer_tokens)

        rows: Rows = []
        reasoning = Reasoning(chat)
        for question, prompt, (text, reason) in zip(questions, prompts, replies, strict=True):
            thought, answer = reasoning.split(text, prompt) if reason == "stop" else ("", text)
            reply = {"role": "assistant", "content": answer}
            if thought:
                reply["reasoning_content"] = thought
            if answer.strip():
                rows.append({"messages": [question, reply], "finish_reason": reason})
        return rows

    def _encode(self, text: str) -> list[int]:
        return self._spec.tokenizer.encode(text, add_special_tokens=False)

    def _sample(self, engine: Engine, prompts: list[list[int]], max_tokens: int) -> list[_Sample]:
        """Return a sampled continuation of each prompt."""
        samples = []
        settings = {**SAMPLING, "max_new_tokens": max_tokens}
        for token_ids in sample_across_ranks(engine, self._writers, prompts, settings):
            text = self._spec.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
            samples.append(_Sample(text, "length" if len(token_ids) >= max_tokens else "stop"))
        return samples


def _sizes_for(model: LoadedModel) -> tuple[int, int]:
    """Return how many rows this model writes, and the most tokens of an answer."""
    return _SIZES[_size_of(model)]


def _size_of(model: LoadedModel) -> str:
    return "large" if model.size >= _LARGE_MODEL_PARAMETERS else "small"


def _question_tokens(answer_tokens: int) -> int:
    """Return the most tokens of a question that a chat model asks itself."""
    return max(_QUESTION_TOKENS, answer_tokens // 2)


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _read_if_present(path: Path) -> str | None:
    return path.read_text(encoding="utf-8") if path.exists() else None


def _lock_for(path: Path) -> BaseFileLock:
    """Return the lock under which one of several processes writes a file of the cache, while the others wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{path}.lock")
