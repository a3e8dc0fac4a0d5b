"""Draw combinations from a seed: a few that have every pair of choices between them, or any number at random."""

import random
from itertools import combinations, product

from tests.search.choices import REFUSED, Combination

_TRIES = 30
"""How many candidates compete for each place in a covering. More give a slightly shorter one."""


def pairs_in(choices):
    return {frozenset(pair) for pair in combinations(choices, 2)}


def every_pair(axes):
    """Return all pairs of choices on two different axes."""
    return {frozenset(pair) for first, second in combinations(axes, 2) for pair in product(first, second)}


_REFUSED_PAIRS = {frozenset(pair) for pair in REFUSED}


def _completed(chosen, axes, wanted, rng):
    """Add a choice on each other axis, in a random order: the allowed one that makes the most wanted pairs."""
    chosen = sorted(chosen)
    for axis in rng.sample(list(axes), len(axes)):
        if set(axis) & set(chosen):
            continue
        new_pairs = {choice: {frozenset((choice, other)) for other in chosen} for choice in axis}
        allowed = [choice for choice in axis if not new_pairs[choice] & _REFUSED_PAIRS]
        rng.shuffle(allowed)
        chosen.append(max(allowed, key=lambda choice: len(new_pairs[choice] & wanted)))
    return Combination(*(choice for axis in axes for choice in axis if choice in chosen))


def covering(axes, seed=0):
    """Return combinations that lit-ft takes, among which every pair of choices that it takes occurs."""
    rng = random.Random(seed)
    uncovered = every_pair(axes) - _REFUSED_PAIRS
    drawn = []
    while uncovered:
        starts = rng.choices(sorted(uncovered, key=sorted), k=_TRIES)
        candidates = [_completed(pair, axes, uncovered, rng) for pair in starts]
        drawn.append(max(candidates, key=lambda candidate: len(pairs_in(candidate) & uncovered)))
        uncovered -= pairs_in(drawn[-1])
    return drawn


def with_a_refused_pair(axes, seed=0):
    """Return a combination for each refused pair of the axes, with no other such pair, and its refusal's word."""
    rng = random.Random(seed)
    pairs = every_pair(axes)
    return {_completed(pair, axes, set(), rng): word for pair, word in REFUSED.items() if frozenset(pair) in pairs}


def at_random(axes, seed, only=()):
    """Yield combinations without end. An axis that has choices in `only` gets one of those.

    No other choice is part of a pair that is known to be refused.
    """
    rng = random.Random(seed)
    narrowed_axes = [[choice for choice in axis if choice in only] for axis in axes]
    while True:
        yield _completed([rng.choice(axis) for axis in narrowed_axes if axis], axes, set(), rng)
