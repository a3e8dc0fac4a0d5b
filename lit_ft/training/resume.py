"""What a checkpoint holds of a run, and putting a run where a checkpoint was."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer

from lit_ft._compat.lightning import trainer as lightning
from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.checkpoint import ENCODING, Checkpoint
from lit_ft.common.console import log
from lit_ft.common.options import is_placeholder, run_seed
from lit_ft.reporting import folder
from lit_ft.reporting.history import History
from lit_ft.training.config import our_class
from lit_ft.training.run import Run, RunCallback, run_of
from lit_ft.training.signals import requeued_job

if TYPE_CHECKING:
    from lit_ft.modules.causal import CausalLM


class Resume(RunCallback):
    """Chooses the run's folder, and restores `ckpt_path` in the same way under every strategy."""

    _start: Checkpoint | None = None

    def setup(self, trainer: Trainer, *_: object, stage: str) -> None:
        run, requested, unnamed = (
            self.run,
            lightning.requested_checkpoint(trainer),
            lightning.has_default_folder(trainer),
        )
        given = None if unnamed else trainer.default_root_dir
        place, path = run.backend.on_rank_zero(self._choose, given, requested)
        if run.keeps_files:
            lightning.set_folder(trainer, place)
        if path is not None:
            self._start, run.resumed_from = Checkpoint.open(path), path.resolve().parent.parent
            self._start.check_model(run.module.builder.identity())
            run.module.builder.unlearnt = self._start.ours.get("unlearnt", [])
            if run.is_fit:
                self._start.check_run(run.identity())
        elif requested == "last":
            log.info(f"{place} has no checkpoint yet, so the run starts from the beginning.")

    def _choose(self, given: str | None, requested: str | None) -> tuple[Path, Path | None]:
        run = self.run
        if run.is_fit and run.keeps_files and (job := requeued_job(run.trainer)):
            is_again, own = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0, f"runs/slurm-{job}"
            given = given or (own if is_again or not Path(own).exists() else None)
            requested = "last" if is_again and given else requested
        if given is not None and run.keeps_files and "://" not in given:
            run.changes.enter_context(folder.lock_folder(Path(given)))
        place, path = folder.choose(given, requested, run.is_fit, run.keeps_files)
        if given is None and run.keeps_files:
            run.changes.enter_context(folder.lock_folder(place, is_new=True))
        return place, path

    def on_fit_start(self, trainer: Trainer, *_: object) -> None:
        run, start = self.run, self._start
        if start is None:
            return
        if start.check_run(run.identity()):  # again, now that callbacks have added their data
            log.warning(
                f"{start.path} was trained on other tokens. Its release encoded some rows differently, which would "
                "explain that, and the run goes on. If you have changed the data, stop it and start a new run."
            )
        if run.checkpoints is not None and run.keeps_files:
            run.checkpointer.take_over(start)
            if 0 in run.checkpoints.needed and 0 not in run.checkpointer.steps():
                run.checkpoints.save(run, rotate=False)  # the model still has its starting weights
        run.history, run.restarts = History(start.ours["history"]), start.ours["restarts"]
        run.skipped_in_a_row = start.ours["skipped_in_a_row"]
        lightning.restore_hooks(trainer, start.contents)
        trainer.num_sanity_val_steps = 0

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        start, self._start = self._start, None
        if start is not None:
            move_to(self.run, start)
            lightning.set_checkpoint_path(trainer, start.path)
            log.info(f"Resuming from {start.path}, after step {start.step}.")

    def on_validation_start(self, *_: object) -> None:
        if self._start is not None and not self.run.is_fit:
            self.run.module.engine.load_weights(self._start.weights, self._start.path)
            self._start = None

    on_test_start = on_predict_start = on_validation_start


def move_to(run: Run, checkpoint: Checkpoint) -> None:
    """Restore the weights and the optimizer, and the data and the schedule as the restarts have changed them."""
    trainer, step, steps_per_epoch = run.trainer, run.module.step, run.loop.steps_per_epoch
    run.module.engine.load_weights(checkpoint.weights, checkpoint.path)
    step.backend.load_optimizer_state(step.optimizer, step.trainable, checkpoint.contents["optimizer_states"][0])
    reshuffles = [divmod(restart["to_step"], steps_per_epoch) for restart in run.restarts]
    trainer.train_dataloader.seek(*divmod(checkpoint.step, steps_per_epoch), reshuffles, checkpoint.ours.get("stream"))
    run.loop.seek(checkpoint.step)
    step.schedule.seek(checkpoint.step, math.prod(restart["lr_factor"] for restart in run.restarts))
    if run.checkpoints is not None:
        run.checkpoints.moved_to(checkpoint.step)


def complete_checkpoint(module: "CausalLM", checkpoint: dict[str, Any]) -> None:
    """Turn what Lightning has collected into the form that is the same under every strategy."""
    run, backend, builder = run_of(module.trainer), module.engine.backend, module.builder
    checkpoint["state_dict"] = module.engine.weights()
    if "optimizer_states" in checkpoint and module.trainer.optimizers:
        checkpoint["optimizer_states"] = [backend.optimizer_state(module.step.optimizer, module.step.trainable)]
    options = {name: value for name, value in module.options.items() if not is_placeholder(value)}
    if options.get("chat_template"):  # its file may be gone when the checkpoint is opened
        options["chat_template"] = builder.tokenizer.chat_template
    if builder.unlearnt:  # so that the options alone rebuild the adapter
        rows = {"trainable_token_indices": module.engine.loaded.adapter.peft_config["default"].trainable_token_indices}  # type: ignore[union-attr]
        options["lora"] = {**options["lora"], "args": options["lora"].get("args", {}) | rows}
    if options.get("tokenizer") is None and not builder.source.name:
        options.pop("tokenizer", None)
    names = {"pretrained": builder.source.name or None, "tokenizer": builder.tokenizer.name_or_path or None}
    checkpoint["hyper_parameters"] = {**names, **options}  # objects are known by where they came from
    checkpoint[checkpoint_file.KEY] = {
        "version": checkpoint_file.ONE_FILE,
        "class": our_class(module),
        "seed": run_seed(),
        "model": builder.identity(),
        "run": run.identity() if run.is_fit else {},
        "facts": run.facts() if run.is_fit else {},
        "chat_template": run.data.chat_template,
        "encoding": ENCODING,
        "stream": run.is_fit
        and module.trainer.train_dataloader
        and module.trainer.train_dataloader.position(module.global_step),
        "unlearnt": builder.unlearnt,
        "history": run.history.text(),
        "restarts": run.restarts,
        "skipped_in_a_row": run.skipped_in_a_row,
        "best_step": getattr(run.checkpoints, "best_step", None),
    }
    if not run.keeps_shards:
        checkpoint.update(backend.gather(checkpoint))
