"""One rank's batches. These are not `DataLoader`s, so Lightning adds no sampler that would repeat examples."""

import math
import os
import signal
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.utils.data import DataLoader

from lit_ft.common.batch import IGNORE, MAIN, Batch, Encoded, EvalBatch, Group, totals_of
from lit_ft.common.errors import UsageError
from lit_ft.data.sampling.collate import Collator, pad_right
from lit_ft.data.sampling.plan import Plan, assign
from lit_ft.data.sets import GroupInfo, SequenceSet
from lit_ft.processing.images import Vision


@dataclass
class LoaderConfig:
    """Which rank this process is, and how it loads its batches."""

    batch_size: int
    pad_id: int
    rank: int = 0
    ranks: int = 1
    micro_batches: int = 1
    workers: int = 0
    vision: Vision | None = None
    mismatches: bool = False
    """Whether each step also needs its prompts with each other's answers."""

    def assign(self, groups: list[GroupInfo], batch_size: int) -> list[list[list[GroupInfo]]]:
        """For each rank and micro-batch, its groups."""
        shares = assign([group.tokens for group in groups], self.ranks, self.micro_batches, batch_size)
        return [[[groups[index] for index in batch] for batch in share] for share in shares]

    def collate(self, collator: Collator, groups: list[Group], streams: list[str], like: Encoded) -> Batch:
        groups, streams = (groups, streams) if groups else ([[filler(like)]], [""])
        sequences = [sequence for group in groups for sequence in group]
        collated = collator(sequences, self.pad_id)
        if len(collated["input_ids"]) == len(sequences):
            return Batch.of(collated, groups, streams)
        if len(sequences) > len(groups) or len(set(streams)) > 1:
            raise UsageError(
                "With pairs or reference data, a collator must return one row for each sequence, in order."
            )
        if any(sequence.fields for sequence in sequences):
            raise UsageError("The objective reads fields of each sequence, so a collator must return one row for each.")
        return Batch.of(collated, None, streams[:1] * len(collated["input_ids"]))

    def fetch(self, source: "TrainLoader | EvalLoader", indices: range) -> Iterator[Any]:
        if not self.workers:
            return (source[index] for index in indices)
        # Its own generator, because DataLoader would otherwise draw from the model's random numbers.
        options: dict[str, Any] = {
            "collate_fn": self._decode_images,
            "generator": torch.Generator(),
            "batch_size": None,
        }
        return iter(
            DataLoader(
                cast(Any, source), sampler=indices, num_workers=self.workers, worker_init_fn=_outlive_sigterm, **options
            )
        )

    def _decode_images(self, item: EvalBatch | list[Batch]) -> EvalBatch | list[Batch]:
        """Runs in a worker. Without workers the model decodes an image itself, and only if it hasn't seen it."""
        parts = (
            [b.inputs for b in item] if isinstance(item, list) else [getattr(item.scored, "inputs", None), item.prompts]
        )
        for part in filter(None, parts) if self.vision else ():
            for picture in (picture for own in part.get("images", ()) for picture in own):
                with suppress(UsageError):  # the model will meet it too, and raise it without a worker's traceback
                    picture.inputs = self.vision.inputs(picture)  # type: ignore[union-attr]
        return item


