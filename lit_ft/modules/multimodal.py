"""The Lightning module for images and text. It differs from `CausalLM` only in how it builds its model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.options import from_dict
from lit_ft.models.source import ModelSource, resolve_path
from lit_ft.models.vision.sources import ComposedSource, NativeSource
from lit_ft.models.vision.towers import Tower, VisionModelBuilder
from lit_ft.modules.causal import CausalLM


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
        vision_encoder = vision_encoder and resolve_path(vision_encoder)
        own = {
            name: value
            for name, value in locals().items()
            if name not in ("self", "__class__", "options", "pretrained")
        }
        super().__init__(pretrained, **options)
        self._keep_arguments({**self.arguments, **own})
        check_choice("model.projector", projector, ("mlp", "linear"))
        if pretrained is None or image_cache_mb < 0:
            raise UsageError("MultimodalLM needs model.pretrained, and an image_cache_mb that is not negative.")
        if vision_encoder is None and projector != "mlp":
            raise UsageError("model.projector is for a composed model. Set model.vision_encoder, or remove it.")
        fields = {name: value for name, value in vars(self.builder.source).items() if name != "auto_class"}
        source: ModelSource = NativeSource(**fields, processor=processor)
        if vision_encoder is not None and not _is_composed_of(source, vision_encoder):
            if not isinstance(processor, Mapping | None):
                raise UsageError("A composed model makes its own processor. Give model.processor as changes to it.")
            source = ComposedSource(**fields, encoder=vision_encoder, projector=projector, processor=processor)
        towers = {name: from_dict(Tower, own[name], f"model.{name}") for name in ("vision", "aligner", "language")}
        self.builder = VisionModelBuilder(
            **{**vars(self.builder), "source": source}, towers=towers, cache_bytes=image_cache_mb * 2**20
        )


def _is_composed_of(source: ModelSource, encoder: str) -> bool:
    """The config that composed a model also serves its export."""
    if not hasattr(source.config, "vision_config"):
        return False
    if getattr(source.config, "vision_encoder", None) != Path(encoder).name:
        raise UsageError(f"{source.name} has an image encoder already. Remove model.vision_encoder.")
    return True
