"""Where a multimodal model comes from: published whole, or an image encoder and a causal LM joined as a Llava."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, as_usage_error, check_choice
from lit_ft.models.commits import Commits
from lit_ft.models.digest import digest_of_files, weights_files
from lit_ft.models.loading import Placement
from lit_ft.models.source import ModelSource
from lit_ft.models.vocabulary import TokenizerOptions, resize_vocabulary
from lit_ft.processing.chat import Chat
from lit_ft.processing.images import IMAGE_MARKER, Vision

# Processors give a message's content as a list of texts and images, and a text model's template expects a string.
# Put before such a template, this joins the list, with a marker for each image.
_JOIN_CONTENT = (
    "{%- set joined = namespace(messages=[]) -%}{%- for message in messages -%}{%- set text -%}"
    "{%- if message.content is string -%}{{- message.content -}}{%- else -%}{%- for part in message.content or [] -%}"
    "{{- part.text if part.type == 'text' else '" + IMAGE_MARKER + "\\n' -}}{%- endfor -%}{%- endif -%}{%- endset -%}"
    "{%- set joined.messages = joined.messages + [dict(message, content=text)] -%}{%- endfor -%}"
    "{%- set messages = joined.messages %}"
)
# The config fields by which some causal LMs change their logits, and which a Llava's head ignores.
_LOGIT_SETTINGS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


@dataclass
class NativeSource(ModelSource):
    """A model that was published with its image encoder and its processor."""

    auto_class: Any = transformers.AutoModelForImageTextToText
    processor: ProcessorMixin | Mapping[str, object] | None = None
    """A processor, or changes to the settings of the model's own."""

    @cached_property
    def _processor(self) -> ProcessorMixin:
        if self.processor is not None and not isinstance(self.processor, Mapping):
            return self.processor
        name, revision = self.origin_of_file("processor_config.json")
        with as_usage_error(f"Can't load a processor from {name}"):
            processor = transformers.AutoProcessor.from_pretrained(name, revision=revision, **self.tokenizer_kwargs)
        _apply_settings(processor, self.processor or {})
        return processor

    def _read_tokenizer(self, name: str | None) -> PreTrainedTokenizerBase:
        """Return the named tokenizer or else the processor's, with the processor's chat template."""
        if getattr(self.config, "vision_config", None) is None:
            raise UsageError(f"{self.name} takes no images. To give it an encoder, set model.vision_encoder.")
        tokenizer = self._processor.tokenizer if name is None else super()._read_tokenizer(name)
        tokenizer.chat_template = self._processor.chat_template or tokenizer.chat_template
        return tokenizer

    def vision(self, tokenizer: PreTrainedTokenizerBase) -> Vision:
        """Return the model's image processing, with the processor set to use this tokenizer and its template."""
        processor = self._processor
        if not getattr(processor, "image_token", None) or not hasattr(self.config, "image_token_id"):
            raise UsageError(f"{self.name} is not supported: its processor puts no image tokens into the text.")
        chat = Chat(tokenizer)
        if chat.is_builtin and _JOIN_CONTENT not in chat.template:
            tokenizer.chat_template = _JOIN_CONTENT.replace(IMAGE_MARKER, str(processor.image_token)) + chat.template
        processor.tokenizer = tokenizer
        processor.chat_template = tokenizer.chat_template
        return Vision(processor, self.required_config.image_token_id)


