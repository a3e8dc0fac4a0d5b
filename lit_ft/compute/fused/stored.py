"""The weight of a matmul, used as it is stored."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lit_ft.models.quantize import dequantized, is_4bit


class StoredWeight:
    """Layers that read the same input, as one. It is made for one call, because strategies swap a layer's weights."""

    def __init__(self, layers: Sequence[Any], cast_to: torch.dtype | None = None) -> None:
        """With `cast_to`, master weights are cast for each product. Autocast would keep its copies until backward."""
        # No transposed views: until backward, they would keep alive the gathered weights that ZeRO 3 frees.
        self._weights, self._is_transposed = [layer.weight for layer in layers], isinstance(layers[0], Conv1D)
        self.widths = [layer.nf if self._is_transposed else layer.out_features for layer in layers]
        self.dtype = layers[0].compute_dtype if is_4bit(layers[0]) else cast_to or layers[0].weight.dtype
        self._trained = [
            (at, p) for at, layer in enumerate(layers) for p in (layer.weight, layer.bias) if _is_trained(p)
        ]
        self._states = [getattr(one.weight, "quant_state", one.quant_state) if is_4bit(one) else None for one in layers]
        self.bias = None
        if any(layer.bias is not None for layer in layers):
            zeros = self._weights[0].new_zeros
            pairs = zip(layers, self.widths, strict=True)
            self.bias = torch.cat(
                [zeros(n, dtype=self.dtype) if one.bias is None else one.bias.data for one, n in pairs]
            )

    def _matrix(self, weight: Tensor, state: Any) -> Tensor:
        """As (outputs, inputs). A quantized one exists for one product only."""
        if state is not None:
            return dequantized(weight, state).to(self.dtype)
        return (weight.T if self._is_transposed else weight).to(self.dtype)

    @property
    def trained(self) -> list[Tensor]:
        return [parameter for _, parameter in self._trained]

    def gradients(self, grad: Tensor, x: Tensor) -> Iterator[Tensor]:
        """Those of `trained`, from the product's."""
        parts = grad.split(self.widths, 1)
        for at, parameter in self._trained:
            own = parts[at]
            yield own.sum(0) if parameter.ndim == 1 else x.T @ own if self._is_transposed else own.T @ x

    def times(self, x: Tensor, backward: bool = False) -> Tensor:
        """x @ weight.T, or x @ weight on the way `backward`."""
        matrices = map(self._matrix, self._weights, self._states)
        if backward:
            first, *others = x.split(self.widths, 1)
            output = first @ next(matrices)
            for part in others:
                output.addmm_(part, next(matrices))
            return output
        output = x.new_empty(len(x), sum(self.widths))
        for part in output.split(self.widths, 1):
            torch.mm(x, next(matrices).T, out=part)
        return output


def _is_trained(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad and torch.is_grad_enabled()


def is_linear(layer: nn.Module) -> bool:
    """Whether it is a plain linear layer: not quantized, and with no weight that a hook computes."""
    return (
        type(layer) in (nn.Linear, Conv1D) and isinstance(layer.weight, nn.Parameter) and "forward" not in vars(layer)
    )


def compute_dtype(x: Tensor) -> torch.dtype:
    """What a linear layer would compute this input in."""
    kind = x.device.type
    is_mixed = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_mixed else x.dtype
