"""The keys and values that decoding keeps, and the masks that write and read them.

They are held in pages (as in vLLM, Kwon et al. 2023), so a row takes memory and time for its own length alone, and rows
come and go without a copy of the others.
"""

from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ft.common.batch import upload
from lit_ft.compute.attention import Mask, Rule, Scoring, attention_weights, grouped, ungrouped
from lit_ft.compute.cuda.attention import mask_for
from lit_ft.compute.tree import Tree

PAGE = 32  # tokens
_GROWTH = 1.25


def pages_for(tokens: np.ndarray) -> np.ndarray:
    return -(-tokens // PAGE)


class KVCache:
    """Has two tensors for each attention call of a pass. The first `prefix` tokens of all rows are held once."""

    def __init__(self, device: torch.device, prefix: int = 0, most_bytes: float = np.inf) -> None:
        """It keeps no spare pages beyond `most_bytes`."""
        self.device, self.prefix, self._most_bytes = device, prefix, most_bytes
        self.shared: list[Tensor] = []
        """Each is (key heads, prefix, size)."""
        self.own: list[Tensor] = []
        """Each is (pages, key heads, tokens of a page, size). The pages in use come first."""
        self.lengths = np.zeros(0, dtype=int)
        """Each row's tokens after the prefix."""
        self.owners, self.numbers = np.zeros((2, 0), dtype=int)
        """For each page in use, its row, and which of that row's pages it is."""

    @property
    def page_bytes(self) -> int:
        return sum(one[0].nbytes for one in self.own)

    def indices(self, array: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(array), self.device)

    def keep(self, rows: list[int]) -> None:
        """The last pages move into the gaps."""
        renumbered = np.full(len(self.lengths), -1)
        renumbered[rows] = np.arange(len(rows))
        self.lengths, self.owners = self.lengths[rows], renumbered[self.owners]
        used = int((self.owners >= 0).sum())
        gaps, last = np.flatnonzero(self.owners[:used] < 0), used + np.flatnonzero(self.owners[used:] >= 0)
        self.owners[gaps], self.numbers[gaps] = self.owners[last], self.numbers[last]
        self.owners, self.numbers = self.owners[:used], self.numbers[:used]
        to, source = self.indices(gaps), self.indices(last)
        for pool in self.own:
            pool.index_copy_(0, to, pool.index_select(0, source))

    def begin_pass(self, lengths: np.ndarray) -> None:
        """Give pages to rows that will have these lengths. Any beyond the present rows are new."""
        had = pages_for(np.pad(self.lengths, (0, len(lengths) - len(self.lengths))))
        wanted = pages_for(lengths)
        held = np.arange(wanted.max())
        owners, numbers = np.nonzero((had[:, None] <= held) & (held < wanted[:, None]))
        self.new_pages = slice(len(self.owners), len(self.owners) + len(owners))
        self.owners, self.numbers = np.concatenate([self.owners, owners]), np.concatenate([self.numbers, numbers])
        self.lengths, self._at, needed = lengths, 0, len(self.owners)
        if self.own and needed > len(self.own[0]):
            room = max(needed, int(min(_GROWTH * needed, self._most_bytes / self.page_bytes)))
            for at, pool in enumerate(self.own):
                self.own[at] = pool.new_empty(room, *pool.shape[1:])
                self.own[at][: self.new_pages.start] = pool[: self.new_pages.start]

    def next_pages(self, like: Tensor) -> Tensor:
        """The pages in use, for the keys or values that come next in the pass."""
        if self._at == len(self.own):
            self.own.append(like.new_empty(len(self.owners), len(like), PAGE, like.shape[2]))
        self._at += 1
        return self.own[self._at - 1][: len(self.owners)]

    def next_shared(self) -> list[Tensor]:
        """The prefix's keys and values for the attention call that comes next."""
        return self.shared[self._at : self._at + 2]


class PromptMask(Mask):
    """For prompts as one tree, without their first `known` tokens, which the cache has."""

    def __init__(self, past: KVCache, known: int, tree: Tree, rule: Rule, device: torch.device) -> None:
        self.tree, self._mask = tree, mask_for(tree.after(known) if known else tree, rule, device)
        rows = past.owners[past.new_pages, None]
        places = np.minimum(past.numbers[past.new_pages, None] * PAGE + np.arange(PAGE), past.lengths[rows] - 1)
        tokens = tree.index[rows - rows[0], places + past.prefix - known]
        self._past, self._known, self._tokens = past, known, past.indices(tokens)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        past, shared = self._past, self._past.next_shared()
        for part in (key, value):
            past.next_pages(part)[past.new_pages] = part[:, self._tokens].transpose(0, 1)
        if not self._known:
            past.shared += [part[:, : past.prefix].clone() for part in (key, value) if past.prefix]
            return self._mask.attend(query, key, value, scoring)
        key, value = (torch.cat(pair, 1) for pair in zip(shared, (key, value), strict=True))
        return self._mask.attend(F.pad(query, (0, 0, self._known, 0)), key, value, scoring)[self._known :]


class StepMask(Mask):
    """One new token for each row, which sees the prefix and that row's past.

    Each page is multiplied where it lies. Only the scores, which are far smaller, are laid out by rows. All rows read
    the prefix in one matmul (as in Hydragen, Juravsky et al. 2024).
    """

    def __init__(self, past: KVCache, rule: Rule, device: torch.device) -> None:
        counts, newest = pages_for(past.lengths), past.lengths - 1
        by_row, starts = np.lexsort((past.numbers, past.owners)), counts.cumsum() - counts
        table = by_row[starts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)]
        self._table, self._by_row, self._starts = map(past.indices, (table, by_row, starts))
        self._owners, numbers, self._slots = map(past.indices, (past.owners, past.numbers, newest % PAGE))
        own = past.indices(newest)[:, None] + past.prefix
        keys, zero = torch.arange(past.prefix + counts.max() * PAGE, device=device)[None], own.new_zeros(())
        bias = torch.where((keys <= own) & rule(zero, zero, own, keys), 0.0, -torch.inf)[:, None]
        self._past, self._bias = past, cache(bias.to)
        self._layout = cache(partial(_layout, self._table, self._owners, numbers))

    def _pages_with(self, new: Tensor) -> Tensor:
        pages, fresh = self._past.next_pages(new), self._past.new_pages
        if fresh.start < fresh.stop:
            pages[fresh] = 0  # a weight of zero doesn't cancel what isn't finite
        pages[self._table[:, -1], :, self._slots] = new.transpose(0, 1)
        return pages

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        (heads, rows, _), group, shared = key.shape, len(query) // len(key), self._past.next_shared()
        keys, values, (to_rows, to_pages) = self._pages_with(key), self._pages_with(value), self._layout(heads, group)
        queries = query.transpose(0, 1).index_select(0, self._owners).view(len(keys) * heads, group, -1)
        by_page = _scores(queries, keys.flatten(0, 1), scoring)
        scores = by_page.view(-1, PAGE).index_select(0, to_rows).view(heads, rows * group, -1)
        if shared:
            scores = torch.cat([_scores(grouped(query, heads), shared[0], scoring), scores], -1)
        scores = scores.unflatten(1, (rows, group)).add_(self._bias(scores.dtype))
        weights, prefix = attention_weights(scores.flatten(1, 2), scoring).to(value.dtype), self._past.prefix
        parts = (
            weights[..., prefix:].reshape(-1, PAGE).index_select(0, to_pages).view(*values.shape[:2], group, PAGE)
            @ values
        )
        output = F.embedding_bag(self._by_row, parts.flatten(1), self._starts, mode="sum").view(rows, len(query), -1)
        return output + ungrouped(weights[..., :prefix] @ shared[1], group) if shared else output


def _scores(query: Tensor, key: Tensor, scoring: Scoring) -> Tensor:
    """They are scaled before they are rounded, or they could overflow in fp16."""
    cap = scoring.softcap
    scores = torch.baddbmm(query.new_empty(()), query, key.mT, beta=0, alpha=scoring.scale / (cap or 1))
    return scores.tanh_().mul_(cap) if cap else scores


def _layout(table: Tensor, owners: Tensor, numbers: Tensor, heads: int, group: int) -> tuple[Tensor, Tensor]:
    """The order of scores from (pages, heads, group) to (heads, rows, group, a row's pages), and the way back."""
    head, member = torch.arange(heads, device=table.device)[:, None], torch.arange(group, device=table.device)
    to_rows = (table[:, None] * heads + head[..., None, None]) * group + member[:, None]
    to_pages = ((head * len(table) + owners[:, None, None]) * group + member) * table.shape[1] + numbers[:, None, None]
    return to_rows.flatten(), to_pages.flatten()
