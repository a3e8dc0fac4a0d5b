"""Giving a run that starts from a checkpoint the same starting model as the checkpoint's own run had."""

from dataclasses import replace

from torch import nn

from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.checkpoints.model_check import as_recorded, check_model
from lit_ft.checkpoints.record import RunRecord, Stage
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.training.module import TrainableModule
from lit_ft.training.record import stages_of_export
from lit_ft.training.run import Run


def pin_commits(module: TrainableModule, record: RunRecord) -> None:
    """Have a module read the Hub at a run's commits. Weights that it has loaded already stay, and are checked."""
    if module.is_loaded:
        record = replace(record, commits={})
    module.spec = as_recorded(module.spec, record)


def check_starting_model(run: Run, checkpoint: Checkpoint, stage: str) -> None:
    """Refuse a model that the checkpoint doesn't belong to.

    All ranks call this together. `stage` is the trainer's call, such as `fit`.
    """
    module = run.module
    record, source = checkpoint.record, module.spec.source
    stages = [*record.stages, *(record.stages_in_memory or [])]
    if record.stages_in_memory and stages == stages_of_export(source.name):
        # The run started from an earlier fit's weights in memory, and this module loads that fit's export.
        record = replace(record, adapter_digest=source.adapter_digest, adapter_scale=source.adapter_scale)
        checkpoint.record = replace(record, stages=stages, stages_in_memory=[])

    is_scored = stage != "predict"
    needs_start = module.objective.compares_with_start and is_scored
    check_model(checkpoint, module.spec, needs_start, trains=run.is_fit)  # each node may have its own copy of the base

    objective = type(module.objective).__name__
    if is_scored and not run.is_fit and record.objective != objective:
        log.info(
            f"{checkpoint.path} was trained with the objective {record.objective}, and is scored with {objective}."
        )


def restore_objective(run: Run, checkpoint: Checkpoint) -> None:
    """Decide whether what the objective has kept from the module's earlier runs holds for the checkpoint's run."""
    module, objective = run.module, run.module.objective
    continues_last_fit = run.resumed_from == module.last_fit_folder
    if not objective.compares_with_start:
        run.renews_objective = run.is_fit and not continues_last_fit
        return

    start = module.lineage.start_of(checkpoint.record)
    # Without a copy of the weights, a reference knows only the rows of the run that made it.
    knows_rows = objective.weight_copies > 0 or not run.is_fit or continues_last_fit
    run.renews_objective = not (knows_rows and module.lineage.reference_of(objective) == start)
    if run.renews_objective and module.lineage.stages != start:
        _return_to_start(module, checkpoint, start)


def _return_to_start(module: TrainableModule, checkpoint: Checkpoint, start: list[Stage]) -> None:
    """Have the module load the weights that a checkpoint's run started from, which the checkpoint doesn't hold.

    `start` is what had changed those weights in memory. That can't be repeated, so it is refused.
    """
    objective = type(module.objective).__name__
    refusal = f"{objective} compares the model with the weights that {checkpoint.path} started from"
    if start:
        raise UsageError(
            f"{refusal}, which an earlier fit or checkpoint had changed. Get those weights back first, "
            "with load_from_checkpoint on that earlier checkpoint."
        )
    if isinstance(module.spec.source.pretrained, nn.Module):
        raise UsageError(f"{refusal}, and this model object has been changed since. Build it again.")
    log.info("The model is loaded again, because its starting weights are the objective's reference.")
    module.unload()
