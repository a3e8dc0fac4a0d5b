"""Export a checkpoint of any strategy as a Hugging Face folder, in one process."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from lightning.pytorch import seed_everything

import lit_ft
from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.checkpoints.model_check import as_recorded, check_model
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.reporting import sequence_file
from lit_ft.reporting.card import Trained, model_card
from lit_ft.reporting.changes import ScoreChange, changes_of_run
from lit_ft.reporting.folder import RunInfo, read_run
from lit_ft.reporting.history import History
from lit_ft.training.export import write_checkpoint


def find_checkpoint(path: Path, ckpt_path: str | None = None) -> Path:
    """Return the checkpoint that `path` stands for: a checkpoint, a run's folder or a task sequence's folder.

    A run's folder stands for the weights of its `model/`: the last ones, or the best if the run was stopped early.
    A task sequence's folder stands for the run of the last task that has been scored. A `ckpt_path` of `best` or
    `last` chooses another of the run's checkpoints.
    """
    if (path / sequence_file.NAME).is_file():
        sequence = sequence_file.read(path)
        num_trained = max(0, len(sequence["scores"]) - 1)  # the first scores are the starting model's
        path = sequence_file.run_folder(path, sequence["tasks"], num_trained)

    if not path.is_dir() or checkpoint_file.is_checkpoint(path):
        if ckpt_path is not None:
            raise UsageError(f"--ckpt_path chooses among the checkpoints in a run's folder, and {path} is none.")
        checkpoint = checkpoint_file.locate(str(path), path)
    elif ckpt_path is not None:
        checkpoint = checkpoint_file.locate(ckpt_path, path)
    else:
        checkpoint = _checkpoint_of_result(path)
    if checkpoint is None:
        raise UsageError(f"{path} has no checkpoint.")
    return checkpoint


def _checkpoint_of_result(folder: Path) -> Path | None:
    """Return the checkpoint that has the weights of a run's `model/`, or None if the run has no checkpoint at all.

    If that one was lost, an earlier step must not pass for the result. A run that didn't finish has no result, so its
    newest checkpoint serves, with a warning if it trained further.
    """
    run = read_run(folder)
    result_step = _result_step(run)
    checkpoint = checkpoint_file.newest_intact(folder, up_to=result_step)
    if checkpoint is None:
        return None

    saved_step = Checkpoint.open(checkpoint).step
    if result_step is None:
        with suppress(UsageError):  # a crash may have damaged metrics.csv, which the export doesn't need
            records = History.from_run_folder(folder).fit_records
            if records and (last_step := int(records[-1]["step"])) > saved_step:
                log.warning(f"The run reached step {last_step}, but its newest checkpoint is of step {saved_step}.")
    elif saved_step < result_step:
        raise UsageError(
            f"{folder} has no whole checkpoint of step {result_step}, whose weights are in {folder / 'model'}. "
            f"Use that folder, or resume the run with ckpt_path=last. To export step {saved_step}, name {checkpoint}."
        )
    return checkpoint


def _result_step(run: RunInfo) -> int | None:
    """Return the step of the weights in a run's `model/`, or None if the run didn't finish.

    The last row of `metrics.csv` can't say, because a restart may have undone its step.
    """
    if finished := re.match(r"finished after ([\d,]+) step", run.get("status", "")):
        return int(finished[1].replace(",", ""))
    return run.get("exported_step")


def write_export(
    checkpoint: Checkpoint,
    folder: Path,
    merge: bool,
    dtype: torch.dtype,
    overrides: Mapping[str, object],
    blend: float | None = None,
    merge_any_adapter: bool = False,
) -> None:
    """Rebuild the model that `checkpoint` was trained from, and write it to `folder` with its weights and model card.

    Args:
        checkpoint: The trained weights, with the options of their model.
        folder: Where to write.
        merge: Whether to add the LoRA adapter into the base model. It is an error if there is no adapter.
        dtype: The type of the written weights.
        overrides: Model options that replace the checkpoint's, such as the place of a base model that has moved.
        blend: If set, write the starting weights plus this multiple of the change that training made.
        merge_any_adapter: As `merge`, but no error if there is no adapter. GGUF needs a whole model either way.
    """
    # Frozen adapters and added tokens may be initialized at random, and must get the values that they had in the run.
    seed_everything(checkpoint.metadata["seed"], verbose=False)
    options = {**checkpoint.model_options(), **overrides}
    if "pretrained" not in options and "model_type" not in (options.get("config") or {}):
        raise UsageError(
            f"{checkpoint.path} was trained from a model object. Save that model, and name it with --pretrained."
        )
    module = getattr(lit_ft, checkpoint.model_class)(**options)
    spec = as_recorded(module.spec, checkpoint.record)

    if merge_any_adapter and not spec.generates:
        raise UsageError("--gguf is for models that generate. Export a classifier with --merge.")
    merge = merge or spec.exports_merged or (merge_any_adapter and spec.has_adapter)
    check_model(checkpoint, spec, needs_start=blend is not None, way_out="Name the right one with --pretrained.")
    if merge and not spec.has_adapter:
        raise UsageError(f"{checkpoint.path} is a full fine-tune, so there is no adapter to merge. Leave out --merge.")
    if merge and spec.source.quantized_by:
        raise UsageError("The base model is stored quantized, so nothing can be added into it. Leave out --merge.")

    chat_template = checkpoint.metadata["chat_template"]
    write_checkpoint(
        spec, checkpoint.weights, checkpoint.path, folder, chat_template, module.generation, merge, dtype, blend
    )

    # The history's scores are those of the trained weights, so the card of a blend leaves them out.
    history = History(checkpoint.metadata["history"] if blend is None else "")
    facts = checkpoint.metadata.get("facts", {}) | {"blend": blend}
    is_adapter = spec.has_adapter and not merge
    changes = [] if blend is not None else _scores_of(checkpoint, history)
    listed_options = {"optim": checkpoint.contents["hyper_parameters"].get("optim"), **options}
    trained = Trained(replace(checkpoint.record, steps=checkpoint.step), history, changes, facts, listed_options)
    card = model_card(spec, is_adapter, chat_template, trained)
    (folder / "README.md").write_text(card, encoding="utf-8")
    # Without its data's hash, a blend isn't taken for the run's own weights.
    record = checkpoint.record if blend is None else replace(checkpoint.record, data=None)
    record.write(folder)


def _scores_of(checkpoint: Checkpoint, history: History) -> list[ScoreChange]:
    """Return the scores of a checkpoint's own weights, with any test of them that its run's folder has since got."""
    run_folder = checkpoint.path.parent.parent
    with suppress(UsageError):
        later = History.from_run_folder(run_folder)
        up_to_checkpoint = later.fit_records[: len(history.fit_records)]
        is_same_run = up_to_checkpoint[-1:] == history.fit_records[-1:]
        if is_same_run:
            # Only a training step's record has an epoch, so the others are those of tests and validations.
            history = History(history.text())
            history.records += [record for record in later.records if "epoch" not in record]
    was_validated = any(record["step"] == checkpoint.step and "val/loss" in record for record in history.fit_records)
    changes = changes_of_run(run_folder, history, checkpoint.step)
    return [change for change in changes if change.stage == "test" or was_validated]
