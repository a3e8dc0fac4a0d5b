"""The ways in which one token is picked from each sequence's processed logits, which are called its scores."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from lit_ft.common.batch import upload
from lit_ft.generation.sequence import SequenceState

Picker = Callable[[Tensor, Sequence[SequenceState]], Tensor]
"""A function from scores (sequences, vocabulary) and their sequences to the next tokens (sequences)."""


def pick_likeliest(scores: Tensor, sequences: Sequence[SequenceState]) -> Tensor:
    """Return each sequence's likeliest token, for greedy decoding. `sequences` is there to match `Picker`."""
    return scores.argmax(-1)


def draw_by_seed(scores: Tensor, sequences: Sequence[SequenceState]) -> Tensor:
    """Sample each sequence's token with one number from that sequence's own `rng`."""
    cumulative = scores.float().softmax(-1).nan_to_num().cumsum(-1)
    # These lie in (0, 1], since 0 could land on a token that has no probability.
    uniform = upload(torch.tensor([[1 - sequence.rng.random()] for sequence in sequences]), scores.device)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:])[:, 0]


def draw_globally(scores: Tensor, sequences: Sequence[SequenceState]) -> Tensor:
    """Sample all the tokens together from torch's global generator, as transformers' `generate` does."""
    return torch.multinomial(scores.softmax(-1), 1)[:, 0]


def fork_global_rng(device: torch.device, enabled: bool = True) -> AbstractContextManager[None]:
    """Return a context after which torch's global generators for the CPU and this device are as they were before."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], enabled=enabled, device_type=device.type)


def get_global_rng_state(device: torch.device) -> Tensor:
    """Return the state of torch's global generator for this device."""
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def set_global_rng_state(device: torch.device, state: Tensor) -> None:
    """Put torch's global generator for this device in the given state."""
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class SplitGlobalDraws:
    """Gives the slices of a batch, decoded one after another, the draws that `draw_globally` gives the whole batch.

    So the tokens don't depend on how much of the batch fits in memory. Each slice starts from the same state of the
    global generator, and draws for the whole batch at every step.
    """

    def __init__(self, device: torch.device, batch_size: int) -> None:
        self._device = device
        self._batch_size = batch_size
        self._start_state = get_global_rng_state(device)
        self._end_state = self._start_state
        self._most_steps = 0

    def picker(self, first_slot: int) -> Picker:
        """Return the picker for the slice that starts at this index of the batch."""
        generator = torch.Generator(self._device)
        generator.set_state(self._start_state)
        steps = 0

        def draw(scores: Tensor, sequences: Sequence[SequenceState]) -> Tensor:
            nonlocal steps
            slots = slice(first_slot, first_slot + len(scores))
            probabilities = scores.new_ones(self._batch_size, scores.shape[1])
            probabilities[slots] = scores.softmax(-1)
            tokens = torch.multinomial(probabilities, 1, generator=generator)[slots, 0]

            steps += 1
            if steps > self._most_steps:
                self._most_steps = steps
                self._end_state = generator.get_state()
            return tokens

        return draw

    def advance_global_generator(self) -> None:
        """Set the global generator to its state after the longest slice, as decoding the whole batch would have."""
        set_global_rng_state(self._device, self._end_state)


def log_probs_of(tokens: Tensor, scores: Tensor) -> Tensor:
    """Return the log-probability of each of the `tokens` (sequences) under the `scores` (sequences, vocabulary)."""
    return scores.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
