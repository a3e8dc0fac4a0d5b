"""What a checkpoint holds of a run, and putting a run back where a checkpoint was.

An identity is a dict of the settings, of the model or of the run, that must be the same as in the checkpoint. A restart
is `EarlyStopWithRestart`'s rollback of a diverged run to an earlier checkpoint.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lit_ft._compat.lightning import trainer as lightning
from lit_ft.checkpoints import checkpoint_file, plugin
from lit_ft.checkpoints.checkpoint import ENCODING_VERSION, Checkpoint
from lit_ft.common.console import log
from lit_ft.common.options import is_placeholder, run_seed
from lit_ft.common.overrides import Override
from lit_ft.common.remote import local_path
from lit_ft.reporting import folder
from lit_ft.reporting.history import History
from lit_ft.training.checkpoints import checkpoints_of
from lit_ft.training.config import our_class
from lit_ft.training.module import TrainableModule
from lit_ft.training.record import build_record, log_changes, record_at
from lit_ft.training.run import Run, RunCallback, run_of
from lit_ft.training.score_files import copy_row_scores
from lit_ft.training.signals import requeued_job
from lit_ft.training.starting_model import check_starting_model, pin_commits, restore_objective
from lit_ft.training.weight_average import UNAVERAGED_KEY, weight_average_of

_OBJECTIVE_KEY = "objective_state"


class Resume(RunCallback):
    """Chooses the run's folder, and restores `ckpt_path` in the same way under every strategy.

    The weights are restored last, so that callbacks and objectives can first look at the starting model.
    """

    _checkpoint: Checkpoint | None = None
    """The checkpoint that the run starts from, until it has been restored."""
    _has_folder = False

    def overrides(self) -> Iterator[Override]:
        """Yield the override that opens the checkpoint before the data is set up, which is before any callback is.

        The checkpoint says at which commit the tokenizer is read, and that self-generated rows exist already.
        """
        set_up_data = self.run.data.setup

        def setup(stage: str) -> None:
            if not self._has_folder:  # a callback may set the data up again
                self._has_folder = True
                self._open_folder_and_checkpoint()
            set_up_data(stage)

        yield self.run.data, "setup", setup

    def _open_folder_and_checkpoint(self) -> None:
        """Choose the run's folder, open any checkpoint, and pin the models to its commits. All ranks call this."""
        run, trainer = self.run, self.run.trainer
        requested = lightning.requested_checkpoint(trainer)
        from_plugin = plugin.load(run.backend, requested)
        ckpt_path: Path | str | None = requested
        if requested is not None and from_plugin is not None:
            ckpt_path = Path(requested)
        elif requested is not None and "://" in requested:  # on every rank, because nodes may not share a cache
            ckpt_path = str(local_path(requested, "ckpt_path"))
        named_folder = None if lightning.has_default_folder(trainer) else trainer.default_root_dir
        run_folder, path = run.backend.on_rank_zero(self._claim_folder, named_folder, ckpt_path)
        if run.keeps_files:
            lightning.set_folder(trainer, run_folder)

        if path is None:
            if ckpt_path == "last":
                log.info(f"{run_folder} has no checkpoint yet, so the run starts from the beginning.")
            return
        self._checkpoint = Checkpoint.open(path, from_plugin if path == ckpt_path else None)
        run.resumed_from = path.resolve().parent.parent
        run.untrained_tokens = self._checkpoint.metadata.get("unlearnt", [])
        run.score_head = self._checkpoint.record.score_head
        pin_commits(run.module, self._checkpoint.record)

    def setup(self, *_: object, stage: str) -> None:
        """Refuse a checkpoint of another model or run, before any weights load."""
        run, checkpoint = self.run, self._checkpoint
        if checkpoint is None:
            return
        check_starting_model(run, checkpoint, stage)
        if run.is_fit:
            checkpoint.check_run(run.identity())
        if stage != "predict":
            restore_objective(run, checkpoint)

    def _claim_folder(self, named_folder: str | None, ckpt_path: Path | str | None) -> tuple[Path, Path | None]:
        """Choose and lock the run's folder, and return it with the checkpoint to start from, if there is one.

        A SLURM job that is requeued gets a folder named after the job, and resumes there when it starts again.
        """
        run = self.run
        if run.is_fit and run.keeps_files and (job := requeued_job(run.trainer)):
            was_requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
            job_folder = f"runs/slurm-{job}"
            if not named_folder and (was_requeued or not Path(job_folder).exists()):
                named_folder = job_folder
            if was_requeued:
                ckpt_path = "last"

        if named_folder is not None and run.keeps_files and "://" not in named_folder:
            run.cleanup.enter_context(folder.lock_folder(Path(named_folder)))
        run_folder, path = folder.choose_folder_and_checkpoint(named_folder, ckpt_path, run.is_fit, run.keeps_files)
        if named_folder is None and run.keeps_files:
            run.cleanup.enter_context(folder.lock_folder(run_folder, is_new=True))
        return run_folder, path

    def on_fit_start(self, trainer: Trainer, *_: object) -> None:
        """Make the run's record, and restore the history and the callbacks' state. The weights follow later."""
        run, checkpoint = self.run, self._checkpoint
        run.record = record = run.backend.on_rank_zero(build_record, run)
        if checkpoint is None:
            return
        # This is checked again, now that callbacks have added their data.
        if checkpoint.check_run(run.identity()):
            _warn_of_other_tokens(run, checkpoint)
        run.record = replace(record, stages_in_memory=run.module.lineage.start_of(checkpoint.record))
        if checkpoint.record.earlier_training is not None:  # the module may have lost what was done to it in memory
            run.record.earlier_training = checkpoint.record.earlier_training
        log_changes(checkpoint.record, record, checkpoint.path)

        checkpoints = checkpoints_of(run)
        if checkpoints is not None and run.keeps_files:
            run.checkpointer.link_earlier_checkpoints(checkpoint)
            if 0 in checkpoints.needed and 0 not in run.checkpointer.steps():
                checkpoints.save(run, rotate=False)  # a restart may go back to the starting weights

        if run.writes and run.resumed_from is not None:
            copy_row_scores(run.resumed_from, run.folder, checkpoint.step)
        run.earlier_seconds = checkpoint.metadata.get("seconds", math.nan)
        run.history = History(checkpoint.metadata["history"])
        run.restarts = checkpoint.metadata["restarts"]
        run.skipped_in_a_row = checkpoint.metadata["skipped_in_a_row"]
        lightning.restore_plugin_state(trainer, checkpoint.contents)
        trainer.num_sanity_val_steps = 0  # the history has the starting model's scores

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        """Restore the weights, the optimizer and the position in the data."""
        checkpoint = self._checkpoint
        if checkpoint is None:
            return
        self._checkpoint = None
        move_to(self.run, checkpoint)
        lightning.set_checkpoint_path(trainer, checkpoint.path)
        log.info(f"Resuming from {checkpoint.path}, after step {checkpoint.step}.")

    def on_validation_start(self, *_: object) -> None:
        """Restore only the weights, for a run that validates, tests or predicts."""
        if self._checkpoint is not None and not self.run.is_fit:
            self.run.module.engine.load_weights(self._checkpoint.weights, self._checkpoint.path)
            self.run.module.lineage.move_to(self._checkpoint.record)
            self._checkpoint = None

    on_test_start = on_predict_start = on_validation_start

    def teardown(self, trainer: Trainer, *_: object, **__: object) -> None:
        """Note what a fit has made of the module's weights, however it has ended."""
        run = self.run
        if run.is_fit and run.status:
            step = run.export_from.step if run.export_from else trainer.global_step
            run.module.lineage.move_to(record_at(run, step))

    on_exception = teardown


