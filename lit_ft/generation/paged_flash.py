"""A decode step's attention on a GPU: FlashAttention's kernel, which reads the paged KV cache where it lies.

It takes one launch for a layer, whatever the lengths. The kernel needs a cache with a layout of its own, so it is used
for all the layers of a model or for none. That is decided before the first prefill, by a probe: a pass over one token,
in which each layer shows its attention, and the kernel must match plain PyTorch in a trial for that kind of attention.

A window is the number of earlier tokens that a token sees, or -1 if it sees all.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_ft._compat.torch import flash_forward
from lit_ft.common.batch import upload
from lit_ft.common.overrides import overriding
from lit_ft.compute.attention import Mask, MaskFunction, Scoring, first_visible
from lit_ft.compute.cuda.attention import HEAD_DIM_MULTIPLE, MAX_FLASH_HEAD_DIM, has_attention_kernels
from lit_ft.compute.cuda.flash import sliding_window
from lit_ft.compute.cuda.trial import passes_trial
from lit_ft.compute.hybrid.mixers import tree_overrides
from lit_ft.compute.network import Network
from lit_ft.compute.tree import build_tree
from lit_ft.generation.cache import KERNEL_PAGE, KVCache

PAGED_FLASH = "FlashAttention over the paged KV cache"

# The cache on which the kernel is tried: pages out of order, of which the first is a shared prefix.
_TRIAL_PAGE_TABLE = (0, 3, 1), (0, 2, 2), (0, 0, 0)
_TRIAL_LENGTHS = 2 * KERNEL_PAGE + 9, KERNEL_PAGE + 1, 5
_TRIAL_WINDOW = 20


def may_use_flash(network: Network) -> bool:
    """Return whether the network's device and dtype allow the kernel. Its layers may still rule it out."""
    is_16_bit = network.compute_dtype in (torch.float16, torch.bfloat16)
    return is_16_bit and has_attention_kernels(network.device)


def flash_windows(network: Network, context_length: int | None) -> list[int] | None:
    """Return the window of each attention call of a pass, in order, or None unless the kernel can compute them all."""
    if context_length is None or not may_use_flash(network):
        return None

    windows: list[int | None] = []
    zero = torch.zeros(1, 1, dtype=torch.long)
    tree = build_tree(zero.numpy()[..., None], np.array([1]))
    with overriding(tree_overrides(network.mixers, tree, network.device)):
        network.run_packed_inputs({"input_ids": zero, "position_ids": zero}, partial(_Probe, windows, context_length))
    known = [window for window in windows if window is not None]
    return known if len(known) == len(windows) else None


class _Probe(Mask):
    """Computes no attention, but adds each layer's window to a list, or None if the kernel can't take the layer."""

    def __init__(
        self, windows: list[int | None], context_length: int, rule: MaskFunction, device: torch.device
    ) -> None:
        positions = np.arange(context_length)
        self._window = sliding_window(first_visible(rule, positions), positions)
        self._windows = windows

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Note the layer's window, and return zeros of the shape (tokens, heads, head size)."""
        is_usable = self._window is not None and _takes(query, key, value, scoring)
        self._windows.append(self._window if is_usable else None)
        return value.new_zeros(query.shape[1], len(query), value.shape[-1])


class Layout(NamedTuple):
    """All that a decode step's attention needs to know of its sequences, as tensors on the device."""

    page_table: Tensor
    """Each sequence's pages in order: (sequences, most pages). It is in int32, like the next three."""
    lengths: Tensor
    """Each sequence's number of keys, the new one included: (sequences)."""
    query_bounds: Tensor
    """The cumulative numbers of queries, from 0: (sequences + 1)."""
    key_bounds: Tensor
    """The same for the keys."""
    newest: Tensor
    """Each new token's page, and its position in that page: (2, sequences)."""


def layout_of(kv_cache: KVCache, slots: np.ndarray, pad: Callable[[int], int] = int) -> Layout:
    """Return the layout of the sequences at these indices, which may repeat. `pad` may widen the page table."""
    prefix_pages = np.tile(np.arange(kv_cache.prefix_pages), (len(slots), 1))
    page_table = np.hstack([prefix_pages, kv_cache.prefix_pages + kv_cache.page_table()[slots]])
    width = page_table.shape[1]
    page_table = np.pad(page_table, ((0, 0), (0, pad(width) - width)), mode="edge")
    return _upload_layout(page_table, kv_cache.prefix_length + kv_cache.lengths[slots], kv_cache.device)


