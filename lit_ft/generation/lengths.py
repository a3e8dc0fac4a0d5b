"""Which sequences may share a static batch, in a model that looks at a batch's length or counts its padding.

A regime is a range of lengths for which a model has the same rotary frequencies. Most models have a single one.
"""

import math

from lit_ft.compute.network import Network, accepted
from lit_ft.generation.sequence import SequenceState
from lit_ft.models.structure import embeddings_of


def split_by_length(sequences: list[SequenceState], network: Network) -> list[list[SequenceState]]:
    """Split sequences with equal parameters into groups, in each of which every sequence gets the tokens it gets alone.

    A group stays within one regime, and is too short for its padding to matter. Otherwise its prompts are equally long.
    """
    padding_matters_from = _padding_matters_from(network)
    groups: dict[tuple[int, int | None], list[SequenceState]] = {}
    for sequence in sequences:
        length = len(sequence.ids)
        needs_equal_lengths = changes_regime(sequence, network) or sequence.max_length > padding_matters_from
        key = (network.rope.regime(length), length if needs_equal_lengths else None)
        groups.setdefault(key, []).append(sequence)
    return list(groups.values())


def changes_regime(sequence: SequenceState, network: Network) -> bool:
    """Return whether a sequence may grow past a length at which the model's rotary frequencies change."""
    return network.rope.regime(len(sequence.ids)) < network.rope.regime(sequence.max_length - 1)


def _padding_matters_from(network: Network) -> float:
    """Return the width of a batch from which the model treats a token differently for the padding on its left."""
    if getattr(network.config, "attn_temperature_tuning", False):
        return float(network.config.floor_scale)  # from there on, queries are scaled by their column in the batch

    takes_positions = bool(accepted(network.model, {"position_ids": None}))
    has_position_table = not takes_positions and len(embeddings_of(network.model)) > 1
    return 0 if has_position_table else math.inf
