"""Attention over a prefix tree, plugged in through transformers' interfaces so that no model code is copied.

The model asks for its masks as always and is handed our `Mask`s, which carry the layout of the row and the model's own
rule for that kind of layer (a sliding window, say) to the attention function.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from lit_ft._compat.transformers import ATTENTION_IMPLEMENTATION
from lit_ft.common.batch import upload
from lit_ft.common.overrides import overriding
from lit_ft.compute.tree import Tree
from lit_ft.parallel import SequenceGroup

_NAME = "lit_ft_tree"
_SPAN = {"cpu": 128}
_SPAN_ELSEWHERE = 512
# Beyond this, keeping each span's keys and mask would be quadratic, so they are made again in backward.
_MOST_KEYS_PER_TOKEN = 10
_KEYS_FOR_FLASH = 768  # on a CPU, plain matmuls are faster than the flash kernel, but keep their weights for backward

Rule = Callable[..., Tensor]
"""From a batch, a head, a query's position and a key's to whether the one sees the other."""
MaskMaker = Callable[[Rule, torch.device], "Mask"]

_mask_maker: ContextVar[MaskMaker] = ContextVar("mask_maker")


class NotPackable(Exception):
    """The model's attention does something that the tree's does not."""


@contextmanager
def attending_with(make_mask: MaskMaker, config: PreTrainedConfig) -> Iterator[None]:
    token = _mask_maker.set(make_mask)
    try:
        with overriding([(config, ATTENTION_IMPLEMENTATION, _NAME)]):
            yield
    finally:
        _mask_maker.reset(token)


class Scoring(NamedTuple):
    """How a layer turns its scores into weights."""

    scale: float
    dropout: float
    softcap: float | None
    sinks: Tensor | None
    """(key heads, heads of a group, 1)."""


class Mask:
    """Stands in for a model's attention mask, and computes the attention of the layers that are given it."""

    tree: Tree | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes (heads, tokens, size), with fewer heads for the keys and values, and returns (tokens, heads, size)."""
        raise NotImplementedError

    def __getitem__(self, index: tuple[object, ...]) -> "Mask":
        """Some models cut their mask to the positions whose logits are wanted, which here are all."""
        if not all(part in (slice(None), slice(0, None), ...) for part in index):
            raise NotPackable("it cuts its attention mask")
        return self


class TreeMask(Mask):
    """The portable way: each span of queries against the keys that any of them sees."""

    def __init__(self, tree: Tree, rule: Rule, device: torch.device) -> None:
        self.tree = self._tree = tree
        self._device, self._first = device, first_visible(rule, tree.depth)
        self._on_device = [upload(torch.from_numpy(array), device) for array in (tree.depth, tree.end, self._first)]
        self._spans = tree.spans(_SPAN.get(device.type, _SPAN_ELSEWHERE))
        self._is_long = sum(len(self._keys(*span)) for span in self._spans) > _MOST_KEYS_PER_TOKEN * len(tree)
        self._biases: dict[tuple[int, torch.dtype], list[Tensor]] = {}

    def _keys(self, start: int, stop: int) -> np.ndarray:
        keys = self._tree.keys_seen_by(start, stop)
        return keys[self._tree.depth[keys] >= self._first[start:stop].min()]

    def _index(self, start: int, stop: int) -> tuple[Tensor, int]:
        """A span's keys, rounded up, and how many of them are real."""
        keys = self._keys(start, stop)
        return upload(torch.from_numpy(np.pad(keys, (0, -len(keys) % self._tree.multiple))), self._device), len(keys)

    def _bias(self, start: int, stop: int, keys: Tensor, real: int, group: int, dtype: torch.dtype) -> Tensor:
        """What to add to a span's scores, when each query row is repeated for the heads of its group."""
        (depth, end, first), queries = self._on_device, torch.arange(start, stop, device=self._device)[:, None]
        allowed = (keys <= queries) & (queries < end[keys]) & (depth[keys] >= first[queries])
        allowed[:, real:] = False
        return torch.where(allowed, 0.0, -torch.inf).to(dtype).repeat_interleave(group, 0)

    @cached_property
    def _indices(self) -> tuple[Tensor, list[tuple[Tensor, int]]]:
        each = [self._index(*span) for span in self._spans]
        return torch.cat([keys for keys, _ in each]), each

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        group, dtype = len(query) // len(key), value.dtype
        queries = grouped(query, len(key)).split([(stop - start) * group for start, stop in self._spans], 1)
        if self._is_long:
            one = partial(self._attend_span, key=key, value=value, group=group, scoring=scoring)
            one = partial(checkpoint, one, use_reentrant=False) if torch.is_grad_enabled() else one
            # The last span has the most keys. Taken first, it leaves blocks of memory that all the others fit into.
            return ungrouped(torch.cat(list(map(one, queries[::-1], self._spans[::-1]))[::-1], 1), group)
        index, each = self._indices
        if (group, dtype) not in self._biases:
            pairs = zip(self._spans, each, strict=True)
            self._biases[group, dtype] = [self._bias(*span, *keys, group, dtype) for span, keys in pairs]
        parts = (part.index_select(1, index).split([len(keys) for keys, _ in each], 1) for part in (key, value))
        # Each matmul, forward and backward, would otherwise make its own contiguous copies.
        outputs = [
            attend_batched(q.contiguous(), k.contiguous(), v.contiguous(), bias, scoring)
            for q, k, v, bias in zip(queries, *parts, self._biases[group, dtype], strict=True)
        ]
        return ungrouped(torch.cat(outputs, 1), group)

    def _attend_span(
        self, query: Tensor, span: tuple[int, int], key: Tensor, value: Tensor, group: int, scoring: Scoring
    ) -> Tensor:
        keys, real = self._index(*span)
        bias = self._bias(*span, keys, real, group, value.dtype)
        return attend_batched(query.contiguous(), key.index_select(1, keys), value.index_select(1, keys), bias, scoring)


