"""Which examples make up each optimizer step, and who computes them.

The steps follow from the seed and the epoch alone, so the result depends on the global batch size and not on how a
step is divided, and the place to resume is one integer.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

import numpy as np

_REPLAY, _REFERENCE = 2**20, 2**20 + 1  # streams of random numbers, beyond those of the sets


@dataclass
class Plan:
    """The order of examples in each epoch. Examples are numbered through the sets, one set after another."""

    sizes: Sequence[int]
    step_size: int
    seed: int
    shuffle: bool = True
    weights: Sequence[float] | None = None
    """Each set's share of an epoch. Without them, every example comes once."""
    reshuffles: list[tuple[int, int]] = field(default_factory=list)
    """The epoch and step of each restart, from which on the order is drawn anew."""
    replay_size: int = 0
    """The examples of the replay memory, which are numbered after those of the sets."""
    replay_share: float = 0.0

    @property
    def steps(self) -> int:
        return math.ceil(len(self._is_replay) / self.step_size)

    @cached_property
    def _is_replay(self) -> np.ndarray:
        """For each place of an epoch. Replayed examples are spread evenly, so that every step has its share."""
        own, share = sum(self.sizes), Fraction(self.replay_share).limit_denominator(1000)
        positions = np.arange(own + math.floor(own * share / (1 - share)) + 1)
        return np.diff(positions * share.numerator // share.denominator).astype(bool)

    def epoch(self, epoch: int) -> np.ndarray:
        own = np.arange(sum(self.sizes)) if self.weights is None else self._mix(epoch, self.weights)
        if self.shuffle:
            self._random(0, epoch).shuffle(own)
        for restart, (at_epoch, at_step) in enumerate(self.reshuffles):
            if epoch >= at_epoch:
                start = np.count_nonzero(~self._is_replay[: at_step * self.step_size]) if epoch == at_epoch else 0
                self._random(1, epoch, restart).shuffle(own[start:])
        order, replayed = np.empty(len(self._is_replay), dtype=int), len(self._is_replay) - len(own)
        order[~self._is_replay] = own
        if replayed:
            order[self._is_replay] = len(own) + self.draw(_REPLAY, self.replay_size, epoch * replayed, replayed)
        return order

    def stream(self, size: int, epoch: int, step: int, count: int) -> np.ndarray:
        """The examples of a callback's stream that go along with a step."""
        return self.draw(_REFERENCE, size, (epoch * self.steps + step) * count, count)

    def step(self, order: np.ndarray, step: int) -> np.ndarray:
        return order[step * self.step_size : (step + 1) * self.step_size]

    def _mix(self, epoch: int, weights: Sequence[float]) -> np.ndarray:
        bounds = np.rint(np.cumsum(weights) / sum(weights) * sum(self.sizes)).astype(int)
        shares, starts = np.diff(bounds, prepend=0), np.cumsum([0, *self.sizes])
        return np.concatenate(
            [starts[index] + self.draw(index, size, epoch * shares[index], shares[index])
             for index, size in enumerate(self.sizes)]
        )  # fmt: skip

    def draw(self, stream: int, size: int, start: int, count: int) -> np.ndarray:
        """Part of an endless run of passes over a set, so that no example comes again before all have come."""
        first, last = start // size, (start + count) // size
        passes = [
            self._random(2, stream, number).permutation(size) if self.shuffle else np.arange(size)
            for number in range(first, last + 1)
        ]
        return np.concatenate(passes)[start - first * size :][:count]

    def _random(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *map(int, key)])


def assign(
    examples: Sequence[Sequence[int] | np.ndarray], ranks: int, micro_batches: int, batch_size: int
) -> list[list[list[int]]]:
    """For each rank and micro-batch, the indices of the examples that it computes. Some may be empty.

    The longest example goes first, to the rank that then has the fewest tokens. A prefix that the rank has already
    costs it nothing, so examples that share one go together and ranks finish together.
    """
    order = sorted(range(len(examples)), key=lambda index: np.asarray(examples[index], ">u8").tobytes())
    lengths = np.array([len(examples[index]) for index in order], dtype=int)
    overlaps = np.array([overlap(examples[a], examples[b]) for a, b in itertools.pairwise(order)], dtype=int)
    loads, counts, owners = np.zeros(ranks), np.zeros(ranks), np.zeros(len(order), dtype=int)
    held = np.zeros((ranks, len(order)))  # how much of each example's start each rank computes anyway
    for at in np.argsort(-lengths, kind="stable") if ranks > 1 else ():
        after = np.where(counts < micro_batches * batch_size, loads + lengths[at] - held[:, at], np.inf)
        rank = owners[at] = after.argmin()
        loads[rank], counts[rank] = after[rank], counts[rank] + 1
        before, behind = np.minimum.accumulate(overlaps[:at][::-1])[::-1], np.minimum.accumulate(overlaps[at:])
        np.maximum(held[rank], np.concatenate([before, [0], behind]), out=held[rank])
    # With little to share, examples of like length go together instead, which spares a padded model its padding.
    positions = np.arange(len(order)) if 5 * overlaps.sum() > lengths.sum() else np.argsort(-lengths, kind="stable")
    shares = [[order[at] for at in positions[owners[positions] == rank]] for rank in range(ranks)]
    return [[share[i * batch_size : (i + 1) * batch_size] for i in range(micro_batches)] for share in shares]


def overlap(first: Sequence[int] | np.ndarray, second: Sequence[int] | np.ndarray) -> int:
    both = min(len(first), len(second))
    differs = np.not_equal(first[:both], second[:both])
    return int(differs.argmax()) if differs.any() else both
