"""Muon for the hidden matrices and AdamW for the rest, behind one optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_ft._compat.torch import newton_schulz_override
from lit_ft.common.hardware import has_native_bf16
from lit_ft.common.overrides import overriding


class MuonWithAdamW(Optimizer):
    """Muon's update is scaled to AdamW's RMS, so one learning rate serves both."""

    def __init__(
        self,
        params: list[dict[str, Any]],
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        matrices, others = ([group for group in params if group["special"] is special] for special in (True, False))
        if not matrices:
            raise ValueError("no hidden matrix is trainable")
        self._parts: dict[bool, Optimizer] = {
            True: torch.optim.Muon(
                matrices, momentum=momentum, nesterov=nesterov, ns_steps=ns_steps, adjust_lr_fn="match_rms_adamw"
            )
        }
        if others:
            self._parts[False] = torch.optim.AdamW(others, betas=betas, eps=eps)
        super().__init__(params, {})  # the parts have filled in each group's settings

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        device = self.param_groups[0]["params"][0].device.type
        for special, part in self._parts.items():
            # Loading a state replaces both objects, so they are lent anew at each step.
            part.param_groups = [group for group in self.param_groups if group["special"] is special]
            part.state = self.state
            with overriding([] if has_native_bf16(device) else [newton_schulz_override(_orthogonalize_in_fp32)]):
                part.step()
        return loss


def _orthogonalize_in_fp32(grad: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float) -> Tensor:
    """torch's own iterates in bf16, which is several times slower where it is emulated."""
    (a, b, c), is_tall = coefficients, grad.shape[0] > grad.shape[1]
    x = grad.float().T if is_tall else grad.float()
    x = x / x.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x