class SharedMask(Mask):
    """For ranks that each have a part of the row. Each attends over the whole row, with some of the heads."""

    def __init__(self, make_mask: MaskMaker, ranks: SequenceGroup, rule: Rule, device: torch.device) -> None:
        self._mask, self._ranks = make_mask(rule, device), ranks

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        ranks = self._ranks
        if len(key) % ranks.size:  # then each query head gets its own keys, so that the ranks are about even
            key, value = (part.repeat_interleave(len(query) // len(part), 0) for part in (key, value))
        of_keys = [len(own) for own in np.array_split(range(len(key)), ranks.size)]
        of_queries = [count * len(query) // len(key) for count in of_keys]
        if scoring.sinks is not None:
            scoring = scoring._replace(sinks=scoring.sinks.view(len(key), -1, 1).split(of_keys)[ranks.rank])
        own = ranks.to_heads(query, of_queries), ranks.to_heads(key, of_keys), ranks.to_heads(value, of_keys)
        return ranks.to_tokens(self._mask.attend(*own, scoring), of_queries)


def first_visible(rule: Rule, depths: np.ndarray) -> np.ndarray:
    """For each position, the earliest that it sees. A causal rule hides only the far past, so bisection finds it."""
    zero, high = torch.zeros((), dtype=torch.long), torch.arange(depths.max() + 1)
    own, low = high, torch.zeros_like(high)
    for _ in range(0 if rule(zero, zero, own, low).all() else len(own).bit_length()):
        middle = (low + high) // 2
        sees = rule(zero, zero, own, middle)
        low, high = low.where(sees, middle + 1), middle.where(sees, high)
    return low.numpy()[depths]


def grouped(query: Tensor, key_heads: int) -> Tensor:
    """Heads that share a key head become rows of one matrix, so keys are never repeated."""
    return query.unflatten(0, (key_heads, -1)).transpose(1, 2).flatten(1, 2)


def ungrouped(output: Tensor, group: int) -> Tensor:
    return output.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)


def _make_mask(mask_function: Rule, device: torch.device, **_: Any) -> Mask:
    return _mask_maker.get()(mask_function, torch.device(device))


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size) and returns (1, tokens, heads, size), as the interface demands."""
    mask = attention_mask
    if not isinstance(mask, Mask):
        raise NotPackable("it builds its own attention mask")
    if unknown := [name for name, item in others.items() if isinstance(item, Tensor) and name != "position_ids"]:
        raise NotPackable(f"its attention takes {unknown[0]}")
    dtype, scale = value.dtype, query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = None if s_aux is None else s_aux.to(dtype).view(key.shape[1], -1, 1)
    query, key, value = (part.squeeze(0).to(dtype) for part in (query, key, value))
    return mask.attend(query, key, value, Scoring(scale, dropout, softcap, sinks))[None], None


def attend_batched(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scoring: Scoring) -> Tensor:
    """Attention over batches of matrices."""
    scale, dropout, softcap, sinks = scoring
    if softcap is None and sinks is None and (query.device.type != "cpu" or key.shape[1] > _KEYS_FOR_FLASH):
        bias = bias.reshape(1, -1, *bias.shape[-2:])
        output = F.scaled_dot_product_attention(query[None], key[None], value[None], bias, dropout, scale=scale)
        return output.squeeze(0)
    if softcap is None:
        scores = torch.baddbmm(bias, query, key.mT, alpha=scale)
    else:
        scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap + bias
    return attention_weights(scores, scoring).to(value.dtype) @ value


def attention_weights(scores: Tensor, scoring: Scoring) -> Tensor:
    if (sinks := scoring.sinks) is None:
        weights = scores.softmax(-1)
    else:
        weights = torch.cat([scores, sinks.repeat(1, scores.shape[1] // sinks.shape[1], 1)], -1).softmax(-1)[..., :-1]
    return F.dropout(weights, scoring.dropout) if scoring.dropout else weights


AttentionInterface.register(_NAME, tree_attention)
AttentionMaskInterface.register(_NAME, _make_mask)