def _warn_of_other_tokens(run: Run, checkpoint: Checkpoint) -> None:
    """Warn that a run of an earlier release goes on with other tokens, or other rows, than it had."""
    message = (
        f"{checkpoint.path} was trained on other tokens. Its release read or encoded some rows differently, which "
        "would explain that, and the run goes on. If you have changed the data, stop it and start a new run."
    )
    if change := checkpoint.change_of_row_counts(run.facts()):
        message += f" The number of {change}, so this epoch may repeat or leave out some rows."
        if run.data.val_split:
            message += " data.val_split now holds out rows that may have been trained on."
    log.warning(message)


def move_to(run: Run, checkpoint: Checkpoint) -> None:
    """Put a fit at a checkpoint's step: its weights, optimizer state, position in the data and learning rate.

    A resume and a restart both use this. Each of the run's restarts has reshuffled the data and lowered the learning
    rate, and those changes are kept. All ranks call this together.
    """
    training_step = run.module.step
    run.module.engine.load_weights(checkpoint.contents.get(UNAVERAGED_KEY, checkpoint.weights), checkpoint.path)
    if (average := weight_average_of(run)) is not None:
        average.restore(checkpoint)
    run.module.objective.load_step_state(checkpoint.contents.get(_OBJECTIVE_KEY, {}))
    [optimizer_state, *_] = checkpoint.contents["optimizer_states"]
    run.backend.load_optimizer_state(training_step.optimizer, training_step.trainable, optimizer_state)

    steps_per_epoch = run.loop.steps_per_epoch
    epoch, step_in_epoch = divmod(checkpoint.step, steps_per_epoch)
    reshuffles = [divmod(restart["to_step"], steps_per_epoch) for restart in run.restarts]
    run.trainer.train_dataloader.seek(epoch, step_in_epoch, reshuffles, checkpoint.metadata.get("stream"))
    run.loop.seek(checkpoint.step)

    lr_factor = math.prod(restart["lr_factor"] for restart in run.restarts)
    training_step.schedule.seek(checkpoint.step, lr_factor)
    if (checkpoints := checkpoints_of(run)) is not None:
        checkpoints.moved_to(checkpoint.step)
    # The next save may replace this checkpoint, so no rank goes on before all have read their shards of it.
    run.trainer.strategy.barrier()


