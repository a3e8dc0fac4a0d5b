"""The Lightning module for images and text. It differs from `CausalLM` only in how it builds its model.

The model has three towers, each trained in its own way: the image encoder, the aligner that maps its output to the
language model's embeddings, and the language model. A native model was published with all three. A composed one is
joined here from an encoder and a causal LM.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from torch import nn

from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.options import from_dict
from lit_ft.models.source import ModelSource, resolve_path
from lit_ft.models.spec import Preprocessor
from lit_ft.models.vision.sources import ComposedSource, NativeSource
from lit_ft.models.vision.spec import VisionModelSpec
from lit_ft.models.vision.towers import Tower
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
        super().__init__(pretrained, **options)
        vision_encoder = vision_encoder and resolve_path(vision_encoder)
        towers = {"vision": vision, "aligner": aligner, "language": language}
        self._keep_arguments(
            {
                **self.arguments,
                "vision_encoder": vision_encoder,
                "projector": projector,
                **towers,
                "processor": processor,
                "image_cache_mb": image_cache_mb,
            }
        )
        check_choice("model.projector", projector, ("mlp", "linear"))
        if pretrained is None or image_cache_mb < 0:
            raise UsageError("MultimodalLM needs model.pretrained, and an image_cache_mb that is not negative.")
        if vision_encoder is None and projector != "mlp":
            raise UsageError("model.projector is for a composed model. Set model.vision_encoder, or remove it.")

        text_spec = self.spec
        source = _multimodal_source(text_spec.source, vision_encoder, projector, processor)
        self.spec = VisionModelSpec(
            Preprocessor(source, text_spec.preprocessor.options),
            text_spec.lora,
            text_spec.quantize,
            text_spec.freeze_layers,
            text_spec.freeze,
            towers={name: from_dict(Tower, tower, f"model.{name}") for name, tower in towers.items()},
            image_cache_bytes=image_cache_mb * 2**20,
        )


def _multimodal_source(
    text_source: ModelSource, encoder: str | None, projector: str, processor: object
) -> NativeSource | ComposedSource:
    """Return what loads a native multimodal model, or a text model that is to be joined to `encoder`."""
    location = (
        text_source.pretrained,
        text_source.overrides,
        text_source.revision,
        text_source.trust_remote_code,
        text_source.allow_pickle,
    )
    native = NativeSource(*location, processor=processor)
    if encoder is None or _was_composed_with(native, encoder):
        return native
    if not isinstance(processor, Mapping | None):
        raise UsageError("A composed model makes its own processor. Give model.processor as changes to it.")
    return ComposedSource(*location, encoder=encoder, projector=projector, processor=processor)


def _was_composed_with(source: ModelSource, encoder: str) -> bool:
    """Return whether a model is the export of a run that joined this encoder to it, and refuse any other encoder.

    The config that composed a model can then be used on its export too.
    """
    if not hasattr(source.config, "vision_config"):
        return False
    if getattr(source.config, "vision_encoder", None) != Path(encoder).name:
        raise UsageError(f"{source.name} has an image encoder already. Remove model.vision_encoder.")
    return True
