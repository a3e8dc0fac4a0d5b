"""Continuous batching: a row that has finished makes room for the next, so a long answer holds up no other."""

import math
import os
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import generation

from lit_ft.common.batch import Tensors, upload
from lit_ft.compute.budget import spare_memory
from lit_ft.compute.network import Network
from lit_ft.generation.cache import PAGE
from lit_ft.generation.decoding import DROP_AT, Decoder, Rules, sample

_MOST_ROWS, _MOST_ROWS_ELSEWHERE = {"cpu": 64}, 256  # with more, a matmul gets no faster for each row
_MOST_PROMPT_TOKENS = 4096
_WINDOW = 4  # rows are read this many times ahead of those that run at once
_HEADROOM = 256  # a row starts if all could grow by this many tokens

_Penalty = generation.RepetitionPenaltyLogitsProcessor
# These look at a row's own tokens at most, and not at the step or at the row's place in the batch.
_BY_ROW = (
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
    generation.TypicalLogitsWarper,
    _Penalty,
    generation.SuppressTokensLogitsProcessor,
    generation.StopStringCriteria,
)
_ENDS = generation.MaxLengthCriteria, generation.EosTokenCriteria


class Request(NamedTuple):
    number: int
    ids: tuple[int, ...]


def requests_of(prompts: Tensors, numbers: Iterable[int]) -> list[Request]:
    """There are none if there is more to the prompts than their tokens."""
    if prompts.keys() != {"input_ids", "attention_mask"}:
        return []
    rows = zip(numbers, prompts["input_ids"].cpu(), prompts["attention_mask"].cpu().bool(), strict=False)
    return [Request(number, tuple(ids[real].tolist())) for number, ids, real in rows]


@dataclass
class Queue:
    """What goes with a batch of prompts."""

    numbers: list[int]
    pass_tokens: int
    local_ranks: int = 1
    seed: int | None = None
    """With one, a sampled answer depends on that and its row's number alone."""
    most_rows: int | None = None
    later: Iterable[list[Request]] = ()
    """The batches that follow. Those before an empty one may be answered along with this one."""
    answered: dict[Request, list[int]] = field(default_factory=dict)
    """Those of them that were."""

    def draws(self, number: int) -> np.random.Generator:
        return np.random.default_rng([self.seed or 0, number])


@dataclass
class _Row:
    ids: list[int]
    """The prompt, and the answer so far."""
    most: int
    draws: np.random.Generator
    is_done: bool = False
    idle: int = 0
    """The steps that it has gone on for since."""


def can_refill(rules: Rules, queue: Queue) -> bool:
    is_by_row = all(type(one) in (*_BY_ROW, *_ENDS) for one in (*rules.processors, *rules.criteria))
    return is_by_row and not (rules.config.do_sample and queue.seed is None)


