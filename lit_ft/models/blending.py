"""The starting weights plus a share of the change (WiSE-FT, Wortsman et al. 2022)."""

import torch
from peft import PeftModel
from torch import Tensor

from lit_ft.common.errors import UsageError


def prepare(adapter: PeftModel | None, is_new: bool) -> None:
    """An adapter that did not start at zero becomes the old one and the new one side by side, at twice the rank."""
    config = adapter and adapter.peft_config["default"]
    if config and config.use_dora:
        raise UsageError("DoRA's change is not linear in its weights, so it can't be blended. Leave out --blend.")
    if config and not is_new:
        if config.target_parameters or config.rank_pattern or config.alpha_pattern or config.lora_bias:
            raise UsageError("An adapter that was trained on, with experts or several ranks, can't be blended.")
        config.r, config.lora_alpha = 2 * config.r, config.lora_alpha * (2**0.5 if config.use_rslora else 2)


def blended(name: str, start: Tensor, trained: Tensor, share: float, is_new: bool) -> Tensor:
    is_down, is_up = (f".lora_{side}." in name or f".lora_embedding_{side}." in name for side in "AB")
    if not (is_down or is_up):
        return start.float().lerp(trained.float(), share)
    if is_new:
        return trained * share if is_up else trained
    return torch.cat([start * (1 - share), trained * share], 1) if is_up else torch.cat([start, trained])
