"""The base of the fused block and the fused MLP, which join the linear layers that read the same input.

Such layers, like those for the queries, keys and values, are a group here, and run as one projection. A prepacked
weight is a copy of a group's constant weights in the layout of the CPU's matmul.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_ft._compat.torch import has_hooks
from lit_ft.compute.cpu.prepacked import PrepackedWeight
from lit_ft.compute.fused.adapters import Adapter, StackedAdapters, stack_adapters
from lit_ft.compute.fused.layers import is_lora_linear, plain_adapter, uses_4bit_kernel
from lit_ft.compute.fused.projection import Weight
from lit_ft.compute.fused.stored import StoredWeight, compute_dtype, is_linear
from lit_ft.models.quantize import is_4bit


class Projection(NamedTuple):
    """Linear layers that read the same input, as the arguments of `project`."""

    weight: Weight
    adapters: StackedAdapters


class LinearGroup(NamedTuple):
    """Linear layers that read the same input, with all that is needed to run them in another way than `project`."""

    base_layers: list[nn.Module]
    prepacked: PrepackedWeight | None
    adapters: list[Adapter]


def are_linear(groups: list[list[nn.Module]]) -> bool:
    """Return whether every layer is a plain or 4-bit linear layer, with or without LoRA."""
    base_layers = (_base_layer(layer) for group in groups for layer in group)
    return all(is_linear(layer) or is_4bit(layer) for layer in base_layers)


class FusedModule:
    """A replacement for a module's `forward` that runs each group of its linear layers as one projection.

    Args:
        module: The module whose `forward` is replaced.
        prepack_in: The dtype in which to keep copies of the weights in the CPU matmul's layout, or None for no copies.
        training: Whether backward passes will run.
    """

    def __init__(self, module: nn.Module, prepack_in: torch.dtype | None, training: bool) -> None:
        self.module = module
        self._submodules = list(module.modules())[1:]
        self._groups = self.linear_groups(module)
        self._base_groups = [[_base_layer(layer) for layer in group] for group in self._groups]

        self._prepacked: list[PrepackedWeight] = []
        if prepack_in:
            self._prepacked = [PrepackedWeight(layers, prepack_in, training) for layers in self._base_groups]
        self.prepacked_bytes = sum(weight.prepacked_bytes for weight in self._prepacked)

    @staticmethod
    def linear_groups(module: nn.Module) -> list[list[nn.Module]]:
        """Return the module's linear layers, grouped by the input that they read."""
        raise NotImplementedError

    def __call__(self, module: nn.Module, hidden: Tensor) -> Tensor:
        """Compute what `module.forward(hidden)` would."""
        raise NotImplementedError

    def prepare(self) -> bool:
        """Get the prepacked weights ready for a pass, and return whether the fused form can be used in it.

        The fused form doesn't call the submodules, so it can't be used if one of them has a hook.
        """
        if any(map(has_hooks, self._submodules)):
            return False
        return all(weight.prepare() for weight in self._prepacked)

    def groups(self) -> list[LinearGroup] | None:
        """Return the groups of linear layers as they are now, or None if the adapters of one can't be joined."""
        groups = []
        for layers, base_layers, prepacked in itertools.zip_longest(self._groups, self._base_groups, self._prepacked):
            adapters = _joinable_adapters(layers, StoredWeight(base_layers).widths)
            if adapters is None:
                return None
            groups.append(LinearGroup(base_layers, prepacked, adapters))
        return groups

    def _projections(self, hidden: Tensor) -> list[Projection] | None:
        """Return a projection for each group of linear layers, or None if the module's own code must run.

        `hidden` is the module's input, and only decides the dtype. The weights are looked up in every call, because a
        frozen model that shares these modules, such as a teacher, swaps its own weights into the layers.
        """
        dtype = compute_dtype(hidden)
        # Without a gradient, the weights are left for autocast to cast: its copies serve many passes in generation.
        cast_to = dtype if torch.is_grad_enabled() else None
        weights: Sequence[Weight] = self._prepacked or [StoredWeight(layers, cast_to) for layers in self._base_groups]

        adapters_by_group = []
        for layers, base_layers, weight in zip(self._groups, self._base_groups, weights, strict=True):
            adapters = _joinable_adapters(layers, weight.widths)
            if adapters is None or weight.dtype != dtype or uses_4bit_kernel(base_layers[0]):
                return None
            adapters_by_group.append(adapters)
        return list(map(Projection, weights, stack_adapters(adapters_by_group, dtype)))


def _joinable_adapters(layers: Sequence[nn.Module], widths: list[int]) -> list[Adapter] | None:
    """Return the layers' LoRA adapters, placed among the layers' joined outputs, or None if they can't be joined.

    Adapters can be joined if `plain_adapter` accepts all of them and they have the same scale. `widths` has each
    layer's number of outputs.
    """
    adapters: list[Adapter] = []
    for layer, first_output in zip(layers, itertools.accumulate([0, *widths]), strict=False):
        if not is_lora_linear(layer):
            continue
        adapter = plain_adapter(layer)
        if adapter is None or (adapters and adapter.scale != adapters[0].scale):
            return None
        adapters.append(adapter._replace(first_output=first_output))
    return adapters


def _base_layer(layer: nn.Module) -> nn.Module:
    """Return the linear layer that a LoRA layer wraps, or else the layer itself."""
    return layer.base_layer if is_lora_linear(layer) else layer
