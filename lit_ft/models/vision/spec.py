"""The description of a multimodal model to load, with how each of its towers is trained.

The towers are `vision` (the image encoder), `aligner` (the projector from the encoder's output to the language model's
hidden size) and `language`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lit_ft.common.errors import UsageError
from lit_ft.models.spec import ModelSpec
from lit_ft.models.vision.sources import ComposedSource
from lit_ft.models.vision.towers import Tower


@dataclass(frozen=True)
class VisionModelSpec(ModelSpec):
    """A `ModelSpec` with options for the vision encoder, the aligner and the language model."""

    towers: Mapping[str, Tower] = field(default_factory=dict)
    """The options of `vision`, `aligner` and `language`."""
    image_cache_bytes: int = 0
    """The most host memory that may be spent on caching a frozen encoder's output."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora is not None and not self._has_lora_tower:
            raise UsageError("model.lora is set, but no tower has train: lora.")
        for name, tower in self.towers.items():
            if self.training_mode(name) == "frozen" and (tower.lr is not None or tower.lr_factor is not None):
                raise UsageError(f"model.{name} has a learning rate, but is frozen. Set model.{name}.train.")

    def training_mode(self, tower: str) -> str:
        """Return how a tower is trained, by the user's choice or by default: `frozen`, `full` or `lora`."""
        if tower in self.towers and (chosen := self.towers[tower].train):
            return chosen
        if tower == "language":
            return "full" if self.lora is None else "lora"
        return "full" if tower == "aligner" else "frozen"

    @property
    def _has_lora_tower(self) -> bool:
        return any(self.training_mode(name) == "lora" for name in self.towers)

    @property
    def has_adapter(self) -> bool:
        """Whether the model has a LoRA adapter. A tower's `train: lora` implies one, even without `model.lora`."""
        return super().has_adapter or self._has_lora_tower

    @property
    def trains_language_beside_adapter(self) -> bool:
        """Whether the language model is trained in full, while another tower has a new adapter."""
        return self.has_adapter and not self.source.has_adapter and self.training_mode("language") == "full"

    @property
    def exports_merged(self) -> bool:
        """Whether the adapter must be merged on export.

        An adapter's folder can hold a trained encoder or aligner, but not a whole language model. And a composed
        model has no published base that its adapter could be loaded onto.
        """
        return self.trains_language_beside_adapter or (isinstance(self.source, ComposedSource) and self.has_adapter)
