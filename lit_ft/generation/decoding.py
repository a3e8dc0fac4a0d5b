"""The forward passes of decoding: a prefill of the prompts as one prefix tree, then steps over the paged KV cache.

A prefill packs its prompts into one sequence without padding, in which each shared prefix occurs once. A hybrid model
also has mixers: recurrent or convolutional layers, which keep a state for each sequence in place of keys and values.
"""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.batch import Tensors, per_token_inputs, upload
from lit_ft.common.overrides import overriding
from lit_ft.compute.attention import MaskMaker
from lit_ft.compute.cuda.graphs import StepGraphs
from lit_ft.compute.fused.decoding import decoding_overrides
from lit_ft.compute.head import Head
from lit_ft.compute.hybrid.mixers import can_run_packed
from lit_ft.compute.network import Network, Route
from lit_ft.compute.tree import token_keys
from lit_ft.generation.cache import KVCache
from lit_ft.generation.capturing import can_capture, padded_size
from lit_ft.generation.paged_attention import DecodeMask, PrefillMask
from lit_ft.generation.paged_flash import Layout, PagedFlashMask, flash_windows, layout_of
from lit_ft.generation.recurrent import RecurrentCache
from lit_ft.generation.sequence import move_padding_right

_UNLIMITED_CONTEXT = 2**62


class Decoder(Protocol):
    """Runs the model on a batch of sequences that changes over time, and returns their next token's logits."""

    device: torch.device
    regroup_share: float
    """The fraction of its sequences that must have finished before the scheduler drops them and admits others."""

    def prefill(self, prompts: Tensors) -> Tensor:
        """Add left-padded prompts after the present sequences, and return their logits: (prompts, vocabulary)."""

    def decode_step(self, tokens: Tensor) -> Tensor:
        """Add one of the `tokens` (sequences) to each sequence, and return the logits: (sequences, vocabulary)."""

    def keep(self, slots: list[int]) -> None:
        """Drop every sequence but those at these indices."""


def supports_paged_cache(network: Network) -> bool:
    """Return whether `PagedDecoder` can run this model: it and its mixers, if any, must accept packed sequences."""
    return network.route is Route.PACKED and all(map(can_run_packed, network.mixers))


