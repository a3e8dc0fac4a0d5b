"""Find a classifier's head among its modules, and give it other outputs."""

import re

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_ft.models.classifier.head import ScoreHead
from lit_ft.models.structure import backbone_of

# What peft inserts into the name of a layer that it trains in full: it keeps the original beside the trained copy.
_PEFT_SEGMENT = re.compile(r"\.(original_module|modules_to_save\.\w+)")


def head_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the modules between the backbone's last hidden states and the scores, by name.

    BERT's pooler lies inside the backbone. It counts, because many published encoders come without its weights.
    """
    backbone = backbone_of(model)
    modules = {}
    for name, child in model.named_children():
        if child is not backbone:
            modules[name] = child
        elif isinstance(pooler := getattr(child, "pooler", None), nn.Module):
            modules[f"{name}.pooler"] = pooler
    return {name: module for name, module in modules.items() if list(module.parameters())}


def output_layers(model: PreTrainedModel) -> list[nn.Linear]:
    """Return the linear layer that gives the scores. Under an adapter it exists twice, and the trained copy is last."""
    layers = {
        name: layer
        for prefix, module in head_modules(model).items()
        for name, layer in module.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear)
    }
    base_names = {name: _PEFT_SEGMENT.sub("", name) for name in layers}
    last_name = list(base_names.values())[-1]
    return [layer for name, layer in layers.items() if base_names[name] == last_name]


@torch.no_grad()
def change_head(model: PreTrainedModel, present: ScoreHead | None, wanted: ScoreHead) -> None:
    """Give a model the `wanted` outputs, in place. Those that its `present` head has keep their weights.

    A new output starts at zero. So a new head gives every class the same probability, and draws no random numbers.
    """
    sources = wanted.sources_in(present)
    for layer in output_layers(model):
        if sources == list(range(layer.out_features)):
            continue
        for name, parameter in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(_select_outputs(parameter, sources), parameter.requires_grad))
        layer.out_features = len(sources)

    model.config.update(wanted.config_values())
    model.num_labels = len(sources)


def _select_outputs(values: Tensor, sources: list[int | None]) -> Tensor:
    """Return the rows of a weight or the entries of a bias at these indices, with zeros where an index is None."""
    with_zeros = torch.cat([values, torch.zeros_like(values[:1])])
    return with_zeros[[len(values) if source is None else source for source in sources]]
