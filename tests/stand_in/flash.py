"""FlashAttention's variable-length kernels: the inputs that they refuse, and their maths in fp32.

Queries, keys and values are (tokens, heads, head_dim), with the sequences laid end to end. The arguments are those of
`aten::_flash_attention_forward` and `aten::_flash_attention_backward`.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tests.stand_in import cards


class _Sequence(NamedTuple):
    """One sequence's attention. Its tensors are in fp32, with the heads first and a key head for each query head."""

    query_span: slice
    key_span: slice
    query: Tensor
    key: Tensor
    value: Tensor
    scores: Tensor


def _require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(f"FlashAttention {message}")


def _check(query: Tensor, key: Tensor, value: Tensor, layout: tuple, dropout: float) -> None:
    query_bounds, key_bounds, longest_query, longest_key = layout
    head_dim = query.shape[-1]
    _require(cards.current().major >= 8, "only supports Ampere GPUs or newer.")
    _require(query.dtype in (torch.float16, torch.bfloat16), "only supports fp16 and bf16.")
    _require(query.dtype == key.dtype == value.dtype, "needs one dtype for queries, keys and values.")
    _require(head_dim <= 256 and head_dim % 8 == 0, "needs a head size that is a multiple of 8, up to 256.")
    _require(key.shape == value.shape and key.shape[-1] == head_dim, "needs one head size.")
    _require(query.shape[1] % key.shape[1] == 0, "needs the key heads to divide the query heads.")
    for states in (query, key, value):
        _require(states.stride(-1) == 1, "needs a contiguous last dimension.")
        is_aligned = states.data_ptr() % 16 == 0 and states.stride(0) % 8 == 0 and states.stride(1) % 8 == 0
        _require(is_aligned, "would read a misaligned address.")
    for bounds, longest in ((query_bounds, longest_query), (key_bounds, longest_key)):
        _require(bounds is not None, "has only its variable-length form on the stand-in.")
        _require(bounds.dtype == torch.int32 and bounds.is_contiguous(), "needs contiguous bounds in int32.")
        _require(bounds.diff().max() <= longest, "would leave out the tokens beyond max_seqlen.")
    _require(not dropout, "has no dropout on the stand-in.")


def _heads_first(states: Tensor, repeats: int = 1) -> Tensor:
    return states.float().repeat_interleave(repeats, 1).transpose(0, 1)


def _sequences(
    inputs: tuple[Tensor, ...], layout: tuple, is_causal: bool, scale: float, left: int | None, right: int | None
) -> Iterator[_Sequence]:
    """Yield each sequence with its masked scores. `left` and `right` are the window, which None or -1 leaves open."""
    query, key, value = inputs
    repeats = query.shape[1] // key.shape[1]
    right = 0 if is_causal else right
    spans = (itertools.starmap(slice, itertools.pairwise(bounds.tolist())) for bounds in layout[:2])
    for query_span, key_span in zip(*spans, strict=True):
        queries = _heads_first(query[query_span])
        keys = _heads_first(key[key_span], repeats)
        scores = queries @ keys.mT * scale

        # The last query is aligned with the last key.
        distance = torch.arange(-queries.shape[1], 0)[:, None] - torch.arange(-keys.shape[1], 0)
        if left is not None and left >= 0:
            scores.masked_fill_(distance > left, -torch.inf)
        if right is not None and right >= 0:
            scores.masked_fill_(distance < -right, -torch.inf)
        yield _Sequence(query_span, key_span, queries, keys, _heads_first(value[key_span], repeats), scores)


