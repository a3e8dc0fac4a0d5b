"""Where a multimodal model comes from: a native one, or an image encoder and a causal LM joined as a Llava."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, as_usage_error, check_choice
from lit_ft.models.loading import Placement
from lit_ft.models.source import ModelSource
from lit_ft.models.vocabulary import TokenizerOptions, fit_vocabulary
from lit_ft.processing.chat import Chat
from lit_ft.processing.images import MARKER, Vision

# Lets a text model's template take content in parts, which is how processors give it.
_JOIN_PARTS = (
    "{%- set joined = namespace(messages=[]) -%}{%- for message in messages -%}{%- set text -%}"
    "{%- if message.content is string -%}{{- message.content -}}{%- else -%}{%- for part in message.content or [] -%}"
    "{{- part.text if part.type == 'text' else '" + MARKER + "\\n' -}}{%- endfor -%}{%- endif -%}{%- endset -%}"
    "{%- set joined.messages = joined.messages + [dict(message, content=text)] -%}{%- endfor -%}"
    "{%- set messages = joined.messages %}"
)
_HEAD_SETTINGS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


@dataclass
class NativeSource(ModelSource):
    auto_class: Any = transformers.AutoModelForImageTextToText
    processor: ProcessorMixin | Mapping[str, Any] | None = None
    """A processor, or changes to the settings of the model's own."""

    @cached_property
    def _processor(self) -> ProcessorMixin:
        if self.processor is not None and not isinstance(self.processor, Mapping):
            return self.processor
        name, revision = self.home_of("processor_config.json")
        with as_usage_error(f"Can't load a processor from {name}"):
            processor = transformers.AutoProcessor.from_pretrained(name, revision=revision, **self.tokenizer_options)
        return _changed(processor, self.processor or {})

    def _read_tokenizer(self, name: str | None) -> PreTrainedTokenizerBase:
        if getattr(self.config, "vision_config", None) is None:
            raise UsageError(f"{self.name} takes no images. To give it an encoder, set model.vision_encoder.")
        tokenizer = self._processor.tokenizer if name is None else super()._read_tokenizer(name)
        tokenizer.chat_template = self._processor.chat_template or tokenizer.chat_template
        return tokenizer

    def vision(self, tokenizer: PreTrainedTokenizerBase) -> Vision:
        processor = self._processor
        if not getattr(processor, "image_token", None) or not hasattr(self.config, "image_token_id"):
            raise UsageError(f"{self.name} is not supported: its processor puts no image tokens into the text.")
        if (chat := Chat(tokenizer)).is_builtin and _JOIN_PARTS not in chat.template:
            tokenizer.chat_template = _JOIN_PARTS.replace(MARKER, str(processor.image_token)) + chat.template
        processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template
        return Vision(processor, self.config.image_token_id)


