"""The export of a language model that was published inside a larger one, such as Qwen3.5, in that one's form."""

import copy
from collections.abc import Iterator
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from lit_ft.models.structure import backbone_of, head_of

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def renamed(
    weights: dict[str, Tensor], part: PreTrainedModel, whole: PreTrainedModel, prefix: str = ""
) -> dict[str, Tensor]:
    """From the names that weights have in the language model to those in the whole."""
    ours, theirs = ({module: f"{prefix}{name}." for name, module in one.named_modules()} for one in (part, whole))
    moves = {ours[backbone_of(part)]: theirs[whole.get_decoder()], ours[head_of(part)]: theirs[head_of(whole)]}

    def moved(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in moves.items() if name.startswith(old)), name)

    return {moved(name): tensor for name, tensor in weights.items()}


def rename_adapter(folder: Path, part: PreTrainedModel, whole: PreTrainedModel) -> None:
    """Store each weight under both names. peft passes over those that the class it is given lacks."""
    path = folder / "adapter_model.safetensors"
    weights = load_file(path)
    both = weights | renamed(weights, part, whole, "base_model.model.")
    save_file({name: tensor.clone() for name, tensor in both.items()}, path, {"format": "pt"})


def with_towers(
    units: Iterator[dict[str, Tensor]], part: PreTrainedModel, whole: PreTrainedModel
) -> Iterator[dict[str, Tensor]]:
    """The weights of the whole, whose config becomes that of the trained language model."""
    for unit in units:
        yield renamed(unit, part, whole)
    language = {p for module in (whole.get_decoder(), head_of(whole)) if module for p in module.parameters()}
    whole.config.text_config = copy.deepcopy(part.config)
    whole.config.tie_word_embeddings = part.config.tie_word_embeddings
    dtype = next(iter(unit.values())).dtype
    yield {name: p.detach().to(dtype) for name, p in whole.named_parameters() if p not in language}
