"""One forward pass through any number of objectives.

Each sequence of a batch belongs to a *stream*, which names the loss that it is there for. The backbone runs once for
all sequences, and each objective sees only those of its own stream.

An objective returns *terms*: values to sum, each with the name of a *total*. A total is a count over the whole
optimizer step, such as its trained `tokens`. Dividing by it makes the losses of all passes add up to the step's mean.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.batch import MAIN, Batch, Totals, upload
from lit_ft.common.errors import check_choice
from lit_ft.compute.classifier import ClassifierNetwork, ClassifierOutput
from lit_ft.compute.head import LogitSum
from lit_ft.compute.network import Network, States
from lit_ft.compute.output import ModelOutput
from lit_ft.objectives.objective import Terms


class StreamLoss(NamedTuple):
    """An objective, and the stream of the sequences that it is given."""

    terms: Callable[[ModelOutput, Batch], Terms]
    stream: str = MAIN


class Sum(NamedTuple):
    """A reported value before it is divided by the total called `total` of its stream."""

    name: str
    stream: str
    total: str
    value: Tensor


class _NamedTerm(NamedTuple):
    """One term of an objective, with the name that it is reported under."""

    name: str
    values: Tensor | LogitSum
    total: str
    is_minimised: bool


def forward(network: Network, batch: Batch, losses: Mapping[str, StreamLoss]) -> tuple[Tensor, list[Sum]]:
    """Run a batch, and return its share of the step's loss and every sum that is reported.

    An objective's term `loss` is reported under the objective's name in `losses`.
    """
    batch_states = cache(lambda: network.states(batch.inputs, batch.trained))
    loss = torch.zeros((), device=network.device)
    sums: list[Sum] = []
    output_class = ClassifierOutput if isinstance(network, ClassifierNetwork) else ModelOutput

    for stream in dict.fromkeys(stream_loss.stream for stream_loss in losses.values()):
        in_stream = batch.streams == stream
        stream_batch = batch if in_stream.all() else batch.in_stream(stream)
        output = output_class(partial(_select_states, in_stream, batch, batch_states), stream_batch, network.device)
        terms = list(_terms_of_stream(losses, stream, output, stream_batch))

        totals = _totals_of_step(stream_batch, stream)
        weights = [_weight_in_loss(term, totals) for term in terms]
        loss_share, term_sums = output.reduce([term.values for term in terms], weights)
        loss = loss + loss_share
        sums += [Sum(term.name, stream, term.total, value) for term, value in zip(terms, term_sums, strict=True)]

    router_losses = batch_states().router_losses  # (sequences,), for a mixture of experts
    if router_losses is not None:
        main_tokens = batch.trained.sum(1) * torch.from_numpy(batch.streams == MAIN)
        router_sum = (router_losses * upload(main_tokens, network.device)).sum()
        loss = loss + router_sum / max(1, _totals_of_step(batch, MAIN)["tokens"])
        sums.append(Sum("router", MAIN, "tokens", router_sum.detach()))
    return loss, sums


def _terms_of_stream(
    losses: Mapping[str, StreamLoss], stream: str, output: ModelOutput, batch: Batch
) -> Iterator[_NamedTerm]:
    """Call each objective of one stream, and yield its terms one by one."""
    for loss_name, stream_loss in losses.items():
        if stream_loss.stream != stream:
            continue
        for key, term_or_terms in stream_loss.terms(output, batch).items():
            is_minimised = key == "loss"
            name = loss_name if is_minimised else key
            terms = term_or_terms if isinstance(term_or_terms, list) else [term_or_terms]
            for values, total in terms:
                yield _NamedTerm(name, values, total, is_minimised)


def _totals_of_step(batch: Batch, stream: str) -> Totals:
    """Return a stream's totals over the optimizer step or, outside a step, the batch's own totals."""
    return batch.step_totals.get(stream) or batch.totals


def _weight_in_loss(term: _NamedTerm, totals: Totals) -> float:
    """Return the factor of a term's sum in the loss: one over its total, or 0 if the term is only reported."""
    if totals["rows"]:  # with no group to count, the names of an objective's own totals are not known
        check_choice("The total that divides an objective's term", term.total, totals)
    return 1 / max(1, totals.get(term.total, 0)) if term.is_minimised else 0.0


def _select_states(is_selected: np.ndarray, batch: Batch, batch_states: Callable[[], States]) -> States:
    """Return the hidden states of the sequences that a mask, (sequences,), selects, out of the whole batch's.

    `States.hidden` is (trained positions, hidden), one sequence after another, and has nothing for other positions.
    `packed_index` has an entry for each of those positions too, so it is selected alike.
    """
    if is_selected.all():
        return batch_states()

    trained_counts = batch.trained.sum(1).numpy()
    positions = torch.from_numpy(np.flatnonzero(np.repeat(is_selected, trained_counts)))
    states = batch_states()
    computed_indices = None if states.packed_index is None else states.packed_index[positions]
    return states._replace(hidden=states.hidden[upload(positions, states.hidden.device)], packed_index=computed_indices)