@dataclass
class ComposedSource(ModelSource):
    """`pretrained`, the config and the tokenizer are the language model's."""

    encoder: str = ""
    projector: str = "mlp"
    processor: Mapping[str, Any] | None = None

    @cached_property
    def _encoder(self) -> ModelSource:
        origin = ModelSource(
            self.encoder,
            {},
            None,
            self.trust_remote_code,
            self.allow_pickle,
            transformers.AutoModel,
            "model.vision_encoder",
        )
        origin.config = getattr(origin.config, "vision_config", origin.config)  # CLIP comes with a text encoder
        if not isinstance(getattr(origin.config, "patch_size", None), int):
            raise UsageError(
                f"model.vision_encoder: Llava needs an encoder of patches, such as a ViT, and {self.encoder} is none."
            )
        return origin

    def tokenizer(self, options: TokenizerOptions) -> tuple[PreTrainedTokenizerBase, list[int]]:
        tokenizer, added = super().tokenizer(options)
        tokenizer.add_tokens([MARKER], special_tokens=True)  # its embedding is never used, so it isn't trained
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # for batches in plain transformers
        tokenizer.chat_template = _JOIN_PARTS + Chat(tokenizer).template
        self._tokenizer = tokenizer
        return tokenizer, added

    @cached_property
    def _processor(self) -> ProcessorMixin:
        config, tokenizer = self._encoder.config, self._tokenizer
        with as_usage_error(f"model.vision_encoder: can't load an image processor from {self.encoder}"):
            images = transformers.AutoImageProcessor.from_pretrained(
                self.encoder, trust_remote_code=self.trust_remote_code
            )
        processor = transformers.LlavaProcessor(
            images, tokenizer, config.patch_size, chat_template=tokenizer.chat_template
        )
        processor = _changed(processor, self.processor or {})
        pixels = processor.image_processor(Image.new("RGB", (64, 64)), return_tensors="pt")["pixel_values"]
        with (
            as_usage_error(f"model.vision_encoder: {self.encoder} can't take the processor's images"),
            torch.device("meta"),
        ):
            skeleton = transformers.AutoModel.from_config(config, trust_remote_code=self.trust_remote_code)
            features = skeleton(pixels.to("meta", skeleton.dtype)).last_hidden_state.shape[1]
        patches = (pixels.shape[-2] // config.patch_size) * (pixels.shape[-1] // config.patch_size)
        processor.num_additional_image_tokens = features - patches
        processor.vision_feature_select_strategy = "default" if features > patches else "full"  # drops a class token
        self._image_tokens = features - (features > patches)
        return processor

    def vision(self, tokenizer: PreTrainedTokenizerBase) -> Vision:
        return Vision(self._processor, tokenizer.convert_tokens_to_ids(MARKER))

    def model(self, dtype: torch.dtype, placement: Placement | None) -> PreTrainedModel:
        if (placement and placement.quantize) or self.has_adapter:
            raise UsageError(
                "A composed model starts from whole weights. Merge any adapter, and remove model.quantize."
            )
        # New weights are drawn from the CPU's random numbers, as they are when an export builds the model again.
        placement = placement and replace(placement, device=torch.device("cpu"))
        language, encoder = super().model(dtype, placement), self._encoder.model(dtype, placement)
        fit_vocabulary(language, len(self._tokenizer), placement is not None)
        head = language.get_output_embeddings()
        if head.bias is not None or head.in_features != language.config.hidden_size:
            raise UsageError(f"A Llava's head is one matrix, which that of {self.name} is not. Choose another model.")
        if lost := [name for name in _HEAD_SETTINGS if getattr(language.config, name, None) not in (None, 1)]:
            log.warning(f"A Llava has no {lost[0]}, so the composed model is trained and exported without it.")
        config = transformers.LlavaConfig(
            vision_config=encoder.config,
            text_config=language.config,
            image_token_index=self._tokenizer.convert_tokens_to_ids(MARKER),
            vision_feature_select_strategy=self._processor.vision_feature_select_strategy,
            image_seq_length=self._image_tokens,
            projector_hidden_act="gelu" if self.projector == "mlp" else "linear",
            vision_encoder=Path(self.encoder).name,
            tie_word_embeddings=head.weight is language.get_input_embeddings().weight,
        )
        with torch.device("meta"):
            model = transformers.LlavaForConditionalGeneration(config)
        model.model.vision_tower, model.model.language_model, model.lm_head = encoder, language.base_model, head
        model.model.multi_modal_projector = LlavaMultiModalProjector(config).to(head.weight.device)
        config.vision_config, config.text_config = encoder.config, language.config
        model.generation_config = language.generation_config
        return model

    def fingerprint(self) -> str:
        return f"{super().fingerprint()} with {self._encoder.fingerprint()}"


def _changed(processor: ProcessorMixin, changes: Mapping[str, Any]) -> ProcessorMixin:
    images = processor.image_processor
    of_images = {**dict.fromkeys(images.valid_kwargs.__annotations__), **images.to_dict()}
    own = [name for name, value in vars(processor).items() if isinstance(value, int | float | str | None)]
    for name, value in changes.items():
        check_choice("model.processor", name, [*own, *of_images])
        if name in own:
            setattr(processor, name, value)
    with as_usage_error("model.processor"):
        processor.image_processor = type(images).from_dict(
            {**images.to_dict(), **{n: v for n, v in changes.items() if n in of_images}}
        )
    return processor
