"""Ranks that share each pass (as in Ulysses): each has some of the tokens, and in attention some of the heads."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lit_ft._compat.torch import timeout_of


@dataclass
class SequenceGroup:
    group: dist.ProcessGroup
    rank: int
    size: int

    def to_heads(self, states: Tensor, heads: list[int]) -> Tensor:
        """From (all heads, own tokens, size) to (own heads, all tokens, size), given each rank's number of heads."""
        received = _Exchange.apply(states, heads, [heads[self.rank]] * self.size, self.group)
        return received.unflatten(0, (self.size, -1)).transpose(0, 1).flatten(1, 2)

    def to_tokens(self, states: Tensor, heads: list[int]) -> Tensor:
        """From (all tokens, own heads, size) to (own tokens, all heads, size)."""
        sent = states.unflatten(0, (self.size, -1)).transpose(1, 2).flatten(0, 1)
        return _Exchange.apply(sent, [heads[self.rank]] * self.size, heads, self.group).transpose(0, 1)

    def all_tokens(self, states: Tensor) -> Tensor:
        """From (own tokens, size) to (all tokens, size). Backward sums the ranks' gradients."""
        return _AllGather.apply(states, self)


@cache
def sequence_group(world: dist.ProcessGroup, size: int) -> SequenceGroup:
    group, _ = dist.new_subgroups(size, timeout=timeout_of(world))
    return SequenceGroup(group, dist.get_rank() % size, size)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.back = received, sent, group
        output = values.new_empty(sum(received), *values.shape[1:])
        dist.all_to_all_single(output, values.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.back), None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, ranks: SequenceGroup) -> Tensor:
        ctx.ranks, output = ranks, values.new_empty(ranks.size * len(values), *values.shape[1:])
        dist.all_gather(list(output.chunk(ranks.size)), values.contiguous(), ranks.group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        each = [len(grad) // ctx.ranks.size] * ctx.ranks.size
        return _Exchange.apply(grad, each, each, ctx.ranks.group).unflatten(0, (len(each), -1)).sum(0), None
