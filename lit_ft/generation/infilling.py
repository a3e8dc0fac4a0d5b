"""Decoding without a KV cache, by a whole forward pass for each token.

It fills in blanks, which are unknown tokens inside a prompt, such as the missing residues of a protein. It also serves
a user's module that has no `generate`.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lit_ft.common.batch import Tensors, per_token_inputs, select_inputs
from lit_ft.common.errors import UsageError
from lit_ft.compute.network import Network
from lit_ft.generation.rules import Rules
from lit_ft.generation.sampler import SamplingParams
from lit_ft.generation.sequence import SequenceState, move_padding_right
from lit_ft.parallel import Backend

_SUPPORTED_SETTINGS = ("max_new_tokens", "do_sample", "temperature", "top_k", "top_p")


def uncached_rules(params: SamplingParams) -> Rules:
    """Return the logits processors for these parameters, and refuse those that need the model's own `generate`."""
    settings = params.to_settings()
    settings.pop("eos_token_id", None)  # each sequence checks its stop tokens itself
    if settings.get("repetition_penalty") == 1:  # which is no penalty
        del settings["repetition_penalty"]
    if unsupported := [name for name in settings if name not in _SUPPORTED_SETTINGS]:
        raise UsageError(
            f"model.generation.{unsupported[0]} needs a model's own `generate`. "
            f"Here there are {', '.join(_SUPPORTED_SETTINGS)}."
        )

    warpers = LogitsProcessorList()
    if temperature := settings.get("temperature"):
        warpers.append(TemperatureLogitsWarper(float(temperature)))
    if top_k := settings.get("top_k"):
        warpers.append(TopKLogitsWarper(top_k))
    if top_p := settings.get("top_p"):
        warpers.append(TopPLogitsWarper(float(top_p)))
    return Rules(warpers)


class UncachedDecoder:
    """A `Decoder` for one static batch, which fills each sequence's blanks from left to right.

    A request without blanks is given one after its prompt for each token that it may generate.
    """

    regroup_share = 0.0  # a finished sequence has no blank to compute, so it must leave at once

    def __init__(self, network: Network, backend: Backend | None, sequences: Sequence[SequenceState]) -> None:
        """The `sequences` must be unfinished, and allow the same tokens in their blanks.

        `backend` is that of the ranks that must make every forward pass together, or None if this rank has all weights.
        """
        self.device = network.device
        self._network = network
        self._backend = backend
        self._sequences = sequences
        self._slots = list(range(len(sequences)))
        """The indices, in the batch, of the sequences that are still running."""

    def prefill(self, prompts: Tensors) -> Tensor:
        """Take the left-padded batch, and return the logits of each sequence's first blank: (sequences, vocabulary)."""
        prompts = move_padding_right(prompts)
        appended = torch.tensor([state.tokens_left if state.request.blanks is None else 0 for state in self._sequences])
        widened = {name: F.pad(values, (0, int(appended.max()))) for name, values in per_token_inputs(prompts).items()}

        lengths = prompts["attention_mask"].sum(1, keepdim=True)
        columns = torch.arange(widened["input_ids"].shape[1])
        is_real = columns < lengths + appended[:, None]
        self._inputs = {**prompts, **widened, "attention_mask": is_real.long()}

        self._is_blank = is_real & (columns >= lengths)
        for slot, sequence in enumerate(self._sequences):
            if sequence.request.blanks is not None:
                self._is_blank[slot, list(sequence.request.blanks.positions)] = True
        return self._next_blank_logits()

    def decode_step(self, tokens: Tensor) -> Tensor:
        """Fill each sequence's first blank with one of the `tokens`, and return the logits of its next blank."""
        columns = self._first_blank_columns()
        self._inputs["input_ids"][self._slots, columns] = tokens.cpu()
        self._is_blank[self._slots, columns] = False
        return self._next_blank_logits()

    def keep(self, slots: list[int]) -> None:
        """Drop every running sequence but those at these indices."""
        self._slots = [self._slots[slot] for slot in slots]

    def wait_for_other_ranks(self, filler_id: int) -> None:
        """Make dummy forward passes for as long as any other rank needs this rank's shard of the weights.

        Each is over the one token `filler_id`, and its output is dropped. With unsharded weights there are none.
        """
        filler = {"input_ids": torch.tensor([[filler_id]]), "attention_mask": torch.tensor([[1]])}
        while self._any_rank_has_work(False):
            self._network.states(filler, torch.tensor([[False]]))

    def _any_rank_has_work(self, has_work: bool) -> bool:
        """Return whether this rank `has_work`, or with sharded weights, whether any rank has a forward pass to make."""
        if self._backend is None:
            return has_work
        return bool(self._backend.all_reduce(torch.tensor(int(has_work))))

    def _first_blank_columns(self) -> Tensor:
        """Return the position of each running sequence's first unfilled blank: (running)."""
        return self._is_blank[self._slots].int().argmax(1)

    def _next_blank_logits(self) -> Tensor:
        """Run the model up to each running sequence's first blank, and return its logits: (running, vocabulary)."""
        self._any_rank_has_work(True)  # tells the ranks that have finished to join in
        columns = self._first_blank_columns()
        width = int(columns.max()) + 1
        precedes_blank = torch.arange(width) == columns[:, None] - 1
        inputs = select_inputs(self._inputs, self._slots, width)
        # Each sequence ends before its own blank, so that its length doesn't depend on the other sequences.
        inputs["attention_mask"] = (torch.arange(width) < columns[:, None]).long()
        states = self._network.states(inputs, precedes_blank)
        logits = states.head(states.hidden).float()

        blanks = self._sequences[0].request.blanks
        if blanks is None:
            return logits
        allowed = torch.tensor(blanks.allowed_token_ids, device=logits.device)
        return torch.full_like(logits, -torch.inf).index_copy_(1, allowed, logits[:, allowed])
