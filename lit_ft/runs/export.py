"""Any strategy's checkpoint as a Hugging Face folder, in one process."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import seed_everything

import lit_ft
from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.common.errors import UsageError
from lit_ft.reporting import sequence_file
from lit_ft.reporting.card import model_card
from lit_ft.reporting.folder import read_run
from lit_ft.reporting.history import History
from lit_ft.training.export import write_checkpoint


def find_checkpoint(given: Path) -> Path:
    """A run's folder means the weights of its `model/`: the last, or the best if it was stopped early."""
    if (given / sequence_file.NAME).is_file():
        sequence = sequence_file.read(given)
        given = sequence_file.run_folder(given, sequence["tasks"], max(0, len(sequence["scores"]) - 1))
    if not given.is_dir() or checkpoint_file.is_checkpoint(given):
        path = checkpoint_file.locate(str(given), given)
    else:
        path = checkpoint_file.newest_whole(given, up_to=read_run(given).get("exported_step"))
    if path is None:
        raise UsageError(f"{given} has no checkpoint.")
    return path


def write_export(
    saved: Checkpoint,
    folder: Path,
    merge: bool,
    dtype: torch.dtype,
    overrides: dict[str, Any],
    blend: float | None = None,
    whole: bool = False,
) -> None:
    """`whole` merges an adapter if there is one."""
    seed_everything(saved.ours["seed"], verbose=False)  # frozen adapters and added tokens start as they did
    options = {**saved.model_options(), **overrides}
    if "pretrained" not in options and "model_type" not in (options.get("config") or {}):
        raise UsageError(
            f"{saved.path} was trained from a model object. Save that model, and name it with --pretrained."
        )
    module = getattr(lit_ft, saved.model_class)(**options)
    merge = merge or module.builder.exports_merged or (whole and module.builder.has_adapter)
    saved.check_model(module.builder.identity(), "Name the right one with --pretrained.")
    if merge and not module.builder.has_adapter:
        raise UsageError(f"{saved.path} is a full fine-tune, so there is no adapter to merge. Leave out --merge.")
    if merge and module.builder.source.quantized_by:
        raise UsageError("The base model is stored quantized, so nothing can be added into it. Leave out --merge.")
    write_checkpoint(
        module.builder, saved.weights, saved.path, folder, saved.ours["chat_template"], merge, dtype, blend
    )
    # The scores are those of the trained weights, and not of a blend.
    history, facts = History(saved.ours["history"] if blend is None else ""), saved.ours.get("facts", {})
    is_adapter, facts = module.builder.has_adapter and not merge, facts | {"blend": blend}
    card = model_card(module.builder, is_adapter, saved.step, history, facts, saved.ours["chat_template"], options)
    (folder / "README.md").write_text(card, encoding="utf-8")
