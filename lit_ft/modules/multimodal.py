"""The Lightning module for images and text. It differs from `CausalLM` in how it loads, embeds and groups."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.options import from_dict
from lit_ft.models.source import located
from lit_ft.models.vision.sources import ComposedOrigin, NativeOrigin
from lit_ft.models.vision.towers import Tower, TowerAssembly
from lit_ft.modules.causal import CausalLM
from lit_ft.processing.images import Vision


class MultimodalLM(CausalLM):
    """A vision-language model: a native one, or one that is composed of an image encoder and a causal LM.

    Args:
        pretrained: An image-text-to-text model, given as for `CausalLM`. With `vision_encoder`, a causal LM.
        vision_encoder: A Hub id or folder of an image encoder, which a new projector joins to `pretrained`.
        projector: The kind of that projector.
        vision: How the image encoder is trained.
        aligner: How the projector, connector or merger is trained.
        language: How the language model is trained.
        processor: Changes to the processor's settings, such as the size of images; or a processor object.
        image_cache_mb: The most host memory that each rank spends on what a frozen encoder has seen.
    """

    def __init__(
        self,
        pretrained: str | nn.Module | None = None,
        *,
        vision_encoder: str | None = None,
        projector: Literal["mlp", "linear"] = "mlp",
        vision: Tower = Tower(),  # noqa: B008 (never changed; a default object lets the CLI show its fields)
        aligner: Tower = Tower(),  # noqa: B008
        language: Tower = Tower(),  # noqa: B008
        processor: Any = None,
        image_cache_mb: int = 2048,
        **options: Any,
    ) -> None:
        vision_encoder = vision_encoder and located(vision_encoder)
        own = {
            name: value
            for name, value in locals().items()
            if name not in ("self", "__class__", "options", "pretrained")
        }
        super().__init__(pretrained, **options)
        self._record_arguments({**self._arguments, **own})
        check_choice("model.projector", projector, ("mlp", "linear"))
        if pretrained is None or image_cache_mb < 0:
            raise UsageError("MultimodalLM needs model.pretrained, and an image_cache_mb that is not negative.")
        if vision_encoder is None and projector != "mlp":
            raise UsageError("model.projector is for a composed model. Set model.vision_encoder, or remove it.")
        source = {name: value for name, value in vars(self.origin).items() if name != "auto_class"}
        self.origin: NativeOrigin | ComposedOrigin = NativeOrigin(**source, processor=processor)
        if vision_encoder is not None and not self._is_composed_of(vision_encoder):
            if not isinstance(processor, Mapping | None):
                raise UsageError("A composed model makes its own processor. Give model.processor as changes to it.")
            self.origin = ComposedOrigin(**source, encoder=vision_encoder, projector=projector, processor=processor)
        towers = {name: from_dict(Tower, own[name], f"model.{name}") for name in ("vision", "aligner", "language")}
        self.assembly: TowerAssembly = TowerAssembly(
            **{**vars(self.assembly), "origin": self.origin}, towers=towers, cache_bytes=image_cache_mb * 2**20
        )

    def _is_composed_of(self, encoder: str) -> bool:
        """The config that composed a model also serves its export."""
        if not hasattr(self.origin.config, "vision_config"):
            return False
        if getattr(self.origin.config, "vision_encoder", None) != Path(encoder).name:
            raise UsageError(f"{self.origin.name} has an image encoder already. Remove model.vision_encoder.")
        return True

    @cached_property
    def image_processing(self) -> Vision:
        return self.origin.vision(self._tokenizer_and_additions[0])

    @property
    def tokenizer(self) -> Any:
        return self.image_processing.processor.tokenizer

    def configure_model(self) -> None:
        self.assembly.vision = self.image_processing
        super().configure_model()

    @property
    def exports_merged(self) -> bool:
        is_composed = isinstance(self.origin, ComposedOrigin)
        return self.assembly.trains_beside_adapter or (is_composed and self.assembly.has_adapter)
