"""A batch's queries to predictions, as text."""

import json
import math
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationMixin, StopStringCriteria

from lit_ft.common.batch import BLANK, EvalBatch, Prediction, Query, Tensors
from lit_ft.common.console import log
from lit_ft.compute.engine import Engine
from lit_ft.generation.continuous import Queue, Request, requests_of
from lit_ft.generation.generate import generate
from lit_ft.generation.infilling import fill, with_blanks
from lit_ft.processing.chat import Chat
from lit_ft.processing.reasoning import Reasoning
from lit_ft.processing.tool_calls import split_calls


class Predictor:
    def __init__(self, engine: Engine, settings: dict[str, Any], seed: int | None = None) -> None:
        """With a `seed`, a sampled answer depends on that and its row alone."""
        self._seed, self._has_warned, self._looks_ahead = seed, False, True
        self._ahead: dict[Request, list[int]] = {}
        """Answers that were made along with an earlier batch."""
        self._engine, self._settings, self._tokenizer = engine, settings, engine.builder.tokenizer
        self._chat = Chat(self._tokenizer)
        self._reasoning = Reasoning(self._chat)

    def __call__(self, batch: EvalBatch, max_new_tokens: int | None = None, **settings: Any) -> list[Prediction]:
        """All ranks call this together."""
        if batch.prompts is None:
            return []
        prompts, limit = batch.prompts, max_new_tokens or self._settings["max_new_tokens"]
        rows = self._answers(batch, prompts, limit, settings)
        context = self._engine.builder.source.context_length or math.inf
        predictions = []
        for index, (query, ids) in enumerate(zip(batch.queries, rows, strict=False)):  # a filler has no query
            text = self._filled(query, ids) if "choices" in prompts else self._reply(query, ids)
            images = prompts["images"][index] if "images" in prompts else ()
            paths = tuple(image.source for image in images if isinstance(image.source, str))
            parts = self._reasoning.split(text, query.prompt)
            wanted = query.target and self._reasoning.split(query.target).answer
            own = query.number, query.id, query.prompt, text, query.target, ids, paths
            is_cut = "choices" not in prompts and len(ids) >= min(
                limit, context - int(prompts["attention_mask"][index].sum())
            )
            row = Prediction(batch.set, *own, parts.reasoning, parts.answer, wanted, "length" if is_cut else "stop")
            row.request, row.answer_with_calls = json.loads(query.request or "{}"), parts.answer
            if row.request.get("tools") or row.request.get("target_calls"):
                self._find_calls(row)
            predictions.append(row)
        return predictions

    def _answers(self, batch: EvalBatch, prompts: Tensors, limit: int, settings: dict[str, Any]) -> list[list[int]]:
        if (requests := _requests(batch)) and all(request in self._ahead for request in requests):
            return [self._ahead.pop(request) for request in requests]
        self._looks_ahead &= not (requests and self._ahead)  # a user's hook changes prompts, so the work would be lost
        queue = self._queue([query.number for query in batch.queries] or [0])
        queue.most_rows = batch.most_rows
        if self._looks_ahead and requests:
            queue.later = (_requests(one) for one in batch.later() if one.queries)
        rows = self._generate(prompts, queue, limit, settings)
        self._ahead = queue.answered if requests else self._ahead
        return rows

    def _queue(self, numbers: list[int]) -> Queue:
        return Queue(numbers, self._engine.pass_tokens, self._engine.backend.local_ranks, self._seed)

    def _find_calls(self, row: Prediction) -> None:
        split = partial(split_calls, self._chat, prompt=row.prompt, tools=row.request.get("tools", []))
        row.answer, row.tool_calls = split(row.answer, row.prediction)
        if row.request.get("target_calls") and not split(row.target_answer or "", row.target or "")[1]:
            if not self._has_warned:
                log.warning("This template's tool calls can't be parsed, so they are compared as text only.")
            self._has_warned, row.has_unread_calls = True, True

    def continuations(self, prompts: list[list[int]], max_new_tokens: int, **settings: Any) -> list[list[int]]:
        """The new tokens after each prompt. All ranks call this together."""
        rows, pad = [torch.tensor(ids) for ids in prompts], partial(pad_sequence, batch_first=True, padding_side="left")
        inputs = {
            "input_ids": pad(rows, padding_value=prompts[0][-1]),
            "attention_mask": pad([torch.ones_like(row) for row in rows]),
        }
        return self._generate(inputs, self._queue(list(range(len(prompts)))), max_new_tokens, settings)

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _generate(self, prompts: Tensors, queue: Queue, limit: int, settings: dict[str, Any]) -> list[list[int]]:
        settings, device = {**self._settings, **settings, "max_new_tokens": limit}, self._engine.network.device
        return self._engine.infer(partial(self._new_tokens, move_data_to_device(prompts, device), queue, settings))

    def _new_tokens(self, prompts: Tensors, queue: Queue, settings: dict[str, Any]) -> list[list[int]]:
        network, backend, context = (
            self._engine.network,
            self._engine.backend,
            self._engine.builder.source.context_length,
        )
        if "choices" in prompts:
            return fill(network, prompts, settings, (), backend)
        stop_ids = self._chat.stop_ids(network.model)
        if not isinstance(network.model, GenerationMixin):
            return fill(network, with_blanks(prompts, settings["max_new_tokens"], context), settings, stop_ids, backend)
        settings = {**settings, "synced_gpus": backend.shards_weights and backend.world_size > 1}
        if "stop_strings" in settings:
            criterion = StopStringCriteria(self._tokenizer, settings.pop("stop_strings"))
            settings["stopping_criteria"] = [*settings.get("stopping_criteria", ()), criterion]
        return generate(network, prompts, settings, stop_ids, context, queue)

    def _reply(self, query: Query, ids: list[int]) -> str:
        text = self._chat.without_opening(query.prompt, self.decode(ids))
        return text if self._chat.end_of_turn else text.removesuffix(self._chat.ending)

    def _filled(self, query: Query, ids: list[int]) -> str:
        first, *rest = query.prompt.split(BLANK)
        return first + "".join(self._tokenizer.decode([token]) + part for token, part in zip(ids, rest, strict=True))


def _requests(batch: EvalBatch) -> list[Request]:
    return requests_of(batch.prompts, [query.number for query in batch.queries]) if batch.prompts else []
