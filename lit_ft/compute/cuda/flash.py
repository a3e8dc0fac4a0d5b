"""Attention over any prefix tree by FlashAttention's variable-length kernel.

The tree is the layout of a packed sequence: all sequences of a forward pass as one, with each shared prefix once.
A branch is a run of tokens that one sequence adds to the tree. To the kernel, each branch is a sequence of queries,
whose keys are gathered from the branch's ancestors and the branch itself. The kernel aligns the causal mask and the
sliding window with the end of the keys, which is where the branch's queries are.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_ft._compat.torch import copy_each, flash_backward, flash_forward
from lit_ft.common.batch import upload
from lit_ft.compute.attention import Scoring
from lit_ft.compute.autograd import AutogradContext
from lit_ft.compute.tree import Tree

_KEYS_PER_CALL = 2**15  # limits memory, since a shared prefix's keys are gathered again for each branch
_NO_WINDOW = -1  # the kernel's value for "all earlier tokens"


class _Layout(NamedTuple):
    """The kernel's description of a call's branches: their bounds among the queries and keys, and the longest."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class _Call(NamedTuple):
    """One call of the kernel, for consecutive branches."""

    queries: slice
    """The branches' tokens in the packed sequence."""
    keys: Tensor
    """The indices of the tokens that the branches see, one branch after another."""
    layout: _Layout


def sliding_window(first_visible: np.ndarray, depth: np.ndarray) -> int | None:
    """Return how many earlier tokens each token sees: -1 for all, or None if no single window describes that.

    FlashAttention takes only such a window, so it can't be used if the result is None.

    Args:
        first_visible: For each token, the earliest position that it sees.
        depth: For each token, its position in its sequence.
    """
    if not first_visible.any():
        return _NO_WINDOW
    window = int((depth - first_visible).max())
    return window if (first_visible == np.maximum(depth - window, 0)).all() else None