class Concatenated:
    """Several sets as one, with their groups numbered through."""

    def __init__(self, sets: Sequence[SequenceSet]) -> None:
        self._sets, self._starts = sets, np.cumsum([0, *map(len, sets)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def group_info(self, number: int, epoch: int) -> GroupInfo:
        index = int(np.searchsorted(self._starts, number, side="right")) - 1
        return self._sets[index].group_info(number - self._starts[index], epoch)


class Stream(NamedTuple):
    """Examples that go along with each step for an objective of their own."""

    sets: Sequence[SequenceSet]
    per_step: int


class TrainLoader:
    """Every step has the same number of micro-batches on every rank, and each carries the step's totals."""

    def __init__(
        self,
        sets: Sequence[SequenceSet],
        plan: Plan,
        config: LoaderConfig,
        collator: Collator,
        streams: Mapping[str, Stream] = {},
    ) -> None:
        self.examples, self.plan, self.config, self.collator = Concatenated(sets), plan, config, collator
        self.streams, self._like = streams, sets[0].group(0)[0]
        self.sampler = self  # Lightning announces epochs through `sampler.set_epoch`
        self._epoch = self._first_step = 0

    def __len__(self) -> int:
        return self.plan.steps * self.config.micro_batches

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def seek(self, epoch: int, step: int, reshuffles: list[tuple[int, int]], position: Any = None) -> None:
        """Start the next pass at this step of this epoch."""
        self._epoch, self._first_step, self.plan.reshuffles = epoch, step, reshuffles

    def __iter__(self) -> Iterator[Batch]:
        self._order = self.plan.epoch(self._epoch)
        first, self._first_step = self._first_step, 0
        for micro_batches in self.config.fetch(self, range(first, self.plan.steps)):
            yield from micro_batches

    def position(self, step: int) -> Any:
        """What `seek` needs besides the step, which for sets that are whole is nothing."""

    def _step(self, step: int) -> list[GroupInfo]:
        return [self.examples.group_info(number, self._epoch) for number in self.plan.step(self._order, step)]

    def __getitem__(self, step: int) -> list[Batch]:
        config = self.config
        groups = {MAIN: self._step(step)}
        shares = {MAIN: config.assign(groups[MAIN], config.batch_size)}
        for name, (sets, per_step) in self.streams.items():
            examples, size = Concatenated(sets), math.ceil(per_step / (config.ranks * config.micro_batches))
            groups[name] = [
                examples.group_info(n, self._epoch)
                for n in self.plan.stream(len(examples), self._epoch, step, per_step)
            ]
            shares[name] = config.assign(groups[name], size)[::-1]  # the last ranks have the fewest of the step's own

        def collate(rank: int) -> Iterator[Batch]:
            for number in range(config.micro_batches):
                own = [(group.read(), name) for name, share in shares.items() for group in share[rank][number]]
                yield config.collate(self.collator, [g for g, _ in own], [name for _, name in own], self._like)

        batches = list(collate(config.rank))
        totals: dict[str, Any] = {
            name: Counter(_totals(own if self.collator is pad_right else [])) for name, own in groups.items()
        }
        for rank in range(config.ranks) if self.collator is not pad_right else ():
            for batch in batches if rank == config.rank else collate(rank):  # it may change what is trained
                for name in totals:
                    totals[name].update(batch.select(np.flatnonzero(batch.streams == name)).totals)
        if config.mismatches:
            rows = groups[MAIN]
            own = [[_mismatched(rows[at], rows[at - 1])] for at in range(config.rank, len(rows), config.ranks)]
            batches[0].mismatched = config.collate(pad_right, own, [MAIN] * len(own), self._like)
        return [replace(batch, step_totals=totals) for batch in batches]


class EvalLoader:
    """Every group goes to exactly one rank, and every rank gets the same number of batches."""

    def __init__(
        self, data: SequenceSet, config: LoaderConfig, collator: Collator | None, prompt_collator: Collator | None
    ) -> None:
        self.data, self.config, self.collator, self.prompt_collator = data, config, collator, prompt_collator
        self._numbers = np.cumsum(data.has_query) - 1
        self.most_rows: int | None = None
        """How many rows may be answered at once. The default is what fits."""
        self.limit: float = 1.0
        """How many batches will be taken, or what share of them, as a `Trainer` says it."""

    def __len__(self) -> int:
        return math.ceil(len(self.data) / (self.config.batch_size * self.config.ranks))

    def __iter__(self) -> Iterator[EvalBatch]:
        taken = min(self.limit, len(self)) if isinstance(self.limit, int) else int(self.limit * len(self))
        for index, batch in enumerate(self.config.fetch(self, range(len(self)))):
            yield replace(batch, later=partial(map, self._with_prompts, range(index + 1, taken)))

    def __getitem__(self, index: int) -> EvalBatch:
        data, batch, own = self.data, self._with_prompts(index), self._own(index)
        if self.collator is not None:
            groups = [data.group(i) for i in own]
            batch.scored = self.config.collate(self.collator, groups, [MAIN] * len(own), data.group(0)[0])
        return batch

    def _own(self, index: int) -> range:
        size = self.config.batch_size * self.config.ranks
        return range(index * size, min((index + 1) * size, len(self.data)))[self.config.rank :: self.config.ranks]

    def _with_prompts(self, index: int) -> EvalBatch:
        data = self.data
        batch = EvalBatch(data.name, data.kind, data.in_overall_loss, most_rows=self.most_rows)
        if self.prompt_collator is not None and self._numbers[-1] >= 0:
            asked = [data.query(i, int(self._numbers[i])) for i in self._own(index) if data.has_query[i]]
            prompts = [prompt for _, prompt in asked] or [filler(data.query(int(data.has_query.argmax()), 0)[1])]
            batch.queries = [query for query, _ in asked]
            batch.prompts = self.prompt_collator(prompts, self.config.pad_id)
        return batch


def _totals(groups: list[GroupInfo]) -> dict[str, int]:
    trained = np.array([count for group in groups for count in group.trained], dtype=int)
    return totals_of(trained, np.array([role for group in groups for role in group.roles], dtype=str), len(groups))


def _mismatched(first: GroupInfo, second: GroupInfo) -> Encoded:
    """The prompt of one with the answer of the other."""
    [prompt], [answer] = first.read(), second.read()
    start, own = (next(at for at, label in enumerate(one.labels) if label != IGNORE) for one in (prompt, answer))
    extras = {name: values[:start] + answer.extras[name][own:] for name, values in prompt.extras.items()}
    ids, labels = prompt.input_ids[:start] + answer.input_ids[own:], prompt.labels[:start] + answer.labels[own:]
    room = max(len(prompt.input_ids), len(answer.input_ids))  # so that it fits wherever they do
    return Encoded(prompt.id, ids[:room], labels[:room], {n: v[:room] for n, v in extras.items()}, prompt.images)


def filler(like: Encoded) -> Encoded:
    """One token that trains nothing. It keeps a rank with no examples in step with the others."""
    keys = like.extras.get("image_keys") or [0]
    token = like.input_ids[keys.index(0)] if 0 in keys and like.input_ids else 0
    return Encoded("", [token], [IGNORE], {name: [0] for name in like.extras})


def _outlive_sigterm(worker: int) -> None:
    """Ctrl-C and schedulers signal every process. Workers must last until the run has saved, so they obey it."""

    def obey_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_parent, daemon=True).start()
