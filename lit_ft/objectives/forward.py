"""One forward pass through any number of objectives."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.batch import MAIN, Batch, upload
from lit_ft.common.errors import check_choice
from lit_ft.compute.network import Network, States
from lit_ft.compute.output import ModelOutput
from lit_ft.objectives.objective import Terms


class StreamLoss(NamedTuple):
    """An objective, and the stream of the sequences that it is given."""

    terms: Callable[[ModelOutput, Batch], Terms]
    stream: str = MAIN


class Sum(NamedTuple):
    """A reported value before it is divided."""

    name: str
    stream: str
    total: str
    value: Tensor


def forward(network: Network, batch: Batch, losses: Mapping[str, StreamLoss]) -> tuple[Tensor, list[Sum]]:
    """This batch's share of the step's loss, and every sum. An objective's `loss` goes by its name in `losses`."""
    states = cache(lambda: network.states(batch.inputs, batch.trained))
    loss, sums = torch.zeros((), device=network.device), []
    for stream in dict.fromkeys(one.stream for one in losses.values()):
        is_own = batch.streams == stream
        own = batch if is_own.all() else batch.select(np.flatnonzero(is_own))
        output = ModelOutput(partial(_states_of, is_own, batch, states), own, network.device)
        terms = [
            (name if key == "loss" else key, *term, key == "loss")
            for name, one in losses.items()
            if one.stream == stream
            for key, found in one.terms(output, own).items()
            for term in (found if isinstance(found, list) else [found])
        ]
        totals = batch.step_totals.get(stream, own.totals)
        weights = [is_loss / max(1, _total(totals, total)) for _, _, total, is_loss in terms]
        part, values = output.reduce([term[1] for term in terms], weights)
        loss = loss + part
        sums += [Sum(name, stream, total, value) for (name, _, total, _), value in zip(terms, values, strict=True)]
    if (router_losses := states().router_losses) is not None:
        tokens = batch.trained.sum(1) * torch.from_numpy(batch.streams == MAIN)
        router = (router_losses * upload(tokens, network.device)).sum()
        loss = loss + router / max(1, batch.step_totals.get(MAIN, batch.totals)["tokens"])
        sums.append(Sum("router", MAIN, "tokens", router.detach()))
    return loss, sums


def _states_of(sequences: np.ndarray, batch: Batch, states: Callable[[], States]) -> States:
    if sequences.all():
        return states()
    rows = torch.from_numpy(np.flatnonzero(np.repeat(sequences, batch.trained.sum(1).numpy())))
    whole = states()
    places = None if whole.rows is None else whole.rows[rows]
    return whole._replace(hidden=whole.hidden[upload(rows, whole.hidden.device)], rows=places)


def _total(totals: dict[str, int], name: str) -> int:
    check_choice("The total that divides an objective's term", name, totals)
    return totals[name]
