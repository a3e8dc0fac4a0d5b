"""Write a trained model or adapter as a Hugging Face folder."""

import copy
import json
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from lit_ft._compat.torch import persistent_buffers
from lit_ft._compat.transformers import as_published
from lit_ft.models.embeddings import embedding_matrices_of

_PEFT_PREFIX = "base_model.model."
# The name of each parameter that peft adds to a model contains one of these.
_PEFT_NAME_MARKERS = ("lora_", ".modules_to_save.", ".trainable_tokens_")
_READ_AND_WRITE = 0o666


def exported_parameters(
    model: nn.Module, adapter: PeftModel | None, with_embeddings: bool = False
) -> dict[str, nn.Parameter]:
    """Return the parameters that an export holds, by name.

    Without an adapter that is all of them. With one, it is those that peft added and any that are trained, and also
    the embedding matrices (the input embeddings and the LM head) if `with_embeddings` is set.
    """
    if not adapter:
        return dict(model.named_parameters())

    embedding_layers = list(embedding_matrices_of(model).values()) if with_embeddings else []
    embedding_parameters = {parameter for layer in embedding_layers for parameter in layer.parameters()}
    exported = {}
    for name, parameter in model.named_parameters():
        is_from_peft = any(marker in name for marker in _PEFT_NAME_MARKERS)
        if is_from_peft or parameter.requires_grad or parameter in embedding_parameters:
            exported[name] = parameter
    return exported


def write_adapter(folder: Path, adapter: PeftModel, weights: dict[str, Tensor]) -> None:
    """Write an adapter in peft's format, with the values in `weights`, which are unsharded and on the CPU.

    The model under `adapter` may be sharded, so only its structure and its buffers are read.
    """
    model = adapter.get_base_model()
    state_dict = _cpu_buffers(model) | weights

    # `weights` has a tied parameter under its first name only, and peft looks for it under each of its names.
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first_name = first_names[id(parameter)]
        if first_name in state_dict:
            state_dict.setdefault(name, state_dict[first_name])

    has_embedding_matrices = any(
        f"{layer_name}.weight" in state_dict or f"{layer_name}.base_layer.weight" in state_dict
        for layer_name in embedding_matrices_of(model)
    )
    adapter.save_pretrained(
        str(folder),
        ["default"] if "default" in adapter.peft_config else None,
        state_dict={_PEFT_PREFIX + name: tensor for name, tensor in state_dict.items()},
        save_embedding_layers=has_embedding_matrices,
    )
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card


def write_model(
    folder: Path,
    model: nn.Module,
    units: Iterator[dict[str, Tensor]],
    file_bytes: float,
    base_tensors: Mapping[str, Tensor],
) -> None:
    """Write a whole model as safetensors files and a config, holding about one file's weights in memory at a time.

    Args:
        folder: The folder to write into.
        model: The model, whose buffers and config are written, but not its own parameters. A module that isn't from
            transformers is written as one file, without a config.
        units: The weights by name, in dicts that must each stay together in one file, such as a block's.
        file_bytes: A new file is begun where the next unit would take the present one over this size.
        base_tensors: Tensors from the base model's files, by their names there. Those that the model lacks are added.
    """
    is_transformers_model = isinstance(model, PreTrainedModel)
    pending = _cpu_buffers(model)
    keys_by_file: list[list[str]] = []
    total_bytes = 0

    def write_file(stored: dict[str, Tensor]) -> None:
        path = _draft_path(folder, len(keys_by_file))
        save_file({key: tensor.contiguous() for key, tensor in stored.items()}, path, {"format": "pt"})
        keys_by_file.append(list(stored))

    for unit in units:
        if is_transformers_model and pending and _count_bytes(pending) + _count_bytes(unit) > file_bytes:
            write_file(_as_stored(model, pending))
            pending = {}
        pending |= unit
        total_bytes += _count_bytes(unit)
        dtype = next(iter(unit.values())).dtype

    pending = _as_stored(model, pending)
    for key in sorted(set(base_tensors).difference(pending, *keys_by_file)):
        tensor = base_tensors[key].to(dtype) if base_tensors[key].is_floating_point() else base_tensors[key]
        if _count_bytes(pending) + tensor.nbytes > file_bytes:
            write_file(pending)
            pending = {}
        pending[key] = tensor
        total_bytes += tensor.nbytes
    write_file(pending)

    _name_and_index_files(folder, keys_by_file, total_bytes)
    if is_transformers_model:
        _write_config(folder, model, dtype)


def _cpu_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that belong in the model's state dict, on the CPU."""
    return {name: buffer.cpu() for name, buffer in persistent_buffers(model).items()}


def _count_bytes(weights: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in weights.values())


def _draft_path(folder: Path, index: int) -> Path:
    """Return a weights file's temporary path. Its final name has the number of files, which is known only later."""
    return folder / f"{index}.part"


def _as_stored(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return weights with the names and layout of the model's published checkpoints."""
    return as_published(model, weights) if isinstance(model, PreTrainedModel) else weights


def _name_and_index_files(folder: Path, keys_by_file: list[list[str]], total_bytes: int) -> None:
    """Give the weights files the names that transformers expects, and write their index if there are several."""
    file_count = len(keys_by_file)
    if file_count == 1:
        _draft_path(folder, 0).rename(folder / "model.safetensors")
        return

    weight_map: dict[str, str] = {}
    for file_index, keys in enumerate(keys_by_file):
        file_name = f"model-{file_index + 1:05d}-of-{file_count:05d}.safetensors"
        _draft_path(folder, file_index).rename(folder / file_name)
        weight_map |= dict.fromkeys(keys, file_name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")


def _write_config(folder: Path, model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Write `config.json` for weights that are stored in `dtype`, and the model's code if that is remote code."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]  # FSDP2 gives a model a subclass of its own

    config.dtype = dtype  # the live model's config may have the dtype that it computes in
    for name in config.sub_configs:
        if (sub_config := getattr(config, name)) is not None:
            sub_config.dtype = dtype

    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)


def write_generation_config(folder: Path, generation_config: GenerationConfig) -> None:
    """Write `generation_config.json`."""
    # `save_pretrained` would refuse settings that the base model came with, such as a temperature without sampling.
    generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def write_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase, chat_template: str | None) -> None:
    """Write the tokenizer's files, with `chat_template` as its template if it has none itself."""
    original_template = tokenizer.chat_template
    tokenizer.chat_template = original_template or chat_template
    try:
        tokenizer.save_pretrained(folder)
    finally:
        tokenizer.chat_template = original_template


def make_weights_readable(folder: Path) -> None:
    """Let whoever may read a folder read its weights too. safetensors gives a new file to its owner alone."""
    mode = stat.S_IMODE(folder.stat().st_mode) & _READ_AND_WRITE
    for path in folder.glob("*.safetensors"):
        with suppress(OSError):  # some mounted folders have no modes
            path.chmod(mode)
