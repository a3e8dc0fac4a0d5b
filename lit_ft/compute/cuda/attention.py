"""Which kernel computes a layer's attention over the tree on a GPU."""

from collections.abc import Callable
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.console import log
from lit_ft.compute.attention import Mask, Rule, Scoring, TreeMask, first_visible
from lit_ft.compute.cuda.flash import Flash, window_of
from lit_ft.compute.cuda.flex import Flex
from lit_ft.compute.cuda.trial import passes_trial
from lit_ft.compute.tree import Tree, build_tree

Kernel = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]
"""As `Mask.attend`."""

FLASH, FLEX = "FlashAttention", "FlexAttention"


def mask_for(tree: Tree, rule: Rule, device: torch.device) -> Mask:
    return KernelMask(tree, rule, device) if device.type == "cuda" else TreeMask(tree, rule, device)


class KernelMask(Mask):
    def __init__(self, tree: Tree, rule: Rule, device: torch.device) -> None:
        self.tree = self._tree = tree
        self._rule, self._device, self._first = rule, device, first_visible(rule, tree.depth)
        self._window, self._kernels = window_of(self._first, tree.depth), dict[str, Kernel]()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        shapes = tuple(part.shape[::2] for part in (query, key, value))
        kind = shapes, value.dtype, scoring.softcap, scoring.sinks is None
        for name in self.candidates(key, value, scoring):
            ours, portable = (partial(_trial, one, shapes, value, scoring) for one in (name, None))
            if passes_trial(name, kind, ours, portable):
                return self.kernel(name)(query, key, value, scoring)
        _say_once("No fused kernel takes this attention, so it is computed in spans. Most take bf16-mixed.")
        return self.portable.attend(query, key, value, scoring)

    def candidates(self, key: Tensor, value: Tensor, scoring: Scoring) -> list[str]:
        size = key.shape[-1]
        takes = {
            FLASH: scoring.softcap is None and self._window is not None and value.shape[-1] <= size <= 256,
            FLEX: scoring.sinks is None and not scoring.dropout and size >= 16,
        }
        return [name for name in takes if takes[name] and value.dtype != torch.float32 and not size % 8]

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            tree, window, device = self._tree, self._window, self._device
            is_flash = name == FLASH and window is not None
            self._kernels[name] = Flash(tree, window or 0, device) if is_flash else Flex(tree, self._first, device)
        return self._kernels[name]

    @cached_property
    def portable(self) -> TreeMask:
        return TreeMask(self._tree, self._rule, self._device)


def _trial(name: str | None, shapes: tuple[torch.Size, ...], like: Tensor, scoring: Scoring) -> list[Tensor]:
    """The output and gradients for a small tree with a window: by a kernel, or else the portable way in fp32."""
    ids = np.arange(3 * 200).reshape(3, 200, 1)
    ids[:, :90] = 0
    tree = build_tree(ids, np.array([200, 91, 150]))
    mask = KernelMask(tree, lambda batch, head, query, key: query - key < 70, like.device)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(like.device.type, enabled=False):
        generator, dtype = torch.Generator().manual_seed(0), like.dtype if name else torch.float32
        sizes: list[tuple[int, ...]] = [(heads, len(tree), size) for heads, size in shapes]
        sizes += [] if scoring.sinks is None else [scoring.sinks.shape]
        inputs = [torch.randn(size, generator=generator).to(like).to(dtype).requires_grad_() for size in sizes]
        inputs[0].detach().mul_(shapes[0][1] ** -0.5 / scoring.scale)  # scores near 1, whatever the model's scale
        scoring = Scoring(scoring.scale, 0.0, scoring.softcap, inputs[3] if inputs[3:] else None)
        query, key, value = inputs[:3]
        output = (mask.kernel(name) if name else mask.portable.attend)(query, key, value, scoring)
        return [output, *torch.autograd.grad(output, inputs, output.detach())]


@cache
def _say_once(text: str) -> None:
    log.info(text)
