"""Divide a multimodal model into its towers: the vision encoder, the aligner and the language model.

The aligner is the projector from the encoder's output to the language model's hidden size. A "top module" is the root
of a tower or of a piece of one, such as `model.vision_tower`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from torch import nn
from transformers import PreTrainedModel

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.models.structure import blocks_of


@dataclass
class Tower:
    """How one part of a multimodal model is trained.

    Args:
        train: `frozen`, `full` or `lora`. By default the vision encoder is frozen, the aligner is trained in full,
            and the language model follows `model.lora`.
        lr: Its learning rate. The default is `model.optim.lr`.
        lr_factor: Its learning rate as a multiple of `model.optim.lr`, in place of `lr`.
        modules: The full names of its modules, in place of those that are found from the model's structure.
    """

    train: Literal["frozen", "full", "lora"] | None = None
    lr: float | None = None
    lr_factor: float | None = None
    modules: list[str] | None = None

    def __post_init__(self) -> None:
        if self.train is not None:
            check_choice("A tower's train", self.train, ("frozen", "full", "lora"))

        has_both = self.lr is not None and self.lr_factor is not None
        is_non_negative = (self.lr or self.lr_factor or 0) >= 0  # false for NaN too
        if has_both or not is_non_negative:
            raise UsageError("Give a tower either lr or lr_factor, and not a negative one.")


def find_towers(model: PreTrainedModel, towers: Mapping[str, Tower]) -> dict[str, str]:
    """Return the tower that each top module of a multimodal model belongs to, by the module's name.

    A tower is `vision`, `aligner`, `language` or `unused`. The model's structure decides, except where the user's
    options in `towers` list a tower's modules. Look up any other module or parameter in the result with `tower_of`.
    """
    names = {module: name for name, module in model.named_modules()}
    tower_by_module = _infer_towers(model, names)

    for tower, options in towers.items():
        if options.modules is None:
            continue
        if tower != "language":  # the user's list replaces what was inferred
            tower_by_module = {name: inferred for name, inferred in tower_by_module.items() if inferred != tower}
        for name in options.modules:
            if name not in names.values():
                example = names[model.get_decoder()]
                raise UsageError(f"model.{tower}.modules: no module is called {name!r}. Names are like {example}.")
            tower_by_module[name] = tower

    if "vision" not in tower_by_module.values():
        raise UsageError(f"Can't tell the vision encoder of {type(model).__name__}. Name it in model.vision.modules.")
    return tower_by_module


def _infer_towers(model: PreTrainedModel, names: Mapping[nn.Module, str]) -> dict[str, str]:
    """Return the tower of each top module outside the language model, by name, from the model's structure alone."""
    encoder = model.get_encoder("image")
    has_encoder = encoder is not model  # transformers returns the model itself if it finds none
    decoder = model.get_decoder()

    tower_by_module = {names[encoder]: "vision"} if has_encoder else {}
    for child in model.base_model.children():
        if child not in (encoder, decoder) and list(child.parameters()):
            is_other_encoder = isinstance(child, PreTrainedModel)  # such as one for audio, which is never run
            tower_by_module[names[child]] = "unused" if is_other_encoder else "aligner"

    if has_encoder and "aligner" not in tower_by_module.values():  # some models keep the aligner inside the encoder
        for child in encoder.children():
            if _projects_to_text(child, encoder, model):
                tower_by_module[names[child]] = "aligner"
    return tower_by_module


def _projects_to_text(child: nn.Module, encoder: nn.Module, model: PreTrainedModel) -> bool:
    """Return whether a child of the vision encoder is an aligner: it has no blocks, and ends at the text's width."""
    linear_layers = [module for module in child.modules() if isinstance(module, nn.Linear)]
    holds_blocks = set(child.modules()) & set(blocks_of(encoder))
    if holds_blocks or not linear_layers:
        return False
    return linear_layers[-1].out_features == model.config.get_text_config().hidden_size


def tower_of(name: str, tower_by_module: Mapping[str, str]) -> str:
    """Return the tower of a module or parameter: that of the innermost listed module around it, or else `language`."""
    enclosing = [module_name for module_name in tower_by_module if f"{name}.".startswith(f"{module_name}.")]
    innermost = max(enclosing, key=len, default="")
    return tower_by_module.get(innermost, "language")
