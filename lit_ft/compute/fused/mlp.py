"""Llama's gated MLP, with its three linear layers run as two. Many other model families have this MLP too."""

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from lit_ft.compute.fused.elementwise import Gate
from lit_ft.compute.fused.layers import has_same_code
from lit_ft.compute.fused.module import FusedModule, are_linear
from lit_ft.compute.fused.projection import project


def is_llama_mlp(mlp: nn.Module) -> bool:
    """Return whether the module has the code of Llama's MLP, whatever its family, and can be fused."""
    return (
        has_same_code(type(mlp), LlamaMLP)
        and isinstance(mlp.act_fn, nn.SiLU | SiLUActivation)
        and are_linear(FusedMLP.linear_groups(mlp))
        and "forward" not in vars(mlp)
    )


class FusedMLP(FusedModule):
    """A replacement for the `forward` of Llama's MLP: `down_proj(silu(gate_proj(hidden)) * up_proj(hidden))`."""

    @staticmethod
    def linear_groups(module: LlamaMLP) -> list[list[nn.Module]]:
        """Group the linear layers by their input: the gate and up projections together, and the down one alone."""
        return [[module.gate_proj, module.up_proj], [module.down_proj]]

    def __call__(self, module: LlamaMLP, hidden: Tensor) -> Tensor:
        """Apply the MLP to `hidden`, of shape (..., hidden), or fall back to the module's own code."""
        is_batch = hidden.ndim >= 2 and hidden.numel() > 0
        projections = self._projections(hidden) if is_batch else None
        if projections is None:
            return type(module).forward(module, hidden)

        gate_up_proj, down_proj = projections
        gate_up = project(hidden.flatten(0, -2), *gate_up_proj)  # (tokens, 2 * intermediate)
        return project(gate_up, *down_proj, Gate()).unflatten(0, hidden.shape[:-1])
