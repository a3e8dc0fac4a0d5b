"""The constant weight of a matmul, prepacked once in the layout that a CPU wants.

A CPU's matmul otherwise rearranges the whole weight in each call, which takes as long as the product for a few tokens.
"""

import platform
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_ft._compat.torch import onednn_linear, prepack, write_count

# Here the product takes so long that, in training, copies would save a tenth of the time for twice the weights' memory.
_TRAINS_WITHOUT_COPIES = {torch.float32}
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


class PrepackedWeight:
    """Layers that read the same input, as one. The copy for each direction is made when it is first needed."""

    trained: Sequence[Tensor] = ()

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype, training: bool) -> None:
        """While `training`, trained weights change between passes. Otherwise they too are constant."""
        self.layers, self.dtype, self._training = layers, dtype, training
        self.widths = [len(_weight(layer)) for layer in layers]
        self.bytes = sum(layer.weight.numel() for layer in layers) * dtype.itemsize * (1 + training)
        self.bias: Tensor | None = None
        self._copies: dict[bool, Tensor] = {}
        self._stamps: list[tuple[int, int]] = []
        self._first_rows: list[Tensor] = []

    def prepare(self) -> bool:
        """Say, before each pass, whether it can be used."""
        own = [p for layer in self.layers for p in layer.parameters(recurse=False)]
        trains = (self._training or torch.is_grad_enabled()) and any(p.requires_grad for p in own)
        if trains or not all(type(p) is nn.Parameter and p.is_cpu for p in own):
            return False
        # A callback may write to frozen weights. Through `.data`, as peft merges, that shows only in their values.
        stamps, first_rows = [(p.data_ptr(), write_count(p)) for p in own], [p.data[0] for p in own]
        if stamps != self._stamps or not all(map(torch.equal, first_rows, self._first_rows)):
            self._copies, self._stamps, self._first_rows = {}, stamps, [row.clone() for row in first_rows]
            biases = [layer.bias for layer in self.layers]
            filled = [torch.zeros(n) if b is None else b.data for b, n in zip(biases, self.widths, strict=True)]
            self.bias = None if all(bias is None for bias in biases) else torch.cat(filled).to(self.dtype)
        return True

    def times(self, x: Tensor, backward: bool = False) -> Tensor:
        if backward not in self._copies:
            parts = [_weight(layer).detach().to(self.dtype) for layer in self.layers]
            if self._training and self.dtype in _TRAINS_WITHOUT_COPIES:
                return _multiply_in_parts(x, parts, backward)
            weight = torch.cat(parts) if len(parts) > 1 else parts[0]
            self._copies[backward] = prepack(weight.T if backward else weight)
        return onednn_linear(x, self._copies[backward])


def pays(dtype: torch.dtype, training: bool) -> bool:
    """Without copies, oneDNN gains only by AVX512, which torch's own matmul leaves unused on AMD."""
    return _HAS_AVX512 or not (training and dtype in _TRAINS_WITHOUT_COPIES)


@cache
def can_prepack(dtype: torch.dtype) -> bool:
    """The operators are those of torch's compiler and not public, so they must pass a trial."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    weight = torch.arange(6, dtype=dtype).view(2, 3)
    try:
        forms = weight, weight.T.contiguous().T, prepack(weight)
        return all(torch.equal(onednn_linear(torch.eye(3, dtype=dtype), form), weight.T) for form in forms)
    except (AttributeError, RuntimeError):
        return False


def _weight(layer: Any) -> Tensor:
    """The weight as (outputs, inputs)."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _multiply_in_parts(x: Tensor, parts: list[Tensor], backward: bool) -> Tensor:
    if backward:
        grads = x.split([len(part) for part in parts], 1)
        return reduce(Tensor.add_, (onednn_linear(grad, part.T) for grad, part in zip(grads, parts, strict=True)))
    return torch.cat([onednn_linear(x, part) for part in parts], 1) if len(parts) > 1 else onednn_linear(x, parts[0])