def _upload_layout(page_table: np.ndarray, lengths: np.ndarray, device: torch.device) -> Layout:
    """Return the layout for one query of each sequence. A shorter sequence repeats its last page in the table."""
    arrays = page_table, lengths, np.arange(len(lengths) + 1), np.pad(lengths.cumsum(), (1, 0))
    table, key_counts, query_bounds, key_bounds = (upload(torch.from_numpy(array).int(), device) for array in arrays)
    newest = np.stack([page_table[:, -1], (lengths - 1) % KERNEL_PAGE])
    return Layout(table, key_counts, query_bounds, key_bounds, upload(torch.from_numpy(newest), device))


def _run_kernel(query: Tensor, pools: Sequence[Tensor], layout: Layout, scale: float, window: int) -> Tensor:
    """Attend from `query`, (sequences, heads, head size), to the pools of keys and values, and return that shape."""
    inputs = query, *(pool.transpose(1, 2) for pool in pools)
    most_keys = layout.page_table.shape[1] * KERNEL_PAGE  # a bound that depends on shapes alone, as a graph needs
    bounds = layout.query_bounds, layout.key_bounds, 1, most_keys
    options = {"scale": scale, "window_size_left": window, "seqused_k": layout.lengths}
    return flash_forward(inputs, bounds, 0.0, block_table=layout.page_table, **options)[0]


class PagedFlashMask(Mask):
    """Attention for one new token of each sequence. One instance serves all the layers of one pass."""

    def __init__(self, kv_cache: KVCache, windows: Sequence[int], layout: Layout) -> None:
        """`windows` is the result of `flash_windows`."""
        kv_cache.rewind()  # a step is run twice when it is captured
        self._cache = kv_cache
        self._windows = iter(windows)
        self._layout = layout
        self._newest_pages, self._newest_slots = layout.newest

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Cache the new keys and values (kv heads, sequences, head size), and return (sequences, heads, head size)."""
        pools = []
        for states in (key, value):
            pool = self._cache.next_pool(states)
            pool[self._newest_pages, :, self._newest_slots] = states.transpose(0, 1)
            pools.append(pool)
        return _run_kernel(query.transpose(0, 1), pools, self._layout, scoring.scale, next(self._windows))


def _takes(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> bool:
    """Return whether the kernel supports a layer with these inputs of `Mask.attend`, and passes its trial for it."""
    head_dim = key.shape[-1]
    has_plain_scores = scoring.softcap is None and scoring.sinks is None and not scoring.dropout
    has_known_heads = value.shape[-1] == head_dim <= MAX_FLASH_HEAD_DIM and head_dim % HEAD_DIM_MULTIPLE == 0
    if not (has_plain_scores and has_known_heads) or value.dtype == torch.float32 or query.stride(-1) != 1:
        return False

    variant = len(query), len(key), head_dim, value.dtype
    results = partial(_trial_results, len(query), value)
    return passes_trial(PAGED_FLASH, variant, partial(results, uses_kernel=True), partial(results, uses_kernel=False))


def _trial_results(query_heads: int, like: Tensor, uses_kernel: bool) -> list[Tensor]:
    """Compute attention without and with a window for fixed random inputs, by the kernel or else on the host in fp32.

    `like` has the layer's dtype and device, and its shape of (kv heads, tokens, head size).
    """
    kv_heads, _, head_dim = like.shape
    page_table = np.array(_TRIAL_PAGE_TABLE)
    scale = head_dim**-0.5
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(len(page_table), query_heads, head_dim, generator=generator).to(like.dtype)
    pools = torch.randn(2, page_table.max() + 1, kv_heads, KERNEL_PAGE, head_dim, generator=generator).to(like.dtype)

    results: list[Tensor] = []
    for window in (-1, _TRIAL_WINDOW):
        if uses_kernel:
            layout = _upload_layout(page_table, np.array(_TRIAL_LENGTHS), like.device)
            results += _run_kernel(query.to(like), pools.to(like).unbind(), layout, scale, window).unbind()
            continue

        for own_query, pages, length in zip(query.float(), page_table, _TRIAL_LENGTHS, strict=True):
            first = 0 if window < 0 else max(length - 1 - window, 0)
            key, value = pools[:, pages].transpose(1, 2).flatten(2, 3)[:, :, first:length].float()
            weights = (own_query.view(kv_heads, -1, head_dim) @ key.mT * scale).softmax(-1)
            results.append((weights @ value).flatten(0, 1).to(like.device))
    return results
