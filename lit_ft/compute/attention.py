"""Attention over a prefix tree, plugged in through transformers' interfaces so that no model code is copied.

The tree (see `tree.py`) holds a batch as one packed sequence, with each shared prefix once. A token attends to itself
and its ancestors, which are the earlier tokens of its own sequence. A span is a run of consecutive packed tokens.

The model asks for its attention masks as always, and is handed our `Mask` objects. Each carries the layout of the
packed sequence, and the model's own rule for that kind of layer (a sliding window, say), to the attention function.

With grouped-query attention, `group_size` query heads share each key head.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from lit_ft._compat.transformers import ATTENTION_IMPLEMENTATION, register_attention
from lit_ft.common.batch import upload
from lit_ft.common.overrides import overriding
from lit_ft.compute.tree import Tree
from lit_ft.parallel import SequenceGroup

_IMPLEMENTATION_NAME = "lit_ft_tree"

# How many queries `TreeMask` takes at a time, by the type of device.
_SPAN_TOKENS = {"cpu": 128}
_DEFAULT_SPAN = 512
# Beyond this, keeping each span's keys and bias would take quadratic memory, so the backward pass recomputes them.
_MAX_KEPT_KEYS_PER_TOKEN = 10
# On a CPU, plain matmuls are faster than the flash kernel, but keep the attention weights for backward. So spans with
# more keys than this take the flash kernel.
_KEYS_FOR_FLASH = 768

MaskFunction = Callable[..., Tensor]
"""transformers' mask function, or rule: from (batch, head, query position, key position) to whether the key is seen."""
MaskMaker = Callable[[MaskFunction, torch.device], "Mask"]

_mask_maker: ContextVar[MaskMaker] = ContextVar("mask_maker")


class NotPackable(Exception):
    """Raised when the model's attention needs something that attention over a tree lacks, so it must run padded."""


@contextmanager
def attending_with(make_mask: MaskMaker, config: PreTrainedConfig) -> Iterator[None]:
    """Make the model with this config use `tree_attention` and masks from `make_mask`, inside the `with` block."""
    token = _mask_maker.set(make_mask)
    try:
        with overriding([(config, ATTENTION_IMPLEMENTATION, _IMPLEMENTATION_NAME)]):
            yield
    finally:
        _mask_maker.reset(token)


class Scoring(NamedTuple):
    """How a layer turns the dot products of queries and keys into attention weights."""

    scale: float
    dropout: float
    softcap: float | None
    """If set, scores become `softcap * tanh(score / softcap)`."""
    sinks: Tensor | None
    """Attention sinks: for each head, one more logit in the softmax, which has no value. (key heads, group_size, 1)."""


class Mask:
    """An object in place of a model's attention mask, which computes the attention of the layers that receive it."""

    tree: Tree | None = None
    """The layout of the tokens that the layers see, if they are a whole packed sequence."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Compute attention, from inputs of (heads, tokens, head_dim) to (tokens, heads, head_dim).

        The keys and values may have fewer heads than the queries.
        """
        raise NotImplementedError

    def __getitem__(self, index: tuple[object, ...]) -> "Mask":
        """Return this mask for a slice that keeps everything, and raise `NotPackable` for any other.

        Some models cut their mask to the positions whose logits are wanted, which here are all.
        """
        if not all(axis in (slice(None), slice(0, None), ...) for axis in index):
            raise NotPackable("it cuts its attention mask")
        return self


class _SpanKeys(NamedTuple):
    """The keys that a span of queries sees."""

    tokens: Tensor
    """Their indices in the packed sequence, padded to a multiple of `Tree.multiple`."""
    real: int
    """How many of the indices are not padding."""


