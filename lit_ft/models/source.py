"""Where a model comes from: a Hub id, a model folder, an adapter folder or an object."""

import copy
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from peft import PeftModel
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
)
from transformers.utils import is_mistral_common_available

from lit_ft.common.errors import UsageError, as_usage_error, check_choice
from lit_ft.common.options import listed
from lit_ft.models.loading import Placement
from lit_ft.models.quantize import DEQUANTIZED
from lit_ft.models.vocabulary import TokenizerOptions, adapt_tokenizer
from lit_ft.processing import proteins
from lit_ft.processing.images import Vision


@dataclass
class ModelSource:
    """Reads the config and the tokenizer on first use, and the weights only when asked."""

    pretrained: str | nn.Module | None
    overrides: Mapping[str, Any]
    revision: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    auto_class: Any = transformers.AutoModelForCausalLM
    option: str = "model.pretrained"

    @cached_property
    def adapter(self) -> Path | None:
        """The folder of the adapter that `pretrained` names, if it names one."""
        if not isinstance(self.pretrained, str):
            return None
        path = Path(self.pretrained)
        if not path.is_dir() and (path.is_absolute() or self.pretrained.startswith(".") or len(path.parts) > 2):
            raise UsageError(f"{self.option}: the folder {path} does not exist.")
        with as_usage_error(f"{self.option}: can't read {path}"):
            found = transformers.utils.find_adapter_config_file(self.pretrained, revision=self.revision)
            if found is not None and not path.is_dir():
                transformers.utils.cached_file(self.pretrained, "adapter_model.safetensors", revision=self.revision)
        if found is None:
            return None
        if not (Path(found).with_name("adapter_model.safetensors").exists() or self.allow_pickle):
            raise UsageError(f"{path} has no adapter_model.safetensors. To read a pickled one, set model.allow_pickle.")
        return Path(found).parent

    @cached_property
    def base(self) -> tuple[str, str | None]:
        """The name and revision of the whole model."""
        if self.adapter is None:
            return self.name, self.revision
        with as_usage_error(f"{self.option}: can't read {self.adapter / 'adapter_config.json'}"):
            config = json.loads((self.adapter / "adapter_config.json").read_text(encoding="utf-8"))
        if not config.get("base_model_name_or_path"):
            raise UsageError(f"{self.adapter} doesn't name its base model. Load both with peft, and pass the object.")
        return config["base_model_name_or_path"], config.get("revision")

    @property
    def name(self) -> str:
        return self.pretrained if isinstance(self.pretrained, str) else getattr(self.pretrained, "name_or_path", "")

    @cached_property
    def config(self) -> PreTrainedConfig:
        if not isinstance(self.pretrained, str):
            config = getattr(self.pretrained, "config", None)
            if self.overrides:
                raise UsageError("model.config can't change a model that is already built. Set it on the object.")
            return config if isinstance(config, transformers.PreTrainedConfig) else None
        name, revision = self.base
        with as_usage_error(f"{self.option}: can't load {name}"):
            config, unknown = transformers.AutoConfig.from_pretrained(
                name,
                revision=revision,
                trust_remote_code=self.trust_remote_code,
                return_unused_kwargs=True,
                **self.overrides,
            )
        for key in self.overrides.keys() & unknown.keys():
            check_choice("model.config", key, config.to_dict())
        return config

    @property
    def context_length(self) -> int | None:
        config = self.config and self.config.get_text_config()
        length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return length if length and length > 0 else None

    @property
    def stop_ids(self) -> list[int]:
        return listed(getattr(self.config and self.config.get_text_config(), "eos_token_id", None))

    def tokenizer(self, options: TokenizerOptions) -> tuple[PreTrainedTokenizerBase, list[int]]:
        """The tokenizer, and the ids of the tokens that were added to it."""
        given = options.tokenizer
        tokenizer = given if given is not None and not isinstance(given, str) else self._read_tokenizer(given)
        if type(tokenizer).__name__ == "MistralCommonBackend":
            raise UsageError("A tokenizer of mistral-common has no template. Load it with mistral_format=False.")
        return tokenizer, adapt_tokenizer(tokenizer, options)

    def vision(self, tokenizer: PreTrainedTokenizerBase) -> Vision | None:
        return None

    def file(self, name: str) -> Path | None:
        """One of the whole model's files, if it has it."""
        with suppress(OSError):
            found = self.base[0] and transformers.utils.cached_file(self.base[0], name, revision=self.base[1])
            return Path(found) if found else None
        return None

    def home_of(self, file: str) -> tuple[str, str | None]:
        """The name and revision of an adapter if it has this file, and else of the whole model."""
        if self.adapter is None or (self.adapter / file).exists():
            return self.name, self.revision
        has_own = not Path(self.name).is_dir() and transformers.utils.has_file(self.name, file, self.revision)
        return (self.name, self.revision) if has_own else self.base

    @property
    def tokenizer_options(self) -> dict[str, bool]:
        """Where mistral-common is installed, transformers would choose its tokenizer, which has no template."""
        plain = {"mistral_format": False} if is_mistral_common_available() else {}
        return {"trust_remote_code": self.trust_remote_code, **plain}

    def _read_tokenizer(self, name: str | None) -> PreTrainedTokenizerBase:
        if name == proteins.NAME:
            return proteins.protein_tokenizer()
        name, revision = self.home_of("tokenizer_config.json") if name is None else (name, None)
        if not name:
            raise UsageError("This model doesn't say where its tokenizer is. Set model.tokenizer.")
        self.config  # noqa: B018 (a wrong name is explained best by the config's error)
        with as_usage_error(f"Can't load a tokenizer from {name}; set model.tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, **self.tokenizer_options)
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes of a folder without one
            raise UsageError(f"{name} has no tokenizer files. Set model.tokenizer.")
        return tokenizer

    def model(self, dtype: torch.dtype, placement: Placement | None) -> PreTrainedModel:
        """The base model. Without a placement it has no values, and takes no memory."""
        if not isinstance(self.pretrained, str):
            return self.pretrained
        (name, revision), config, unpacks = self.base, copy.deepcopy(self.config), self._stored_as in DEQUANTIZED
        with as_usage_error(f"{self.option}: can't load {name}"):
            if placement is None:
                return self._empty(dtype)
            if unpacks:
                config.quantization_config = {**config.quantization_config, "dequantize": True}
            with placement.watching(bool(self._stored_as)):
                return self._class.from_pretrained(
                    name,
                    config=config,
                    revision=revision,
                    dtype=dtype,
                    trust_remote_code=self.trust_remote_code,
                    use_safetensors=None if self.allow_pickle else True,
                    use_kernels=False,  # they are code from the Hub, and would replace layers at each change of mode
                    **placement.options(bool(self._stored_as)),
                )

    @property
    def _class(self) -> Any:
        """A model with an image encoder and no class for text alone, such as Mistral 3, is loaded whole."""
        kind, is_causal = type(self.config), self.auto_class is transformers.AutoModelForCausalLM
        only_whole = kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        return transformers.AutoModelForImageTextToText if is_causal and only_whole else self.auto_class

    def published(self, model: nn.Module, with_values: bool) -> PreTrainedModel | None:
        """The base in the class of its checkpoint, if `model` is only the language model of that."""
        is_part = type(getattr(model, "config", None)) is not type(self.config) and isinstance(self.pretrained, str)
        if not (is_part and type(self.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
            return None
        whole = replace(self, auto_class=transformers.AutoModelForImageTextToText)
        return whole.model(whole.config.dtype or torch.float32, Placement(is_lazy=True) if with_values else None)

    def _empty(self, dtype: torch.dtype) -> PreTrainedModel:
        with init_empty_weights(include_buffers=False):
            model = self._class.from_config(
                copy.deepcopy(self.config), dtype=dtype, trust_remote_code=self.trust_remote_code
            )
        model.tie_weights()
        return model

    def fingerprint(self) -> str:
        """Tells base models apart. A folder is known by samples of its weights, so it may be moved."""
        name = self.base[0]
        files = sorted(Path(name).glob("*.safetensors")) if name else []
        digest = hashlib.sha256()
        for path in files:
            with path.open("rb") as stream:
                for part in range(16):
                    stream.seek(path.stat().st_size * part // 16)
                    digest.update(stream.read(4096))
        return f"sha256:{digest.hexdigest()[:12]}" if files else name

    @property
    def quantized_by(self) -> str | None:
        """The method, if the model comes quantized and stays so."""
        return None if self._stored_as in DEQUANTIZED and isinstance(self.pretrained, str) else self._stored_as

    @property
    def _stored_as(self) -> str | None:
        stored = getattr(self.config, "quantization_config", None)
        return stored and (stored if isinstance(stored, dict) else stored.to_dict()).get("quant_method", "bitsandbytes")

    @property
    def has_adapter(self) -> bool:
        return self.adapter is not None or isinstance(self.pretrained, PeftModel)


@dataclass
class ScratchSource(ModelSource):
    """A model with random weights. `overrides` are its whole config, and the tokenizer fills in the vocabulary."""

    def __post_init__(self) -> None:
        if "model_type" not in self.overrides:
            raise UsageError(
                "Name a model with model.pretrained: a Hub id or a folder. "
                "Or, to train one from scratch, give model.config a model_type."
            )

    @cached_property
    def adapter(self) -> None:
        return None

    @cached_property
    def config(self) -> PreTrainedConfig:
        check_choice("model.config.model_type", self.overrides["model_type"], MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        with as_usage_error("model.config"):
            known = transformers.AutoConfig.for_model(self.overrides["model_type"])
            for key in self.overrides:
                if not hasattr(known, key):
                    check_choice("model.config", key, known.to_dict())
            return transformers.AutoConfig.for_model(**self.overrides)

    def tokenizer(self, options: TokenizerOptions) -> tuple[PreTrainedTokenizerBase, list[int]]:
        tokenizer, _ = super().tokenizer(options)
        own = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
        own["pad_token_id"] = (
            None if own["pad_token_id"] == own["eos_token_id"] else own["pad_token_id"]
        )  # never trained
        for name, value in {**own, "vocab_size": len(tokenizer)}.items():
            setattr(self.config, name, self.overrides.get(name, value))
        if self.config.vocab_size < len(tokenizer):
            raise UsageError(f"model.config.vocab_size is below the tokenizer's {len(tokenizer):,}. Leave it out.")
        return tokenizer, []

    def model(self, dtype: torch.dtype, placement: Placement | None) -> PreTrainedModel:
        with as_usage_error("model.config"):
            return self.auto_class.from_config(self.config, dtype=dtype) if placement else self._empty(dtype)


def resolve_path(pretrained: Any) -> Any:
    """A folder as its full path, so that exports and checkpoints find it from anywhere. A run means its model."""
    if not isinstance(pretrained, str | Path):
        return pretrained
    folder = Path(pretrained).expanduser()
    if any((folder / name).is_file() for name in ("run.json", "sequence.json")):
        if not (folder / "model").is_dir():
            raise UsageError(f"The run {folder} has no model yet. `lit-ft export` makes one from its last checkpoint.")
        folder /= "model"
    return str(folder.resolve() if folder.is_dir() else pretrained)
