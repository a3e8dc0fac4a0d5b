"""Sequence parallelism as in Ulysses: each rank has some of a pass's tokens, and in attention some of the heads.

A pass is one forward and backward computation, whose sequences are packed into one. Each rank has an equal, consecutive
part of that, its local tokens. Attention needs all tokens, so around it the ranks exchange tokens for heads.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lit_ft._compat.torch import timeout_of


@dataclass
class SequenceGroup:
    """The ranks that divide each pass's tokens equally among them. All of them call each method together.

    Attributes:
        group: Their process group.
        rank: This rank's index within the group.
        size: The number of ranks in the group.
    """

    group: dist.ProcessGroup
    rank: int
    size: int

    def to_heads(self, states: Tensor, heads_per_rank: list[int]) -> Tensor:
        """Exchange (all heads, local tokens, head size) for (local heads, all tokens, head size).

        Call this on the queries, keys and values before attention. `heads_per_rank` says how many heads each rank gets.
        """
        local_heads = heads_per_rank[self.rank]
        received = _AllToAll.apply(states, heads_per_rank, [local_heads] * self.size, self.group)
        by_rank = received.unflatten(0, (self.size, -1))  # (ranks, local heads, local tokens, head size)
        return by_rank.transpose(0, 1).flatten(1, 2)

    def to_tokens(self, states: Tensor, heads_per_rank: list[int]) -> Tensor:
        """Exchange (all tokens, local heads, head size) for (local tokens, all heads, head size).

        Call this on attention's output, with the `heads_per_rank` that `to_heads` was given for the queries.
        """
        local_heads = heads_per_rank[self.rank]
        by_rank = states.unflatten(0, (self.size, -1))  # (ranks, local tokens, local heads, head size)
        outgoing = by_rank.transpose(1, 2).flatten(0, 1)  # (ranks × local heads, local tokens, head size)
        received = _AllToAll.apply(outgoing, [local_heads] * self.size, heads_per_rank, self.group)
        return received.transpose(0, 1)

    def all_tokens(self, states: Tensor) -> Tensor:
        """Gather (local tokens, hidden) into (all tokens, hidden). Backward sums the ranks' gradients.

        It is called on the last hidden states, so that every rank has those of the whole packed sequence.
        """
        return _AllGather.apply(states, self)


@cache
def sequence_group(world: dist.ProcessGroup, size: int) -> SequenceGroup:
    """Divide the world into groups of `size` consecutive ranks, once, and return this rank's group."""
    group, _ = dist.new_subgroups(size, timeout=timeout_of(world))
    return SequenceGroup(group, dist.get_rank() % size, size)


class _AllToAll(torch.autograd.Function):
    """A differentiable exchange of slices of the first dimension between all ranks of a group."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, send_sizes: list[int], receive_sizes: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        """Send `send_sizes[r]` slices to each rank r, and return the `receive_sizes[r]` from each, concatenated."""
        ctx.reverse_arguments = (receive_sizes, send_sizes, group)
        output = values.new_empty(sum(receive_sizes), *values.shape[1:])
        dist.all_to_all_single(output, values.contiguous(), receive_sizes, send_sizes, group)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Send each slice's gradient back to the rank that the slice came from."""
        return _AllToAll.apply(grad_output, *ctx.reverse_arguments), None, None, None


class _AllGather(torch.autograd.Function):
    """A differentiable concatenation of the ranks' tensors along the first dimension."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, ranks: SequenceGroup) -> Tensor:
        """Return the (local tokens, ...) tensors of all ranks as one of (all tokens, ...)."""
        ctx.ranks = ranks
        output = values.new_empty(ranks.size * len(values), *values.shape[1:])
        dist.all_gather(list(output.chunk(ranks.size)), values.contiguous(), ranks.group)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        """Return the sum of the gradients that all ranks have for this rank's tokens."""
        ranks = ctx.ranks
        sizes = [len(grad_output) // ranks.size] * ranks.size
        received = _AllToAll.apply(grad_output, sizes, sizes, ranks.group)
        return received.unflatten(0, (ranks.size, -1)).sum(0), None
