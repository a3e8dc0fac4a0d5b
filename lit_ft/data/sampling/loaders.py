"""One rank's batches. These are not `DataLoader`s, so Lightning adds no sampler that would repeat examples."""

import math
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from lit_ft.common.batch import IGNORE, Batch, Encoded, Tensors
from lit_ft.common.errors import UsageError
from lit_ft.data.sampling.collate import Collator, pad_right
from lit_ft.data.sampling.plan import Plan, deal
from lit_ft.data.sets import SequenceSet
from lit_ft.processing.images import Vision


@dataclass
class Seat:
    """Where this process sits in the run, and what it takes at a time."""

    batch_size: int
    pad_id: int
    rank: int = 0
    ranks: int = 1
    micro_batches: int = 1
    workers: int = 0
    vision: Vision | None = None

    def deal(self, sequences: list[Encoded], batch_size: int) -> list[list[list[Encoded]]]:
        """For each rank and micro-batch, its sequences."""
        hands = deal([_identity(sequence) for sequence in sequences], self.ranks, self.micro_batches, batch_size)
        return [[[sequences[index] for index in batch] for batch in hand] for hand in hands]

    def fetch(self, source: Any, indices: range) -> Iterator[Any]:
        if not self.workers:
            return (source[index] for index in indices)
        # Its own generator, because DataLoader would otherwise draw from the model's random numbers.
        options: dict[str, Any] = {
            "collate_fn": self._decode_images,
            "generator": torch.Generator(),
            "batch_size": None,
        }
        return iter(
            DataLoader(source, sampler=indices, num_workers=self.workers, worker_init_fn=_outlive_sigterm, **options)
        )

    def _decode_images(self, item: Batch | list[Batch]) -> Batch | list[Batch]:
        """In a worker. Without workers the model decodes an image itself, and only if it hasn't seen it."""
        for batch in (item if isinstance(item, list) else [item]) if self.vision else ():
            parts: list[Any] = [batch.get("tokens", {}), batch.get("prompts", {})]
            for picture in (picture for part in parts for own in part.get("images", ()) for picture in own):
                with suppress(UsageError):  # the model will meet it too, and raise it without a worker's traceback
                    picture.inputs = self.vision.inputs(picture)  # type: ignore[union-attr]
        return item


class Numbered:
    """Several sets as one, with their sequences numbered through."""

    def __init__(self, sets: Sequence[SequenceSet]) -> None:
        self._sets, self._starts = sets, np.cumsum([0, *map(len, sets)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def sequence(self, number: int, epoch: int) -> Encoded:
        index = int(np.searchsorted(self._starts, number, side="right")) - 1
        return self._sets[index].sequence(number - self._starts[index], epoch)


class References(NamedTuple):
    """Examples that go along with each step for a loss term of their own, and are not trained on."""

    sets: Sequence[SequenceSet]
    per_step: int


class TrainLoader:
    """Every step has the same number of micro-batches on every rank, and each carries the step's token count."""

    def __init__(
        self,
        sets: Sequence[SequenceSet],
        plan: Plan,
        seat: Seat,
        collator: Collator,
        references: References | None = None,
    ) -> None:
        self.examples, self.plan, self.seat, self.collator = Numbered(sets), plan, seat, collator
        self.references = references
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
        own = [self.examples.sequence(number, self._epoch) for number in self.plan.step(self._order, step)]
        extra = self._references(step)
        hands = seat.deal(own, seat.batch_size)
        extra_hands = seat.deal(extra, math.ceil(len(extra) / (seat.ranks * seat.micro_batches)))

        def collate(rank: int) -> Iterator[Tensors]:
            for hand, more in zip(hands[rank], extra_hands[-1 - rank], strict=True):
                tokens = self.collator([*hand, *more] or [self._filler], seat.pad_id)
                places = torch.arange(len(tokens["input_ids"]))
                yield {**tokens, "is_reference": places >= len(hand)} if extra else tokens

        batches = list(collate(seat.rank))
        if self.collator is pad_right:
            counts = [sum(len(s.labels) - 1 - s.labels[1:].count(IGNORE) for s in part) for part in (own, extra)]
        else:  # a user's collator may change what is trained, so count what it really gives every rank
            counts = [0, 0]
            for tokens in (
                one for rank in range(seat.ranks) for one in (batches if rank == seat.rank else collate(rank))
            ):
                trained = (tokens["labels"][:, 1:] != IGNORE).sum(1)
                of_references = int((trained * tokens.get("is_reference", 0)).sum())
                counts = [counts[0] + int(trained.sum()) - of_references, counts[1] + of_references]
        return [{"tokens": tokens, "step_tokens": counts[0], "reference_tokens": counts[1]} for tokens in batches]

    def _references(self, step: int) -> list[Encoded]:
        if self.references is None:
            return []
        examples = Numbered(self.references.sets)
        numbers = self.plan.references(len(examples), self._epoch, step, self.references.per_step)
        return [examples.sequence(number, self._epoch) for number in numbers]


class EvalLoader:
    """Every sequence goes to exactly one rank, and every rank gets the same number of batches."""

    def __init__(
        self, data: SequenceSet, seat: Seat, collator: Collator | None, prompt_collator: Collator | None
    ) -> None:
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
        batch: Batch = {"set": data.name, "apart": data.apart}
        if self.collator is not None:
            batch["tokens"] = self.collator([data.sequence(i) for i in own] or [filler(data.sequence(0))], seat.pad_id)
        if self.prompt_collator is not None and self._places[-1] >= 0:
            asked = [data.query(i, int(self._places[i])) for i in own if data.has_query[i]]
            prompts = [prompt for _, prompt in asked] or [filler(data.query(int(data.has_query.argmax()), 0)[1])]
            batch["queries"] = [query for query, _ in asked]
            batch["prompts"] = self.prompt_collator(prompts, seat.pad_id)
        return batch


def _identity(sequence: Encoded) -> list[int]:
    """Its tokens, with those of an image told apart by the image."""
    if not sequence.images:
        return sequence.input_ids
    return [key or token for key, token in zip(sequence.extras["image_keys"], sequence.input_ids, strict=True)]


def filler(like: Encoded) -> Encoded:
    """One token that trains nothing. It keeps a rank with no examples in step with the others."""
    return Encoded("", [0], [IGNORE], {name: [0] for name in like.extras})


def _outlive_sigterm(worker: int) -> None:
    """A scheduler signals every process. Workers are needed until the run has saved, so they obey only it."""

    def obey_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_parent, daemon=True).start()
