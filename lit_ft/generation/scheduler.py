"""Our decoding loop, and the policies by which sequences enter it: continuous batching and static batching.

To regroup is to change which sequences run: finished ones leave the batch, and waiting ones are prefilled and join it.
The `Rules` are transformers' logits processors and stopping criteria, and a `Picker` takes a token from their scores.
"""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.batch import Tensors, upload
from lit_ft.compute.network import Network
from lit_ft.generation.decoding import Decoder, PagedDecoder
from lit_ft.generation.memory import MAX_PREFILL_TOKENS
from lit_ft.generation.picking import Picker
from lit_ft.generation.rules import Rules
from lit_ft.generation.sequence import SequenceState, pad_with_first_token

_HEADROOM_TOKENS = 256  # a sequence is admitted only if it and all running ones could grow by this much


class Scheduler(ABC):
    """Decodes sequences until all have finished. A subclass says when each is admitted to the running batch."""

    def __init__(self, decoder: Decoder, sequences: Sequence[SequenceState]) -> None:
        self._decoder = decoder
        self._waiting = deque(sequences)
        self._running: list[SequenceState] = []
        """The sequences that the decoder holds, in its order. Some may have finished."""

    def run(self) -> None:
        """Generate all the tokens, which go to the sequences."""
        while self._waiting or not all(sequence.is_finished for sequence in self._running):
            self._step()

    def _step(self) -> None:
        """Generate one token for each running sequence. Now and then, sequences leave and enter the batch first."""
        finished = sum(sequence.is_finished for sequence in self._running)
        regroups = finished >= self._decoder.regroup_share * len(self._running) or not self._fits(self._running)
        if regroups and self._running:
            self._drop_and_preempt()

        logits = []
        if self._running:
            logits.append(self._decoder.decode_step(self._newest_tokens()))

        if regroups:
            while admitted := self._admit():
                logits.append(self._decoder.prefill(self._prompts_of(admitted)))
                self._running += admitted
            self._on_regrouped()

        self._choose_tokens(torch.cat(logits).float())

    def _drop_and_preempt(self) -> None:
        """Drop the finished sequences, and preempt the latest others until the KV cache fits.

        A preempted sequence waits again, and is later prefilled with all the tokens that it has.
        """
        kept = [slot for slot, sequence in enumerate(self._running) if not sequence.is_finished]
        while kept and not self._fits([self._running[slot] for slot in kept]):
            self._waiting.appendleft(self._running[kept.pop()])

        self._decoder.keep(kept)
        self._running = [self._running[slot] for slot in kept]

    @abstractmethod
    def _fits(self, sequences: list[SequenceState]) -> bool:
        """Return whether the KV cache has room for these sequences."""

    @abstractmethod
    def _admit(self) -> list[SequenceState]:
        """Take the sequences of the next prefill from those that wait. There are none if no more may run."""

    @abstractmethod
    def _prompts_of(self, admitted: list[SequenceState]) -> Tensors:
        """Return the inputs of the prefill of these sequences."""

    @abstractmethod
    def _on_regrouped(self) -> None:
        """Update what depends on which sequences are running."""

    @abstractmethod
    def _newest_tokens(self) -> Tensor:
        """Return the token that each running sequence is given next: (running)."""

    @abstractmethod
    def _choose_tokens(self, logits: Tensor) -> None:
        """Append a token to each running sequence, from the `logits` (running, vocabulary)."""


class Limits(NamedTuple):
    """The limits that continuous batching stays within."""

    max_running: int
    """The most sequences that are decoded at once."""
    pass_tokens: int
    """The most tokens that the model computes at once."""
    cache_bytes: float
    """The memory for the KV cache."""
    context_length: int | None


