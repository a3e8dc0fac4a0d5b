"""The choice of the kernel that computes a layer's attention over a prefix tree on a GPU.

The tree is the layout of a packed sequence: all sequences of a forward pass as one, with each shared prefix once. The
portable code is `TreeMask`, which is plain PyTorch for any device. A kernel is used only after a trial, in which it
must give that code's results on a small tree.
"""

from collections.abc import Callable
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.console import log
from lit_ft.compute.attention import Mask, MaskFunction, Scoring, TreeMask, first_visible
from lit_ft.compute.cuda.flash import Flash, sliding_window
from lit_ft.compute.cuda.flex import Flex
from lit_ft.compute.cuda.trial import passes_trial
from lit_ft.compute.tree import Tree, build_tree

Kernel = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]
"""A function with the arguments and the result of `Mask.attend`."""

FLASH = "FlashAttention"
FLEX = "FlexAttention"

# Before Ampere, as on a T4, FlashAttention doesn't run and FlexAttention doesn't use the tensor cores. The portable
# code does, through torch's memory-efficient attention.
_MIN_CAPABILITY = 8, 0
HEAD_DIM_MULTIPLE = 8
MAX_FLASH_HEAD_DIM = 256
_MIN_FLEX_HEAD_DIM = 16

# The tree on which a kernel is tried: three sequences with a shared prefix, under a sliding window.
_TRIAL_LENGTHS = 200, 91, 150
_TRIAL_PREFIX = 90
_TRIAL_WINDOW = 70


def has_attention_kernels(device: torch.device) -> bool:
    """Return whether the device is a GPU that FlashAttention and FlexAttention suit."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _MIN_CAPABILITY


def mask_for(tree: Tree, rule: MaskFunction, device: torch.device) -> Mask:
    """Return the mask that computes attention over the tree in the fastest way that the device has.

    `rule` is the layer's mask function from transformers, which says whether a query may see a key, as in a window.
    """
    return KernelMask(tree, rule, device) if has_attention_kernels(device) else TreeMask(tree, rule, device)


class KernelMask(Mask):
    """Attention over a tree by FlashAttention or FlexAttention, or by the portable code if neither can be used."""

    tree: Tree

    def __init__(self, tree: Tree, rule: MaskFunction, device: torch.device) -> None:
        self.tree = tree
        self._rule = rule
        self._device = device
        self._first_visible = first_visible(rule, tree.depth)
        self._window = sliding_window(self._first_visible, tree.depth)
        self._kernels: dict[str, Kernel] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Compute attention with the first kernel that supports this layer and passes its trial.

        The inputs are (heads, tokens, head_dim), and the result is (tokens, heads, head_dim).
        """
        head_shapes = tuple(states.shape[::2] for states in (query, key, value))  # (heads, head_dim) of each
        variant = head_shapes, value.dtype, scoring.softcap, scoring.sinks is None
        for name in self._candidates(key, value, scoring):
            run_kernel = partial(_trial_results, name, head_shapes, value, scoring)
            run_portable = partial(_trial_results, None, head_shapes, value, scoring)
            if passes_trial(name, variant, run_kernel, run_portable):
                return self.kernel(name)(query, key, value, scoring)

        _log_once("No fused kernel takes this attention, so it is computed in spans. Most take bf16-mixed.")
        return self.portable.attend(query, key, value, scoring)

    def _candidates(self, key: Tensor, value: Tensor, scoring: Scoring) -> list[str]:
        """Return the names of the kernels that support this layer's dtype, head size and scoring, the best first."""
        head_dim = key.shape[-1]
        if value.dtype == torch.float32 or head_dim % HEAD_DIM_MULTIPLE:
            return []

        names = []
        if scoring.softcap is None and self._window is not None and value.shape[-1] <= head_dim <= MAX_FLASH_HEAD_DIM:
            names.append(FLASH)
        if scoring.sinks is None and not scoring.dropout and head_dim >= _MIN_FLEX_HEAD_DIM:
            names.append(FLEX)
        return names

    def kernel(self, name: str) -> Kernel:
        """Return the kernel `FLASH` or `FLEX`, set up for this tree once for all the layers that share the mask."""
        if name not in self._kernels:
            if name == FLASH and self._window is not None:
                self._kernels[name] = Flash(self.tree, self._window, self._device)
            else:
                self._kernels[name] = Flex(self.tree, self._first_visible, self._device)
        return self._kernels[name]

    @cached_property
    def portable(self) -> TreeMask:
        """The mask that computes the same attention without a special kernel."""
        return TreeMask(self.tree, self._rule, self._device)


def _trial_results(
    kernel_name: str | None, head_shapes: tuple[torch.Size, ...], like: Tensor, scoring: Scoring
) -> list[Tensor]:
    """Compute attention's output and its inputs' gradients, for fixed random inputs on a small tree.

    Args:
        kernel_name: The kernel to run, or None for the portable code in fp32, which is the reference.
        head_shapes: (heads, head_dim) of the queries, the keys and the values.
        like: A tensor with the layer's dtype and device.
        scoring: The layer's scoring. Its dropout is left out, and its sinks are replaced by random ones.
    """
    tree = _trial_tree()
    mask = KernelMask(tree, lambda batch, head, query, key: query - key < _TRIAL_WINDOW, like.device)
    shapes: list[tuple[int, ...]] = [(heads, len(tree), head_dim) for heads, head_dim in head_shapes]
    if scoring.sinks is not None:
        shapes.append(scoring.sinks.shape)

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(like.device.type, enabled=False):
        generator = torch.Generator().manual_seed(0)
        dtype = like.dtype if kernel_name else torch.float32
        # The reference's inputs are rounded to the layer's dtype too, so that both sides get the same numbers.
        inputs = [torch.randn(shape, generator=generator).to(like).to(dtype).requires_grad_() for shape in shapes]
        query, key, value = inputs[:3]
        sinks = None if scoring.sinks is None else inputs[3]
        query.detach().mul_(query.shape[-1] ** -0.5 / scoring.scale)  # scores near 1, whatever the model's scale

        attend = mask.kernel(kernel_name) if kernel_name else mask.portable.attend
        output = attend(query, key, value, Scoring(scoring.scale, 0.0, scoring.softcap, sinks))
        return [output, *torch.autograd.grad(output, inputs, output.detach())]


def _trial_tree() -> Tree:
    """Build a tree of sequences that share their first `_TRIAL_PREFIX` tokens and differ in all others."""
    sequences, width = len(_TRIAL_LENGTHS), max(_TRIAL_LENGTHS)
    ids = np.arange(sequences * width).reshape(sequences, width, 1)
    ids[:, :_TRIAL_PREFIX] = 0
    return build_tree(ids, np.array(_TRIAL_LENGTHS))


@cache
def _log_once(message: str) -> None:
    """Log the message, unless this process has logged it before."""
    log.info(message)
