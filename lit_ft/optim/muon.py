"""An optimizer that runs Muon on the hidden matrices and AdamW on all other parameters.

The hidden matrices are the 2-D weights inside transformer blocks. Their groups are those whose `special` key is True.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_ft._compat.torch import newton_schulz_override
from lit_ft.common.hardware import has_native_bf16
from lit_ft.common.overrides import overriding
from lit_ft.optim.groups import TorchGroup


class MuonWithAdamW(Optimizer):
    """One optimizer over two of torch's: Muon for the groups that are marked `special`, and AdamW for the rest.

    Muon's update is scaled to AdamW's RMS, so one learning rate serves both. `momentum`, `nesterov` and `ns_steps` go
    to Muon, and `betas` and `eps` to AdamW.
    """

    def __init__(
        self,
        params: list[TorchGroup],
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        muon_groups = _select_groups(params, special=True)
        adamw_groups = _select_groups(params, special=False)
        if not muon_groups:
            raise ValueError("no hidden matrix is trainable")

        self._muon = torch.optim.Muon(
            muon_groups, momentum=momentum, nesterov=nesterov, ns_steps=ns_steps, adjust_lr_fn="match_rms_adamw"
        )
        self._adamw = torch.optim.AdamW(adamw_groups, betas=betas, eps=eps) if adamw_groups else None
        super().__init__(params, {})  # the two optimizers have filled in each group's settings

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Step Muon and then AdamW, and return the loss that `closure` computes, if there is one."""
        with torch.enable_grad():
            loss = closure() if closure else None

        device_type = self.param_groups[0]["params"][0].device.type
        overrides = [] if has_native_bf16(device_type) else [newton_schulz_override(_orthogonalize_in_fp32)]
        with overriding(overrides):
            self._step_inner(self._muon, special=True)
        if self._adamw is not None:
            self._step_inner(self._adamw, special=False)
        return loss

    def _step_inner(self, inner: Optimizer, special: bool) -> None:
        """Step Muon or AdamW on its own groups, which `special` selects, and on this optimizer's state.

        Loading a state dict replaces `param_groups` and `state`, so they are handed over anew at each step.
        """
        inner.param_groups = _select_groups(self.param_groups, special)
        inner.state = self.state
        inner.step()


def _select_groups(groups: list[TorchGroup], special: bool) -> list[TorchGroup]:
    """Return the groups of hidden matrices if `special` is True, or else all the others."""
    return [group for group in groups if group["special"] is special]


def _orthogonalize_in_fp32(grad: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float) -> Tensor:
    """Return a nearly orthogonal matrix of the shape of a 2-D gradient, by Newton-Schulz iteration in fp32.

    Each step is `X ← aX + (bG + cG²)X`, where `G = XXᵀ`. torch's own version iterates in bf16, which is several times
    slower on a device that only emulates bf16. `coefficients` is `(a, b, c)`.
    """
    a, b, c = coefficients
    is_tall = grad.shape[0] > grad.shape[1]
    matrix = grad.float().T if is_tall else grad.float()  # (shorter side, longer side), for the smaller Gram matrix
    matrix = matrix / matrix.norm().clamp(min=eps)
    for _ in range(steps):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix.T if is_tall else matrix
