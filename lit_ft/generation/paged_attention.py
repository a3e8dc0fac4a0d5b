"""The attention that writes and reads the paged KV cache, in a prefill and in a decode step.

A prefill packs its prompts as a prefix tree: one sequence without padding, in which each shared prefix occurs once. A
`Mask` takes the place of the model's attention mask, and computes the attention itself in `attend`.

In shapes, `group` is the number of query heads that share one key-value head. A page's readers are the sequences that
have it, and a tier is a run of pages with about equally many readers.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ft.compute.attention import Mask, MaskFunction, Scoring, attention_weights, group_heads, ungroup_heads
from lit_ft.compute.cuda.attention import mask_for
from lit_ft.compute.tree import Tree
from lit_ft.generation.cache import PAGE, KVCache


class PrefillMask(Mask):
    """Attention for prompts packed as one prefix tree, which also writes their keys and values to the cache."""

    def __init__(self, kv_cache: KVCache, cached: int, tree: Tree, rule: MaskFunction, device: torch.device) -> None:
        """The `tree` lacks the first `cached` tokens of the prompts, which are the same in all and are in the cache.

        They are the cache's prefix and perhaps whole pages after it. `rule` is the model's mask function for this kind
        of layer, which says what keys a query may see.
        """
        self.tree = tree
        self._tree_mask = mask_for(tree.with_prefix(cached) if cached else tree, rule, device)
        self._cache = kv_cache
        self._cached = cached

        prompt_count = len(tree.index)
        page_table = kv_cache.page_table()[-prompt_count:]
        cached_pages = max(cached - kv_cache.prefix_length, 0) // kv_cache.page_size
        self._cached_pages = kv_cache.to_device(page_table[0, :cached_pages]) if cached_pages else None
        self._new_pages = kv_cache.to_device(kv_cache.new_pages)

        # A new page is filled from the first prompt that has it. Its unused end repeats the prompt's last token.
        pages, first_entries = np.unique(page_table, return_index=True)
        entries = first_entries[np.searchsorted(pages, kv_cache.new_pages), None]
        prompts, numbers = np.divmod(entries, page_table.shape[1])
        offsets = numbers * kv_cache.page_size + np.arange(kv_cache.page_size)
        offsets = np.minimum(offsets, kv_cache.lengths[-prompt_count:][prompts] - 1)
        self._page_tokens = kv_cache.to_device(tree.index[prompts, offsets + kv_cache.prefix_length - cached])
        """For each position in the new pages, its token's index in the packed sequence: (new pages, page size)."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Cache the keys and values (kv heads, tokens, head size), and return (tokens, heads, head size).

        `query` is (heads, tokens, head size). `scoring` holds the layer's options for its scores, such as their scale.
        """
        prefix = self._cache.next_prefix()
        key = self._write(key, prefix[:1])
        value = self._write(value, prefix[1:])
        if not self._cached:
            return self._tree_mask.attend(query, key, value, scoring)

        # The tree's mask expects a query for every key, so the cached tokens get zeros, whose outputs are dropped.
        return self._tree_mask.attend(F.pad(query, (0, 0, self._cached, 0)), key, value, scoring)[self._cached :]

    def _write(self, states: Tensor, prefix: list[Tensor]) -> Tensor:
        """Store the keys or values (kv heads, tokens, head size), and return them after those of the cached tokens.

        `prefix` has those of the cache's prefix, or is empty.
        """
        pages = self._cache.next_pages(states)
        pages.index_copy_(0, self._new_pages, states[:, self._page_tokens].transpose(0, 1))
        if not self._cached:
            return states

        parts = [*prefix]
        if self._cached_pages is not None:
            parts.append(pages.index_select(0, self._cached_pages).transpose(0, 1).flatten(1, 2))
        return torch.cat([*parts, states], 1)


class _Reads(NamedTuple):
    """The indices by which a decode step's attention goes from sequences to reads, and back.

    A read is one sequence's use of one key-value head of one page. Reads are in the order (pages, kv heads, readers),
    and each page is padded to the most readers in its tier.
    """

    tier_sizes: list[int]
    """The number of reads in each tier."""
    queries: Tensor
    """For each read, the index of its queries among (sequences, kv heads)."""
    by_sequence: Tensor
    """Rearranges blocks of PAGE scores from (reads, group) to (kv heads, sequences, group, most pages)."""
    by_page: Tensor
    """Rearranges them back."""
    summands: Tensor
    """The reads without their padding, in the order (sequences, kv heads, pages)."""
    first_summands: Tensor
    """Where those of each of (sequences, kv heads) begin."""


def _reads_of(kv_cache: KVCache, page_table: np.ndarray, kv_heads: int, group: int) -> _Reads:
    """Work out the reads of a decode step for layers with these numbers of heads. `page_table` is the cache's."""
    sequences, most_pages = page_table.shape
    page_counts = kv_cache.pages_for(kv_cache.lengths)
    is_real = np.arange(most_pages) < page_counts[:, None]
    pages = page_table[is_real]

    # Number each page's readers from 0.
    readers = np.bincount(pages)
    ranks = np.zeros_like(page_table)
    ranks[is_real] = pages.argsort().argsort() - (readers.cumsum() - readers)[pages]

    tier_pages = np.array(kv_cache.tier_sizes)
    tier_readers = np.maximum.reduceat(readers, tier_pages.cumsum() - tier_pages)
    tier_sizes = tier_pages * kv_heads * tier_readers
    padded_readers = tier_readers.repeat(tier_pages)
    first_reads = kv_heads * (padded_readers.cumsum() - padded_readers)

    # These have the shape (sequences, kv heads, most pages).
    heads = np.arange(kv_heads)[:, None]
    reads = (first_reads[page_table] + ranks)[:, None] + heads * padded_readers[page_table][:, None]
    is_summand = np.broadcast_to(is_real[:, None], reads.shape)

    summands = reads[is_summand]
    origins = np.zeros((3, tier_sizes.sum()), dtype=int)  # the padding takes any, since its results are never used
    origins[:, summands] = np.nonzero(is_summand)
    sequence, head, number = origins
    summand_counts = page_counts.repeat(kv_heads)
    first_summands = summand_counts.cumsum() - summand_counts

    member = np.arange(group)
    queries = sequence * kv_heads + head
    by_sequence = reads.swapaxes(0, 1)[:, :, None] * group + member[:, None]
    by_page = ((head * sequences + sequence)[:, None] * group + member) * most_pages + number[:, None]
    indices = queries, by_sequence, by_page, summands, first_summands
    return _Reads(tier_sizes.tolist(), *(kv_cache.to_device(index.ravel()) for index in indices))


