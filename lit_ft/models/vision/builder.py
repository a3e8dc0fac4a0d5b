"""Building a multimodal model, in which each tower is frozen, trained in full or given LoRA.

The towers are `vision` (the image encoder), `aligner` (the projector from the encoder's output to the language model's
hidden size) and `language`. Any other encoder, such as one for audio, is `unused`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from lit_ft.common.errors import UsageError
from lit_ft.models.builder import ModelBuilder
from lit_ft.models.loaded import ImageTowers, LoadedModel
from lit_ft.models.loading import Placement
from lit_ft.models.lora import LoRA, add_adapter, is_adaptable, matching_layers
from lit_ft.models.structure import blocks_of
from lit_ft.models.vision.spec import VisionModelSpec
from lit_ft.models.vision.towers import find_towers, tower_of
from lit_ft.optim.groups import TrainableParameter
from lit_ft.parallel import Backend


@dataclass(frozen=True, eq=False)
class LoadedVisionModel(LoadedModel):
    """A loaded multimodal model, which knows the tower of each of its parameters."""

    spec: VisionModelSpec
    tower_by_module: Mapping[str, str] = field(default_factory=dict)
    """The tower of each module that is the root of one, by the module's name. `tower_of` looks up any other."""

    def describe_trainable(self, backend: Backend, lr: float) -> dict[str, TrainableParameter]:
        """Describe each trainable parameter as a text model does, and add its tower and that tower's learning rate."""
        described = super().describe_trainable(backend, lr)
        for name, trainable in described.items():
            trainable.tower = tower_of(name, self.tower_by_module)
            options = self.spec.towers[trainable.tower]
            trainable.tower_lr = options.lr if options.lr_factor is None else lr * options.lr_factor
        return described


class VisionModelBuilder(ModelBuilder):
    """Builds one multimodal model from a spec."""

    spec: VisionModelSpec
    _tower_by_module: Mapping[str, str]
    """The tower of each module that is the root of one, by name. It is known once the weights have been read."""

    def _tower_of(self, name: str) -> str:
        """Return the tower that a module or a parameter belongs to."""
        return tower_of(name, self._tower_by_module)

    def _weight_dtype(self) -> torch.dtype:
        """Return fp32 if a whole encoder or language model is trained, and otherwise what a text model is read in."""
        trains_in_full = self.spec.trains_language_beside_adapter or self.spec.training_mode("vision") == "full"
        return torch.float32 if trains_in_full else super()._weight_dtype()

    def _read_weights(self, placement: Placement | None) -> PreTrainedModel:
        """Read the model, quantizing at most its language model, and find its towers."""
        if placement and placement.quantize:
            skeleton = self.spec.source.model(self.compute_dtype, None)
            if self.spec.trains_language_beside_adapter:
                raise UsageError("model.quantize holds the language model's weights. Give it LoRA, or freeze it.")
            towers = find_towers(skeleton, self.spec.towers)
            placement = replace(placement, unquantized=[name for name in towers if towers[name] != "language"])
        model = super()._read_weights(placement)
        base_model = model.get_base_model() if isinstance(model, PeftModel) else model
        self._tower_by_module = find_towers(base_model, self.spec.towers)
        return model

    def _adapt(self, model: PreTrainedModel, trainable_tokens: list[int]) -> PeftModel | None:
        """Add LoRA to the towers that have it. The adapter also holds any fully trained encoder or aligner."""
        spec = self.spec
        if spec.source.has_adapter or not spec.has_adapter:
            return super()._adapt(model, trainable_tokens)
        lora = spec.lora or LoRA()
        targets = self._lora_targets(model, lora)
        modules_to_save = [*(lora.modules_to_save or []), *self._modules_trained_in_full(model, targets)]
        lora = replace(lora, target_modules=None, modules_to_save=modules_to_save or None)
        if spec.trains_language_beside_adapter:  # all embeddings are trained anyway
            trainable_tokens = []
        return add_adapter(model, lora, targets, trainable_tokens, revision=spec.source.revision)

    def _lora_targets(self, model: nn.Module, lora: LoRA) -> list[str]:
        """Return the layers that get LoRA, by their full names: different towers' layers often share short ones."""
        if lora.target_modules in (None, "all-linear"):
            in_blocks = {module for block in blocks_of(model) for module in block.modules()}
            modules = dict(model.named_modules())
            candidates = [
                name
                for name, module in modules.items()
                if is_adaptable(name, modules) and (module in in_blocks or self._tower_of(name) == "aligner")
            ]
        else:
            candidates = matching_layers(model, lora.target_modules or [])
        targets = [name for name in candidates if self.spec.training_mode(self._tower_of(name)) == "lora"]

        adapted_towers = {self._tower_of(name) for name in targets}
        for tower in self.spec.towers:
            if self.spec.training_mode(tower) == "lora" and tower not in adapted_towers:
                raise UsageError(f"model.{tower} has no layer that model.lora targets. Train it in full, or freeze it.")
        return targets

    def _modules_trained_in_full(self, model: nn.Module, lora_targets: list[str]) -> list[str]:
        """Return the outermost modules that hold weights of a fully trained encoder or aligner, for peft to save."""
        outermost: list[str] = []
        for name, module in model.named_modules():
            tower = self._tower_of(name)
            holds_weights = bool(list(module.parameters(recurse=False)))
            if tower == "language" or self.spec.training_mode(tower) != "full" or not holds_weights:
                continue
            if any(target.startswith(f"{name}.") for target in lora_targets):
                raise UsageError(
                    f"{name} can't be trained in full around layers that have LoRA. Give both towers one mode."
                )
            is_inside_previous = outermost and name.startswith(f"{outermost[-1]}.")
            if not is_inside_previous:
                outermost.append(name)
        return outermost

    def _freeze_towers(self, model: nn.Module) -> None:
        """Set which parameters are trained from their towers' modes, and refuse a mode that would train nothing."""
        spec = self.spec
        for name, parameter in model.named_parameters():
            tower = self._tower_of(name)
            if spec.source.has_adapter:  # a saved adapter decides what is trained; options can only freeze more
                parameter.requires_grad &= tower in spec.towers and spec.towers[tower].train != "frozen"
            elif spec.training_mode(tower) == "frozen":
                parameter.requires_grad &= ".trainable_tokens_" in name
            elif tower == "language" and spec.trains_language_beside_adapter:
                parameter.requires_grad = True

        trained = {self._tower_of(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
        for tower, options in spec.towers.items():
            if options.train in ("full", "lora") and tower not in trained:
                raise UsageError(
                    f"model.{tower}.train is {options.train}, but there is nothing of it to train. "
                    "If model.pretrained is an adapter, merge it first with `lit-ft export --merge`."
                )

    def _finish(self, loaded: LoadedModel) -> LoadedVisionModel:
        """Return the loaded model with its image encoders and aligners picked out."""

        def modules_of(tower: str) -> list[nn.Module]:
            names = [name for name in self._tower_by_module if self._tower_by_module[name] == tower]
            return [loaded.model.get_submodule(name) for name in names]

        assert self.spec.vision is not None
        towers = ImageTowers(self.spec.vision, modules_of("vision"), modules_of("aligner"), self.spec.image_cache_bytes)
        return LoadedVisionModel(**{**vars(loaded), "towers": towers, "tower_by_module": self._tower_by_module})
