"""Merge a LoRA adapter into the weights of its base model, one block at a time."""

import re
import warnings
from collections.abc import Iterator
from typing import cast

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_ft.models import experts
from lit_ft.models.structure import blocks_of

# What peft's wrappers insert into the name of a weight.
_WRAPPER_SEGMENT = r"\.(base_layer|modules_to_save\.default)"
# Weights that a merged model drops: LoRA's matrices, and the originals of modules that were trained in full.
_DROPPED_WEIGHT = r"\.(lora_|original_module\.)"


@torch.no_grad()
def merged_weights(adapter: PeftModel, quantized: nn.Module | None = None) -> Iterator[dict[str, Tensor]]:
    """Yield the base model's weights in fp32 with the adapter added in: each block's, and then all the others.

    Each block is freed once it has been yielded, so `adapter` can't be used afterwards.

    Args:
        adapter: The trained adapter, on the unquantized base.
        quantized: The quantized base model, if the adapter was trained on one. The adapter is then added to that
            model's dequantized weights, since those are what it was trained against.
    """
    model = adapter.get_base_model()
    _untie_embeddings_if_adapted(model)

    blocks = set(blocks_of(model))
    named_blocks = [(name, module) for name, module in model.named_modules() if module in blocks]
    # The model itself comes last. Its blocks are empty by then, so it stands for the weights outside them.
    for prefix, module in [*named_blocks, ("", model)]:
        for parameter in module.parameters():
            parameter.data = parameter.data.to(torch.float32, copy=True)
        if quantized is not None:
            _copy_dequantized_weights(quantized.get_submodule(prefix), module)

        if module is model:
            with warnings.catch_warnings(action="ignore"):  # peft warns that the blocks are merged already
                adapter.merge_and_unload()
        for layer in module.modules():
            if isinstance(layer, LoraLayer):
                layer.merge()

        yield _weights_by_base_name(module, prefix)
        if module is not model:
            module.to_empty(device="meta")


def _weights_by_base_name(module: nn.Module, prefix: str) -> dict[str, Tensor]:
    """Return the weights that a merged module still holds, under the names that they have without peft."""
    weights = {}
    for name, parameter in module.named_parameters(prefix):
        if not parameter.is_meta and not re.search(_DROPPED_WEIGHT, name):
            weights[re.sub(_WRAPPER_SEGMENT, "", name)] = parameter.detach()
    return weights


def _untie_embeddings_if_adapted(model: PreTrainedModel) -> None:
    """Give a tied LM head a matrix of its own, if the adapter changes the head or the input embeddings.

    The two layers then differ, and one shared matrix would receive the updates of both.
    """
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_adapted = any(hasattr(layer, "lora_A") or hasattr(layer, "modules_to_save") for layer in (embeddings, head))
    if not is_adapted or head is None or not getattr(model.config, "tie_word_embeddings", False):
        return

    base_head = head.get_base_layer() if hasattr(head, "get_base_layer") else getattr(head, "original_module", head)
    base_head.weight = nn.Parameter(base_head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False


@torch.no_grad()
def _copy_dequantized_weights(quantized: nn.Module, unquantized: nn.Module) -> None:
    """Overwrite the weights of `unquantized` with the rounded values that the same layers have in `quantized`."""
    for name, source in quantized.named_modules():
        target = unquantized.get_submodule(name)
        if all(parameter.is_meta for parameter in target.parameters()):  # it has no weights, or they were freed
            continue

        if type(source).__module__.startswith("bitsandbytes") and hasattr(source, "weight"):
            weight = dequantize_module_weight(source)
            is_transposed = not isinstance(target, nn.Linear)  # as in GPT-2's `Conv1D`
            cast(Tensor, target.weight).copy_(weight.T if is_transposed else weight)
        for weight_name in experts.packed_shapes(source):
            getattr(target, weight_name).copy_(experts.dequantize_fused_weight(source, weight_name, torch.float32))
