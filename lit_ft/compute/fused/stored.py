"""The weights of linear layers, multiplied as the layers store them: plain, transposed or in 4 bits."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_ft.models.quantize import dequantize_nf4, is_4bit


class StoredWeight:
    """Linear layers that read the same input, used as one matrix W whose outputs are the layers' side by side.

    An instance serves one call of the layers, because FSDP and ZeRO swap a layer's weights between calls.

    Args:
        layers: Layers of one type: `nn.Linear`, transformers' `Conv1D` or bitsandbytes' `Linear4bit`.
        cast_to: The dtype to which the weights are cast for each matmul, or None to use theirs. Casting here saves
            memory, because autocast would keep its copies until the backward pass. 4-bit layers ignore it.
    """

    def __init__(self, layers: Sequence[Any], cast_to: torch.dtype | None = None) -> None:
        first = layers[0]
        # No transposed views are kept: until backward, they would keep alive the gathered weights that ZeRO 3 frees.
        self._weights = [layer.weight for layer in layers]
        self._is_transposed = isinstance(first, Conv1D)
        self._quant_states = [_quant_state(layer) for layer in layers]

        self.widths: list[int] = [layer.nf if self._is_transposed else layer.out_features for layer in layers]
        """Each layer's number of outputs."""
        self.dtype: torch.dtype = first.compute_dtype if is_4bit(first) else cast_to or first.weight.dtype
        """The dtype of the matmul."""

        self._trained: list[tuple[int, Tensor]] = []
        """(the layer's index, the parameter) for each weight or bias that needs a gradient."""
        for index, layer in enumerate(layers):
            for parameter in (layer.weight, layer.bias):
                if parameter is not None and parameter.requires_grad and torch.is_grad_enabled():
                    self._trained.append((index, parameter))

        self.bias: Tensor | None = None
        """The layers' biases side by side, with zeros for a layer that has none, or None if no layer has one."""
        if any(layer.bias is not None for layer in layers):
            biases = [
                first.weight.new_zeros(width, dtype=self.dtype) if layer.bias is None else layer.bias.data
                for layer, width in zip(layers, self.widths, strict=True)
            ]
            self.bias = torch.cat(biases)

    @property
    def trained(self) -> list[Tensor]:
        """The weights and biases that need a gradient."""
        return [parameter for _, parameter in self._trained]

    def weight_gradients(self, grad_output: Tensor, inputs: Tensor) -> Iterator[Tensor]:
        """Yield the gradient of each of the `trained` weights and biases.

        Args:
            grad_output: The gradient of the layers' joined output, (tokens, out_features).
            inputs: The layers' input, (tokens, in_features).
        """
        grads_by_layer = grad_output.split(self.widths, 1)
        for index, parameter in self._trained:
            grad = grads_by_layer[index]
            if parameter.ndim == 1:  # a bias
                yield grad.sum(0)
            elif self._is_transposed:
                yield inputs.T @ grad
            else:
                yield grad.T @ inputs

    def matmul(self, inputs: Tensor, backward: bool = False) -> Tensor:
        """Compute `inputs @ W.T`, or with `backward` `inputs @ W`, which turns an output's gradient into an input's.

        That is from (tokens, in_features) to (tokens, sum of `widths`), or the reverse. The bias is not added.
        """
        matrices = map(self._matrix, self._weights, self._quant_states)  # lazy, so one cast copy exists at a time
        if backward:
            first_grad, *other_grads = inputs.split(self.widths, 1)
            grad_input = first_grad @ next(matrices)
            for grad in other_grads:
                grad_input.addmm_(grad, next(matrices))
            return grad_input

        output = inputs.new_empty(len(inputs), sum(self.widths))
        for layer_output in output.split(self.widths, 1):
            torch.mm(inputs, next(matrices).T, out=layer_output)
        return output

    def _matrix(self, weight: Tensor, quant_state: object | None) -> Tensor:
        """Return one layer's weight as (out_features, in_features) in the matmul's dtype, dequantized if need be."""
        if quant_state is not None:
            return dequantize_nf4(weight, quant_state).to(self.dtype)
        return (weight.T if self._is_transposed else weight).to(self.dtype)


def _quant_state(layer: nn.Module) -> object | None:
    """Return bitsandbytes' state for dequantizing a 4-bit layer, or None for any other layer.

    A sharded weight doesn't carry the state, so there it is taken from the layer.
    """
    return getattr(layer.weight, "quant_state", layer.quant_state) if is_4bit(layer) else None


def is_linear(layer: nn.Module) -> bool:
    """Return whether the layer is a plain linear one: not quantized or patched, and its weight is a parameter."""
    return (
        type(layer) in (nn.Linear, Conv1D) and isinstance(layer.weight, nn.Parameter) and "forward" not in vars(layer)
    )


def compute_dtype(inputs: Tensor) -> torch.dtype:
    """Return the dtype in which a linear layer would multiply `inputs`: autocast's if that is on, or else theirs."""
    device_type = inputs.device.type
    is_mixed = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_mixed else inputs.dtype
