"""Attention over the tree on a GPU: the variable-length kernel for plain packing, and FlexAttention for the rest.

A kernel is used only once its output and gradients have matched the portable way on a real batch. If they don't, or
it doesn't compile, the log says so and the portable way stays.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from lit_ft.common.batch import upload
from lit_ft.common.console import log
from lit_ft.common.errors import first_line
from lit_ft.compute.attention import Mask, Rule, Scoring, TreeMask
from lit_ft.compute.tree import Tree

Kernel = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]
"""Takes and returns (heads, tokens, size), with fewer heads for the keys and values."""

_BLOCK = 128
_GROUPED: dict[str, Any] = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
_verdicts: dict[tuple[Any, ...], bool] = {}


def mask_for(tree: Tree, rule: Rule, device: torch.device) -> Mask:
    return KernelMask(tree, rule, device) if device.type == "cuda" else TreeMask(tree, rule, device)


class KernelMask(Mask):
    def __init__(self, tree: Tree, rule: Rule, device: torch.device) -> None:
        self.tree = self._tree = tree
        self._rule, self._device = rule, device

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        for name, kernel in self.candidates(value.dtype, scoring).items():
            # Whatever may make the compiler choose another kernel gets a trial of its own.
            shape = query.shape[::2], len(key), value.shape[2], query.shape[1] > _BLOCK
            kind = name, shape, value.dtype, scoring.softcap, self._rule.__code__
            if kind not in _verdicts:
                _verdicts[kind] = self._passes_trial(name, kernel, [query, key, value], scoring)
            if _verdicts[kind]:
                return kernel(query, key, value, scoring).transpose(0, 1)
        return self._portable.attend(query, key, value, scoring)

    def candidates(self, dtype: torch.dtype, scoring: Scoring) -> dict[str, Kernel]:
        if scoring.dropout or scoring.sinks is not None:
            return {}
        is_plain = dtype != torch.float32 and scoring.softcap is None and self._is_plain
        return {**({"The variable-length kernel": self.varlen} if is_plain else {}), "FlexAttention": self.flex}

    def _passes_trial(self, name: str, kernel: Kernel, inputs: list[Tensor], scoring: Scoring) -> bool:
        query, key, value = inputs = [part.detach().requires_grad_() for part in inputs]
        try:
            # Its own tensors for backward, which activation checkpointing must not count as the block's.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                outputs = (
                    kernel(query, key, value, scoring),
                    self._portable.attend(query, key, value, scoring).transpose(0, 1),
                )
                ours, portable = ([one, *torch.autograd.grad(one, inputs, outputs[1].detach())] for one in outputs)
            scale = max(float(part.detach().float().norm()) for part in portable[1:])
            errors = [
                (a - b).float().norm() / b.float().norm().clamp(min=0.1 * scale)
                for a, b in zip(ours, portable, strict=True)
            ]
            fault = (
                None if max(errors) < (1e-3 if inputs[0].dtype == torch.float32 else 0.05) else "it gave other values"
            )
        except Exception as error:  # compilers and drivers each have their own
            fault = first_line(error)
        if fault is not None:
            log.info(f"{name} is not used: {fault}.")
        return fault is None

    @cached_property
    def _portable(self) -> TreeMask:
        return TreeMask(self._tree, self._rule, self._device)

    @cached_property
    def _is_plain(self) -> bool:
        """No token is shared, and no example is longer than a window."""
        tree, zero = self._tree, torch.zeros((), dtype=torch.long)
        if tree.real != len(tree) or tree.depth[tree.starts].any():
            return False
        return bool(self._rule(zero, zero, torch.tensor(tree.depth.max()), zero))

    @cached_property
    def bounds(self) -> tuple[Tensor, int]:
        bounds = np.array([*self._tree.starts, len(self._tree)], dtype=np.int32)
        return upload(torch.from_numpy(bounds), self._device), int(np.diff(bounds).max())

    def varlen(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        (bounds, longest), (query, key, value) = self.bounds, (part.transpose(0, 1) for part in (query, key, value))
        output: Any = varlen_attn(
            query,
            key,
            value,
            bounds,
            bounds,
            longest,
            longest,
            scale=scoring.scale,
            window_size=(-1, 0),
            **_GROUPED,
        )
        return output.transpose(0, 1)

    @cached_property
    def _blocks(self) -> Any:
        size, rule = len(self._tree), self._rule
        # The kernel reads whole blocks, also past the row's end.
        depth, end = (
            upload(torch.from_numpy(np.pad(a, (0, -size % _BLOCK))), self._device)
            for a in (self._tree.depth, self._tree.end)
        )

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < end[key]) & rule(batch, head, depth[query], depth[key])

        return _compiled(create_block_mask, self._device.type)(sees, None, None, size, size, self._device)

    def flex(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        cap = scoring.softcap
        capped = None if cap is None else lambda score, *_: torch.tanh(score / cap) * cap
        attend = _compiled(flex_attention, self._device.type)
        output = attend(query[None], key[None], value[None], capped, self._blocks, scoring.scale, enable_gqa=True)
        return output.squeeze(0)


@cache
def _compiled(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """Once, for all lengths."""
    return torch.compile(function, dynamic=True) if device == "cuda" else function
