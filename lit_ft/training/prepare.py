"""Getting the model ready for a run: its memory plan, its route, and its objective.

The memory plan says how many tokens are computed at once, and which blocks use gradient checkpointing. The route is how
a batch goes through the model: packed without padding, padded, or by the model's own `forward`.
"""

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.generation.memory import estimate_sampling
from lit_ft.training.memory import memory_config_of, sampling_load
from lit_ft.training.run import Run, RunCallback


class Prepare(RunCallback):
    """Prepares the model at the start of a run. It goes before the user's callbacks, which may run the model."""

    def setup(self, *_: object, stage: str) -> None:
        """Refuse an objective or trainer options that conflict with the data, before any weights load."""
        if stage == "fit":
            self.run.module.objective.check_data(self.run.data)
            _check_epoch_limits(self.run.trainer, len(self.run.data.train_dataloader()))

    def on_fit_start(self, *_: object) -> None:
        """Prepare the model for training."""
        prepare_model(self.run)

    def on_validation_start(self, *_: object) -> None:
        """Reset the scores, and prepare the model unless a fit has done so."""
        self.run.module.evaluation.reset()
        if not self.run.is_fit:
            prepare_model(self.run)

    on_test_start = on_predict_start = on_validation_start

    def teardown(self, *_: object, **__: object) -> None:
        """Free the copies of weights that were made for this run's fused layers."""
        if self.run.module.is_loaded:
            self.run.module.engine.release()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        """Free the same copies, and add advice to an out-of-memory error."""
        self.teardown()
        if not isinstance(error, torch.OutOfMemoryError):
            return
        plan = self.run.module.engine.memory_plan if self.run.module.is_loaded else None
        advice = "`lit-ft plan` shows what would fit." if plan is None else plan.advice
        first_sentences = ". ".join(str(error).split(". ")[:2])
        error.args = (f"{first_sentences}. {advice}",)  # it stays torch's error, for callers that catch that


def prepare_model(run: Run) -> None:
    """Plan the run's memory, choose its route, and set its objective up. All ranks call this together."""
    module, engine = run.module, run.module.engine
    if run.is_fit:
        module.train()  # `from_pretrained` leaves a model in eval mode, which has no dropout and no checkpointing

    memory_config = memory_config_of(run)
    is_sequence_parallel = memory_config.sequence_parallel > 1
    if is_sequence_parallel and engine.network.mixers:  # a hybrid model's recurrent or convolutional layers
        raise UsageError("model.sequence_parallel can't divide recurrent layers. Use model.activation_offload.")
    packing = True if is_sequence_parallel else module.packing
    engine.prepare(packing, training=run.is_fit, memory=(module.memory, memory_config))
    if run.is_fit:
        _log_sampling_memory(run)

    if run.trainer.state.fn != "predict":
        _set_up_objective(run)
    if run.is_fit:
        module.last_fit_folder = run.folder.resolve()


def _log_sampling_memory(run: Run) -> None:
    """Say how many samples decode at once, if the objective samples, and warn if there is no room for even one."""
    load = sampling_load(run.module, run.data, run.trainer)
    plan = run.module.engine.memory_plan
    if load is None or plan is None:
        return
    estimate = estimate_sampling(plan.estimator, run.module.spec, load, plan.free_bytes, plan.pass_tokens)
    if estimate.fits:
        log.info(estimate.describe())
    else:
        log.warning(f"The run may run out of memory once its samples have grown. {estimate.describe()}")


def _set_up_objective(run: Run) -> None:
    """Let the objective look at the starting model, and warn if its scores would compare that model with itself."""
    module = run.module
    module.objective.setup(module.engine, run.data, is_new_fit=run.renews_objective)
    if run.renews_objective or module.lineage.reference_of(module.objective) is None:
        module.lineage.note_reference(module.objective)

    is_trained = run.is_fit or run.resumed_from or module.last_fit_folder
    has_relative_scores = module.objective.compares_with_start and module.objective.sampling is None
    if has_relative_scores and not is_trained:
        log.warning(
            "The model is its own reference here, so its rewards are 0 and say nothing. To score a run, "
            "give its starting model and ckpt_path."
        )


def limited_micro_batches(trainer: Trainer, epoch_micro_batches: int) -> int:
    """Return how many of an epoch's micro-batches `trainer.limit_train_batches` leaves."""
    limit = trainer.limit_train_batches
    return min(epoch_micro_batches, limit) if isinstance(limit, int) else int(epoch_micro_batches * limit)


def _check_epoch_limits(trainer: Trainer, epoch_micro_batches: int) -> None:
    """Refuse a batch limit that is not a whole number of steps, and a validation interval that is never reached."""
    if getattr(trainer, "overfit_batches", 0):
        raise UsageError("trainer.overfit_batches is not supported. Give a few rows as both data.train and data.val.")

    micro_batches = limited_micro_batches(trainer, epoch_micro_batches)
    ends_in_mid_step = micro_batches % trainer.accumulate_grad_batches != 0
    if not micro_batches or (ends_in_mid_step and not getattr(trainer, "fast_dev_run", False)):
        raise UsageError(
            f"trainer.limit_train_batches leaves {micro_batches} micro-batches, which is not a whole number of steps. "
            f"Make it a multiple of trainer.accumulate_grad_batches ({trainer.accumulate_grad_batches})."
        )

    interval = getattr(trainer, "val_check_interval", None)
    validates_within_epochs = trainer.check_val_every_n_epoch and trainer.limit_val_batches
    if validates_within_epochs and isinstance(interval, int) and interval > micro_batches:
        raise UsageError(
            f"trainer.val_check_interval is {interval}, and an epoch has {micro_batches} micro-batches. "
            "To count across epochs, set trainer.check_val_every_n_epoch=null."
        )
