"""Attention over any tree by FlashAttention's variable-length kernel.

Each branch is one sequence, whose keys are gathered from its ancestors and itself. The kernel aligns the causal mask
and the window with the end of the keys, which is where the branch's queries are.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ft._compat.torch import flash_backward, flash_forward
from lit_ft.common.batch import upload
from lit_ft.compute.attention import Scoring
from lit_ft.compute.tree import Tree

_KEYS_PER_CALL = 2**15  # a shared prefix is gathered once for each branch, and only so much of that exists at a time


class _Call(NamedTuple):
    queries: slice
    keys: Tensor
    layout: tuple[Tensor, Tensor, int, int]
    """The bounds of the branches among the queries and among the keys, and the longest of each."""


def window_of(first: np.ndarray, depth: np.ndarray) -> int | None:
    """How many earlier tokens each one sees: -1 for all, or None if that is not one number."""
    window = int((depth - first).max())
    return -1 if not first.any() else window if (first == np.maximum(depth - window, 0)).all() else None


class Flash:
    def __init__(self, tree: Tree, window: int, device: torch.device) -> None:
        self.window, self.calls = window, list[_Call]()
        bounds = [*tree.starts, *range(tree.real, len(tree) + 1)]
        keys = [
            tree.keys_seen_by(start, stop)[0 if window < 0 else start - stop - window :]
            for start, stop in itertools.pairwise(bounds)
        ]
        ends = np.cumsum([0, *map(len, keys)])
        cuts = np.unique(ends[:-1] // max(_KEYS_PER_CALL, 2 * len(tree)), return_index=True)[1].tolist()
        for first, last in itertools.pairwise([*cuts, len(keys)]):
            own = np.array([bounds[first : last + 1], ends[first : last + 1]], dtype=np.int32)
            of_queries, of_keys = upload(torch.from_numpy(own - own[:, :1]), device)
            longest = np.diff(own).max(1).clip(min=2).tolist()  # told of one query, the kernel lays out otherwise
            index = upload(torch.from_numpy(np.concatenate(keys[first:last])), device)
            self.calls.append(_Call(slice(bounds[first], bounds[last]), index, (of_queries, of_keys, *longest)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        size = value.shape[-1]
        value = F.pad(value, (0, key.shape[-1] - size)) if size < key.shape[-1] else value  # as in latent attention
        sinks = None if scoring.sinks is None else scoring.sinks.flatten()
        output = _Attend.apply(*(part.transpose(0, 1) for part in (query, key, value)), sinks, self, scoring)
        return output if output.shape[-1] == size else output[..., :size]

    def options(self, scoring: Scoring) -> dict[str, Any]:
        return {"scale": scoring.scale, "window_size_left": self.window, "window_size_right": 0}


def _inputs(call: _Call, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    return [query[call.queries], key.index_select(0, call.keys), value.index_select(0, call.keys)]


def _joined(parts: list[Tensor], dimension: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dimension)


class _Attend(torch.autograd.Function):
    """Backward gathers the keys again. A sink adds to the log-sum-exp, which is all that backward must know."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, flash: Flash, scoring: Scoring
    ) -> Tensor:
        results = [
            flash_forward(_inputs(call, query, key, value), call.layout, scoring.dropout, **flash.options(scoring))
            for call in flash.calls
        ]
        output, total = _joined([one[0] for one in results]), _joined([one[1] for one in results], 1)
        if sinks is not None:
            without, total = total, total.logaddexp(sinks.float()[:, None])
            output.mul_((without - total).exp().T[..., None])
        ctx.save_for_backward(query, key, value, sinks, output, total, *(part for one in results for part in one[2:]))
        ctx.parts = flash, scoring._replace(sinks=None)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (flash, scoring), (query, key, value, sinks, output, total, *states) = ctx.parts, ctx.saved_tensors
        grad, of_queries = grad.contiguous(), []
        of_key, of_value = (part.new_zeros(part.shape, dtype=torch.float32) for part in (key, value))
        for call, *state in zip(flash.calls, states[::2], states[1::2], strict=True):
            own = call.queries
            tensors = grad[own], *_inputs(call, query, key, value), output[own], total[:, own].contiguous()
            of_query, *gathered = flash_backward(tensors, call.layout, scoring.dropout, state, **flash.options(scoring))
            of_queries.append(of_query)
            for whole, part in zip((of_key, of_value), gathered, strict=True):
                whole.index_add_(0, call.keys, part.float())
        of_sinks = None
        if sinks is not None and ctx.needs_input_grad[3]:
            along = (grad * output).sum(-1, dtype=torch.float32).T
            of_sinks = -((sinks.float()[:, None] - total).exp() * along).sum(1)
        return _joined(of_queries), of_key.to(key.dtype), of_value.to(value.dtype), of_sinks, None, None
