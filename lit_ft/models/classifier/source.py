"""Read a causal model, an encoder or a trained classifier as a `*ForSequenceClassification` model."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch
import transformers
from safetensors import safe_open
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from lit_ft.common.errors import as_usage_error
from lit_ft.models.classifier import generic
from lit_ft.models.classifier.head import PLAIN_TEXT_KEY, ScoreHead
from lit_ft.models.classifier.layers import head_modules
from lit_ft.models.source import AutoClass, ModelSource
from lit_ft.models.vocabulary import TokenizerOptions

ADAPTER_HEAD_CONFIG = "classifier_config.json"
"""The transformers config of an adapter's model. Named `config.json`, it would make the folder seem a whole model."""


@dataclass
class ClassifierSource(ModelSource):
    """The origin of a model with a score head. That head is new unless the model was saved as a classifier."""

    generates: ClassVar[bool] = False

    @property
    def is_encoder(self) -> bool:
        """Whether each token attends to those after it too, as in BERT."""
        config = self.required_config
        if type(config) in MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_encoder_decoder", False):
            return True
        return not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or generic.needs_generic_class(config))

    @property
    def base_head(self) -> ScoreHead | None:
        """The head whose weights the base model comes with, if it has one."""
        config = self.required_config
        is_object = not isinstance(self.pretrained, str)
        if is_object or any("SequenceClassification" in name for name in config.architectures or ()):
            return ScoreHead.from_config(config)
        return None

    @cached_property
    def adapter_head(self) -> ScoreHead | None:
        """The head whose weights the adapter in the folder has, if it is a classifier's."""
        if self.adapter is None or self.adapter_config.get("task_type") != "SEQ_CLS":
            return None
        self.fetch_adapter_file(ADAPTER_HEAD_CONFIG)
        config_file = self.adapter / ADAPTER_HEAD_CONFIG
        with as_usage_error(f"{self.option}: can't read the head of {self.name}"):
            if config_file.exists():
                return ScoreHead.from_config(PreTrainedConfig.from_json_file(config_file))
            outputs = _count_outputs(self.adapter / "adapter_model.safetensors")

        if self.base_head is not None and len(self.base_head.labels) == outputs:
            return self.base_head
        return ScoreHead.from_config(PreTrainedConfig(num_labels=outputs))

    @property
    def stored_head(self) -> ScoreHead | None:
        """The trained head that the model comes with, or None if it needs a new one."""
        return self.adapter_head or self.base_head

    @cached_property
    def head_module_names(self) -> list[str]:
        """The names of the modules that make up the head."""
        if not isinstance(self.pretrained, str):
            return list(head_modules(self.pretrained))
        with torch.device("meta"):
            return list(head_modules(self.model(torch.float32, placement=None)))

    def tokenizer(self, options: TokenizerOptions) -> tuple[PreTrainedTokenizerBase, list[int]]:
        """Return the tokenizer with a pad token, which a stock classifier needs to find the end of a sequence."""
        tokenizer = options.tokenizer
        if tokenizer is None or isinstance(tokenizer, str):
            tokenizer = self._read_tokenizer(tokenizer)
        if tokenizer.eos_token is None and tokenizer.sep_token is not None:  # BERT's are named otherwise
            tokenizer.add_special_tokens({"bos_token": tokenizer.cls_token, "eos_token": tokenizer.sep_token})

        tokenizer, added_tokens = super().tokenizer(replace(options, tokenizer=tokenizer))
        if "pad_token" not in options.special_tokens:
            tokenizer.pad_token_id = self._pad_token_id(tokenizer)
        return tokenizer, added_tokens

    def _pad_token_id(self, tokenizer: PreTrainedTokenizerBase) -> int:
        """Return the pad token that a trained head had, or else the tokenizer's, or else the end token."""
        config = self._text_config
        trained_id = getattr(config, "pad_token_id", None) if self.base_head else None
        has_embeddings = self.adapter is not None  # an adapter may have added the token
        vocabulary = range(len(tokenizer) if has_embeddings else getattr(config, "vocab_size", len(tokenizer)))
        known_ids = [token_id for token_id in (trained_id, tokenizer.pad_token_id) if token_id is not None]
        return next((token_id for token_id in known_ids if token_id in vocabulary), tokenizer.eos_token_id)

    def load_multimodal_parent(self, model: torch.nn.Module, with_values: bool) -> None:
        """Return None, since a classifier is exported as it was trained."""
        return

    @property
    def _loader_class(self) -> AutoClass:
        return _ClassifierLoader(self.required_config, has_head=self.base_head is not None)


@dataclass
class _ClassifierLoader:
    """Loads the classifier of a config's family, and refuses files that lack any weight but those of a new head."""

    config: PreTrainedConfig
    has_head: bool

    def from_pretrained(self, name: str, /, **kwargs: object) -> PreTrainedModel:
        """Load the model that a folder or a Hub id names."""
        loader = transformers.AutoModelForSequenceClassification
        if generic.needs_generic_class(self.config):
            loader = generic.generic_class(self.config)

        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()  # it would report the new head, and the unused LM head
        try:
            model, loading_info = loader.from_pretrained(name, output_loading_info=True, **kwargs)
        finally:
            transformers.logging.set_verbosity(verbosity)

        new_modules = () if self.has_head else tuple(f"{module}." for module in head_modules(model))
        if missing := [key for key in loading_info["missing_keys"] if not key.startswith(new_modules)]:
            raise ValueError(f"its files have no weight {min(missing)} for {type(model).__name__}")
        return model

    def from_config(self, config: PreTrainedConfig, /, **kwargs: object) -> PreTrainedModel:
        """Build the model with random weights."""
        if generic.needs_generic_class(config):
            return generic.generic_class(config)(config).to(kwargs["dtype"])
        return transformers.AutoModelForSequenceClassification.from_config(config, **kwargs)


def _count_outputs(adapter_weights: Path) -> int:
    """Return the number of outputs of an adapter's head, which is its smallest matrix besides LoRA's."""
    with safe_open(adapter_weights, "pt") as file:
        shapes = [file.get_slice(key).get_shape() for key in file.offset_keys() if "lora_" not in key]
    return min(shape[0] for shape in shapes if len(shape) == 2)


def is_exported_classifier(source: ModelSource) -> bool:
    """Return whether a model's files are those of a classifier that lit-ft has trained."""
    if source.adapter is not None:
        return (source.adapter / ADAPTER_HEAD_CONFIG).exists()
    return isinstance(source.pretrained, str) and hasattr(source.config, PLAIN_TEXT_KEY)


def write_head_files(folder: Path, model: PreTrainedModel, is_adapter: bool) -> None:
    """Add to an exported classifier what transformers needs to build it, besides its weights and any `config.json`."""
    if is_adapter:
        config = copy.deepcopy(model.config)
        vars(config).pop("quantization_config", None)
        config.dtype = None  # the live model's is the one that it computes in
        config.to_json_file(folder / ADAPTER_HEAD_CONFIG)
    elif generic.needs_generic_class(model.config):
        generic.write_definition(folder, model.config)
