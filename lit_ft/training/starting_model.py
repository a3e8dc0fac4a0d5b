"""Giving a run that starts from a checkpoint the same starting model as the checkpoint's own run had."""

from dataclasses import replace

from torch import nn

from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.checkpoints.model_check import at_recorded_commit, check_model
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.training.record import stages_of_export
from lit_ft.training.run import Run


def check_starting_model(run: Run, checkpoint: Checkpoint, stage: str) -> None:
    """Move the module's base to the recorded commit, and refuse a model that the checkpoint doesn't belong to.

    All ranks call this together. `stage` is the trainer's call, such as `fit`.
    """
    module = run.module
    if not module.is_loaded and (pinned := at_recorded_commit(module.spec, checkpoint)) is not module.spec:
        module.spec = pinned
        run.data.setup(stage)  # the rows were encoded with the tokenizer of the newer commit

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


def restore_reference(run: Run, checkpoint: Checkpoint) -> None:
    """See to it that the objective compares the model with the weights from which the checkpoint's run started.

    A checkpoint doesn't hold those. The objective may have kept them, or the module may still have them, or else they
    are loaded again.
    """
    module = run.module
    lineage, objective = module.lineage, module.objective
    start = lineage.start_of(checkpoint.record)

    # Without a copy of the weights, a reference knows only the rows of the run that made it.
    knows_rows = objective.weight_copies > 0 or not run.is_fit or run.resumed_from == module.last_fit_folder
    run.keeps_reference = knows_rows and lineage.reference_of(objective) == start
    if run.keeps_reference or lineage.stages == start:
        return

    refusal = f"{type(objective).__name__} compares the model with the weights that {checkpoint.path} started from"
    if start:
        raise UsageError(
            f"{refusal}, which an earlier fit or checkpoint had changed. Get those weights back first, "
            "with load_from_checkpoint on that earlier checkpoint."
        )
    if isinstance(module.spec.source.pretrained, nn.Module):
        raise UsageError(f"{refusal}, and this model object has been changed since. Build it again.")
    log.info("The model is loaded again, because its starting weights are the objective's reference.")
    module.unload()
