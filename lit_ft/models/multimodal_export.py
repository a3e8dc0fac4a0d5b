"""Export a language model that was published inside a multimodal model, such as Qwen3.5, in that larger form.

Training on text loads only the language model. Its export should still open wherever the published checkpoint does, so
the weights get back the names that they had there, and the other towers, such as the image encoder, are written
beside them unchanged.
"""

import copy
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from lit_ft.common.errors import UsageError
from lit_ft.models.structure import backbone_of, head_of

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
"""The files that are copied from the published checkpoint, so that the export can still take images."""


def add_multimodal_names_to_adapter(
    folder: Path, language_model: PreTrainedModel, multimodal_model: PreTrainedModel
) -> None:
    """Rewrite a saved adapter so that it holds each weight under its names in both models.

    The adapter then loads on either class, because peft ignores the names that a model lacks.
    """
    path = folder / "adapter_model.safetensors"
    weights = load_file(path)
    under_both_names = weights | _to_multimodal_names(weights, language_model, multimodal_model, "base_model.model.")
    # safetensors refuses tensors that share memory.
    save_file({name: tensor.clone() for name, tensor in under_both_names.items()}, path, {"format": "pt"})


def add_other_towers(
    units: Iterator[dict[str, Tensor]], language_model: PreTrainedModel, multimodal_model: PreTrainedModel
) -> Iterator[dict[str, Tensor]]:
    """Yield the multimodal model's weights: the trained language model's `units`, renamed, and then the other towers'.

    A unit is a dict of weights by name, such as one block's. The towers are cast to the last unit's dtype. This also
    copies the trained language model's config into that of `multimodal_model`.
    """
    written_names: set[str] = set()
    for unit in units:
        renamed = _to_multimodal_names(unit, language_model, multimodal_model)
        written_names.update(renamed)
        yield renamed
    dtype = next(iter(unit.values())).dtype

    multimodal_model.config.text_config = copy.deepcopy(language_model.config)
    multimodal_model.config.tie_word_embeddings = language_model.config.tie_word_embeddings

    language_modules = (multimodal_model.get_decoder(), head_of(multimodal_model))
    language_parameters = {parameter for module in language_modules if module for parameter in module.parameters()}
    towers = {}
    for name, parameter in multimodal_model.named_parameters():
        if parameter not in language_parameters:
            towers[name] = parameter.detach().to(dtype)
        elif name not in written_names:  # transformers would give it random values when it loads the export
            raise UsageError(
                f"The export would lack {name}, which {type(multimodal_model).__name__} needs. "
                "Load the checkpoint with `load_from_checkpoint`, and call `model.model.save_pretrained`."
            )
    yield towers


def _language_backbone(multimodal_model: PreTrainedModel) -> PreTrainedModel:
    """Return a multimodal model's language model without the LM head, which `get_decoder` includes for some."""
    return backbone_of(multimodal_model.get_decoder())


def _to_multimodal_names(
    weights: dict[str, Tensor], language_model: PreTrainedModel, multimodal_model: PreTrainedModel, prefix: str = ""
) -> dict[str, Tensor]:
    """Return the language model's weights under the names that they have in the multimodal model.

    `prefix` is what both the old and the new names start with, before the model's own names.
    """
    old_paths = {module: f"{prefix}{name}." for name, module in language_model.named_modules()}
    new_paths = {module: f"{prefix}{name}." for name, module in multimodal_model.named_modules()}
    moves = {
        old_paths[backbone_of(language_model)]: new_paths[_language_backbone(multimodal_model)],
        old_paths[head_of(language_model)]: new_paths[head_of(multimodal_model)],
    }

    def rename(name: str) -> str:
        for old_path, new_path in moves.items():
            if name.startswith(old_path):
                return new_path + name.removeprefix(old_path)
        return name

    return {rename(name): tensor for name, tensor in weights.items()}