class ContinuousScheduler(Scheduler):
    """Continuous batching: a sequence that has finished makes room for the next, so a long one holds up no other."""

    def __init__(
        self, network: Network, sequences: Sequence[SequenceState], rules: Rules, pick: Picker, limits: Limits
    ) -> None:
        # Sorted, the prompts that are prefilled together have the most in common.
        waiting = sorted((sequence for sequence in sequences if not sequence.is_finished), key=lambda state: state.ids)
        self._paged = PagedDecoder(network, limits.context_length, _shared_prefix_length(waiting), limits.cache_bytes)
        super().__init__(self._paged, waiting)

        self._device = network.device
        self._rules = rules.for_any_batch()
        self._pick = pick
        self._limits = limits
        self._page_hashes: dict[SequenceState, list[bytes]] = {}
        """For each sequence that runs or is about to, the hashes of the pages that it may share with others."""
        if len(waiting) > 1:
            self._paged.measure(waiting[0].ids[0])

    def _fits(self, sequences: list[SequenceState], headroom: int = 0) -> bool:
        """Return whether the KV cache has room for the sequences and `headroom` more tokens of each.

        A single sequence always counts as fitting, since nothing could be preempted in its favour.
        """
        if len(sequences) == 1:
            return True
        lengths = [min(len(state.ids) + headroom, state.max_length) + state.idle_steps for state in sequences]
        page_hashes = [self._page_hashes[state] for state in sequences]
        return self._paged.bytes_for(np.array(lengths, dtype=int), page_hashes) <= self._limits.cache_bytes

    def _admit(self) -> list[SequenceState]:
        token_budget = min(self._limits.pass_tokens, MAX_PREFILL_TOKENS)
        admitted: list[SequenceState] = []
        while self._waiting and len(self._running) + len(admitted) < self._limits.max_running:
            candidate = self._waiting[0]
            self._page_hashes[candidate] = self._paged.cache.page_hashes(np.array(candidate.ids, dtype=np.int64))

            if admitted:
                new_tokens = len(candidate.ids) - _common_length([admitted[-1].ids, candidate.ids])
                if new_tokens > max(token_budget, 0) or not self._same_cached_prefix(admitted[0], candidate):
                    break
            else:
                new_tokens = len(candidate.ids) - self._cached_length(candidate)

            if not self._fits([*self._running, *admitted, candidate], _HEADROOM_TOKENS):
                break
            token_budget -= new_tokens
            admitted.append(self._waiting.popleft())
        return admitted

    def _same_cached_prefix(self, first: SequenceState, second: SequenceState) -> bool:
        """Return whether one prefill of both skips all that is cached of each. If not, they are prefilled apart."""
        return self._cached_length(first) == self._cached_length(second) == self._cached_length(first, second)

    def _cached_length(self, *sequences: SequenceState) -> int:
        """Return how many first tokens a prefill of these sequences would skip."""
        lengths = [len(state.ids) for state in sequences]
        return self._paged.cached_length(lengths, [self._page_hashes[state] for state in sequences])

    def _prompts_of(self, admitted: list[SequenceState]) -> Tensors:
        return pad_with_first_token(admitted)

    def _on_regrouped(self) -> None:
        self._page_hashes = {state: self._page_hashes[state] for state in self._running}
        self._history = upload(pad_with_first_token(self._running)["input_ids"], self._device)

    def _newest_tokens(self) -> Tensor:
        return upload(torch.tensor([sequence.ids[-1] for sequence in self._running]), self._device)

    def _choose_tokens(self, logits: Tensor) -> None:
        self._history = self._rules.advance(self._running, self._history, logits, self._pick)


def _shared_prefix_length(sequences: list[SequenceState]) -> int:
    """Return how many tokens all the prompts begin with.

    A prompt's last token is never counted, since its prefill must compute that to get the next token's logits.
    """
    if len(sequences) < 2:
        return 0
    return _common_length([sequence.ids[:-1] for sequence in sequences])


def _common_length(prompts: list[list[int]]) -> int:
    """Return how many tokens all of these begin with."""
    return len(os.path.commonprefix(prompts))  # noqa: RUF071


class StaticScheduler(Scheduler):
    """Static batching: all the sequences start together, and none takes the place of one that has finished.

    It serves prompts with other inputs besides their tokens, such as images, and rules that count steps or keep state
    for each index of the batch. The rules see the whole batch at every step, while the model computes only the
    sequences that the decoder still holds.
    """

    def __init__(
        self,
        decoder: Decoder,
        sequences: Sequence[SequenceState],
        prompts: Tensors,
        rules: Rules,
        pick: Picker,
        pad_id: int,
    ) -> None:
        """`prompts` is the batch of all the `sequences`, and must fit in memory. Finished ones are fed `pad_id`."""
        super().__init__(decoder, sequences)
        self._sequences = sequences
        self._prompts = prompts
        self._rules = rules
        self._pick = pick
        self._pad_id = pad_id
        self._history = upload(prompts["input_ids"], decoder.device)

    def _fits(self, sequences: list[SequenceState]) -> bool:
        return True

    def _admit(self) -> list[SequenceState]:
        admitted = list(self._waiting)
        self._waiting.clear()
        return admitted

    def _prompts_of(self, admitted: list[SequenceState]) -> Tensors:
        return self._prompts

    def _drop_and_preempt(self) -> None:
        super()._drop_and_preempt()
        self._on_regrouped()  # the decode step that follows needs the slots already

    def _on_regrouped(self) -> None:
        running = set(self._running)
        slots = [slot for slot, sequence in enumerate(self._sequences) if sequence in running]
        self._running_slots = upload(torch.tensor(slots, dtype=torch.long), self._decoder.device)

    def _newest_tokens(self) -> Tensor:
        return self._history[self._running_slots, -1]

    def _choose_tokens(self, logits: Tensor) -> None:
        batch_logits = logits.new_zeros(len(self._sequences), logits.shape[1])
        batch_logits.index_copy_(0, self._running_slots, logits)
        self._history = self._rules.advance(self._sequences, self._history, batch_logits, self._pick_or_pad)

    def _pick_or_pad(self, scores: Tensor, sequences: Sequence[SequenceState]) -> Tensor:
        """Pick a token for each sequence, or the pad token for one that has finished."""
        is_finished = upload(torch.tensor([sequence.is_finished for sequence in sequences]), scores.device)
        return self._pick(scores, sequences).masked_fill(is_finished, self._pad_id)
