"""The paged KV cache, and the attention that writes and reads it in a prefill and in a decode step.

Keys and values are held in pages (as in vLLM, Kwon et al. 2023), so a sequence takes memory and time for its own length
alone, and sequences come and go without a copy of the others. In shapes, `group` is the number of query heads that
share one key-value head.

A prefill packs its prompts as a prefix tree: one sequence without padding, in which each shared prefix occurs once. A
`Mask` takes the place of the model's attention mask, and computes the attention itself in `attend`.
"""

from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from lit_ft.common.batch import upload
from lit_ft.compute.attention import Mask, MaskFunction, Scoring, attention_weights, group_heads, ungroup_heads
from lit_ft.compute.cuda.attention import mask_for
from lit_ft.compute.tree import Tree

PAGE = 32
"""The number of tokens in a page."""
KERNEL_PAGE = 256
"""The number of tokens in a page that FlashAttention reads. It takes none that is smaller."""
_GROWTH = 1.25  # a pool that is too small grows to this many times what is needed


def estimate_bytes_per_token(config: PreTrainedConfig | None, dtype: torch.dtype) -> int:
    """Estimate from a model's config what one token takes in a KV cache. It is 0 for a model without attention.

    Every layer is counted as one with full attention, so the figure errs on the high side.
    """
    if config is None:
        return 0
    if config.is_heterogeneous:
        return dtype.itemsize * sum(map(_cached_values_per_token, config.per_layer_config))
    return dtype.itemsize * getattr(config, "num_hidden_layers", 0) * _cached_values_per_token(config)


def _cached_values_per_token(layer_config: PreTrainedConfig) -> int:
    """Return how many numbers one token's keys and values have in one layer."""
    query_heads = getattr(layer_config, "num_attention_heads", None)
    if not query_heads:
        return 0

    kv_heads = getattr(layer_config, "num_key_value_heads", None) or query_heads
    head_size = getattr(layer_config, "qk_head_dim", None) or getattr(layer_config, "head_dim", None)
    head_size = head_size or getattr(layer_config, "hidden_size", 0) // np.max(query_heads)
    return int(2 * np.max(kv_heads) * np.max(head_size))  # some configs have a list, with a value for each layer


