"""Llama's gated MLP, with its three linear layers as two. Hybrids and many other families have it too."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from lit_ft.compute.fused.elementwise import Gate
from lit_ft.compute.fused.layers import is_copy
from lit_ft.compute.fused.module import FusedModule, are_linear
from lit_ft.compute.fused.projection import project


def is_llama_mlp(mlp: Any) -> bool:
    """Whether the module has the code of Llama's MLP, whatever its family."""
    return (
        is_copy(type(mlp), LlamaMLP)
        and isinstance(mlp.act_fn, nn.SiLU | SiLUActivation)
        and are_linear(FusedMLP.groups_of(mlp))
        and "forward" not in vars(mlp)
    )


class FusedMLP(FusedModule):
    @staticmethod
    def groups_of(module: Any) -> list[list[nn.Module]]:
        return [[module.gate_proj, module.up_proj], [module.down_proj]]

    def __call__(self, module: Any, hidden: Tensor) -> Tensor:
        if hidden.ndim < 2 or not hidden.numel() or (projections := self._projections(hidden)) is None:
            return type(module).forward(module, hidden)
        wide = project(hidden.flatten(0, -2), *projections[0])
        return project(wide, *projections[1], Gate()).unflatten(0, hidden.shape[:-1])
