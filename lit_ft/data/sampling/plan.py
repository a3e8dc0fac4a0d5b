"""Which examples make up each optimizer step, and which rank computes them.

The steps follow from the seed and the epoch alone, so the result depends on the global batch size and not on how a
step is divided, and the place to resume is one integer.

*Replay* mixes examples from a sample of earlier or general data, the replay memory, into every step. A *restart* is
early stopping's rollback to a checkpoint, after which the remaining examples come in a new order.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property

import numpy as np

Tokens = Sequence[int] | np.ndarray

# What a random generator is for, which is the first part of its key.
_EPOCH_ORDER = 0
_RESTART_ORDER = 1
_CYCLE_ORDER = 2

# The keys of the cycles through the replay memory and a callback's data. A training set's key is its index.
_REPLAY_KEY = 2**20
_CALLBACK_KEY = 2**20 + 1

_MAX_SHARE_DENOMINATOR = 1000
# Examples are ordered by their prefixes if more than one token in this many is shared.
_TOKENS_PER_SHARED_TOKEN = 5


@dataclass
class Plan:
    """The order of examples in each epoch. Examples are numbered consecutively, one set after another."""

    sizes: Sequence[int]
    """The number of examples in each training set."""
    step_size: int
    """The number of examples in an optimizer step, over all ranks and micro-batches."""
    seed: int
    shuffle: bool = True
    weights: Sequence[float] | None = None
    """Each set's share of an epoch. Without them, every example comes once."""
    reshuffles: list[tuple[int, int]] = field(default_factory=list)
    """The epoch and step of each restart, from which on the order is drawn anew."""
    replay_size: int = 0
    """The number of examples in the replay memory, which are numbered after those of the sets."""
    replay_share: float = 0.0
    """The fraction of each step's examples that are replayed."""
    steps_per_batch: int = 1
    """How many steps in a row have the same examples."""

    @property
    def steps(self) -> int:
        """The number of optimizer steps in an epoch."""
        return math.ceil(len(self._is_replay) / self.step_size) * self.steps_per_batch

    @cached_property
    def _is_replay(self) -> np.ndarray:
        """For each slot in an epoch's order of examples, whether a replayed example fills it.

        Those slots are spread evenly, so that every step has its share.
        """
        share = Fraction(self.replay_share).limit_denominator(_MAX_SHARE_DENOMINATOR)
        training_count = sum(self.sizes)
        slot_count = training_count + math.floor(training_count * share / (1 - share))
        replayed_before_slot = np.arange(slot_count + 1) * share.numerator // share.denominator
        return np.diff(replayed_before_slot).astype(bool)

    def epoch(self, epoch: int) -> np.ndarray:
        """Return the numbers of an epoch's examples, replayed ones included, in the order in which they are trained."""
        training_order = self._training_order(epoch)
        order = np.empty(len(self._is_replay), dtype=int)
        order[~self._is_replay] = training_order

        replay_count = len(order) - len(training_order)
        if replay_count:
            replayed = self._draw_from_cycle(_REPLAY_KEY, self.replay_size, epoch * replay_count, replay_count)
            order[self._is_replay] = len(training_order) + replayed
        return order

    def _training_order(self, epoch: int) -> np.ndarray:
        """Return an epoch's examples of the training sets, shuffled again from the step of each restart."""
        order = np.arange(sum(self.sizes)) if self.weights is None else self._mix_by_weight(epoch, self.weights)
        if self.shuffle:
            self._rng(_EPOCH_ORDER, epoch).shuffle(order)

        for restart, (restart_epoch, restart_step) in enumerate(self.reshuffles):
            if epoch < restart_epoch:
                continue
            batches_begun = math.ceil(restart_step / self.steps_per_batch)
            slots_done = batches_begun * self.step_size if epoch == restart_epoch else 0
            examples_done = np.count_nonzero(~self._is_replay[:slots_done])
            self._rng(_RESTART_ORDER, epoch, restart).shuffle(order[examples_done:])
        return order

    def stream_examples(self, size: int, epoch: int, step: int, count: int) -> np.ndarray:
        """Return the numbers of the `count` examples that a callback adds to a step, out of the `size` that it has."""
        return self._draw_from_cycle(_CALLBACK_KEY, size, (epoch * self.steps + step) * count, count)

    def step(self, order: np.ndarray, step: int) -> np.ndarray:
        """Return the examples of one step, out of its epoch's order."""
        start = step // self.steps_per_batch * self.step_size
        return order[start : start + self.step_size]

    def _mix_by_weight(self, epoch: int, weights: Sequence[float]) -> np.ndarray:
        """Return an epoch's examples, set by set, with as many from each set as its weight gives it."""
        bounds = np.rint(np.cumsum(weights) / sum(weights) * sum(self.sizes)).astype(int)
        counts = np.diff(bounds, prepend=0)
        first_numbers = np.cumsum([0, *self.sizes])

        examples = []
        for index, size in enumerate(self.sizes):
            drawn = self._draw_from_cycle(index, size, epoch * counts[index], counts[index])
            examples.append(first_numbers[index] + drawn)
        return np.concatenate(examples)

    def _draw_from_cycle(self, key: int, size: int, start: int, count: int) -> np.ndarray:
        """Return `count` examples, from number `start` on, of an endless series of rounds through a set.

        No example comes again before all `size` have come. `key` tells this set's random orders from another's.
        """
        first_round = start // size
        last_round = (start + count) // size
        rounds = [
            self._rng(_CYCLE_ORDER, key, number).permutation(size) if self.shuffle else np.arange(size)
            for number in range(first_round, last_round + 1)
        ]
        offset = start - first_round * size
        return np.concatenate(rounds)[offset : offset + count]

    def _rng(self, *key: int) -> np.random.Generator:
        """Return a new random generator that depends on the plan's seed and a key alone."""
        return np.random.default_rng([self.seed, *map(int, key)])


