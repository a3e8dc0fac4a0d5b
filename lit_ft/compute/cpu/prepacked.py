"""Constant weights of linear layers, copied once into the layout that oneDNN's matmul uses on a CPU.

A CPU's matmul otherwise rearranges the whole weight in each call, which takes as long as the product for a few tokens.
"""

import platform
from collections.abc import Sequence
from functools import cache, reduce
from typing import TypeAlias

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_ft._compat.torch import onednn_linear, prepack, write_count

LinearLayer: TypeAlias = nn.Linear | Conv1D

# In these dtypes the product itself is slow. In training, prepacked copies would save only a tenth of the time, for
# twice the weights' memory, so none are made.
_TRAINS_WITHOUT_COPIES = {torch.float32}
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


class PrepackedWeight:
    """Linear layers that read the same input, used as one prepacked matrix W whose outputs are theirs side by side.

    The forward and backward passes each have a copy of W, which is made when it is first needed.

    Args:
        layers: The layers.
        dtype: The dtype of the copies and of the matmul.
        training: Whether an optimizer changes trained weights between passes. Otherwise they too are constant.
    """

    trained: Sequence[Tensor] = ()
    """The weights that need a gradient. There are none, because only constant weights are prepacked."""

    def __init__(self, layers: Sequence[LinearLayer], dtype: torch.dtype, training: bool) -> None:
        self.layers = layers
        self.dtype = dtype
        self._training = training
        self.widths = [len(_matrix(layer)) for layer in layers]
        """Each layer's number of outputs."""
        directions = 2 if training else 1
        self.prepacked_bytes = sum(layer.weight.numel() for layer in layers) * dtype.itemsize * directions
        self.bias: Tensor | None = None

        self._copies: dict[bool, Tensor] = {}
        """The prepacked matrices, by whether they are for the backward pass."""
        self._versions: list[tuple[int, int]] = []
        """Each parameter's address and count of writes, when the copies were last discarded."""
        self._first_slices: list[Tensor] = []
        """Each parameter's first row, or a bias's first value, at that time."""

    def prepare(self) -> bool:
        """Return whether the weights are constant CPU tensors in the coming pass, and discard copies that are stale.

        Call this before each forward pass, and use `matmul` and `bias` in it only if the result is True.
        """
        parameters = [parameter for layer in self.layers for parameter in layer.parameters(recurse=False)]
        may_train = self._training or torch.is_grad_enabled()
        if may_train and any(parameter.requires_grad for parameter in parameters):
            return False
        if not all(type(parameter) is nn.Parameter and parameter.is_cpu for parameter in parameters):
            return False

        # A callback may write to frozen weights. A write through `.data`, as in peft's merge, isn't counted, so the
        # first values are compared too.
        versions = [(parameter.data_ptr(), write_count(parameter)) for parameter in parameters]
        first_slices = [parameter.data[0] for parameter in parameters]
        if versions != self._versions or not all(map(torch.equal, first_slices, self._first_slices)):
            self._copies = {}
            self._versions = versions
            self._first_slices = [values.clone() for values in first_slices]
            self.bias = self._joined_bias()
        return True

    def _joined_bias(self) -> Tensor | None:
        """Return the layers' biases side by side, with zeros for a layer that has none, or None if none has one."""
        if all(layer.bias is None for layer in self.layers):
            return None
        biases = [
            torch.zeros(width) if layer.bias is None else layer.bias.data
            for layer, width in zip(self.layers, self.widths, strict=True)
        ]
        return torch.cat(biases).to(self.dtype)

    def matmul(self, inputs: Tensor, backward: bool = False) -> Tensor:
        """Compute `inputs @ W.T`, or with `backward` `inputs @ W`, which turns an output's gradient into an input's.

        That is from (tokens, in_features) to (tokens, sum of `widths`), or the reverse. The bias is not added.
        """
        if backward not in self._copies:
            matrices = [_matrix(layer).detach().to(self.dtype) for layer in self.layers]
            if self._training and self.dtype in _TRAINS_WITHOUT_COPIES:
                return _matmul_without_copy(inputs, matrices, backward)
            weight = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
            self._copies[backward] = prepack(weight.T if backward else weight)
        return onednn_linear(inputs, self._copies[backward])


def is_worthwhile(dtype: torch.dtype, training: bool) -> bool:
    """Return whether `PrepackedWeight` is faster on this CPU than torch's own matmul.

    Where it makes no copies, oneDNN gains only by AVX512, which torch's own matmul leaves unused on AMD.
    """
    makes_copies = not (training and dtype in _TRAINS_WITHOUT_COPIES)
    return makes_copies or _HAS_AVX512


@cache
def can_prepack(dtype: torch.dtype) -> bool:
    """Return whether oneDNN's operators work in this dtype on this machine.

    They belong to torch's compiler and are not public, so they are tried on a small matrix in each layout that we use.
    """
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    weight = torch.arange(6, dtype=dtype).view(2, 3)
    try:
        layouts = weight, weight.T.contiguous().T, prepack(weight)
        return all(torch.equal(onednn_linear(torch.eye(3, dtype=dtype), layout), weight.T) for layout in layouts)
    except (AttributeError, RuntimeError):
        return False


def _matrix(layer: LinearLayer) -> Tensor:
    """Return the layer's weight as (out_features, in_features)."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _matmul_without_copy(inputs: Tensor, matrices: list[Tensor], backward: bool) -> Tensor:
    """Compute `PrepackedWeight.matmul` with oneDNN one layer's matrix at a time, without joining or prepacking them."""
    if backward:
        grads = inputs.split([len(matrix) for matrix in matrices], 1)
        products = (onednn_linear(grad, matrix.T) for grad, matrix in zip(grads, matrices, strict=True))
        return reduce(Tensor.add_, products)
    if len(matrices) == 1:
        return onednn_linear(inputs, matrices[0])
    return torch.cat([onednn_linear(inputs, matrix) for matrix in matrices], 1)
