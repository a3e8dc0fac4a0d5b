"""One rank's batches. These are not `DataLoader`s, so Lightning adds no sampler that would repeat examples."""

import math
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lit_ft.batch import IGNORE, Batch, Encoded
from lit_ft.data.collate import Collator, pad_right
from lit_ft.data.plan import Plan, deal
from lit_ft.data.store import EncodedSet


@dataclass
class Seat:
    """Where this process sits in the run, and what it takes at a time."""

    batch_size: int
    pad_id: int
    rank: int = 0
    ranks: int = 1
    micro_batches: int = 1
    workers: int = 0

    def fetch(self, source: Any, indices: range) -> Iterator[Any]:
        if not self.workers:
            return (source[index] for index in indices)
        # Its own generator, because DataLoader would otherwise draw from the model's random numbers.
        options: dict[str, Any] = {"collate_fn": _unchanged, "generator": torch.Generator(), "batch_size": None}
        return iter(
            DataLoader(source, sampler=indices, num_workers=self.workers, worker_init_fn=_outlive_sigterm, **options)
        )


class TrainLoader:
    """Every step has the same number of micro-batches on every rank, and each carries the step's token count."""

    def __init__(self, sets: Sequence[EncodedSet], plan: Plan, seat: Seat, collator: Collator) -> None:
        self.sets, self.plan, self.seat, self.collator = sets, plan, seat, collator
        self._starts = np.cumsum([0, *map(len, sets)])
        self._filler = filler(sets[0].sequence(0))
        self.sampler = self  # Lightning announces epochs through `sampler.set_epoch`
        self._epoch = self._first_step = 0

    def __len__(self) -> int:
        return self.plan.steps * self.seat.micro_batches

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def seek(self, epoch: int, step: int, reshuffles: list[tuple[int, int]]) -> None:
        """Start the next pass at this step of this epoch."""
        self._epoch, self._first_step, self.plan.reshuffles = epoch, step, reshuffles

    def __iter__(self) -> Iterator[Batch]:
        self._order = self.plan.epoch(self._epoch)
        first, self._first_step = self._first_step, 0
        for micro_batches in self.seat.fetch(self, range(first, self.plan.steps)):
            yield from micro_batches

    def __getitem__(self, step: int) -> list[Batch]:
        seat = self.seat
        sequences = [self._sequence(number) for number in self.plan.step(self._order, step)]
        hands = deal([len(s.input_ids) for s in sequences], seat.ranks, seat.micro_batches, seat.batch_size)

        def collate(rank: int) -> list[dict[str, Any]]:
            return [self.collator([sequences[i] for i in hand] or [self._filler], seat.pad_id) for hand in hands[rank]]

        own = collate(seat.rank)
        if self.collator is pad_right:
            count = sum(len(s.labels) - 1 - s.labels[1:].count(IGNORE) for s in sequences)
        else:  # a user's collator may change what is trained, so count what it really gives every rank
            everyone = (
                tokens for rank in range(seat.ranks) for tokens in (own if rank == seat.rank else collate(rank))
            )
            count = sum(int((tokens["labels"][:, 1:] != IGNORE).sum()) for tokens in everyone)
        return [{"tokens": tokens, "step_tokens": count} for tokens in own]

    def _sequence(self, number: int) -> Encoded:
        index = int(np.searchsorted(self._starts, number, side="right")) - 1
        return self.sets[index].sequence(number - self._starts[index], self._epoch)


class EvalLoader:
    """Every sequence goes to exactly one rank, and every rank gets the same number of batches."""

    def __init__(self, data: EncodedSet, seat: Seat, collator: Collator | None, prompt_collator: Collator) -> None:
        self.data, self.seat, self.collator, self.prompt_collator = data, seat, collator, prompt_collator
        self._places = np.cumsum(data.has_query) - 1

    def __len__(self) -> int:
        return math.ceil(len(self.data) / (self.seat.batch_size * self.seat.ranks))

    def __iter__(self) -> Iterator[Batch]:
        return self.seat.fetch(self, range(len(self)))

    def __getitem__(self, index: int) -> Batch:
        data, seat = self.data, self.seat
        size = seat.batch_size * seat.ranks
        own = range(index * size, min((index + 1) * size, len(data)))[seat.rank :: seat.ranks]
        batch: Batch = {"set": data.name}
        if self.collator is not None:
            batch["tokens"] = self.collator([data.sequence(i) for i in own] or [filler(data.sequence(0))], seat.pad_id)
        if self._places[-1] >= 0:
            asked = [data.query(i, int(self._places[i])) for i in own if data.has_query[i]]
            prompts = [prompt for _, prompt in asked] or [filler(data.query(int(data.has_query.argmax()), 0)[1])]
            batch["queries"] = [query for query, _ in asked]
            batch["prompts"] = self.prompt_collator(prompts, seat.pad_id)
        return batch


def filler(like: Encoded) -> Encoded:
    """One token that trains nothing. It keeps a rank with no examples in step with the others."""
    return Encoded("", like.input_ids[:1], [IGNORE], {name: values[:1] for name, values in like.extras.items()})


def _unchanged(item: Any) -> Any:
    return item


def _outlive_sigterm(worker: int) -> None:
    """A scheduler signals every process. Workers are needed until the run has saved, so they obey only it."""

    def obey_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_parent, daemon=True).start()
