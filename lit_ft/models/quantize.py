"""`model.quantize`: frozen base weights in 4 or 8 bits, through bitsandbytes."""

from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig


def loading_options(quantize: str | None, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    if quantize is None:
        return {}
    if quantize == "int8":
        # Outlier columns are chosen per batch, which would make a row's result depend on its neighbours.
        config = BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    else:
        config = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    return {"quantization_config": config, "device_map": {"": device}}


def keep_differentiable(model: nn.Module) -> None:
    """On a CPU with AVX512-BF16, a pass in eval mode repacks 4-bit weights, and every later gradient is wrong."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