class KVCache:
    """The keys and values of the running sequences, in pages, with their shared prefix held once.

    It knows nothing of layers. Each attention call of a pass takes the next two tensors: its keys, then its values.

    Attributes:
        page_size: The number of tokens in a page.
        prefix_length: How many tokens all sequences begin with. It is a multiple of the page size.
        prefix_pages: How many pages at the start of each pool hold that prefix. It is 0 unless a kernel reads the
            cache. The other attributes count pages from the end of these.
        pools: The pages, each (pages, kv heads, page size, head size). Those in use come first.
        lengths: For each sequence, its number of tokens after the prefix.
        page_owners: For each page in use, the index of its sequence.
        page_numbers: For each page in use, which of its sequence's pages it is.
        new_pages: The pages that the present pass has added.
    """

    def __init__(self, device: torch.device, prefix_length: int, max_bytes: float, for_kernel: bool) -> None:
        """The cache allocates no spare pages beyond `max_bytes`. `for_kernel` lays it out for FlashAttention."""
        self.device = device
        self.page_size = KERNEL_PAGE if for_kernel else PAGE
        self.prefix_length = prefix_length // self.page_size * self.page_size
        self.prefix_pages = self.prefix_length // self.page_size if for_kernel else 0
        self.pools: list[Tensor] = []
        self.lengths = np.zeros(0, dtype=int)
        self.page_owners = np.zeros(0, dtype=int)
        self.page_numbers = np.zeros(0, dtype=int)
        self.new_pages = slice(0, 0)
        self._prefixes: list[Tensor] = []
        """The prefix's keys and values if they are not in pages, each (kv heads, prefix length, head size)."""
        self._max_bytes = max_bytes
        self._next_pool = 0

    @property
    def page_bytes(self) -> int:
        """The memory of one page, over all layers. It is zero before the first pass."""
        return sum(pool[0].nbytes for pool in self.pools)

    def pages_for(self, tokens: np.ndarray) -> np.ndarray:
        """Return how many pages each of these numbers of tokens takes."""
        return -(-tokens // self.page_size)

    def page_table(self) -> np.ndarray:
        """Return each sequence's pages in order, as (sequences, most pages). A shorter one repeats its last page."""
        page_counts = self.pages_for(self.lengths)
        table = np.zeros((len(page_counts), page_counts.max()), dtype=int)
        table[self.page_owners, self.page_numbers] = np.arange(len(self.page_owners))
        return np.take_along_axis(table, np.minimum(np.arange(page_counts.max()), page_counts[:, None] - 1), 1)

    def to_device(self, indices: np.ndarray) -> Tensor:
        """Return the indices as a tensor on the cache's device."""
        return upload(torch.from_numpy(indices), self.device)

    def keep(self, slots: list[int]) -> None:
        """Free the pages of every sequence but those at these indices. The last pages in use move into the gaps."""
        new_slots = np.full(len(self.lengths), -1)
        new_slots[slots] = np.arange(len(slots))
        self.lengths = self.lengths[slots]
        owners = new_slots[self.page_owners]  # -1 marks a freed page

        used = int((owners >= 0).sum())
        gaps = np.flatnonzero(owners[:used] < 0)
        moved = used + np.flatnonzero(owners[used:] >= 0)
        owners[gaps] = owners[moved]
        self.page_numbers[gaps] = self.page_numbers[moved]
        self.page_owners = owners[:used]
        self.page_numbers = self.page_numbers[:used]

        if not len(moved):
            return
        destinations = self.to_device(self.prefix_pages + gaps)
        sources = self.to_device(self.prefix_pages + moved)
        for pool in self.pools:
            pool.index_copy_(0, destinations, pool.index_select(0, sources))

    def begin_pass(self, lengths: np.ndarray) -> None:
        """Allocate pages for sequences that will have these `lengths`. Any beyond the present sequences are new."""
        pages_held = self.pages_for(np.pad(self.lengths, (0, len(lengths) - len(self.lengths))))
        pages_needed = self.pages_for(lengths)
        numbers = np.arange(pages_needed.max())
        new_owners, new_numbers = np.nonzero((pages_held[:, None] <= numbers) & (numbers < pages_needed[:, None]))

        self.new_pages = slice(len(self.page_owners), len(self.page_owners) + len(new_owners))
        self.page_owners = np.concatenate([self.page_owners, new_owners])
        self.page_numbers = np.concatenate([self.page_numbers, new_numbers])
        self.lengths = lengths
        self.rewind()

        if self.pools and self.prefix_pages + len(self.page_owners) > len(self.pools[0]):
            self._grow_pools()

    def rewind(self) -> None:
        """Have the next attention call be the first of its pass."""
        self._next_pool = 0

    def _grow_pools(self) -> None:
        """Replace the pools by larger ones, one at a time, so that only one is ever held twice."""
        filled = self.prefix_pages + self.new_pages.start
        needed = self.prefix_pages + len(self.page_owners)
        capacity = max(needed, int(min(_GROWTH * needed, self._max_bytes / self.page_bytes)))
        for index, pool in enumerate(self.pools):
            self.pools[index] = pool.new_empty(capacity, *pool.shape[1:])
            self.pools[index][:filled] = pool[:filled]

    def next_pool(self, states: Tensor) -> Tensor:
        """Return the next pool of the pass. The first pass creates it.

        `states` (kv heads, tokens, head size) are the keys or values that belong in it.
        """
        if self._next_pool == len(self.pools):
            self._add_pool(states)
        self._next_pool += 1
        return self.pools[self._next_pool - 1]

    def _add_pool(self, states: Tensor) -> None:
        """Create a pool for the first pass's keys or values, and keep the prefix that those begin with."""
        kv_heads, _, head_size = states.shape
        pool = states.new_empty(self.prefix_pages + len(self.page_owners), kv_heads, self.page_size, head_size)
        self.pools.append(pool)

        prefix = states[:, : self.prefix_length]
        if self.prefix_pages:
            pool[: self.prefix_pages] = prefix.unflatten(1, (-1, self.page_size)).transpose(0, 1)
        elif self.prefix_length:
            self._prefixes.append(prefix.clone())

    def next_pages(self, states: Tensor) -> Tensor:
        """Return the sequences' own pages in the pool that `next_pool` would return."""
        return self.next_pool(states)[self.prefix_pages : self.prefix_pages + len(self.page_owners)]

    def next_prefix(self) -> list[Tensor]:
        """Return the prefix's keys and values for the next attention call, or nothing if no prefix is cached.

        Each is (kv heads, prefix length, head size).
        """
        next_two = slice(self._next_pool, self._next_pool + 2)
        if self.prefix_pages:
            return [pool[: self.prefix_pages].transpose(0, 1).flatten(1, 2) for pool in self.pools[next_two]]
        return self._prefixes[next_two]


class PrefillMask(Mask):
    """Attention for prompts packed as one prefix tree, which also writes their keys and values to the cache."""

    def __init__(self, kv_cache: KVCache, cached: int, tree: Tree, rule: MaskFunction, device: torch.device) -> None:
        """The `tree` lacks the first `cached` tokens of the prompts, which the cache holds as its prefix.

        `rule` is the model's mask function for this kind of layer, which says what keys a query may see.
        """
        self.tree = tree
        self._tree_mask = mask_for(tree.with_prefix(cached) if cached else tree, rule, device)
        self._cache = kv_cache
        self._cached = cached

        # The unused end of a sequence's last page repeats its last token.
        owners = kv_cache.page_owners[kv_cache.new_pages, None]
        offsets = kv_cache.page_numbers[kv_cache.new_pages, None] * kv_cache.page_size + np.arange(kv_cache.page_size)
        offsets = np.minimum(offsets, kv_cache.lengths[owners] - 1)
        prompts = owners - owners[0]
        self._page_tokens = kv_cache.to_device(tree.index[prompts, offsets + kv_cache.prefix_length - cached])
        """For each position in the new pages, its token's index in the packed sequence: (new pages, page size)."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Cache the keys and values (kv heads, tokens, head size), and return (tokens, heads, head size).

        `query` is (heads, tokens, head size). `scoring` holds the layer's options for its scores, such as their scale.
        """
        kv_cache = self._cache
        prefix = kv_cache.next_prefix()
        for states in (key, value):
            kv_cache.next_pages(states)[kv_cache.new_pages] = states[:, self._page_tokens].transpose(0, 1)

        if not self._cached:
            return self._tree_mask.attend(query, key, value, scoring)

        # The tree's mask expects a query for every key, so the prefix gets zeros, whose outputs are dropped.
        prefix_key, prefix_value = prefix
        key = torch.cat([prefix_key, key], 1)
        value = torch.cat([prefix_value, value], 1)
        return self._tree_mask.attend(F.pad(query, (0, 0, self._cached, 0)), key, value, scoring)[self._cached :]


class DecodeMask(Mask):
    """Attention for one new token of each sequence, which sees the shared prefix and that sequence's pages.

    Each page is multiplied where it lies. Only the scores, which are far smaller, are rearranged by sequence. All
    sequences read the prefix in one matmul (as in Hydragen, Juravsky et al. 2024). This is plain PyTorch for any
    device, over a cache that is not laid out for a kernel.
    """

    def __init__(self, kv_cache: KVCache, rule: MaskFunction, device: torch.device) -> None:
        """`rule` is the model's mask function for this kind of layer, such as a sliding window."""
        page_counts = kv_cache.pages_for(kv_cache.lengths)
        pages_in_order = np.lexsort((kv_cache.page_numbers, kv_cache.page_owners))
        first_pages = page_counts.cumsum() - page_counts
        newest = kv_cache.lengths - 1

        self._cache = kv_cache
        self._page_table = kv_cache.to_device(kv_cache.page_table())  # the bias hides the pages that repeat
        self._last_pages = self._page_table[:, -1]
        self._pages_in_order = kv_cache.to_device(pages_in_order)
        self._first_pages = kv_cache.to_device(first_pages)
        self._page_owners = kv_cache.to_device(kv_cache.page_owners)
        self._newest_slots = kv_cache.to_device(newest % PAGE)  # each new token's position in its page

        query_positions = kv_cache.to_device(newest)[:, None] + kv_cache.prefix_length
        key_positions = torch.arange(kv_cache.prefix_length + page_counts.max() * PAGE, device=device)[None]
        zero = query_positions.new_zeros(())  # stands for the batch and the head, which no rule looks at
        is_visible = (key_positions <= query_positions) & rule(zero, zero, query_positions, key_positions)
        bias = torch.where(is_visible, 0.0, -torch.inf)[:, None]

        # Each is computed once for all the layers that agree in their dtype, or in their numbers of heads.
        self._bias_in = cache(bias.to)
        device_page_numbers = kv_cache.to_device(kv_cache.page_numbers)
        self._score_orders = cache(partial(_score_orders, self._page_table, self._page_owners, device_page_numbers))

    def _write(self, states: Tensor) -> Tensor:
        """Store the new keys or values (kv heads, sequences, head size), and return all their pages in use."""
        pages = self._cache.next_pages(states)
        new_pages = self._cache.new_pages
        if new_pages.start < new_pages.stop:
            pages[new_pages] = 0  # uninitialized memory may hold NaN, which masking doesn't cancel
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
        by_sequence, by_page = self._score_orders(kv_heads, group)

        # Score each page against its sequence's queries: (pages × kv heads, group, PAGE).
        queries = query.transpose(0, 1).index_select(0, self._page_owners).view(len(key_pages) * kv_heads, group, -1)
        page_scores = _scores(queries, key_pages.flatten(0, 1), scoring)

        # Line the scores up for the softmax: (kv heads, sequences × group, keys).
        scores = page_scores.view(-1, PAGE).index_select(0, by_sequence).view(kv_heads, sequences * group, -1)
        if prefix:
            scores = torch.cat([_scores(group_heads(query, kv_heads), prefix[0], scoring), scores], -1)
        scores = scores.unflatten(1, (sequences, group)).add_(self._bias_in(scores.dtype))
        weights = attention_weights(scores.flatten(1, 2), scoring).to(value.dtype)

        # Weight each page's values, which gives (pages, kv heads, group, head size), and sum each sequence's pages.
        page_weights = weights[..., prefix_length:].reshape(-1, PAGE).index_select(0, by_page)
        page_outputs = page_weights.view(*value_pages.shape[:2], group, PAGE) @ value_pages
        output = F.embedding_bag(self._pages_in_order, page_outputs.flatten(1), self._first_pages, mode="sum")
        output = output.view(sequences, len(query), -1)
        if prefix:
            output = output + ungroup_heads(weights[..., :prefix_length] @ prefix[1], group)
        return output


def _scores(query: Tensor, key: Tensor, scoring: Scoring) -> Tensor:
    """Return the attention scores (batch, queries, keys) of `query` and `key`, each (batch, tokens, head size).

    The matmul itself scales them, before they are rounded, since otherwise they could overflow in fp16.
    """
    cap = scoring.softcap
    scores = torch.baddbmm(query.new_empty(()), query, key.mT, beta=0, alpha=scoring.scale / (cap or 1))
    return scores.tanh_().mul_(cap) if cap else scores


def _score_orders(
    page_table: Tensor, page_owners: Tensor, page_numbers: Tensor, kv_heads: int, group: int
) -> tuple[Tensor, Tensor]:
    """Return the indices that rearrange blocks of PAGE scores from page order to sequence order, and those for back.

    Page order is (pages, kv heads, group), and sequence order is (kv heads, sequences, group, most pages).
    """
    sequences, most_pages = page_table.shape
    head = torch.arange(kv_heads, device=page_table.device)[:, None]
    member = torch.arange(group, device=page_table.device)
    by_sequence = (page_table[:, None] * kv_heads + head[..., None, None]) * group + member[:, None]
    query_index = (head * sequences + page_owners[:, None, None]) * group + member
    by_page = query_index * most_pages + page_numbers[:, None, None]
    return by_sequence.flatten(), by_page.flatten()