@dataclass
class ComposedSource(ModelSource):
    """An image encoder and a causal LM that a new projector joins into a Llava.

    `pretrained`, the config and the tokenizer are those of the language model. Read the tokenizer before the rest.
    """

    encoder: str = ""
    """The Hub id or folder of the image encoder."""
    projector: str = "mlp"
    """`mlp` puts a GELU between the projector's two linear layers, and `linear` puts nothing there."""
    processor: Mapping[str, object] | None = None
    """Changes to the settings of the encoder's image processor."""

    @cached_property
    def _encoder_source(self) -> ModelSource:
        source = ModelSource(
            self.encoder,
            overrides={},
            trust_remote_code=self.trust_remote_code,
            allow_pickle=self.allow_pickle,
            auto_class=transformers.AutoModel,
            option="model.vision_encoder",
            pinned_commits=self.pinned_commits,
        )
        source.config = getattr(source.config, "vision_config", source.config)  # CLIP comes with a text encoder
        if not isinstance(getattr(source.config, "patch_size", None), int):
            raise UsageError(
                f"model.vision_encoder: Llava needs an encoder of patches, such as a ViT, and {self.encoder} is none."
            )
        return source

    def tokenizer(self, options: TokenizerOptions) -> tuple[PreTrainedTokenizerBase, list[int]]:
        """Return the language model's tokenizer with an image token, and the ids of the user's added tokens."""
        tokenizer, added_tokens = super().tokenizer(options)
        tokenizer.add_tokens([IMAGE_MARKER], special_tokens=True)  # its embedding is never used, so it isn't trained
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # for batches in plain transformers
        tokenizer.chat_template = _JOIN_CONTENT + Chat(tokenizer).template
        self._tokenizer = tokenizer
        return tokenizer, added_tokens

    @cached_property
    def _processor_and_image_tokens(self) -> tuple[ProcessorMixin, int]:
        """A Llava processor around the encoder's image processor, and the number of tokens that an image takes."""
        patch_size = self._encoder_source.required_config.patch_size
        with as_usage_error(f"model.vision_encoder: can't load an image processor from {self.encoder}"):
            image_processor = transformers.AutoImageProcessor.from_pretrained(
                self.encoder, revision=self._encoder_source.commit, trust_remote_code=self.trust_remote_code
            )
        processor = transformers.LlavaProcessor(
            image_processor, self._tokenizer, patch_size, chat_template=self._tokenizer.chat_template
        )
        _apply_settings(processor, self.processor or {})

        pixels = processor.image_processor(Image.new("RGB", (64, 64)), return_tensors="pt")["pixel_values"]
        features = self._count_features(pixels)
        patches = (pixels.shape[-2] // patch_size) * (pixels.shape[-1] // patch_size)
        has_class_token = features > patches
        processor.num_additional_image_tokens = features - patches
        # Llava's "default" strategy drops the class token.
        processor.vision_feature_select_strategy = "default" if has_class_token else "full"
        return processor, features - 1 if has_class_token else features

    def _count_features(self, pixels: torch.Tensor) -> int:
        """Return how many feature vectors the encoder makes of an image, by running it on the meta device.

        `pixels` is the image processor's output for one image, `(1, channels, height, width)`.
        """
        problem = f"model.vision_encoder: {self.encoder} can't take the processor's images"
        with as_usage_error(problem), torch.device("meta"):
            config = self._encoder_source.config
            encoder = transformers.AutoModel.from_config(config, trust_remote_code=self.trust_remote_code)
            return encoder(pixels.to("meta", encoder.dtype)).last_hidden_state.shape[1]

    def vision(self, tokenizer: PreTrainedTokenizerBase) -> Vision:
        """Return the composed model's image processing."""
        processor, _ = self._processor_and_image_tokens
        return Vision(processor, tokenizer.convert_tokens_to_ids(IMAGE_MARKER))

    def model(self, dtype: torch.dtype, placement: Placement | None) -> PreTrainedModel:
        """Load the language model and the encoder, and join them into a Llava with a new projector."""
        if (placement and placement.quantize) or self.has_adapter:
            raise UsageError(
                "A composed model starts from whole weights. Merge any adapter, and remove model.quantize."
            )
        # New weights are drawn from the CPU's random numbers, as they are when an export builds the model again.
        placement = placement and replace(placement, device=torch.device("cpu"))
        language_model = super().model(dtype, placement)
        encoder = self._encoder_source.model(dtype, placement)
        resize_vocabulary(language_model, len(self._tokenizer), placement is not None)
        head = self._checked_head(language_model)

        config = self._llava_config(language_model, encoder)
        with torch.device("meta"):
            llava = transformers.LlavaForConditionalGeneration(config)
        llava.model.vision_tower = encoder
        llava.model.language_model = language_model.base_model
        llava.lm_head = head
        llava.model.multi_modal_projector = LlavaMultiModalProjector(config).to(head.weight.device)
        # The parts must share their config objects with the Llava, so that a change to one reaches the other.
        config.vision_config = encoder.config
        config.text_config = language_model.config
        llava.generation_config = language_model.generation_config
        return llava

    def _checked_head(self, language_model: PreTrainedModel) -> nn.Linear:
        """Return the language model's head, after refusing or warning of whatever a Llava's head can't do."""
        config, head = language_model.config, language_model.get_output_embeddings()
        if head.bias is not None or head.in_features != config.hidden_size:
            raise UsageError(f"A Llava's head is one matrix, which that of {self.name} is not. Choose another model.")
        if lost_settings := [name for name in _LOGIT_SETTINGS if getattr(config, name, None) not in (None, 1)]:
            log.warning(f"A Llava has no {lost_settings[0]}, so the composed model is trained and exported without it.")
        return head

    def _llava_config(self, language_model: PreTrainedModel, encoder: PreTrainedModel) -> transformers.LlavaConfig:
        processor, image_tokens = self._processor_and_image_tokens
        is_tied = language_model.get_output_embeddings().weight is language_model.get_input_embeddings().weight
        return transformers.LlavaConfig(
            vision_config=encoder.config,
            text_config=language_model.config,
            image_token_index=self._tokenizer.convert_tokens_to_ids(IMAGE_MARKER),
            vision_feature_select_strategy=processor.vision_feature_select_strategy,
            image_seq_length=image_tokens,
            projector_hidden_act="gelu" if self.projector == "mlp" else "linear",
            vision_encoder=Path(self.encoder).name,
            tie_word_embeddings=is_tied,
        )

    @property
    def commits(self) -> Commits:
        """The commits of the language model and the encoder, as far as they are from the Hub."""
        return {**super().commits, **self._encoder_source.commits}

    @cached_property
    def base_digest(self) -> str | None:
        """The digests of the language model and the encoder, or None if either has none."""
        digests = [digest_of_files(weights_files(*self._base_at_commit)), self._encoder_source.base_digest]
        return " with ".join(map(str, digests)) if all(digests) else None

    def fingerprint(self) -> str:
        """Return a name that tells this pair of a language model and an encoder from any other."""
        return f"{super().fingerprint()} with {self._encoder_source.fingerprint()}"


def _apply_settings(processor: ProcessorMixin, settings: Mapping[str, object]) -> None:
    """Apply the user's `model.processor` settings, each to the processor, its image processor, or both."""
    image_processor = processor.image_processor
    image_settings = image_processor.to_dict()
    image_names = list({**dict.fromkeys(image_processor.valid_kwargs.__annotations__), **image_settings})
    processor_names = [name for name, value in vars(processor).items() if isinstance(value, int | float | str | None)]

    for name, value in settings.items():
        check_choice("model.processor", name, [*processor_names, *image_names])
        if name in processor_names:
            setattr(processor, name, value)
        if name in image_names:
            image_settings[name] = value
    with as_usage_error("model.processor"):
        processor.image_processor = type(image_processor).from_dict(image_settings)
