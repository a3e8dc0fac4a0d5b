"""Find a model's blocks, embeddings, backbone and head from its structure, and never from its name."""

from types import UnionType

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the model's blocks, such as a transformer's decoder layers, in order from the input.

    transformers marks its blocks with a base class. In any other model, the blocks are the members of the list of
    layers that has the most parameter tensors.
    """
    marked_blocks = _find_outermost(model, GradientCheckpointingLayer)
    if marked_blocks:
        return marked_blocks

    containers = _find_outermost(model, nn.ModuleList | nn.Sequential)
    layer_lists = [container for container in containers if _is_layer_list(container)]
    largest = max(layer_lists, key=lambda layers: len(list(layers.parameters())), default=nn.ModuleList())
    return [block for child in largest.children() for block in _flatten_containers(child)]


def embeddings_of(model: nn.Module) -> list[nn.Module]:
    """Return the embedding layers that lie outside the blocks, such as those of tokens and of positions."""
    in_blocks = {module for block in blocks_of(model) for module in block.modules()}
    return [module for module in model.modules() if isinstance(module, nn.Embedding) and module not in in_blocks]


def decoder_of(model: PreTrainedModel) -> nn.Module:
    """Return the language model inside a multimodal model, or the model itself if it takes only text."""
    config: PreTrainedConfig = getattr(model, "config", None)
    is_multimodal = hasattr(config, "get_text_config") and config.get_text_config() is not config
    return model.get_decoder() if is_multimodal else model


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return all of the model but its LM head, or the model itself if the two can't be told apart."""
    inner_models = [child for child in model.children() if isinstance(child, PreTrainedModel)]
    if model.base_model is model and len(inner_models) == 1:  # its `base_model_prefix` names none of its children
        return inner_models[0]
    return model.base_model


def head_of(model: PreTrainedModel) -> nn.Module | None:
    """Return the LM head, which maps hidden states to logits, or None if the model has none or no getter for it."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def _find_outermost(module: nn.Module, module_type: type | UnionType) -> list[nn.Module]:
    """Return the modules of this type at or below `module`, without looking inside any of them."""
    if isinstance(module, module_type):
        return [module]
    return [match for child in module.children() for match in _find_outermost(child, module_type)]


def _is_layer_list(container: nn.Module) -> bool:
    """Return whether a container may hold blocks: any `ModuleList`, or a `Sequential` of one type of layer."""
    return isinstance(container, nn.ModuleList) or len({type(layer) for layer in container.children()}) == 1


def _flatten_containers(module: nn.Module) -> list[nn.Module]:
    """Return the layers inside nested lists and dicts of modules, or the module itself if it is neither.

    A `ModuleList` or `ModuleDict` is never called, so hooks on it would never run.
    """
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return [layer for child in module.children() for layer in _flatten_containers(child)]
    return [module]
