"""An adapter added into its base model."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_ft.models import experts
from lit_ft.models.structure import blocks_of

_WRAPPERS, _REPLACED = r"\.(base_layer|modules_to_save\.default)", r"\.(lora_|original_module\.)"


@torch.no_grad()
def merged_weights(adapter: PeftModel, quantized: nn.Module | None = None) -> Iterator[dict[str, Tensor]]:
    """The base model's weights with the adapter added in, a block at a time. This uses up `adapter`.

    Args:
        adapter: The trained adapter, on the unquantized base.
        quantized: The model that it was trained in, if that was quantized. Its rounded weights are the ones to add to.
    """
    model = adapter.get_base_model()
    _untie_if_changed(model)
    blocks = set(blocks_of(model))
    for prefix, block in [*((name, one) for name, one in model.named_modules() if one in blocks), ("", model)]:
        for parameter in block.parameters():
            parameter.data = parameter.data.to(torch.float32, copy=True)
        if quantized is not None:
            _copy_dequantized(quantized.get_submodule(prefix), block)
        if block is model:
            with warnings.catch_warnings(action="ignore"):  # that the blocks are merged already
                adapter.merge_and_unload()
        for layer in block.modules():
            if isinstance(layer, LoraLayer):
                layer.merge()
        named = ((name, p) for name, p in block.named_parameters(prefix) if not p.is_meta)
        yield {re.sub(_WRAPPERS, "", name): p.detach() for name, p in named if not re.search(_REPLACED, name)}
        if block is not model:
            block.to_empty(device="meta")


def _untie_if_changed(model: PreTrainedModel) -> None:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    changed_apart = any(hasattr(layer, "lora_A") or hasattr(layer, "modules_to_save") for layer in (embeddings, head))
    if changed_apart and head is not None and getattr(model.config, "tie_word_embeddings", False):
        # The two now differ, and one shared matrix would receive both updates.
        layer = head.get_base_layer() if hasattr(head, "get_base_layer") else getattr(head, "original_module", head)
        layer.weight = nn.Parameter(layer.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


@torch.no_grad()
def _copy_dequantized(quantized: nn.Module, plain: nn.Module) -> None:
    for name, module in quantized.named_modules():
        if all(p.is_meta for p in plain.get_submodule(name).parameters()):
            continue
        if type(module).__module__.startswith("bitsandbytes") and hasattr(module, "weight"):
            target: Any = plain.get_submodule(name)
            weight = dequantize_module_weight(module)
            target.weight.copy_(weight if isinstance(target, nn.Linear) else weight.T)  # GPT-2 stores it transposed
        for key in experts.packed_shapes(module):
            getattr(plain.get_submodule(name), key).copy_(experts.matrices(module, key, torch.float32))
