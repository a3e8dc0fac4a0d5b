"""The parts of a model, found from its structure and never from its name."""

from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The repeated layers, from the input on."""
    marked = _outermost(model, GradientCheckpointingLayer)
    if marked:
        return marked
    stacks = [
        stack
        for stack in _outermost(model, nn.ModuleList | nn.Sequential)
        if isinstance(stack, nn.ModuleList) or len({type(layer) for layer in stack.children()}) == 1
    ]
    deepest = max(stacks, key=lambda stack: len(list(stack.parameters())), default=nn.ModuleList())
    return [block for child in deepest.children() for block in _callable(child)]


def _callable(module: nn.Module) -> list[nn.Module]:
    """A list or a dict of layers is never called itself, so its hooks would never run."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [inner for child in module.children() for inner in _callable(child)]
    return [module]


def embeddings_of(model: nn.Module) -> list[nn.Module]:
    """Token and position tables outside the blocks."""
    inside = {module for block in blocks_of(model) for module in block.modules()}
    return [module for module in model.modules() if isinstance(module, nn.Embedding) and module not in inside]


def decoder_of(model: PreTrainedModel) -> nn.Module:
    """The language model, if the model has other towers too. Otherwise all of it."""
    config: PreTrainedConfig = getattr(model, "config", None)
    return (
        model.get_decoder() if hasattr(config, "get_text_config") and config.get_text_config() is not config else model
    )


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """All of the model but its head, or the model itself if the two can't be told apart."""
    inner = [child for child in model.children() if isinstance(child, PreTrainedModel)]
    return inner[0] if model.base_model is model and len(inner) == 1 else model.base_model


def head_of(model: PreTrainedModel) -> nn.Module | None:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def _outermost(module: nn.Module, kind: Any) -> list[nn.Module]:
    if isinstance(module, kind):
        return [module]
    return [found for child in module.children() for found in _outermost(child, kind)]