class TreeMask(Mask):
    """Attention over a tree on any device: each span of queries is scored against the keys that any of them sees."""

    tree: Tree

    def __init__(self, tree: Tree, rule: MaskFunction, device: torch.device) -> None:
        self.tree = tree
        self._device = device
        self._first_visible = first_visible(rule, tree.depth)
        self._layout_on_device = [
            upload(torch.from_numpy(array), device) for array in (tree.depth, tree.subtree_end, self._first_visible)
        ]
        self._spans = tree.spans(_SPAN_TOKENS.get(device.type, _DEFAULT_SPAN))

        total_keys = sum(len(self._visible_keys(*span)) for span in self._spans)
        self._recomputes_spans = total_keys > _MAX_KEPT_KEYS_PER_TOKEN * len(tree)
        self._biases: dict[tuple[int, torch.dtype], list[Tensor]] = {}
        """The bias of each span, by group size and dtype. The layers that share this mask reuse them."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Compute attention a span at a time, from (heads, tokens, head_dim) to (tokens, heads, head_dim)."""
        group_size = len(query) // len(key)
        queries = group_heads(query, len(key)).split([(stop - start) * group_size for start, stop in self._spans], 1)
        attend_spans = self._attend_and_recompute if self._recomputes_spans else self._attend_and_keep
        return ungroup_heads(attend_spans(queries, key, value, group_size, scoring), group_size)

    def _attend_and_keep(
        self, queries: tuple[Tensor, ...], key: Tensor, value: Tensor, group_size: int, scoring: Scoring
    ) -> Tensor:
        """Attend with each span's queries and join the outputs, gathering the keys of all spans at once."""
        all_tokens, span_keys = self._all_span_keys
        if (group_size, value.dtype) not in self._biases:
            self._biases[group_size, value.dtype] = [
                self._bias(span, keys, group_size, value.dtype)
                for span, keys in zip(self._spans, span_keys, strict=True)
            ]
        biases = self._biases[group_size, value.dtype]

        key_counts = [len(keys.tokens) for keys in span_keys]
        keys_by_span = key.index_select(1, all_tokens).split(key_counts, 1)
        values_by_span = value.index_select(1, all_tokens).split(key_counts, 1)
        # Each matmul, forward and backward, would otherwise make its own contiguous copies.
        outputs = [
            _attend_batched(span_query.contiguous(), span_key.contiguous(), span_value.contiguous(), bias, scoring)
            for span_query, span_key, span_value, bias in zip(
                queries, keys_by_span, values_by_span, biases, strict=True
            )
        ]
        del keys_by_span, values_by_span  # the spans have their own copies
        return torch.cat(outputs, 1)

    def _attend_and_recompute(
        self, queries: tuple[Tensor, ...], key: Tensor, value: Tensor, group_size: int, scoring: Scoring
    ) -> Tensor:
        """Attend with each span's queries and join the outputs, keeping no span's keys or bias for backward."""
        attend_span = partial(self._attend_span, key=key, value=value, group_size=group_size, scoring=scoring)
        if torch.is_grad_enabled():
            attend_span = partial(checkpoint, attend_span, use_reentrant=False)
        # The last span has the most keys. Taken first, it leaves blocks of memory that all the others fit into.
        reversed_outputs = list(map(attend_span, queries[::-1], self._spans[::-1]))
        return torch.cat(reversed_outputs[::-1], 1)

    def _attend_span(
        self, query: Tensor, span: tuple[int, int], key: Tensor, value: Tensor, group_size: int, scoring: Scoring
    ) -> Tensor:
        """Gather the keys and values that one span sees, and compute the attention of the span's queries."""
        keys = self._span_keys(*span)
        bias = self._bias(span, keys, group_size, value.dtype)
        return _attend_batched(
            query.contiguous(), key.index_select(1, keys.tokens), value.index_select(1, keys.tokens), bias, scoring
        )

    def _visible_keys(self, start: int, stop: int) -> np.ndarray:
        """Return the indices of a span's tokens and their ancestors, except those before every query's window."""
        keys = self.tree.keys_seen_by(start, stop)
        return keys[self.tree.depth[keys] >= self._first_visible[start:stop].min()]

    def _span_keys(self, start: int, stop: int) -> _SpanKeys:
        """Return the keys that a span sees, padded and on the device."""
        keys = self._visible_keys(start, stop)
        padded = np.pad(keys, (0, -len(keys) % self.tree.multiple))
        return _SpanKeys(upload(torch.from_numpy(padded), self._device), len(keys))

    @cached_property
    def _all_span_keys(self) -> tuple[Tensor, list[_SpanKeys]]:
        """The key indices of all spans, concatenated for a single gather, and the same keys span by span."""
        span_keys = [self._span_keys(*span) for span in self._spans]
        return torch.cat([keys.tokens for keys in span_keys]), span_keys

    def _bias(self, span: tuple[int, int], span_keys: _SpanKeys, group_size: int, dtype: torch.dtype) -> Tensor:
        """Return what to add to a span's scores: 0 where a query sees a key, and -inf elsewhere.

        The shape is (queries * group_size, keys), to match the queries of `group_heads`.
        """
        depth, subtree_end, earliest = self._layout_on_device
        queries = torch.arange(span[0], span[1], device=self._device)[:, None]
        keys = span_keys.tokens
        is_visible = (keys <= queries) & (queries < subtree_end[keys]) & (depth[keys] >= earliest[queries])
        is_visible[:, span_keys.real :] = False
        return torch.where(is_visible, 0.0, -torch.inf).to(dtype).repeat_interleave(group_size, 0)