class Flash:
    """FlashAttention, set up for one tree and one sliding window, which is -1 if tokens see all their ancestors."""

    def __init__(self, tree: Tree, window: int, device: torch.device) -> None:
        self.window = window
        query_bounds = [
            *tree.branch_starts,
            *range(tree.real_tokens, len(tree) + 1),
        ]  # each padding token is a branch of its own
        keys = [_branch_keys(tree, start, stop, window) for start, stop in itertools.pairwise(query_bounds)]
        key_bounds = np.cumsum([0, *map(len, keys)])

        # A new call begins whenever the gathered keys pass another multiple of `keys_per_call`.
        keys_per_call = max(_KEYS_PER_CALL, 2 * len(tree))
        _, first_branches = np.unique(key_bounds[:-1] // keys_per_call, return_index=True)

        self.calls: list[_Call] = []
        for first, stop in itertools.pairwise([*first_branches.tolist(), len(keys)]):
            bounds = np.array([query_bounds[first : stop + 1], key_bounds[first : stop + 1]], dtype=np.int32)
            layout = _layout(bounds, device)
            key_index = upload(torch.from_numpy(np.concatenate(keys[first:stop])), device)
            self.calls.append(_Call(slice(query_bounds[first], query_bounds[stop]), key_index, layout))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Compute attention, from inputs of (heads, tokens, head_dim) to (tokens, heads, head_dim)."""
        value_dim = value.shape[-1]
        if value_dim < key.shape[-1]:  # as in latent attention; the kernel takes a single head size
            value = F.pad(value, (0, key.shape[-1] - value_dim))
        sinks = None if scoring.sinks is None else scoring.sinks.flatten()

        output = _Attend.apply(query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1), sinks, self, scoring)
        return output if output.shape[-1] == value_dim else output[..., :value_dim]

    def options(self, scoring: Scoring) -> dict[str, float]:
        """Return the keyword arguments of the forward and backward kernels."""
        return {"scale": scoring.scale, "window_size_left": self.window, "window_size_right": 0}


def _branch_keys(tree: Tree, start: int, stop: int, window: int) -> np.ndarray:
    """Return the indices of the tokens that the branch `start:stop` sees: ancestors in the window, then its own."""
    keys = tree.keys_seen_by(start, stop)
    return keys if window == _NO_WINDOW else keys[-(window + stop - start) :]


def _layout(bounds: np.ndarray, device: torch.device) -> _Layout:
    """Describe one call's branches to the kernel, from their bounds among all queries and keys, (2, branches + 1)."""
    cu_seqlens_q, cu_seqlens_k = upload(torch.from_numpy(bounds - bounds[:, :1]), device)
    # At least 2, because the kernel takes another layout if it is told that the branches have a single query.
    max_seqlen_q, max_seqlen_k = np.diff(bounds).max(1).clip(min=2).tolist()
    return _Layout(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)


def _gather_inputs(call: _Call, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Return the queries of a call's branches and the keys and values they see, each (tokens, heads, head_dim)."""
    return [query[call.queries], key.index_select(0, call.keys), value.index_select(0, call.keys)]


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Concatenate tensors, without the copy that `torch.cat` makes of a single one."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


class _AttendContext(AutogradContext, Protocol):
    """What `_Attend` keeps for its backward pass, beside tensors."""

    flash: Flash
    scoring: Scoring


class _Attend(torch.autograd.Function):
    """The autograd node of `Flash`. Its backward pass gathers the keys and values again instead of keeping them.

    An attention sink is one more logit in each head's softmax, with no value. It only adds to the log-sum-exp, so the
    kernel's backward pass is right once it is given the output and the log-sum-exp that include the sink.
    """

    @staticmethod
    def forward(
        ctx: _AttendContext,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        flash: Flash,
        scoring: Scoring,
    ) -> Tensor:
        """Compute attention. The inputs and the output are (tokens, heads, head_dim), and `sinks` is (heads,)."""
        options = flash.options(scoring)
        results = [
            flash_forward(_gather_inputs(call, query, key, value), call.layout, scoring.dropout, **options)
            for call in flash.calls
        ]
        outputs, logsumexps, rng_seeds, rng_offsets = zip(*results, strict=True)
        output = _cat(outputs)
        logsumexp = _cat(logsumexps, 1)  # (heads, tokens)

        if sinks is not None:
            without_sinks = logsumexp
            logsumexp = without_sinks.logaddexp(sinks.float()[:, None])
            output.mul_((without_sinks - logsumexp).exp().T[..., None])

        dropout_states = itertools.chain.from_iterable(zip(rng_seeds, rng_offsets, strict=True))
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp, *dropout_states)
        ctx.flash = flash
        ctx.scoring = scoring._replace(sinks=None)
        return output

    @staticmethod
    def backward(ctx: _AttendContext, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Compute the gradients of the queries, keys, values and sinks.

        A key that several branches see gets the sum of their gradients, in fp32. A head's sink gets minus the sum over
        tokens of its softmax weight times `grad_output · output`.
        """
        flash, scoring = ctx.flash, ctx.scoring
        query, key, value, sinks, output, logsumexp, *dropout_states = ctx.saved_tensors
        options = flash.options(scoring)
        grad_output = grad_output.contiguous()

        query_grads = []
        grad_key_value = key.new_zeros(2, *key.shape, dtype=torch.float32)
        for call, *dropout_state in zip(flash.calls, dropout_states[::2], dropout_states[1::2], strict=True):
            tensors = (
                grad_output[call.queries],
                *_gather_inputs(call, query, key, value),
                output[call.queries],
                logsumexp[:, call.queries].contiguous(),
            )
            grad_query, *gathered_grads = flash_backward(
                tensors, call.layout, scoring.dropout, dropout_state, **options
            )
            query_grads.append(grad_query)
            gathered_fp32 = grad_key_value.new_empty(2, *gathered_grads[0].shape)
            copy_each(gathered_fp32.unbind(), gathered_grads)
            grad_key_value.index_add_(1, call.keys, gathered_fp32)
        grad_key, grad_value = grad_key_value.to(key.dtype)

        grad_sinks = None
        if sinks is not None and ctx.needs_input_grad[3]:
            grad_dot_output = (grad_output * output).sum(-1, dtype=torch.float32).T  # (heads, tokens)
            grad_sinks = -((sinks.float()[:, None] - logsumexp).exp() * grad_dot_output).sum(1)
        return _cat(query_grads), grad_key, grad_value, grad_sinks, None, None
