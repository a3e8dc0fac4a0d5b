"""`lit-ft export`: any strategy's checkpoint to a Hugging Face folder, in one process."""

import argparse
from pathlib import Path
from typing import Any

import torch
import yaml
from huggingface_hub import HfApi, ModelCard, ModelCardData
from lightning.pytorch import seed_everything

import lit_ft
from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.saved import Saved
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import atomic
from lit_ft.modules.causal import CausalLM
from lit_ft.modules.export import write_unsharded
from lit_ft.reporting import summary
from lit_ft.reporting.folder import read_run
from lit_ft.reporting.history import History

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}


def main(command: str, options: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-ft export", description="Turn a checkpoint into a Hugging Face folder.")
    parser.add_argument("checkpoint", type=Path, help="A checkpoint, or a run's folder for its result.")
    parser.add_argument("folder", type=Path, help="The folder to write. It must be new or empty.")
    parser.add_argument("--merge", action="store_true", help="Add the adapter into the base model.")
    parser.add_argument("--dtype", choices=_DTYPES, default="float32", help="Of the written weights.")
    parser.add_argument("--pretrained", help="Where the base model is now, if it has moved.")
    parser.add_argument("--trust_remote_code", action="store_true", help="Run code that comes with the base model.")
    parser.add_argument("--allow_pickle", action="store_true", help="Read base weights that are not safetensors.")
    parser.add_argument("--push", metavar="REPO", help="Upload the folder to this Hub repository.")
    parser.add_argument("--public", action="store_true", help="Make a new repository public rather than private.")
    given = parser.parse_args(options)
    if given.folder.exists() and (not given.folder.is_dir() or any(given.folder.iterdir())):
        raise UsageError(f"{given.folder} exists and is not an empty folder. Choose another.")
    if given.public and not given.push:
        raise UsageError("--public is about the repository that --push names.")
    path = _find(given.checkpoint)
    overrides = {"trust_remote_code": given.trust_remote_code, "allow_pickle": given.allow_pickle}
    overrides |= {"pretrained": given.pretrained} if given.pretrained else {}
    try:
        with atomic(given.folder) as draft:
            _write(Saved.open(path), draft, given.merge, _DTYPES[given.dtype], overrides)
    except OSError as error:
        raise UsageError(f"Could not write {given.folder}: {first_line(error)}.") from None
    log.info(f"Exported {path} to {given.folder}")
    if given.push:
        _push(given.folder, given.push, private=not given.public)


def _find(given: Path) -> Path:
    """A run's folder means the weights of its `model/`: the last, or the best if it was stopped early."""
    if not given.is_dir():
        path = checkpoint_file.locate(str(given), given)
    else:
        path = checkpoint_file.newest_whole(given, up_to=read_run(given).get("exported_step"))
    if path is None:
        raise UsageError(f"{given} has no checkpoint.")
    return path


def _write(saved: Saved, folder: Path, merge: bool, dtype: torch.dtype, overrides: dict[str, Any]) -> None:
    seed_everything(saved.ours["seed"], verbose=False)  # frozen adapters and added tokens start as they did
    options = {**saved.model_options(), **overrides}
    if "pretrained" not in options and "model_type" not in (options.get("config") or {}):
        raise UsageError(
            f"{saved.path} was trained from a model object. Save that model, and name it with --pretrained."
        )
    module = getattr(lit_ft, saved.model_class)(**options)
    merge = merge or module.exports_merged
    saved.check_model(module, "Name the right one with --pretrained.")
    if merge and not module.assembly.has_adapter:
        raise UsageError(f"{saved.path} is a full fine-tune, so there is no adapter to merge. Leave out --merge.")
    if merge and module.origin.quantized_by:
        raise UsageError("The base model is stored quantized, so nothing can be added into it. Leave out --merge.")
    saved.load_weights(module)
    write_unsharded(module, folder, saved.ours["chat_template"], merge, dtype)
    _model_card(module, saved, is_adapter=module.assembly.has_adapter and not merge).save(folder / "README.md")


def _model_card(module: CausalLM, saved: Saved, is_adapter: bool) -> ModelCard:
    base = module.origin.base[0]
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


def _push(folder: Path, repository: str, private: bool) -> None:
    api = HfApi()
    try:
        url = api.create_repo(repository, private=private, exist_ok=True)
        api.upload_folder(repo_id=url.repo_id, folder_path=folder, commit_message="Upload a lit-ft export")
    except Exception as error:  # the Hub client and its HTTP library each have their own
        raise UsageError(
            f"{folder} is written, but the push to {repository} failed: {first_line(error)}. "
            f"Check `hf auth whoami`, then `hf upload {repository} {folder}`."
        ) from None
    log.info(f"Pushed to {url}")