def complete_checkpoint(module: TrainableModule, checkpoint: dict[str, Any]) -> None:
    """Turn the checkpoint that Lightning has collected into ours, which is the same under every strategy.

    It is changed in place. All ranks call this together, because a `trainer.save_checkpoint` gathers the shards.
    """
    run = run_of(module.trainer)
    backend = module.engine.backend
    checkpoint["state_dict"] = module.engine.weights()
    if (average := weight_average_of(run)) is not None:
        average.add_to(checkpoint)
    if "optimizer_states" in checkpoint and module.trainer.optimizers:
        checkpoint["optimizer_states"] = [backend.optimizer_state(module.step.optimizer, module.step.trainable)]
    if objective_state := module.objective.step_state():
        checkpoint[_OBJECTIVE_KEY] = objective_state
    checkpoint["hyper_parameters"] = _options_to_rebuild(module)
    checkpoint[checkpoint_file.METADATA_KEY] = _metadata(run)
    if not run.is_saving_shards:
        checkpoint.update(backend.gather(checkpoint))


def _options_to_rebuild(module: TrainableModule) -> dict[str, object]:
    """Return the module's options in a form from which the same model can be built in another process.

    Options that were Python objects are left out, because `module.options` has only a placeholder text for each.
    """
    spec, adapter = module.spec, module.engine.loaded.adapter
    options = {name: value for name, value in module.options.items() if not is_placeholder(value)}
    if options.get("objective"):  # a user's dataclass has become a dict, from which no objective can be built
        del options["objective"]
    if options.get("chat_template"):  # its file may be gone when the checkpoint is opened
        options["chat_template"] = spec.tokenizer.chat_template
    if spec.untrained_tokens and adapter is not None:  # they were found from the data, which may be gone too
        token_indices = adapter.peft_config["default"].trainable_token_indices
        lora_args = options["lora"].get("args", {}) | {"trainable_token_indices": token_indices}
        options["lora"] = {**options["lora"], "args": lora_args}
    if options.get("tokenizer") is None and not spec.source.name:
        options.pop("tokenizer", None)
    # A model or tokenizer that was given as an object is known by where it came from.
    origins = {"pretrained": spec.source.name or None, "tokenizer": spec.tokenizer.name_or_path or None}
    return {**origins, **options}


def _metadata(run: Run) -> dict[str, object]:
    """Return lit-ft's own section of a checkpoint. Its keys are a released format."""
    module, checkpoints = run.module, checkpoints_of(run)
    loader = run.is_fit and run.trainer.train_dataloader
    return {
        "version": checkpoint_file.ONE_FILE_VERSION,
        "class": our_class(module),
        "seed": run_seed(),
        "record": asdict(record_at(run, module.global_step)),
        "model": module.spec.identity(),
        "run": run.identity() if run.is_fit else {},
        "facts": run.facts() if run.is_fit else {},
        "chat_template": run.data.chat_template,
        "encoding": ENCODING_VERSION,
        "stream": loader and loader.position(module.global_step),  # how far streamed data has been read
        "unlearnt": module.spec.untrained_tokens,  # tokens that pretraining never saw, which the adapter trains
        "history": run.history.text(),
        "seconds": run.training_seconds,
        "restarts": run.restarts,
        "skipped_in_a_row": run.skipped_in_a_row,
        "best_step": None if checkpoints is None else checkpoints.best_step,
    }
