"""An adapter added into its base model."""

from typing import Any

import torch
from peft import PeftModel
from peft.utils.integrations import dequantize_module_weight
from torch import nn
from transformers import PreTrainedModel


def merged(adapter: PeftModel, plain: PeftModel | None = None) -> PreTrainedModel:
    """The base model with the adapter added in. This uses up `adapter`.

    Args:
        adapter: The trained model.
        plain: If that is quantized: the same adapter on the unquantized base. It receives the rounded weights, because
            those are what the adapter was trained on.
    """
    if plain is not None:
        _copy_dequantized(adapter, plain)
        adapter = plain
    model = adapter.get_base_model()
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    changed_apart = any(hasattr(layer, "lora_A") or hasattr(layer, "modules_to_save") for layer in (embeddings, head))
    if changed_apart and head is not None and getattr(model.config, "tie_word_embeddings", False):
        # The two now differ, and one shared matrix would receive both updates.
        layer = head.get_base_layer() if hasattr(head, "get_base_layer") else getattr(head, "original_module", head)
        layer.weight = nn.Parameter(layer.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    with torch.no_grad():
        return adapter.merge_and_unload()


@torch.no_grad()
def _copy_dequantized(quantized: nn.Module, plain: nn.Module) -> None:
    for name, module in quantized.named_modules():
        if type(module).__module__.startswith("bitsandbytes") and hasattr(module, "weight"):
            target: Any = plain.get_submodule(name)
            weight = dequantize_module_weight(module)
            target.weight.copy_(weight if isinstance(target, nn.Linear) else weight.T)  # GPT-2 stores it transposed