def _out_of_pages(key: Tensor, value: Tensor, block_table: Tensor, lengths: Tensor) -> list[Tensor]:
    """Return paged keys and values, (pages, page size, heads, head_dim), laid end to end, and their bounds."""
    _require(key.ndim == 4 and key.shape[1] % 256 == 0, "needs pages of a multiple of 256 tokens.")
    _require(key.stride(-1) == value.stride(-1) == 1, "needs a contiguous last dimension.")
    _require(block_table.dtype == torch.int32 and block_table.stride(-1) == 1, "needs a block table in int32.")
    _require(lengths is not None and lengths.dtype == torch.int32, "needs seqused_k in int32 with a block table.")
    _require(lengths.max() <= block_table.shape[1] * key.shape[1], "would read beyond the block table.")
    _require(block_table.min() >= 0, "would read before the first page.")

    is_used = torch.arange(block_table.shape[1] * key.shape[1]) < lengths[:, None]
    bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(0).int()])
    return [*(pool[block_table].flatten(1, 2)[is_used] for pool in (key, value)), bounds]


def _used_keys(key: Tensor, value: Tensor, bounds: Tensor, lengths: Tensor) -> list[Tensor]:
    """Return the first `lengths` keys and values of each sequence's range, laid end to end, and their bounds."""
    _require(bounds.dtype == lengths.dtype == torch.int32, "needs bounds and seqused_k in int32.")
    used = torch.cat(
        [start + torch.arange(length) for start, length in zip(bounds.tolist(), lengths.tolist(), strict=False)]
    )
    return [key[used], value[used], torch.cat([lengths.new_zeros(1), lengths.cumsum(0).int()])]


def forward(query, key, value, *arguments, scale=None, window_size_left=None, window_size_right=None, **paging):
    """Return the output, its log-sum-exp as (heads, tokens), two tensors of dropout state and an empty debug mask."""
    *layout, dropout, is_causal, _ = arguments
    if paging.keys() == {"seqused_k"}:
        key, value, layout[1] = _used_keys(key, value, layout[1], paging["seqused_k"])
    elif paging:
        _require(paging.keys() == {"block_table", "seqused_k"}, f"has no {sorted(paging)} on the stand-in.")
        key, value, layout[1] = _out_of_pages(key, value, paging["block_table"], paging["seqused_k"])
    _check(query, key, value, layout, dropout)
    scale = query.shape[-1] ** -0.5 if scale is None else scale

    output = torch.full_like(query, torch.nan)
    logsumexp = torch.full((query.shape[1], len(query)), torch.nan, dtype=torch.float32)
    for sequence in _sequences((query, key, value), layout, is_causal, scale, window_size_left, window_size_right):
        output[sequence.query_span] = (sequence.scores.softmax(-1) @ sequence.value).transpose(0, 1)
        logsumexp[:, sequence.query_span] = sequence.scores.logsumexp(-1)
    return output, logsumexp, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), torch.empty(0)


def backward(grad_output, query, key, value, *arguments, scale=None, window_size_left=None, window_size_right=None):
    """Return the gradients of the queries, keys and values. Like the kernel, it trusts the output and log-sum-exp."""
    output, logsumexp, *layout, dropout, is_causal, _, _ = arguments
    _check(query, key, value, layout, dropout)
    _require(
        grad_output.dtype == output.dtype == query.dtype, "needs the output and its gradient in the query's dtype."
    )
    _require(logsumexp.dtype == torch.float32 and logsumexp.is_contiguous(), "needs a contiguous log-sum-exp in fp32.")
    scale = query.shape[-1] ** -0.5 if scale is None else scale

    def sum_over_repeats(grad: Tensor) -> Tensor:
        return grad.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    grad_query, grad_key, grad_value = (torch.full_like(states, torch.nan) for states in (query, key, value))
    for sequence in _sequences((query, key, value), layout, is_causal, scale, window_size_left, window_size_right):
        span = sequence.query_span
        weights = (sequence.scores - logsumexp[:, span, None]).exp()
        grad = _heads_first(grad_output[span])
        grad_dot_output = (grad * _heads_first(output[span])).sum(-1, keepdim=True)
        grad_scores = weights * (grad @ sequence.value.mT - grad_dot_output) * scale
        grad_query[span] = (grad_scores @ sequence.key).transpose(0, 1)
        grad_key[sequence.key_span] = sum_over_repeats(grad_scores.mT @ sequence.query)
        grad_value[sequence.key_span] = sum_over_repeats(weights.mT @ grad)
    return grad_query, grad_key, grad_value