class Scheduler:
    def __init__(self, network: Network, rules: Rules, queue: Queue, stops: Collection[int]) -> None:
        self._network, self._rules, self._queue, self._stops = network, rules, queue, stops
        # transformers' own penalty knows the padding of the batch that it was made for.
        own = (_Penalty(one.penalty) if isinstance(one, _Penalty) else one for one in rules.processors)
        self._processors = generation.LogitsProcessorList(own)
        self._criteria = [one for one in rules.criteria if not isinstance(one, _ENDS)]
        self._most_rows = queue.most_rows or _MOST_ROWS.get(network.device.type, _MOST_ROWS_ELSEWHERE)
        self._memory = spare_memory(network.device, queue.local_ranks) / 2  # the rest is for passes and copies
        self._running: list[_Row] = []

    def answer(self, requests: list[Request], tokens: int, context: int | None) -> list[list[int]]:
        """The new tokens of these requests. Those of later ones go to the queue."""
        own, requests, later = len(requests), list(requests), iter(self._queue.later)
        while len(requests) < _WINDOW * self._most_rows and (batch := next(later, None)):
            requests += batch
        rows = [
            _Row(list(ids), min(len(ids) + tokens, context or 2**62), self._queue.draws(number))
            for number, ids in requests
        ]
        # In this order, prompts that are read together have the most in common.
        self._waiting = deque(sorted((row for row in rows if len(row.ids) < row.most), key=lambda row: row.ids))
        shared = len(os.path.commonprefix([row.ids[:-1] for row in self._waiting]))  # noqa: RUF071
        self._decoder = Decoder(self._network, context, shared // PAGE * PAGE * (len(self._waiting) > 1), self._memory)
        while self._waiting or not all(row.is_done for row in self._running):
            self._step()
        answers = [row.ids[len(request.ids) :] for row, request in zip(rows, requests, strict=True)]
        self._queue.answered = dict(zip(requests[own:], answers[own:], strict=True))
        return answers[:own]

    def _step(self) -> None:
        running, logits = self._running, []
        finished = sum(row.is_done for row in running)
        regroups = finished >= DROP_AT * len(running) or not self._fit(running)
        if regroups and running:
            self._drop_rows()
        if self._running:
            newest = torch.tensor([row.ids[-1] for row in self._running])
            logits.append(self._decoder.read_next(upload(newest, self._network.device)))
        while regroups and (new := self._next_rows()):
            logits.append(self._decoder.read_prompts(_padded_left(new)))
            self._running += new
        if regroups:
            self._history = upload(_padded_left(self._running)["input_ids"], self._network.device)
        self._choose(torch.cat(logits).float())

    def _fit(self, rows: list[_Row], more: int = 0) -> bool:
        lengths = np.array([min(len(row.ids) + more, row.most) + row.idle for row in rows], dtype=int)
        return len(rows) == 1 or self._decoder.bytes_for(lengths) <= self._memory

    def _drop_rows(self) -> None:
        """Those that have finished, and the latest if the cache outgrows the memory. These go on later."""
        kept = [at for at, row in enumerate(self._running) if not row.is_done]
        while kept and not self._fit([self._running[at] for at in kept]):
            self._waiting.appendleft(self._running[kept.pop()])
        self._decoder.keep(kept)
        self._running = [self._running[at] for at in kept]

    def _next_rows(self) -> list[_Row]:
        """One pass of prompts. The very first is alone, and shows what a token takes of the cache."""
        past, new = self._decoder.past, list[_Row]()
        room = min(self._queue.pass_tokens, _MOST_PROMPT_TOKENS) if past.own or self._running else -math.inf
        while self._waiting and len(self._running) + len(new) < self._most_rows:
            room -= len(self._waiting[0].ids) - past.prefix
            if (new and room < 0) or not self._fit([*self._running, *new, self._waiting[0]], _HEADROOM):
                break
            new.append(self._waiting.popleft())
        return new

    def _choose(self, logits: Tensor) -> None:
        scores, rows = self._processors(self._history, logits), self._running
        chosen = sample(scores, [row.draws for row in rows]) if self._rules.config.do_sample else scores.argmax(-1)
        self._history = torch.cat([self._history, chosen[:, None]], 1)
        ended = sum((criterion(self._history, None) for criterion in self._criteria), torch.zeros_like(chosen))
        for row, (token, has_ended) in zip(rows, torch.stack([chosen, ended], 1).tolist(), strict=True):
            row.idle += row.is_done
            if not row.is_done:
                row.ids += [token] * (token not in self._stops)
                row.is_done = bool(has_ended) or token in self._stops or len(row.ids) >= row.most


def _padded_left(rows: list[_Row]) -> Tensors:
    """With each row's own first token, which a repetition penalty counts anyway."""
    lengths = np.array([len(row.ids) for row in rows])
    ids = np.stack([np.pad(row.ids, (lengths.max() - len(row.ids), 0), "edge") for row in rows])
    real = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(real).long()}
