"""What a fused block and a fused MLP share: their linear layers, joined where they read the same input."""

import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_ft._compat.torch import has_hooks
from lit_ft.compute.cpu.prepacked import PrepackedWeight
from lit_ft.compute.fused.layers import has_own_kernel, is_lora_linear, plain_adapter
from lit_ft.compute.fused.projection import Adapter
from lit_ft.compute.fused.stored import StoredWeight, compute_dtype, is_linear
from lit_ft.models.quantize import is_4bit

Projection = tuple[StoredWeight | PrepackedWeight, list[Adapter]]


def are_linear(groups: list[list[nn.Module]]) -> bool:
    return all(is_linear(_base(layer)) or is_4bit(_base(layer)) for group in groups for layer in group)


class FusedModule:
    """Stands in for the module's `forward`. With `prepack_in`, it keeps copies of the weights for a CPU."""

    def __init__(self, module: Any, prepack_in: torch.dtype | None, training: bool) -> None:
        self.module, self._groups = module, self.groups_of(module)
        self._bases = [[_base(layer) for layer in group] for group in self._groups]
        self._prepacked = [PrepackedWeight(bases, prepack_in, training) for bases in self._bases] if prepack_in else []
        self.bytes = sum(weight.bytes for weight in self._prepacked)
        self._inside = list(module.modules())[1:]

    @staticmethod
    def groups_of(module: Any) -> list[list[nn.Module]]:
        """The linear layers, by the input that they read."""
        raise NotImplementedError

    def __call__(self, module: Any, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def prepare(self) -> bool:
        """Say, before each pass, whether it can be used."""
        return not any(map(has_hooks, self._inside)) and all(weight.prepare() for weight in self._prepacked)

    def _projections(self, hidden: Tensor) -> list[Projection] | None:
        """Looked up in each call, because a teacher puts its own weights in their place."""
        found: list[Projection] = []
        dtype = compute_dtype(hidden)
        # Without a gradient, autocast's copies serve many passes, as in generation.
        stored = partial(StoredWeight, cast_to=dtype if torch.is_grad_enabled() else None)
        weights: Iterable[StoredWeight | PrepackedWeight] = self._prepacked or map(stored, self._bases)
        for group, weight in zip(self._groups, weights, strict=True):
            own: list[Adapter] = []
            for layer, start in zip(group, itertools.accumulate([0, *weight.widths]), strict=False):
                if is_lora_linear(layer):
                    if not (adapter := plain_adapter(layer)) or (own and adapter.scale != own[0].scale):
                        return None
                    own.append(adapter._replace(start=start))
            if weight.dtype != dtype or has_own_kernel(_base(group[0])):
                return None
            found.append((weight, own))
        return found


def _base(layer: Any) -> nn.Module:
    return layer.base_layer if is_lora_linear(layer) else layer