class PagedDecoder:
    """A `Decoder` that keeps keys and values in a paged KV cache, and a hybrid's recurrent states beside it."""

    regroup_share = 1 / 8  # sooner, a prefill would have too few prompts to be efficient

    def __init__(self, network: Network, context_length: int | None, prefix_length: int, max_bytes: float) -> None:
        """All prompts must begin with the same `prefix_length` tokens, and have at least one token after those.

        The cache allocates no spare pages beyond `max_bytes`. A decoder is made and used inside one forward pass of
        the network, during which the weights must not change.
        """
        self.device = network.device
        self._network = network
        self._flash_windows = flash_windows(network, context_length)
        self._step_overrides = decoding_overrides()
        fused_modules = {module for module, _, _ in self._step_overrides}
        uses_graphs = self._flash_windows is not None and can_capture(network, fused_modules)
        self._graphs = StepGraphs() if uses_graphs and not StepGraphs.has_failed else None
        # A recurrent layer must see a whole prompt, so a hybrid can't skip a cached prefix.
        prefix_length = 0 if network.mixers else prefix_length
        self._new_cache = partial(KVCache, network.device, for_kernel=self._flash_windows is not None)
        self.cache = self._new_cache(prefix_length, max_bytes)
        self._page_bytes = 0
        self._recurrent = RecurrentCache(network.mixers, network.device)
        self._last_position = (context_length or _UNLIMITED_CONTEXT) - 1
        self._positions: list[Tensor] = []
        """The position of each sequence's newest token, in one tensor for each group that was admitted together."""

    def measure(self, token: int) -> None:
        """Find out for `bytes_for` what a page and a sequence take, by a pass over this token. It must be the first."""
        ids = torch.tensor([[token]])
        with overriding([(self, "cache", self._new_cache(prefix_length=0, max_bytes=0))]):
            self.prefill({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
            self._page_bytes = self.cache.page_bytes
            self.keep([])

    def bytes_for(self, lengths: np.ndarray, page_hashes: Sequence[Sequence[bytes]]) -> int:
        """Return the memory that sequences of these lengths would take, given the `page_hashes` of their prompts."""
        pages = self.cache.prefix_pages + int(self.cache.pages_for(lengths - self.cache.prefix_length).sum())
        pages -= sum(map(len, page_hashes)) - len(set().union(*page_hashes))
        return pages * self._page_bytes + len(lengths) * self._recurrent.bytes_per_sequence

    def cached_length(self, lengths: Sequence[int], page_hashes: Sequence[Sequence[bytes]]) -> int:
        """Return how many first tokens a prefill of these prompts skips, since all have them and they are cached.

        A prompt's last token is never among them, because that gives the next token's logits.
        """
        kv_cache = self.cache
        if self._network.mixers or not kv_cache.pools:
            return 0
        held_pages = kv_cache.count_held(page_hashes)
        pages_before_last = (min(lengths) - 1 - kv_cache.prefix_length) // kv_cache.page_size
        return kv_cache.prefix_length + min(held_pages, pages_before_last) * kv_cache.page_size

    def prefill(self, prompts: Tensors) -> Tensor:
        """Add left-padded prompts after the present sequences, and return their logits: (prompts, vocabulary)."""
        prompts = move_padding_right(prompts)
        inputs = self._network.with_positions(prompts)
        is_real = inputs["attention_mask"].bool()
        lengths = is_real.sum(1)
        columns = torch.arange(is_real.shape[1], device=is_real.device)
        is_last = columns == lengths[:, None] - 1

        # A prompt may be longer than a table of position embeddings. It gets no tokens, and must not fail the others.
        inputs = {"position_ids": columns.clamp(max=self._last_position).expand_as(is_real), **inputs}
        self._positions.append(upload(inputs["position_ids"][is_last], self.device))

        host_lengths = lengths.cpu().numpy()
        prompt_tokens = zip(token_keys(prompts), host_lengths, strict=True)
        page_hashes = [self.cache.page_hashes(tokens[:length]) for tokens, length in prompt_tokens]
        cached = self.cached_length(host_lengths.tolist(), page_hashes)
        inputs |= {name: inputs[name][:, cached:] for name in [*per_token_inputs(inputs), "attention_mask"]}
        is_last = is_last[:, cached:]

        all_lengths = np.concatenate([self.cache.lengths, host_lengths - self.cache.prefix_length])
        self.cache.begin_pass(all_lengths, page_hashes)
        make_mask = partial(PrefillMask, self.cache, cached)
        # `packed_index` (prompts, width) says where each token lies in the packed sequence.
        output, packed_index = self._network.run_packed(inputs, is_last, make_mask, self._recurrent.for_prefill)

        self._head = Head(self._network.model, output)
        return self._head(output.last_hidden_state[0, upload(packed_index[is_last], self.device)])

    def decode_step(self, tokens: Tensor) -> Tensor:
        """Add one of the `tokens` (sequences) to each sequence, and return the logits: (sequences, vocabulary)."""
        # A finished sequence may stay in the batch for a while, and so pass the end of the context.
        positions = (torch.cat(self._positions) + 1).clamp(max=self._last_position)
        self._positions = [positions]
        self.cache.begin_pass(self.cache.lengths + 1)

        count = len(tokens)
        if self._flash_windows is None:
            return self._head(self._run_step(tokens, positions, partial(DecodeMask, self.cache)))
        if self._graphs is None:
            return self._head(self._run_flash_step(tokens, positions, *layout_of(self.cache, np.arange(count))))

        # The padding repeats the last sequence, and so writes the same keys and values to the same place.
        slots = np.minimum(np.arange(padded_size(count)), count - 1)
        device_slots = self.cache.to_device(slots)
        inputs = tokens[device_slots], positions[device_slots], *layout_of(self.cache, slots, padded_size)
        return self._head(self._graphs.run(self._run_flash_step, inputs, self.cache.pools)[:count])

    def _run_step(self, tokens: Tensor, positions: Tensor, make_mask: MaskMaker) -> Tensor:
        """Run the backbone on one token of each sequence, and return the hidden states: (sequences, hidden)."""
        packed = {"input_ids": tokens[None], "position_ids": positions[None]}
        with overriding(self._step_overrides), overriding(self._recurrent.for_decode_step()):
            return self._network.run_packed_inputs(packed, make_mask).last_hidden_state[0]

    def _run_flash_step(self, tokens: Tensor, positions: Tensor, *layout: Tensor) -> Tensor:
        """Run a step with FlashAttention, as a function of tensors alone. The last of them are a `Layout`."""
        assert self._flash_windows is not None
        mask = PagedFlashMask(self.cache, self._flash_windows, Layout(*layout))
        return self._run_step(tokens, positions, lambda rule, device: mask)

    def keep(self, slots: list[int]) -> None:
        """Drop every sequence but those at these indices."""
        self.cache.keep(slots)
        self._recurrent.keep(slots)
        self._positions = [torch.cat(self._positions)[slots]]
