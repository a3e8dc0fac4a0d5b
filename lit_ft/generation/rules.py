"""The logits processors and stopping criteria that turn a step's logits into each sequence's next token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, generation

from lit_ft.generation.picking import Picker, log_probs_of
from lit_ft.generation.sequence import SequenceState

_RepetitionPenalty = generation.RepetitionPenaltyLogitsProcessor
# These look at a sequence's own tokens at most, and not at the step or at the sequence's index in the batch.
_PER_SEQUENCE = (
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
    generation.TypicalLogitsWarper,
    _RepetitionPenalty,
    generation.SuppressTokensLogitsProcessor,
    generation.StopStringCriteria,
)


class UnpaddedProcessors(LogitsProcessor):
    """Applies each prompt's own logits processors to its sequences of a left-padded batch, without the padding."""

    def __init__(self, processors: Sequence[LogitsProcessorList], paddings: Sequence[int]) -> None:
        """Both have an entry for each prompt. `paddings` are the numbers of pad tokens before the prompts."""
        self._processors = processors
        self._paddings = paddings

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Return the processed `scores` (prompts × beams, vocabulary) that follow the `input_ids`."""
        beams = len(input_ids) // len(self._paddings)
        prompts = zip(self._processors, self._paddings, input_ids.split(beams), scores.split(beams), strict=True)
        return torch.cat([process(ids[:, padding:], own_scores) for process, padding, ids, own_scores in prompts])


class Rules(NamedTuple):
    """transformers' logits processors and stopping criteria, as it builds them for one left-padded batch.

    The criteria leave out the length and the stop tokens, which each `SequenceState` checks for itself.
    """

    processors: LogitsProcessorList
    criteria: Sequence[StoppingCriteria] = ()

    @property
    def are_per_sequence(self) -> bool:
        """Whether no rule depends on the step or on the rest of the batch, which continuous batching requires."""
        return all(type(rule) in _PER_SEQUENCE for rule in (*self.processors, *self.criteria))

    def for_any_batch(self) -> "Rules":
        """Return the rules for continuous batching, with a repetition penalty that is tied to no prompt width."""
        processors = LogitsProcessorList()
        for processor in self.processors:
            is_penalty = isinstance(processor, _RepetitionPenalty)
            processors.append(_RepetitionPenalty(processor.penalty) if is_penalty else processor)
        return Rules(processors, self.criteria)

    def advance(self, sequences: Sequence[SequenceState], history: Tensor, logits: Tensor, pick: Picker) -> Tensor:
        """Choose the next token of each sequence, and append it to that sequence.

        Args:
            sequences: The sequences, which have the same sampling parameters. Finished ones take no token.
            history: Their tokens so far, left-padded: (sequences, width).
            logits: Their next token's logits in fp32: (sequences, vocabulary).
            pick: Picks the tokens, once the processors have turned the logits into scores.

        Returns:
            The history with the new tokens: (sequences, width + 1).
        """
        scores = self.processors(history, logits)
        tokens = pick(scores, sequences)
        history = torch.cat([history, tokens[:, None]], 1)
        criteria_met = sum((criterion(history, None) for criterion in self.criteria), torch.zeros_like(tokens))

        outcomes = [tokens, criteria_met]
        if sequences[0].request.params.log_probs:
            outcomes.append(log_probs_of(tokens, scores))  # the stack is then in fp32, which holds any token id exactly

        rows = torch.stack(outcomes, 1).tolist()  # one wait for the device
        for sequence, (token, met, *log_prob) in zip(sequences, rows, strict=True):
            sequence.append(int(token), log_prob[0] if log_prob else None, ends_here=bool(met))
        return history
