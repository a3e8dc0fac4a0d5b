"""Rows that the starting model writes: general text to hold it to, or its answers to a user's prompts.

A base model writes documents from its start token. A chat model writes a question after the header of a user's turn
(Magpie, Xu et al. 2024), and then answers it.
"""

import copy
import gc
import hashlib
import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from filelock import FileLock

from lit_ft.common.console import count, log
from lit_ft.common.errors import UsageError
from lit_ft.common.files import write_text
from lit_ft.common.options import run_seed
from lit_ft.compute.budget import free_memory
from lit_ft.compute.engine import Engine
from lit_ft.compute.memory import MemoryConfig, MemoryEstimator
from lit_ft.generation.predictor import Predictor
from lit_ft.models.builder import ModelBuilder
from lit_ft.parallel import Backend, single_device
from lit_ft.processing.chat import PROBE, Chat, start_ids
from lit_ft.processing.reasoning import Reasoning

if TYPE_CHECKING:
    from lit_ft.data.finetune import FineTuneData
    from lit_ft.data.sets import SequenceSet

_VERSION = 1
SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
_BATCH, _HELD_OUT_ROWS, _QUESTION_TOKENS = 64, 32, 40
_SIZES = {"small": (192, 48), "large": (1024, 256)}
"""Rows, and an answer's tokens. A model of a billion weights or more is large."""
Rows = list[dict[str, Any]]


class Author:
    """Loads the starting model by itself on one device, so that the rows are the same under any strategy."""

    def __init__(self, builder: ModelBuilder, dtype: torch.dtype, backend: Backend, folder: Path | None) -> None:
        """A run's `folder` may have the rows already."""
        self._builder, self._dtype, self._backend, self._folder = builder, dtype, backend, folder
        self._chat = Chat(builder.tokenizer)

    def own_text(self, data: "FineTuneData", held_out: bool) -> Path:
        if self._builder.vision is not None or self._builder.source.pretrained is None:
            raise UsageError("`self` is text that a pretrained text model writes. Name a file instead.")
        return self._file(data, "self_held_out" if held_out else "self", "", lambda: self._write(held_out))

    def answers(self, prompts: "SequenceSet", data: "FineTuneData") -> Path:
        if self._builder.vision is not None:
            raise UsageError(f"{prompts.name} has no answers. Have `lit-ft predict` write them, and name its file.")
        asked = [prompts.query(index, index) for index in range(len(prompts))]

        def write() -> Rows:
            with self._predictor(2) as (predictor, _, tokens):
                found = _sample(predictor, [prompt.input_ids for _, prompt in asked], tokens)
            return [
                {"prompt": query.prompt, "prediction": text, "finish_reason": reason}
                for (query, _), (text, reason) in zip(asked, found, strict=True)
                if text.strip()
            ]

        return self._file(
            data, f"{prompts.name}_answered", json.dumps([prompt.input_ids for _, prompt in asked]), write
        )

    def _file(self, data: "FineTuneData", name: str, content: str, write: Callable[[], Rows]) -> Path:
        builder = self._builder
        adapter = builder.source.adapter and builder.source.adapter.glob("adapter_model.*")
        model = [
            builder.identity() | {"model.lora": None},
            [hashlib.sha256(p.read_bytes()).hexdigest() for p in adapter or ()],
        ]
        unique = builder.has_files or vars(builder).setdefault("token", secrets.token_hex())  # an object has no name
        parts = [_VERSION, model, unique, self._chat.source, builder.source.overrides, run_seed(), content]
        path = (
            data.cache_dir / hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32] / f"{name}.jsonl"
        )

        def text() -> str:
            kept = self._folder and self._folder / path.name
            if kept and kept.exists():
                return kept.read_text(encoding="utf-8")
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in write()))
                return path.read_text(encoding="utf-8")

        found = self._backend.on_rank_zero(text)
        # Each node has a cache of its own. A run's rows may be another model's, so they never go under this one's key.
        path = data.cache_dir / hashlib.sha256(found.encode()).hexdigest()[:32] / path.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                write_text(path, found)
        return path

    @contextmanager
    def _predictor(self, stream: int) -> Iterator[tuple[Predictor, int, int]]:
        with self.engine(stream) as engine:
            yield Predictor(engine, SAMPLING), *_SIZES["large" if engine.loaded.size >= 1e9 else "small"]

    @contextmanager
    def engine(self, stream: int) -> Iterator[Engine]:
        """The model on this rank's device alone, with a stream of random numbers of its own."""
        builder, backend = copy.copy(self._builder), single_device(self._backend)
        builder.lora, builder.freeze_layers, builder.is_frozen = None, None, True
        builder.freeze, builder.unlearnt = [], []
        if builder.has_files:
            footprint = MemoryEstimator(
                builder.skeleton(self._dtype), builder, MemoryConfig(backend.device.type, self._dtype)
            )
            if footprint.stored > 0.8 * free_memory(backend.device):
                raise UsageError("The model must fit one device to write its own text. Run `lit-ft predict` instead.")
        with torch.random.fork_rng([] if backend.device.type == "cpu" else [backend.device]):
            engine = Engine(builder, self._dtype, backend, is_lazy=not builder.has_files)
            engine.network.device, engine.network.compute_dtype = backend.load_device, self._dtype
            engine.to_device()
            engine.prepare("auto", training=False, quietly=True)
            torch.manual_seed(3 * run_seed() + stream)
            yield engine
        vars(engine).clear()  # the weights go at once, whoever still refers to it
        gc.collect()

    def _write(self, held_out: bool) -> Rows:
        tokenizer, chat = self._builder.tokenizer, self._chat

        def encode(text: str) -> list[int]:
            return tokenizer.encode(text, add_special_tokens=False)

        with self._predictor(held_out) as (predictor, rows, tokens):
            rows = _HELD_OUT_ROWS if held_out else rows
            log.info(f"The starting model writes {count(rows, 'row')} of its own.")
            if not self._builder.is_chat_model:
                start = start_ids(tokenizer) or [
                    next(i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None)
                ]
                found = _sample(predictor, [start] * rows, tokens)
                return [{"text": text, "finish_reason": reason} for text, reason in found if text.strip()]
            header = chat.render([{"role": "user", "content": PROBE}]).partition(PROBE)[0]
            questions = _sample(predictor, [encode(header)] * rows, max(_QUESTION_TOKENS, tokens // 2))
            asked = [[{"role": "user", "content": text.strip()}] for text, _ in questions if text.strip()]
            found = _sample(predictor, [encode(chat.render(one, to_reply=True)) for one in asked], tokens)
        made, reasoning = [], Reasoning(chat)
        for one, (text, reason) in zip(asked, found, strict=True):
            thought, answer = reasoning.split(text, chat.render(one, to_reply=True)) if reason == "stop" else ("", text)
            reply = {"role": "assistant", "content": answer, **({"reasoning_content": thought} if thought else {})}
            made += [{"messages": [*one, reply], "finish_reason": reason}] if answer.strip() else []
        return made


def in_batches(predictor: Predictor, prompts: list[list[int]], tokens: int) -> list[list[int]]:
    batches = (prompts[start : start + _BATCH] for start in range(0, len(prompts), _BATCH))
    return [ids for batch in batches for ids in predictor.continuations(batch, tokens)]


def _sample(predictor: Predictor, prompts: list[list[int]], tokens: int) -> list[tuple[str, str]]:
    """Each prompt's continuation, and why it ended."""
    found = in_batches(predictor, prompts, tokens)
    return [(predictor.decode(ids), "length" if len(ids) >= tokens else "stop") for ids in found]
