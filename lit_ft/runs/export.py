"""Any strategy's checkpoint as a Hugging Face folder, in one process."""

from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub import ModelCard, ModelCardData
from lightning.pytorch import seed_everything

import lit_ft
from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.common.errors import UsageError
from lit_ft.modules.causal import CausalLM
from lit_ft.reporting import summary
from lit_ft.reporting.folder import read_run
from lit_ft.reporting.history import History
from lit_ft.training.export import write_checkpoint


def find_checkpoint(given: Path) -> Path:
    """A run's folder means the weights of its `model/`: the last, or the best if it was stopped early."""
    if not given.is_dir() or checkpoint_file.is_checkpoint(given):
        path = checkpoint_file.locate(str(given), given)
    else:
        path = checkpoint_file.newest_whole(given, up_to=read_run(given).get("exported_step"))
    if path is None:
        raise UsageError(f"{given} has no checkpoint.")
    return path


def write_export(saved: Checkpoint, folder: Path, merge: bool, dtype: torch.dtype, overrides: dict[str, Any]) -> None:
    seed_everything(saved.ours["seed"], verbose=False)  # frozen adapters and added tokens start as they did
    options = {**saved.model_options(), **overrides}
    if "pretrained" not in options and "model_type" not in (options.get("config") or {}):
        raise UsageError(
            f"{saved.path} was trained from a model object. Save that model, and name it with --pretrained."
        )
    module = getattr(lit_ft, saved.model_class)(**options)
    merge = merge or module.builder.exports_merged
    saved.check_model(module.builder.identity(), "Name the right one with --pretrained.")
    if merge and not module.builder.has_adapter:
        raise UsageError(f"{saved.path} is a full fine-tune, so there is no adapter to merge. Leave out --merge.")
    if merge and module.builder.source.quantized_by:
        raise UsageError("The base model is stored quantized, so nothing can be added into it. Leave out --merge.")
    write_checkpoint(module.builder, saved.weights, saved.path, folder, saved.ours["chat_template"], merge, dtype)
    _model_card(module, saved, is_adapter=module.builder.has_adapter and not merge).save(folder / "README.md")


def _model_card(module: CausalLM, saved: Checkpoint, is_adapter: bool) -> ModelCard:
    base = module.builder.source.base[0]
    on_hub = bool(base) and not Path(base).exists()  # a local path means nothing to others, and may be private
    data = ModelCardData(
        base_model=base if on_hub else None, library_name="peft" if is_adapter else "transformers", tags=["lit-ft"]
    )
    kind = "A LoRA adapter for" if is_adapter else "A fine-tune of"
    what = f"{kind} {f'`{base}`' if on_hub else 'a local model'}" if base else "A model trained from scratch"
    lines = [f"{what}, after {saved.step:,} steps with lit-ft."]
    history = History(saved.ours["history"])
    if scores := summary.before_and_after(history, saved.step):
        lines += ["", "| validation set | score | start | final |", "|---|---|---|---|"]
        for name, score, start, final in scores:
            cell = "".join(c if c.isalnum() or c in " _-." else f"&#{ord(c)};" for c in name)
            lines.append(f"| {cell} | {score} | {summary.number(start)} | {summary.number(final)} |")
    settings = {name: saved.contents["hyper_parameters"].get(name) for name in ("lora", "quantize", "optim")}
    lines += ["", "```yaml", yaml.safe_dump(settings, sort_keys=False).rstrip(), "```"]
    return ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n".join(lines) + "\n")
