"""A trained model as a Hugging Face folder."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.dynamic_module_utils import custom_object_save

from lit_ft._compat.torch import persistent_buffers
from lit_ft._compat.transformers import as_published
from lit_ft.models.tables import tables_of

_PEFT_PREFIX = "base_model.model."


def exported_parameters(
    model: nn.Module, adapter: PeftModel | None, with_tables: bool = False
) -> dict[str, nn.Parameter]:
    """What an export holds: every parameter, or under an adapter those that peft added and any that are trained."""
    marks = ("lora_", ".modules_to_save.", ".trainable_tokens_")
    tables = {p for table in tables_of(model).values() for p in table.parameters()} if with_tables else set()
    named = model.named_parameters()
    return {n: p for n, p in named if not adapter or p.requires_grad or p in tables or any(m in n for m in marks)}


def write_adapter(folder: Path, adapter: PeftModel, weights: dict[str, Tensor]) -> None:
    """`weights` are whole and on the CPU. The model may be sharded, and gives only its structure."""
    model = adapter.get_base_model()
    weights = {**{name: buffer.cpu() for name, buffer in persistent_buffers(model).items()}, **weights}
    shared = {id(p): name for name, p in model.named_parameters()}
    for name, parameter in model.named_parameters(remove_duplicate=False):  # peft looks under each name
        if shared[id(parameter)] in weights:
            weights.setdefault(name, weights[shared[id(parameter)]])
    tables = (f"{name}{part}.weight" for name in tables_of(model) for part in ("", ".base_layer"))
    adapter.save_pretrained(
        str(folder),
        ["default"] if "default" in adapter.peft_config else None,
        state_dict={_PEFT_PREFIX + name: tensor for name, tensor in weights.items()},
        save_embedding_layers=any(name in weights for name in tables),
    )
    (folder / "README.md").unlink(missing_ok=True)  # peft's blank form


def write_model(folder: Path, model: nn.Module, units: Iterator[dict[str, Tensor]], file_bytes: float) -> None:
    """Write each file as soon as its units have come. The model gives only its structure and its buffers."""
    waiting = {name: buffer.cpu() for name, buffer in persistent_buffers(model).items()}
    is_own, files, size = not isinstance(model, PreTrainedModel), list[list[str]](), 0

    def flush() -> None:
        named = waiting if is_own else as_published(model, waiting)
        save_file({n: t.contiguous() for n, t in named.items()}, folder / f"{len(files)}.part", {"format": "pt"})
        files.append(list(named))

    for unit in units:
        sizes = [sum(tensor.nbytes for tensor in one.values()) for one in (waiting, unit)]
        if waiting and sum(sizes) > file_bytes and not is_own:
            flush()
            waiting = {}
        waiting, size, dtype = waiting | unit, size + sizes[1], next(iter(unit.values())).dtype
    flush()
    names = [f"model-{number + 1:05d}-of-{len(files):05d}.safetensors" for number in range(len(files))]
    for number, name in enumerate(names if len(files) > 1 else ["model.safetensors"]):
        (folder / f"{number}.part").rename(folder / name)
    if len(files) > 1:
        places = {key: name for name, keys in zip(names, files, strict=True) for key in keys}
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
    if not is_own:
        write_config(folder, model, dtype)


def write_config(folder: Path, model: PreTrainedModel, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype  # the live model's may be the one that it computes in
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)


def write_generation_config(folder: Path, model: PreTrainedModel, stop_ids: list[int]) -> None:
    if getattr(model, "generation_config", None) is not None:
        generation = copy.deepcopy(model.generation_config)
        generation.eos_token_id = stop_ids
        # `save_pretrained` would refuse settings that the base model came with, such as a temperature without sampling.
        generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def write_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase, chat_template: str | None) -> None:
    own = tokenizer.chat_template
    tokenizer.chat_template = own or chat_template
    try:
        tokenizer.save_pretrained(folder)
    finally:
        tokenizer.chat_template = own
