"""The paged KV cache, which holds the keys and values of the sequences that are being decoded.

Keys and values are held in pages (as in vLLM, Kwon et al. 2023), so a sequence takes memory and time for its own length
alone, and sequences come and go without a copy of the others. Prompts that agree up to the end of a page share it, as
the samples of one prompt do. A page that isn't full is never shared, so no sequence writes where another reads.

The sequences that have a page are its readers. `paged_attention.py` and `paged_flash.py` write and read the pages.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lit_ft.common.batch import upload

PAGE = 32
"""The number of tokens in a page."""
KERNEL_PAGE = 256
"""The number of tokens in a page that FlashAttention reads. It takes none that is smaller."""
POOL_GROWTH = 1.25  # a pool that is too small grows to this many times what is needed
_TIER_READERS = 1, 8, 64  # the most readers of a page in each tier but the last
_NO_PAGE = -1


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
    """The keys and values of the running sequences, in pages, with whatever their prompts share held once.

    It knows nothing of layers. Each attention call of a pass takes the next two tensors: its keys, then its values.

    Attributes:
        page_size: The number of tokens in a page.
        prefix_length: How many tokens all sequences begin with. It is a multiple of the page size.
        prefix_pages: How many pages at the start of each pool hold that prefix. It is 0 unless a kernel reads the
            cache. The other attributes count pages from the end of these.
        pools: The pages, each (pages, kv heads, page size, head size). Those in use come first.
        lengths: For each sequence, its number of tokens after the prefix.
        page_count: How many pages are in use.
        tier_sizes: The number of pages in each tier, in their order in the pools. A tier's pages have about equally
            many readers and lie together, so that one batched matmul serves them.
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
        self.page_count = 0
        self.tier_sizes: list[int] = []
        self.new_pages = np.zeros(0, dtype=int)
        self._table = np.zeros((0, 0), dtype=int)
        """Each sequence's pages in order, and then `_NO_PAGE`: (sequences, most pages)."""
        self._pages_by_hash: dict[bytes, int] = {}
        """The pages that a new prompt may share."""
        self._prefixes: list[Tensor] = []
        """The prefix's keys and values if they are not in pages, each (kv heads, prefix length, head size)."""
        self._tier_readers = () if for_kernel else _TIER_READERS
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
        last_numbers = self.pages_for(self.lengths)[:, None] - 1
        return np.take_along_axis(self._table, np.minimum(np.arange(last_numbers.max() + 1), last_numbers), 1)

    def page_hashes(self, tokens: np.ndarray) -> list[bytes]:
        """Return a hash for each full page of a prompt after the prefix, which covers all tokens up to the page's end.

        `tokens` is (length, ...), with each token's id and any other input of the model for it.
        """
        digest = hashlib.sha256()
        hashes = []
        for stop in range(self.prefix_length + self.page_size, len(tokens) + 1, self.page_size):
            digest.update(tokens[stop - self.page_size : stop].tobytes())
            hashes.append(digest.digest())
        return hashes

    def count_held(self, page_hashes: Sequence[Sequence[bytes]]) -> int:
        """Return how many first pages are the same in all prompts with these `page_hashes`, and are in the cache."""
        count = 0
        for first, *others in zip(*page_hashes, strict=False):
            if first not in self._pages_by_hash or any(other != first for other in others):
                break
            count += 1
        return count

    def to_device(self, indices: np.ndarray) -> Tensor:
        """Return the indices as a tensor on the cache's device."""
        return upload(torch.from_numpy(indices), self.device)

    def keep(self, slots: list[int]) -> None:
        """Drop every sequence but those at these indices. The next pass frees their pages, unless it shares them."""
        self.lengths = self.lengths[slots]
        self._table = self._table[slots, : self.pages_for(self.lengths).max(initial=0)]

    def begin_pass(self, lengths: np.ndarray, new_hashes: Sequence[Sequence[bytes]] = ()) -> None:
        """Allocate pages for sequences that will have these `lengths`.

        Any beyond the present sequences are new, and `new_hashes` has the `page_hashes` of each of those.
        """
        page_counts = self.pages_for(lengths)
        table = np.full((len(lengths), page_counts.max()), _NO_PAGE)
        table[: len(self._table), : self._table.shape[1]] = self._table

        next_page = self.page_count
        for slot, hashes in enumerate(new_hashes, len(self._table)):
            for number, page_hash in enumerate(hashes):
                if page_hash not in self._pages_by_hash:
                    self._pages_by_hash[page_hash] = next_page
                    next_page += 1
                table[slot, number] = self._pages_by_hash[page_hash]

        is_needed = np.arange(table.shape[1]) < page_counts[:, None]
        is_missing = is_needed & (table == _NO_PAGE)
        table[is_missing] = next_page + np.arange(is_missing.sum())

        places = self._arrange(np.bincount(table[is_needed], minlength=self.page_count))
        self._table = np.where(is_needed, places[table], _NO_PAGE)
        self.lengths = lengths
        self.rewind()

    def _arrange(self, readers: np.ndarray) -> np.ndarray:
        """Free the pages without readers, move as few others as it takes to sort them by tier, and return the places.

        `readers` has the number of readers of each page. The result has its new index, or `_NO_PAGE` if it was freed.
        Pages beyond the present ones are new, and have nothing to copy.
        """
        filled = self.page_count
        used = np.flatnonzero(readers)
        # The pages with one reader come last, because a decode step adds only such pages.
        tiers = -np.searchsorted(self._tier_readers, readers[used])
        tier_at = np.sort(tiers)
        stays = (used < len(used)) & (tier_at.take(used, mode="clip") == tiers)
        moving = used[~stays][np.argsort(tiers[~stays], kind="stable")]

        places = np.full(len(readers), _NO_PAGE)
        places[used[stays]] = used[stays]
        places[moving] = np.flatnonzero(places[: len(used)] == _NO_PAGE)

        self.page_count = len(used)
        self.tier_sizes = np.unique(tiers, return_counts=True)[1].tolist()
        self.new_pages = places[filled:]
        if self.pools and self.prefix_pages + self.page_count > len(self.pools[0]):
            self._grow_pools(filled)
        self._copy_pages(moving[moving < filled], places)

        if len(moving) or len(used) < len(readers):
            pages = self._pages_by_hash.items()
            self._pages_by_hash = {page_hash: int(places[page]) for page_hash, page in pages if readers[page]}
        return places

    def _copy_pages(self, pages: np.ndarray, places: np.ndarray) -> None:
        """Copy each of the `pages` to its entry in `places`. One may take the place of another that is copied."""
        if not len(pages):
            return
        sources = self.to_device(self.prefix_pages + pages)
        destinations = self.to_device(self.prefix_pages + places[pages])
        for pool in self.pools:
            pool.index_copy_(0, destinations, pool.index_select(0, sources))

    def rewind(self) -> None:
        """Have the next attention call be the first of its pass."""
        self._next_pool = 0

    def _grow_pools(self, filled_pages: int) -> None:
        """Replace the pools by larger ones, one at a time, so that only one is ever held twice."""
        filled = self.prefix_pages + filled_pages
        needed = self.prefix_pages + self.page_count
        capacity = max(needed, int(min(POOL_GROWTH * needed, self._max_bytes / self.page_bytes)))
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
        pool = states.new_empty(self.prefix_pages + self.page_count, kv_heads, self.page_size, head_size)
        self.pools.append(pool)

        prefix = states[:, : self.prefix_length]
        if self.prefix_pages:
            pool[: self.prefix_pages] = prefix.unflatten(1, (-1, self.page_size)).transpose(0, 1)
        elif self.prefix_length:
            self._prefixes.append(prefix.clone())

    def next_pages(self, states: Tensor) -> Tensor:
        """Return the pages in use after the prefix, in the pool that `next_pool` would return."""
        return self.next_pool(states)[self.prefix_pages : self.prefix_pages + self.page_count]

    def next_prefix(self) -> list[Tensor]:
        """Return the prefix's keys and values for the next attention call, or nothing if no prefix is cached.

        Each is (kv heads, prefix length, head size).
        """
        next_two = slice(self._next_pool, self._next_pool + 2)
        if self.prefix_pages:
            return [pool[: self.prefix_pages].transpose(0, 1).flatten(1, 2) for pool in self.pools[next_two]]
        return self._prefixes[next_two]
