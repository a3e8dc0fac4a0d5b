"""KTO's baseline: an estimate of how far the model has moved from its reference, over one optimizer step."""

from functools import partial

import torch
from torch import Tensor

from lit_ft.common.batch import FILLER, IGNORE, Batch, Encoded
from lit_ft.compute.frozen import FrozenModel
from lit_ft.objectives.reference import log_probs
from lit_ft.objectives.step_context import StepContext


def estimate_baseline(context: StepContext, reference: FrozenModel) -> Tensor:
    """Return the step's estimate of KL(model ‖ reference), as a scalar that is clamped to at least 0.

    As in the KTO paper, each prompt is paired with the answer of another row, here the one before it. The estimate is
    the mean of those answers' log-probability under the model less that under the reference. Fillers, the dummy
    sequences of a rank without work, don't count. All ranks call this together.
    """
    engine = context.engine

    def log_ratios(batch: Batch) -> Tensor:
        return log_probs(engine, batch) - reference(batch).sequence_log_probs

    sum_and_count = torch.zeros(2, device=engine.network.device)
    for pass_batch in engine.passes(_mismatched_batch(context)):
        sum_and_count[0] += engine.infer(partial(log_ratios, pass_batch)).sum()
        sum_and_count[1] += int((pass_batch.streams != FILLER).sum())

    ratio_sum, count = engine.backend.all_reduce(sum_and_count)
    return (ratio_sum / count).clamp(min=0)


def _mismatched_batch(context: StepContext) -> Batch:
    """Return this rank's prompts, each with the answer of the row before it. The step's rows wrap around."""
    groups = []
    for position in sorted(context.positions):
        [sequence] = context.read_group(position)
        [previous] = context.read_group((position - 1) % context.step_size)
        groups.append([_with_answer_of(sequence, previous)])
    return context.collate(groups)


def _with_answer_of(sequence: Encoded, other: Encoded) -> Encoded:
    """Return the prompt of one sequence, followed by the answer of another."""
    prompt_end = _first_trained(sequence)
    answer_start = _first_trained(other)
    max_length = max(len(sequence.input_ids), len(other.input_ids))  # so that it fits wherever those two do

    def joined(values: list[int], other_values: list[int]) -> list[int]:
        return (values[:prompt_end] + other_values[answer_start:])[:max_length]

    return Encoded(
        sequence.id,
        joined(sequence.input_ids, other.input_ids),
        joined(sequence.labels, other.labels),
        {name: joined(values, other.extras[name]) for name, values in sequence.extras.items()},
        sequence.images,
    )


def _first_trained(sequence: Encoded) -> int:
    """Return the position of a sequence's first trained token."""
    return next(position for position, label in enumerate(sequence.labels) if label != IGNORE)
