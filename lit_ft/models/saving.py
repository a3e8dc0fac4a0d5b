"""A trained model as a Hugging Face folder."""

import copy
from pathlib import Path

from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_ft._compat.torch import persistent_buffers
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


def write_model(
    folder: Path, model: PreTrainedModel, adapter: PeftModel | None, weights: dict[str, Tensor], stop_ids: list[int]
) -> None:
    """`weights` are whole and on the CPU; `model` may be sharded, and gives only its structure."""
    folder.mkdir(exist_ok=True)
    weights = {**{name: buffer.cpu() for name, buffer in persistent_buffers(model).items()}, **weights}
    if adapter is not None:
        shared = {id(p): name for name, p in model.named_parameters()}
        for name, parameter in model.named_parameters(remove_duplicate=False):  # peft looks under each name
            if shared[id(parameter)] in weights:
                weights.setdefault(name, weights[shared[id(parameter)]])
        state = {_PEFT_PREFIX + name: tensor for name, tensor in weights.items()}
        adapter.save_pretrained(
            str(folder),
            ["default"] if "default" in adapter.peft_config else None,
            state_dict=state,
            save_embedding_layers=any(
                f"{name}{part}.weight" in weights for name in tables_of(model) for part in ("", ".base_layer")
            ),
        )
        (folder / "README.md").unlink(missing_ok=True)  # peft's blank form
    elif isinstance(model, PreTrainedModel):
        dtype = next(iter(weights[name].dtype for name, _ in model.named_parameters()))
        model.save_pretrained(folder, state_dict=weights, max_shard_size="5GB")
        config = copy.deepcopy(model.config)
        config.dtype = dtype  # the live model's may be the one that it computes in
        config.save_pretrained(folder)
    else:
        save_file(
            {name: tensor.contiguous() for name, tensor in weights.items()},
            folder / "model.safetensors",
            {"format": "pt"},
        )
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
