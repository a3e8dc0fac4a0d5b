"""Read a model's config, tokenizer and weights from a Hub id, a model folder, an adapter folder or an object."""

import copy
import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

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
from lit_ft.common.options import as_list
from lit_ft.models.commits import Commits, branch_key, commit_to_read
from lit_ft.models.digest import digest_of_files, weights_files
from lit_ft.models.loading import Placement
from lit_ft.models.quantize import DEQUANTIZED_FORMATS
from lit_ft.models.vocabulary import TokenizerOptions, adapt_tokenizer
from lit_ft.processing import proteins
from lit_ft.processing.images import Vision

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_ADAPTER_SCALE_KEYS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# A fingerprint hashes this many evenly spaced byte ranges, of this size, from each weights file.
_SAMPLES_PER_FILE = 16
_SAMPLE_BYTES = 4096


class AutoClass(Protocol):
    """One of transformers' auto classes, such as `AutoModelForCausalLM`."""

    def from_pretrained(self, name: str, /, **kwargs: object) -> PreTrainedModel:
        """Load the model that a folder or a Hub id names."""

    def from_config(self, config: PreTrainedConfig, /, **kwargs: object) -> PreTrainedModel:
        """Build a model with random weights."""


@dataclass
class ModelSource:
    """The origin of a pretrained model, from which its config, its tokenizer and its weights are read.

    The config is read on first use, and the weights only when `model` is called.

    Attributes:
        pretrained: The Hub id or folder of a model or of an adapter, or a model that is already built. It is None
            for a model from scratch.
        overrides: Changes to the model's config.
        revision: The branch, tag or commit on the Hub.
        trust_remote_code: Whether code that comes with the model may run.
        allow_pickle: Whether weights may be read from pickled files.
        auto_class: The class that loads the model.
        option: The option that error messages name as the origin of `pretrained`.
        pinned_commits: The commits on the Hub to read at, wherever their revisions point now.
    """

    pretrained: str | nn.Module | None
    overrides: Mapping[str, Any]
    revision: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    auto_class: AutoClass = transformers.AutoModelForCausalLM
    option: str = "model.pretrained"
    pinned_commits: Commits = field(default_factory=dict)
    generates: ClassVar[bool] = True
    """Whether the model has an LM head and writes text, and not a score head."""

    @property
    def name(self) -> str:
        """The Hub id or folder that `pretrained` is or was loaded from, or an empty string if there is none."""
        return self.pretrained if isinstance(self.pretrained, str) else getattr(self.pretrained, "name_or_path", "")

    @cached_property
    def adapter(self) -> Path | None:
        """The local folder of the adapter that `pretrained` names, or None if it names no adapter.

        An adapter on the Hub is downloaded first.
        """
        if not isinstance(self.pretrained, str):
            return None

        path = Path(self.pretrained)
        cannot_be_hub_id = path.is_absolute() or self.pretrained.startswith(".") or len(path.parts) > 2
        if cannot_be_hub_id and not path.is_dir():
            raise UsageError(f"{self.option}: the folder {path} does not exist.")

        revision = self._adapter_commit or self.revision
        with as_usage_error(f"{self.option}: can't read {path}"):
            config_file = transformers.utils.find_adapter_config_file(self.pretrained, revision=revision)
            if config_file is None:
                return None
            if not path.is_dir():
                transformers.utils.cached_file(self.pretrained, _ADAPTER_WEIGHTS, revision=revision)

        folder = Path(config_file).parent
        if not ((folder / _ADAPTER_WEIGHTS).exists() or self.allow_pickle):
            raise UsageError(f"{path} has no {_ADAPTER_WEIGHTS}. To read a pickled one, set model.allow_pickle.")
        return folder

    @cached_property
    def _adapter_commit(self) -> str | None:
        """The commit that the adapter's files are read at, or None if `pretrained` names no adapter on the Hub."""
        if not isinstance(self.pretrained, str):
            return None
        return commit_to_read(self.pretrained, self.revision, self.pinned_commits, _ADAPTER_CONFIG)

    def fetch_adapter_file(self, name: str) -> None:
        """Download a file into the folder `adapter`, if the adapter is on the Hub and has such a file."""
        if self._adapter_commit:
            with suppress(OSError):
                transformers.utils.cached_file(self.name, name, revision=self._adapter_commit)

    @property
    def has_adapter(self) -> bool:
        """Whether the model comes with an adapter, in a folder or as a peft object."""
        return self.adapter is not None or isinstance(self.pretrained, PeftModel)

    @cached_property
    def base(self) -> tuple[str, str | None]:
        """The name and revision of the base model: the one that an adapter was trained on, or else `pretrained`."""
        if self.adapter is None:
            return self.name, self.revision

        adapter_config = self.adapter_config
        if not adapter_config.get("base_model_name_or_path"):
            raise UsageError(f"{self.adapter} doesn't name its base model. Load both with peft, and pass the object.")
        return adapter_config["base_model_name_or_path"], adapter_config.get("revision")

    @cached_property
    def adapter_config(self) -> dict[str, Any]:
        """The contents of the adapter's `adapter_config.json`, which are empty if there is no adapter folder."""
        if self.adapter is None:
            return {}
        config_file = self.adapter / _ADAPTER_CONFIG
        with as_usage_error(f"{self.option}: can't read {config_file}"):
            return json.loads(config_file.read_text(encoding="utf-8"))

    @cached_property
    def commit(self) -> str | None:
        """The commit on the Hub that all the base model's files are read at, or None if it is not from the Hub."""
        return commit_to_read(*self.base, self.pinned_commits) if isinstance(self.pretrained, str) else None

    @property
    def commits(self) -> Commits:
        """The commit of each repository on the Hub that the model is read from."""
        commits = {}
        if self._adapter_commit:
            commits[branch_key(self.name, self.revision)] = self._adapter_commit
        if self.commit:
            commits[branch_key(*self.base)] = self.commit
        return commits

    @property
    def _base_at_commit(self) -> tuple[str, str | None]:
        """As `base`, with a revision that can't move between the reading of one file and the next."""
        name, revision = self.base
        return name, self.commit or revision

    @cached_property
    def base_digest(self) -> str | None:
        """A hash of the base model's weights, or None if they don't come from safetensors files."""
        return digest_of_files(weights_files(*self._base_at_commit)) if isinstance(self.pretrained, str) else None

    @cached_property
    def adapter_digest(self) -> str | None:
        """The same hash of the adapter's weights, or None if there is no adapter folder."""
        return None if self.adapter is None else digest_of_files(list(self.adapter.glob(_ADAPTER_WEIGHTS)))

    @property
    def adapter_scale(self) -> dict[str, object] | None:
        """The settings that scale the update of the adapter in the folder, or None if there is no such folder."""
        return None if self.adapter is None else {key: self.adapter_config.get(key) for key in _ADAPTER_SCALE_KEYS}

    @cached_property
    def config(self) -> PreTrainedConfig | None:
        """The base model's config with the overrides applied, or None for a module that isn't from transformers."""
        if not isinstance(self.pretrained, str):
            config = getattr(self.pretrained, "config", None)
            if self.overrides:
                raise UsageError("model.config can't change a model that is already built. Set it on the object.")
            return config if isinstance(config, transformers.PreTrainedConfig) else None

        name, revision = self._base_at_commit
        with as_usage_error(f"{self.option}: can't load {name}"):
            config, unused_kwargs = transformers.AutoConfig.from_pretrained(
                name,
                revision=revision,
                trust_remote_code=self.trust_remote_code,
                return_unused_kwargs=True,
                **self.overrides,
            )
        for key in self.overrides.keys() & unused_kwargs.keys():
            check_choice("model.config", key, config.to_dict())
        return config

    @property
    def required_config(self) -> PreTrainedConfig:
        """The config of a model that is known to be from transformers, as every model that is read from files is."""
        assert self.config is not None
        return self.config

    @property
    def _text_config(self) -> PreTrainedConfig | None:
        """The language model's config, which in a multimodal model is nested inside `config`."""
        if self.config is None:
            return None
        with as_usage_error(f"{self.option}: {self.config.model_type} is not built around one language model"):
            return self.config.get_text_config()

    @property
    def context_length(self) -> int | None:
        """The most tokens that the model takes in one sequence, or None if its config sets no limit."""
        config = self._text_config
        length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return length if length and length > 0 else None

    @property
    def stop_ids(self) -> list[int]:
        """The ids of the end tokens that the config names."""
        return as_list(getattr(self._text_config, "eos_token_id", None))

    @property
    def quantized_by(self) -> str | None:
        """The quantization method of a model that comes quantized and stays so once it is loaded, or else None."""
        is_dequantized_on_load = self._stored_quantization in DEQUANTIZED_FORMATS and isinstance(self.pretrained, str)
        return None if is_dequantized_on_load else self._stored_quantization

    @property
    def _stored_quantization(self) -> str | None:
        """The quantization method that the config names, such as `fp8`, or None if the weights aren't quantized."""
        quantization_config = getattr(self.config, "quantization_config", None)
        if not quantization_config:
            return None
        if not isinstance(quantization_config, dict):
            quantization_config = quantization_config.to_dict()
        return quantization_config.get("quant_method", "bitsandbytes")

    def file(self, name: str) -> Path | None:
        """Return the local path of one of the base model's files, or None if it has no file of this name."""
        with suppress(OSError):
            base_name, revision = self._base_at_commit
            if base_name and (path := transformers.utils.cached_file(base_name, name, revision=revision)):
                return Path(path)
        return None

    def origin_of_file(self, file: str) -> tuple[str, str | None]:
        """Return the name and revision to load a file from: the adapter's if it has the file, or else the base's."""
        if self.adapter is None:
            return self._base_at_commit
        if (self.adapter / file).exists():
            return self.name, self._adapter_commit

        # An adapter on the Hub may have files that aren't downloaded yet.
        if self._adapter_commit and transformers.utils.has_file(self.name, file, self._adapter_commit):
            return self.name, self._adapter_commit
        return self._base_at_commit

    def fingerprint(self) -> str:
        """Return a string that tells this base model from others: a hash for a folder, and otherwise its name.

        The hash is of a few byte ranges of the weights files, so it is quick to compute, and the folder may be moved.
        It misses most tensors, unlike `base_digest`, but it is what released checkpoints and EWC states hold.
        """
        name, _ = self.base
        weights_files = sorted(Path(name).glob("*.safetensors")) if name else []
        if not weights_files:
            return name

        digest = hashlib.sha256()
        for path in weights_files:
            file_size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(_SAMPLES_PER_FILE):
                    file.seek(file_size * sample // _SAMPLES_PER_FILE)
                    digest.update(file.read(_SAMPLE_BYTES))
        return f"sha256:{digest.hexdigest()[:12]}"

    def tokenizer(self, options: TokenizerOptions) -> tuple[PreTrainedTokenizerBase, list[int]]:
        """Return the tokenizer with the options applied, and the ids of the tokens that they added to it."""
        tokenizer = options.tokenizer
        if tokenizer is None or isinstance(tokenizer, str):
            tokenizer = self._read_tokenizer(tokenizer)
        if type(tokenizer).__name__ == "MistralCommonBackend":
            raise UsageError("A tokenizer of mistral-common has no template. Load it with mistral_format=False.")
        return tokenizer, adapt_tokenizer(tokenizer, options)

    @property
    def tokenizer_kwargs(self) -> dict[str, bool]:
        """The keyword arguments with which a tokenizer or a processor is loaded."""
        kwargs = {"trust_remote_code": self.trust_remote_code}
        if is_mistral_common_available():  # transformers would use that package's tokenizer, which has no template
            kwargs["mistral_format"] = False
        return kwargs

    def _read_tokenizer(self, name: str | None) -> PreTrainedTokenizerBase:
        """Load the tokenizer that a folder, a Hub id or the word `protein` names, or the model's own for None."""
        if name == proteins.NAME:
            return proteins.protein_tokenizer()

        revision = None
        if name is None:
            name, revision = self.origin_of_file("tokenizer_config.json")
        if not name:
            raise UsageError("This model doesn't say where its tokenizer is. Set model.tokenizer.")

        _ = self.config  # it is read first, because its error best explains a wrong model name
        with as_usage_error(f"Can't load a tokenizer from {name}; set model.tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, **self.tokenizer_kwargs)
        # From a folder without tokenizer files, transformers makes a tokenizer that has only special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise UsageError(f"{name} has no tokenizer files. Set model.tokenizer.")
        return tokenizer

    def vision(self, tokenizer: PreTrainedTokenizerBase) -> Vision | None:
        """Return what turns images into the model's inputs, or None for a model that is given only text.

        `tokenizer` is unused here. The multimodal sources, which override this, need it.
        """
        return None

    def model(self, dtype: torch.dtype, placement: Placement | None) -> PreTrainedModel:
        """Load the base model in `dtype`, or return the object that `pretrained` is.

        `placement` says where each weight goes as it is read, and whether it is quantized or sharded. Without one no
        weights are read: the parameters are on the meta device, and take no memory.
        """
        if not isinstance(self.pretrained, str):
            return self.pretrained

        name, revision = self._base_at_commit
        config = copy.deepcopy(self.required_config)
        stored_quantization = self._stored_quantization
        if placement is None:
            with as_usage_error(f"{self.option}: transformers can't build a model from the config of {name}"):
                return self._build_on_meta_device(dtype)

        with as_usage_error(f"{self.option}: can't load {name}"):
            if stored_quantization in DEQUANTIZED_FORMATS:
                config.quantization_config = {**config.quantization_config, "dequantize": True}
            is_stored_quantized = bool(stored_quantization)
            with placement.intercept_loading(is_stored_quantized):
                return self._loader_class.from_pretrained(
                    name,
                    config=config,
                    revision=revision,
                    dtype=dtype,
                    trust_remote_code=self.trust_remote_code,
                    use_safetensors=None if self.allow_pickle else True,
                    use_kernels=False,  # they are code from the Hub, and would replace layers at each change of mode
                    **placement.from_pretrained_kwargs(is_stored_quantized),
                )

    def load_multimodal_parent(self, model: nn.Module, with_values: bool) -> PreTrainedModel | None:
        """Load the multimodal model of which `model` is only the language model, or return None if there is none.

        An export needs it to write the model in its published form. The weights stay memory-mapped in their files. If
        `with_values` is false, they aren't opened at all.
        """
        has_other_config = type(getattr(model, "config", None)) is not type(self.config)
        if not (has_other_config and isinstance(self.pretrained, str)):
            return None
        if type(self.config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return None

        multimodal_source = replace(self, auto_class=transformers.AutoModelForImageTextToText)
        placement = Placement(is_lazy=True) if with_values else None
        return multimodal_source.model(self.required_config.dtype or torch.float32, placement)

    @property
    def _loader_class(self) -> AutoClass:
        """The auto class that loads this model, which is `auto_class` unless that has no class for its config.

        A multimodal model that has no class for text alone, such as Mistral 3, is loaded with its image encoder.
        """
        config_class = type(self.config)
        is_only_multimodal = (
            config_class not in MODEL_FOR_CAUSAL_LM_MAPPING and config_class in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        )
        if self.auto_class is transformers.AutoModelForCausalLM and is_only_multimodal:
            return transformers.AutoModelForImageTextToText
        return self.auto_class

    def _build_on_meta_device(self, dtype: torch.dtype) -> PreTrainedModel:
        """Build the model from its config, with its parameters on the meta device."""
        with init_empty_weights(include_buffers=False):
            model = self._loader_class.from_config(
                copy.deepcopy(self.config), dtype=dtype, trust_remote_code=self.trust_remote_code
            )
        model.tie_weights()
        return model


@dataclass
class ScratchSource(ModelSource):
    """The origin of a model that is trained from scratch, and so starts with random weights.

    `overrides` is its whole config, apart from the vocabulary's size and special tokens, which the tokenizer gives.
    """

    def __post_init__(self) -> None:
        if "model_type" not in self.overrides:
            raise UsageError(
                "Name a model with model.pretrained: a Hub id or a folder. "
                "Or, to train one from scratch, give model.config a model_type."
            )

    @cached_property
    def adapter(self) -> None:
        """None, since a model from scratch comes with no adapter."""
        return None

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The config that `overrides` describes. A key that its model type doesn't have is refused."""
        model_type = self.overrides["model_type"]
        check_choice("model.config.model_type", model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        with as_usage_error("model.config"):
            default_config = transformers.AutoConfig.for_model(model_type)
            for key in self.overrides:
                if not hasattr(default_config, key):
                    check_choice("model.config", key, default_config.to_dict())
            return transformers.AutoConfig.for_model(**self.overrides)

    def tokenizer(self, options: TokenizerOptions) -> tuple[PreTrainedTokenizerBase, list[int]]:
        """Return the tokenizer, after writing its size and its special tokens into the config.

        The list of added tokens is empty, because the model is built for the whole vocabulary.
        """
        tokenizer, _ = super().tokenizer(options)
        # The padding token's embedding is never trained, so it must not be the end token's.
        pads_with_eos = tokenizer.pad_token_id == tokenizer.eos_token_id
        from_tokenizer = {
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": None if pads_with_eos else tokenizer.pad_token_id,
            "vocab_size": len(tokenizer),
        }
        for name, value in from_tokenizer.items():
            setattr(self.config, name, self.overrides.get(name, value))

        if self.config.vocab_size < len(tokenizer):
            raise UsageError(f"model.config.vocab_size is below the tokenizer's {len(tokenizer):,}. Leave it out.")
        return tokenizer, []

    def model(self, dtype: torch.dtype, placement: Placement | None) -> PreTrainedModel:
        """Build the model with random weights, or on the meta device if there is no placement."""
        with as_usage_error("model.config"):
            return (
                self.auto_class.from_config(self.config, dtype=dtype)
                if placement
                else self._build_on_meta_device(dtype)
            )


def resolve_path(pretrained: object) -> Any:
    """Return a model's folder as an absolute path, so that exports and checkpoints find it from anywhere.

    The output folder of a run, or of a task sequence, stands for the model that was exported into its `model/`. A Hub
    id or an object is returned as it is.
    """
    if not isinstance(pretrained, str | Path):
        return pretrained

    folder = Path(pretrained).expanduser()
    is_run = (folder / "run.json").is_file() or (folder / "sequence.json").is_file()
    if is_run:
        if not (folder / "model").is_dir():
            raise UsageError(f"The run {folder} has no model yet. `lit-ft export` makes one from its last checkpoint.")
        folder /= "model"
    return str(folder.resolve() if folder.is_dir() else pretrained)