class SequenceParallelMask(Mask):
    """Attention under sequence parallelism, where each rank holds a slice of the packed sequence.

    As in DeepSpeed-Ulysses, ranks exchange their inputs so that each attends over all tokens with some of the heads.
    """

    def __init__(self, make_mask: MaskMaker, ranks: SequenceGroup, rule: MaskFunction, device: torch.device) -> None:
        self._mask = make_mask(rule, device)
        self._ranks = ranks

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Compute attention for this rank's tokens, from (heads, tokens, head_dim) to (tokens, heads, head_dim)."""
        ranks = self._ranks
        if len(key) % ranks.size:  # give each query head its own key head, so that heads divide more evenly
            key, value = (states.repeat_interleave(len(query) // len(states), 0) for states in (key, value))

        key_heads_by_rank = [len(heads) for heads in np.array_split(range(len(key)), ranks.size)]
        query_heads_by_rank = [count * len(query) // len(key) for count in key_heads_by_rank]
        if scoring.sinks is not None:
            sinks_by_rank = scoring.sinks.view(len(key), -1, 1).split(key_heads_by_rank)
            scoring = scoring._replace(sinks=sinks_by_rank[ranks.rank])

        rank_query = ranks.to_heads(query, query_heads_by_rank)
        rank_key = ranks.to_heads(key, key_heads_by_rank)
        rank_value = ranks.to_heads(value, key_heads_by_rank)
        return ranks.to_tokens(self._mask.attend(rank_query, rank_key, rank_value, scoring), query_heads_by_rank)


def first_visible(rule: MaskFunction, depths: np.ndarray) -> np.ndarray:
    """Return, for a query at each of the positions `depths`, the earliest position that the rule lets it see.

    That is 0 under full attention, and the window's start under a sliding window. The result has the shape of `depths`.
    Of the past, a causal rule hides only the oldest part, so bisection finds the boundary for all positions at once.
    """
    zero = torch.zeros((), dtype=torch.long)  # the batch and the head
    positions = torch.arange(depths.max() + 1)
    low, high = torch.zeros_like(positions), positions
    all_see_the_start = rule(zero, zero, positions, low).all()
    if not all_see_the_start:
        for _ in range(len(positions).bit_length()):
            middle = (low + high) // 2
            sees_middle = rule(zero, zero, positions, middle)
            low = low.where(sees_middle, middle + 1)
            high = middle.where(sees_middle, high)
    return low.numpy()[depths]


def group_heads(query: Tensor, key_heads: int) -> Tensor:
    """Reshape queries from (heads, tokens, head_dim) to (key heads, tokens * group_size, head_dim).

    The heads that share a key head become one matrix, so the keys never have to be repeated.
    """
    return query.unflatten(0, (key_heads, -1)).transpose(1, 2).flatten(1, 2)


def ungroup_heads(output: Tensor, group: int) -> Tensor:
    """Reshape attention's output from (key heads, tokens * group, head_dim) to (tokens, heads, head_dim).

    `group` is the number of query heads for each key head, as `group_heads` arranged them.
    """
    return output.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)


def _make_mask(mask_function: MaskFunction, device: torch.device, **_: object) -> Mask:
    """Answer transformers' request for an attention mask, with the maker that `attending_with` has set."""
    return _mask_maker.get()(mask_function, torch.device(device))


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    """Compute a layer's attention through its `Mask`. This is the function in transformers' attention registry.

    As that interface demands, the inputs are (1, heads, tokens, head_dim), `s_aux` has the attention sinks, and the
    result is the output, (1, tokens, heads, head_dim), with None in place of the attention weights.

    Raises:
        NotPackable: If the layer brings a mask of its own, or a tensor that would be ignored.
    """
    if not isinstance(attention_mask, Mask):
        raise NotPackable("it builds its own attention mask")
    for name, argument in kwargs.items():
        if isinstance(argument, Tensor) and name != "position_ids":
            raise NotPackable(f"its attention takes {name}")

    dtype = value.dtype
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sinks = None if s_aux is None else s_aux.to(dtype).view(key.shape[1], -1, 1)
    query, key, value = (states.squeeze(0).to(dtype) for states in (query, key, value))
    return attention_mask.attend(query, key, value, Scoring(scale, dropout, softcap, sinks))[None], None


def _attend_batched(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scoring: Scoring) -> Tensor:
    """Compute `softmax(scale * query @ key.T + bias) @ value` for each key head, with any soft cap and sinks.

    `query` and the result are (key heads, queries, head_dim), `key` and `value` are (key heads, keys, head_dim), and
    `bias` is (queries, keys).
    """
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
    """Turn scores, (key heads, queries * group_size, keys), into weights: a softmax with any sinks, then dropout."""
    sinks = scoring.sinks
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        queries = scores.shape[1] // sinks.shape[1]
        weights = torch.cat([scores, sinks.repeat(1, queries, 1)], -1).softmax(-1)[..., :-1]
    return F.dropout(weights, scoring.dropout) if scoring.dropout else weights


register_attention(_IMPLEMENTATION_NAME, tree_attention, _make_mask)
