"""`lit-ft fit`, `validate`, `test` and `predict` each call the `Trainer`'s method of the same name."""

import json
from functools import cached_property
from pathlib import Path

from lightning.pytorch.cli import ArgsType, LightningArgumentParser

from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.cli.parser import Command
from lit_ft.cli.stored_config import read_stored_config
from lit_ft.common.errors import UsageError
from lit_ft.modules import reloading
from lit_ft.modules.causal import CausalLM
from lit_ft.reporting import summary
from lit_ft.runs.defaults import missing_prediction_writer
from lit_ft.training.config import ParsedConfig, arguments_of
from lit_ft.training.run import callbacks_of, run_of
from lit_ft.training.score_files import scores_with_rows

# The extra arguments of each Trainer method. Predictions go to files, and we print the scores ourselves.
_TRAINER_METHOD_KWARGS: dict[str, dict[str, bool]] = {
    "fit": {},
    "validate": {"verbose": False},
    "test": {"verbose": False},
    "predict": {"return_predictions": False},
}


class TrainerCommand(Command):
    """Parses the options of `fit`, `validate`, `test` or `predict`, any of which may start from a checkpoint."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add `--ckpt_path`."""
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint, or `last` or `best` of the run in trainer.default_root_dir. "
            "`fit` with `last` starts afresh if there is none.",
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Parse the command line, on top of the stored options if it names a checkpoint and no model."""
        assert isinstance(args, list)
        self._arguments = args
        super().parse_arguments(parser, args)

        if not self.config.ckpt_path:
            return
        if not self._names_a_model():
            # The stored options come first, so that every flag on the command line overrides them.
            args = [*self._stored_options(), *args]
            super().parse_arguments(parser, args)
        if self.command in ("validate", "test") and (objective := self._stored_objective()):
            super().parse_arguments(parser, [*args, f"--model.objective={json.dumps(objective)}"])

    @cached_property
    def _checkpoint_path(self) -> Path | None:
        """The checkpoint that `--ckpt_path` stands for, or None if that is `last` and there is none yet."""
        return checkpoint_file.locate(self.config.ckpt_path, Path(self.config.trainer.default_root_dir or "."))

    def suits_fp16(self) -> bool:
        """Return whether the run can use `16-mixed`. From a checkpoint, it does only if the checkpoint's run did."""
        try:
            if self.config.ckpt_path and self._checkpoint_path is not None:
                facts = Checkpoint.open(self._checkpoint_path).metadata.get("facts", {})
                if facts.get("precision") != "16-mixed":
                    return False
        except UsageError:  # a plugin may be able to read it, and otherwise the run says what is wrong
            return False
        return super().suits_fp16()

    def _stored_objective(self) -> dict[str, object] | None:
        """Return the config of the checkpoint's preference loss, if it has one and the options name no objective.

        Any other objective's rows are scored by their labels alone, which needs no teacher to be loaded.
        """
        model_options = self.config.model.get("init_args") or {}
        names_a_loss = any(model_options.get(name) for name in reloading.LOSS_OPTIONS)
        if names_a_loss or "objective" not in model_options or self._checkpoint_path is None:
            return None
        checkpoint = Checkpoint.open(self._checkpoint_path)
        if checkpoint.record.objective not in reloading.PREFERENCE_LOSSES:
            return None
        objective = reloading.recorded_objective(checkpoint)
        return {"class_path": f"lit_ft.{type(objective).__name__}", "init_args": arguments_of(objective)}

    def turns_quantization_off(self) -> bool:
        """Return whether a flag or a config sets `model.quantize` to null, for an adapter that was trained with it.

        Null is also the default. So the options are parsed again over another value, to see whether that survives.
        """
        record = reloading.adapter_record(self.model.spec)
        if record is None or record.quantize is None:
            return False
        config = self.parser.parse_args(self._layers.mark_layers(["--model.quantize=nf4", *self._arguments]))
        return config.model.init_args.get("quantize", "") is None

    def _names_a_model(self) -> bool:
        """Return whether the parsed options name pretrained weights, or an architecture to train from scratch."""
        model_options = self.config.model.get("init_args") or {}
        architecture = model_options.get("config") or {}
        return bool(model_options.get("pretrained")) or "model_type" in architecture

    def _stored_options(self) -> list[str]:
        """Return the options that were saved with the checkpoint, as command-line arguments.

        `fit` gets the whole config of the checkpoint's run, if that is still there. Otherwise only the model's options
        are returned, or nothing if there is no checkpoint yet.
        """
        checkpoint_path = self._checkpoint_path
        if checkpoint_path is None:
            return []

        config_path = checkpoint_path.parent.parent / "config.yaml"
        if self.command == "fit" and config_path.exists():
            return [f"--config={json.dumps(read_stored_config(config_path, self.config))}"]

        checkpoint = Checkpoint.open(checkpoint_path)
        model = {"class_path": f"lit_ft.{checkpoint.model_class}", "init_args": checkpoint.model_options()}
        return [f"--model={json.dumps(model)}"]

    def run(self) -> None:
        """Call the `Trainer` method that has the command's name."""
        command, trainer = self.command, self.trainer
        ckpt_path = self.config.pop("ckpt_path")  # left out of the run's config.yaml

        callbacks = callbacks_of(trainer)
        callbacks.extend(self.default_callbacks(callbacks))
        callbacks.extend(missing_prediction_writer(callbacks))
        callbacks.append(ParsedConfig(self.config_text()))

        # A checkpoint's weights are loaded into the fp32 master weights, so those are dropped only if there is none.
        if command != "fit" and ckpt_path is None and isinstance(self.model, CausalLM):
            self.model.never_train(restore_quantization=not self.turns_quantization_off())

        trainer_method = getattr(trainer, command)
        trainer_method(self.model, datamodule=self.datamodule, ckpt_path=ckpt_path, **_TRAINER_METHOD_KWARGS[command])

        if command in ("validate", "test") and trainer.is_global_zero:
            stage = "val" if command == "validate" else "test"
            print(summary.format_score_table(stage, scores_with_rows(run_of(trainer), stage)))


def main(command: str, options: list[str]) -> None:
    """Build the model, the data and the trainer from the command line, and run the `Trainer` method `command`."""
    TrainerCommand.parse_and_run(command, options)