def assign(examples: Sequence[Tokens], ranks: int, micro_batches: int, batch_size: int) -> list[list[list[int]]]:
    """Return for each rank and micro-batch the indices of the examples that it computes.

    `examples` has the token ids of each example in one step. A prefix that several examples of a forward pass have is
    computed once, so those are kept together. A rank's micro-batches are filled one after another, so its last ones may
    be short or empty.
    """
    # Sorted by their tokens, so that examples with a common prefix are neighbours.
    by_tokens = sorted(range(len(examples)), key=lambda index: np.asarray(examples[index], ">u8").tobytes())
    lengths = np.array([len(examples[index]) for index in by_tokens], dtype=int)
    overlaps = np.array(
        [overlap(examples[first], examples[second]) for first, second in itertools.pairwise(by_tokens)], dtype=int
    )
    owners = _balance_ranks(lengths, overlaps, ranks, capacity=micro_batches * batch_size)

    # With little to share, examples of like length go together instead, which spares a padded model its padding.
    shares_much = _TOKENS_PER_SHARED_TOKEN * overlaps.sum() > lengths.sum()
    order = np.arange(len(examples)) if shares_much else np.argsort(-lengths, kind="stable")

    assignment = []
    for rank in range(ranks):
        indices = [by_tokens[position] for position in order[owners[order] == rank]]
        assignment.append([indices[number * batch_size : (number + 1) * batch_size] for number in range(micro_batches)])
    return assignment


def _balance_ranks(lengths: np.ndarray, overlaps: np.ndarray, ranks: int, capacity: int) -> np.ndarray:
    """Return the rank of each example, chosen so that all ranks compute about as many tokens.

    The longest example goes first, to the rank that then has the fewest tokens. A prefix that the rank has already
    costs it nothing, so examples that share one go together and ranks finish together.

    Args:
        lengths: Each example's number of tokens, with the examples sorted by their tokens.
        overlaps: The length of the common prefix of each example and the next.
        ranks: The number of ranks.
        capacity: The most examples that a rank may take.
    """
    owners = np.zeros(len(lengths), dtype=int)
    if ranks == 1:
        return owners

    token_counts = np.zeros(ranks)
    example_counts = np.zeros(ranks)
    free_prefixes = np.zeros((ranks, len(lengths)))  # how much of each example's start each rank computes anyway
    for index in np.argsort(-lengths, kind="stable"):
        with_example = token_counts + lengths[index] - free_prefixes[:, index]
        rank = np.where(example_counts < capacity, with_example, np.inf).argmin()
        owners[index] = rank
        token_counts[rank] = with_example[rank]
        example_counts[rank] += 1

        # In sorted order, two examples' common prefix is the shortest of the overlaps of the neighbours between them.
        shared_with_earlier = np.minimum.accumulate(overlaps[:index][::-1])[::-1]
        shared_with_later = np.minimum.accumulate(overlaps[index:])
        shared = np.concatenate([shared_with_earlier, [0], shared_with_later])
        np.maximum(free_prefixes[rank], shared, out=free_prefixes[rank])
    return owners


def overlap(first: Tokens, second: Tokens) -> int:
    """Return the length of the common prefix of two sequences of tokens."""
    shorter = min(len(first), len(second))
    differs = np.not_equal(first[:shorter], second[:shorter])
    return int(differs.argmax()) if differs.any() else shorter
