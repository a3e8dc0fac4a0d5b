"""Interpolate between a model's starting weights and its trained ones (WiSE-FT, Wortsman et al. 2022).

LoRA's update is the product `B @ A`, so its two matrices can't be interpolated one by one. A new adapter starts at
zero, and scaling `B` is enough. An adapter that existed before training is blended by placing its old and its trained
matrices side by side, which doubles its rank. `lit-ft export --blend` uses this.
"""

import torch
from peft import PeftModel
from torch import Tensor

from lit_ft.common.errors import UsageError


def prepare_adapter(adapter: PeftModel | None, is_new: bool) -> None:
    """Refuse an adapter that can't be blended, and double the rank in the config of one that isn't new.

    `is_new` says that the run made the adapter, and didn't load a saved one to train it further.
    """
    if not adapter:
        return

    config = adapter.peft_config["default"]
    if config.use_dora:
        raise UsageError("DoRA's change is not linear in its weights, so it can't be blended. Leave out --blend.")
    if is_new:
        return
    if config.target_parameters or config.rank_pattern or config.alpha_pattern or config.lora_bias:
        raise UsageError("An adapter that was trained on, with experts or several ranks, can't be blended.")

    config.r *= 2
    config.lora_alpha *= 2**0.5 if config.use_rslora else 2  # keeps the scale, alpha / sqrt(r) or alpha / r


def blend_parameter(name: str, start: Tensor, trained: Tensor, share: float, is_new: bool) -> Tensor:
    """Return the value of one parameter in the model that keeps only a share of training's change.

    Args:
        name: The parameter's name, which tells whether it is one of LoRA's matrices.
        start: Its value before training.
        trained: Its value after training.
        share: 0 gives the starting model, and 1 the trained one.
        is_new: Whether the run made the adapter, so that its update started at zero.
    """
    is_lora_a = ".lora_A." in name or ".lora_embedding_A." in name  # (rank, in)
    is_lora_b = ".lora_B." in name or ".lora_embedding_B." in name  # (out, rank)
    if is_lora_b:
        return trained * share if is_new else torch.cat([start * (1 - share), trained * share], 1)
    if is_lora_a:
        return trained if is_new else torch.cat([start, trained])
    return start.float().lerp(trained.float(), share)
