"""Carry over into an export what its base model has, but transformers neither loads nor saves.

Servers and converters read these tensors and files, so without them an export fails where its base model works.
"""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file

from lit_ft._compat.transformers import skipped_key_patterns
from lit_ft.common.overrides import Override
from lit_ft.models.digest import weights_files
from lit_ft.models.source import ModelSource
from lit_ft.models.spec import ModelSpec
from lit_ft.processing.chat import start_ids

_SENTENCEPIECE_FILE = "tokenizer.model"
_LICENSE_FILES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "USE_POLICY.md")
# The fields by which a config declares its layers for multi-token prediction (MTP).
_MTP_LAYER_COUNTS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")


def skipped_tensors(source: ModelSource, model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the tensors in the base's files that the model's class may skip as it loads, by their names there.

    Most are layers for multi-token prediction, with which a server drafts tokens. They stay memory-mapped.
    """
    patterns = skipped_key_patterns(model)
    if not patterns:
        return {}

    base_name, revision = source.base
    tensors: dict[str, Tensor] = {}
    for path in weights_files(base_name, source.commit or revision):
        with safe_open(path, "pt") as file:
            names = [name for name in file.offset_keys() if any(re.search(pattern, name) for pattern in patterns)]
            tensors |= {name: file.get_tensor(name) for name in names}
    return tensors


def without_mtp_layers(model: PreTrainedModel) -> list[Override]:
    """Return the overrides with which the model's config declares no layers for multi-token prediction."""
    config = model.config.get_text_config()
    return [(config, name, 0) for name in _MTP_LAYER_COUNTS if name in vars(config)]


def copy_licenses(folder: Path, source: ModelSource) -> None:
    """Copy the base model's license files, which most licenses require a fine-tune to keep."""
    with suppress(ValueError):  # a folder that is gone by now is taken for a Hub id, and an invalid one
        for path in filter(None, map(source.file, _LICENSE_FILES)):
            shutil.copyfile(path, folder / path.name)


def complete_tokenizer(folder: Path, spec: ModelSpec) -> None:
    """Add to a saved tokenizer the files and settings that it was published with, and that transformers didn't save."""
    tokenizer = spec.tokenizer
    for name in sorted({_SENTENCEPIECE_FILE, *filter(None, tokenizer.vocab_files_names.values())}):
        if not (folder / name).exists() and (path := _tokenizer_file(spec, name)):
            shutil.copyfile(path, folder / name)

    settings: dict[str, object] = {}
    if getattr(tokenizer, "legacy", False):
        settings["legacy"] = True  # without it, Llama 2's tokenizer reloads with no space after special tokens
    if (folder / _SENTENCEPIECE_FILE).exists():
        # llama.cpp converts Gemma and Phi-3 only from SentencePiece's file, and looks here for what that doesn't say.
        added_tokens = tokenizer.added_tokens_decoder.items()
        settings["added_tokens_decoder"] = {token_id: token.__getstate__() for token_id, token in added_tokens}
        settings["add_bos_token"] = tokenizer.bos_token_id in start_ids(tokenizer)

    if settings:
        config_file = folder / "tokenizer_config.json"
        config = json.loads(config_file.read_bytes()) | settings
        config_file.write_text(json.dumps(config, indent=2, ensure_ascii=False), encoding="utf-8")


def _tokenizer_file(spec: ModelSpec, name: str) -> str | None:
    """Return the local path of a file from where the tokenizer was loaded, or None if there is no such file."""
    with suppress(OSError, ValueError):  # the name of a tokenizer that was made in Python may be anything
        is_models_tokenizer = spec.preprocessor.options.tokenizer is None
        origin, revision = (
            spec.source.origin_of_file(name) if is_models_tokenizer else (spec.tokenizer.name_or_path, None)
        )
        if origin:
            return cached_file(origin, name, revision=revision)
    return None
