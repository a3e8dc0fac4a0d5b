"""Divide a multimodal model into its towers: the vision encoder, the aligner and the language model."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.models.builder import ImageTowers, ModelBuilder
from lit_ft.models.loading import Placement
from lit_ft.models.lora import LoRA, add_adapter, is_adaptable, matching_layers
from lit_ft.models.structure import blocks_of
from lit_ft.models.vision.sources import ComposedSource
from lit_ft.optim.groups import Trainable
from lit_ft.parallel import Backend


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


@dataclass
class VisionModelBuilder(ModelBuilder):
    towers: Mapping[str, Tower] = field(default_factory=dict)
    cache_bytes: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        with_lora = [name for name in self.towers if self.mode(name) == "lora"]
        if self.lora is not None and not with_lora:
            raise UsageError("model.lora is set, but no tower has train: lora.")
        self._implied_lora = LoRA() if with_lora else None
        for name, tower in self.towers.items():
            if self.mode(name) == "frozen" and (tower.lr, tower.lr_factor) != (None, None):
                raise UsageError(f"model.{name} has a learning rate, but is frozen. Set model.{name}.train.")

    def mode(self, tower: str) -> str:
        language = "full" if self.lora is None else "lora"
        default = {"vision": "frozen", "aligner": "full", "language": language}.get(tower, "frozen")
        return (tower in self.towers and self.towers[tower].train) or default

    @property
    def has_adapter(self) -> bool:
        return super().has_adapter or self._implied_lora is not None

    @property
    def trains_beside_adapter(self) -> bool:
        """An adapter's folder can hold a trained encoder or aligner, but not a whole language model."""
        return self.has_adapter and not self.source.has_adapter and self.mode("language") == "full"

    @property
    def exports_merged(self) -> bool:
        return self.trains_beside_adapter or (isinstance(self.source, ComposedSource) and self.has_adapter)

    def _read_weights(self, dtype: torch.dtype, placement: Placement | None) -> PreTrainedModel:
        if placement and placement.quantize:
            skeleton = self.source.model(dtype, None)
            if self.trains_beside_adapter:
                raise UsageError("model.quantize holds the language model's weights. Give it LoRA, or freeze it.")
            others = [name for name, tower in find_towers(skeleton, self.towers).items() if tower != "language"]
            placement.unquantized = others
        trains_in_full = self.trains_beside_adapter or self.mode("vision") == "full"
        model = super()._read_weights(torch.float32 if trains_in_full else dtype, placement)
        self._found = find_towers(model.get_base_model() if isinstance(model, PeftModel) else model, self.towers)
        return model

    def _adapt(self, model: PreTrainedModel, new_tokens: list[int]) -> PeftModel | None:
        if self.source.has_adapter or not self.has_adapter:
            return super()._adapt(model, new_tokens)
        lora = self.lora or LoRA()
        targets = self._lora_targets(model, lora)
        whole = [*(lora.modules_to_save or []), *self._trained_in_full(model, targets)]
        lora = dataclasses.replace(lora, target_modules=None, modules_to_save=whole or None)
        return add_adapter(
            model, lora, targets, [] if self.trains_beside_adapter else new_tokens, revision=self.source.revision
        )

    def _lora_targets(self, model: nn.Module, lora: LoRA) -> list[str]:
        """Full names, because the towers' layers often have the same short ones."""
        wanted = lora.target_modules
        if wanted in (None, "all-linear"):
            in_blocks = {module for block in blocks_of(model) for module in block.modules()}
            modules = dict(model.named_modules())
            names = [
                name
                for name, module in modules.items()
                if is_adaptable(name, modules) and (module in in_blocks or tower_of(name, self._found) == "aligner")
            ]
        else:
            names = matching_layers(model, wanted)
        names = [name for name in names if self.mode(tower_of(name, self._found)) == "lora"]
        for tower in self.towers:
            if self.mode(tower) == "lora" and not any(tower_of(name, self._found) == tower for name in names):
                raise UsageError(f"model.{tower} has no layer that model.lora targets. Train it in full, or freeze it.")
        return names

    def _trained_in_full(self, model: nn.Module, targets: list[str]) -> list[str]:
        """The outermost modules that hold weights of a fully trained encoder or aligner, for peft to save."""
        whole: list[str] = []
        for name, module in model.named_modules():
            tower = tower_of(name, self._found)
            if tower == "language" or self.mode(tower) != "full" or not list(module.parameters(recurse=False)):
                continue
            if any(target.startswith(f"{name}.") for target in targets):
                raise UsageError(
                    f"{name} can't be trained in full around layers that have LoRA. Give both towers one mode."
                )
            if not (whole and name.startswith(f"{whole[-1]}.")):
                whole.append(name)
        return whole

    def _freeze_towers(self, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            tower = tower_of(name, self._found)
            if self.source.has_adapter:  # it has decided what is trained, and the options can only freeze some of that
                parameter.requires_grad &= tower in self.towers and self.towers[tower].train != "frozen"
            elif self.mode(tower) == "frozen":
                parameter.requires_grad &= ".trainable_tokens_" in name
            elif tower == "language" and self.trains_beside_adapter:
                parameter.requires_grad = True
        trained = {tower_of(name, self._found) for name, p in model.named_parameters() if p.requires_grad}
        for tower, own in self.towers.items():
            if own.train in ("full", "lora") and tower not in trained:
                raise UsageError(
                    f"model.{tower}.train is {own.train}, but there is nothing of it to train. "
                    "If model.pretrained is an adapter, merge it first with `lit-ft export --merge`."
                )

    def _towers(self, model: nn.Module) -> ImageTowers:
        assert self.vision is not None
        parts = {
            kind: [model.get_submodule(n) for n, tower in self._found.items() if tower == kind]
            for kind in ("vision", "aligner")
        }
        return ImageTowers(self.vision, parts["vision"], parts["aligner"], self.cache_bytes)

    def describe(self, model: nn.Module, backend: Backend, lr: float) -> dict[str, Trainable]:
        described = super().describe(model, backend, lr)
        for name, trainable in described.items():
            trainable.tower = tower_of(name, self._found)
            own = self.towers[trainable.tower]
            trainable.tower_lr = own.lr if own.lr_factor is None else lr * own.lr_factor
        return described