class DecodeMask(Mask):
    """Attention for one new token of each sequence, which sees the shared prefix and that sequence's pages.

    Each page is multiplied where it lies, once for all its readers. Only the scores, which are far smaller, are
    rearranged by sequence. All sequences read the prefix in one matmul (as in Hydragen, Juravsky et al. 2024). This is
    plain PyTorch for any device, over a cache that is not laid out for a kernel.
    """

    def __init__(self, kv_cache: KVCache, rule: MaskFunction, device: torch.device) -> None:
        """`rule` is the model's mask function for this kind of layer, such as a sliding window."""
        page_table = kv_cache.page_table()  # the bias hides the pages that repeat
        newest = kv_cache.lengths - 1

        self._cache = kv_cache
        self._new_pages = kv_cache.to_device(kv_cache.new_pages) if len(kv_cache.new_pages) else None
        self._last_pages = kv_cache.to_device(page_table[:, -1])
        self._newest_slots = kv_cache.to_device(newest % PAGE)  # each new token's position in its page

        query_positions = kv_cache.to_device(newest)[:, None] + kv_cache.prefix_length
        key_positions = torch.arange(kv_cache.prefix_length + page_table.shape[1] * PAGE, device=device)[None]
        zero = query_positions.new_zeros(())  # stands for the batch and the head, which no rule looks at
        is_visible = (key_positions <= query_positions) & rule(zero, zero, query_positions, key_positions)
        bias = torch.where(is_visible, 0.0, -torch.inf)[:, None]

        # Each is computed once for all the layers that agree in their dtype, or in their numbers of heads.
        self._bias_in = cache(bias.to)
        self._reads_for = cache(partial(_reads_of, kv_cache, page_table))

    def _write(self, states: Tensor) -> Tensor:
        """Store the new keys or values (kv heads, sequences, head size), and return all their pages in use."""
        pages = self._cache.next_pages(states)
        if self._new_pages is not None:
            pages.index_fill_(0, self._new_pages, 0)  # uninitialized memory may hold NaN, which masking doesn't cancel
        pages[self._last_pages, :, self._newest_slots] = states.transpose(0, 1)
        return pages

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Cache the new keys and values (kv heads, sequences, head size), and return (sequences, heads, head size)."""
        kv_heads, sequences, _ = key.shape
        group = len(query) // kv_heads
        prefix = self._cache.next_prefix()
        prefix_length = self._cache.prefix_length
        key_pages = self._write(key)
        value_pages = self._write(value)
        reads = self._reads_for(kv_heads, group)

        # Score each page against its readers' queries: (reads, group, PAGE).
        queries = query.transpose(0, 1).contiguous().view(sequences * kv_heads, group, -1)
        queries = queries.index_select(0, reads.queries)
        page_scores = self._multiply_pages(queries, key_pages.mT, reads, _score_scale(scoring))

        # Line the scores up for the softmax: (kv heads, sequences × group, keys).
        scores = page_scores.view(-1, PAGE).index_select(0, reads.by_sequence).view(kv_heads, sequences * group, -1)
        if prefix:
            grouped = group_heads(query, kv_heads)
            prefix_scores = torch.baddbmm(key.new_empty(()), grouped, prefix[0].mT, beta=0, alpha=_score_scale(scoring))
            scores = torch.cat([prefix_scores, scores], -1)
        if scoring.softcap:
            scores.tanh_().mul_(scoring.softcap)
        scores = scores.unflatten(1, (sequences, group)).add_(self._bias_in(scores.dtype))
        weights = attention_weights(scores.flatten(1, 2), scoring).to(value.dtype)

        # Weight each page's values, which gives (reads, group, head size), and sum each sequence's pages.
        page_weights = weights[..., prefix_length:].reshape(-1, PAGE).index_select(0, reads.by_page)
        page_outputs = self._multiply_pages(page_weights.view(-1, group, PAGE), value_pages, reads)
        output = F.embedding_bag(reads.summands, page_outputs.flatten(1), reads.first_summands, mode="sum")
        output = output.view(sequences, len(query), -1)
        if prefix:
            output = output + ungroup_heads(weights[..., :prefix_length] @ prefix[1], group)
        return output

    def _multiply_pages(self, inputs: Tensor, pages: Tensor, reads: _Reads, scale: float = 1.0) -> Tensor:
        """Multiply each read's `inputs` (reads, group, m) by its matrix in `pages` (pages, kv heads, m, n), and scale.

        It takes one matmul for each tier, and returns (reads, group, n).
        """
        products = inputs.new_empty(*inputs.shape[:2], pages.shape[-1])
        tiers = zip(
            pages.split_with_sizes(self._cache.tier_sizes),
            inputs.split_with_sizes(reads.tier_sizes),
            products.split_with_sizes(reads.tier_sizes),
            strict=True,
        )
        for tier_pages, tier_inputs, tier_products in tiers:
            matrices = tier_pages.flatten(0, 1)
            batch, inner, outer = matrices.shape
            tier_products.view(batch, -1, outer).baddbmm_(
                tier_inputs.view(batch, -1, inner), matrices, beta=0, alpha=scale
            )
        return products


def _score_scale(scoring: Scoring) -> float:
    """Return the factor of the dot products before any soft cap.

    The matmul itself applies it, before the products are rounded, since otherwise they could overflow in fp16.
    """
    return scoring.scale / (scoring.softcap or 1)
