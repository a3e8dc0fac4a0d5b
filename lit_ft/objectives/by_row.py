"""One forward pass of an evaluation, which keeps what each group of sequences adds to each score.

An objective's terms are values to sum. Their number tells what they belong to: there is one for each trained token,
each sequence or each group, or for each of the chosen or the rejected answers.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from lit_ft.common.batch import MAIN, Batch, Totals
from lit_ft.common.errors import check_choice
from lit_ft.compute.head import LogitSum, sum_by_segment
from lit_ft.compute.network import Network
from lit_ft.compute.output import ModelOutput
from lit_ft.objectives.objective import Terms


class GroupSums(NamedTuple):
    """One term of a score, over the groups of a pass."""

    score: str
    total: str
    """The name of the count that divides it."""
    sums: np.ndarray
    """What each group adds, (groups,)."""
    is_by_group: bool
    """Whether that is known. If not, the first group has the whole sum."""


class PassSums(NamedTuple):
    """What the groups of one pass add to the scores. A filler is not among them."""

    groups: list[int]
    """The number that each group has in its batch."""
    totals: list[Totals]
    terms: list[GroupSums]


def sums_by_group(network: Network, batch: Batch, terms_of: Callable[[ModelOutput, Batch], Terms]) -> PassSums:
    """Run a pass without gradients, and return each term's sum over each group. Call it inside a forward pass."""
    states = cache(lambda: network.states(batch.inputs, batch.trained))  # a filler has no trained position
    main = batch if (batch.streams == MAIN).all() else batch.in_stream(MAIN)
    groups, group_of_sequence = np.unique(main.groups, return_inverse=True)
    totals = [main.select(np.flatnonzero(main.groups == group)).totals for group in groups]

    named_terms = [
        (score, values, total)
        for score, terms in terms_of(ModelOutput(states, main, network.device), main).items()
        for values, total in (terms if isinstance(terms, list) else [terms])
    ]
    logit_sums = [values for _, values, _ in named_terms if isinstance(values, LogitSum)]
    positions = [group_totals["tokens"] for group_totals in totals]
    of_logits = iter(sum_by_segment(states().head, states().hidden, logit_sums, positions).double().cpu().numpy())

    terms = []
    for score, values, total in named_terms:
        if totals:
            check_choice("The total that divides an objective's term", total, totals[0])
        if isinstance(values, LogitSum):
            terms.append(GroupSums(score, total, next(of_logits), is_by_group=True))
            continue
        flat = values.detach().flatten().cpu().double().numpy()
        owners = _groups_of_values(len(flat), total, main, group_of_sequence)
        sums = np.bincount(np.zeros(len(flat), dtype=int) if owners is None else owners, flat, len(groups))
        terms.append(GroupSums(score, total, sums[: len(groups)], is_by_group=owners is not None or not totals))
    return PassSums(groups.tolist(), totals, terms)


def _groups_of_values(count: int, total: str, batch: Batch, group_of_sequence: np.ndarray) -> np.ndarray | None:
    """Return the group that each of a term's `count` values belongs to, or None if their number doesn't tell."""
    side = total.partition("_")[0]
    is_counted = batch.roles == side if side in ("chosen", "rejected") else np.ones(len(batch), dtype=bool)
    of_sequences = group_of_sequence[is_counted]
    of_tokens = np.repeat(of_sequences, batch.trained.sum(1).numpy()[is_counted])
    return next((owners for owners in (np.unique(of_sequences), of_sequences, of_tokens) if len(owners) == count), None)
