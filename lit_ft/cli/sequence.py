"""`lit-ft sequence` trains on several tasks in turn, and scores all of them after each."""

import copy
from pathlib import Path
from typing import Literal

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from lit_ft.cli.parser import Command
from lit_ft.common.options import as_list
from lit_ft.reporting import sequence_file
from lit_ft.runs.sequence import TaskSequence
from lit_ft.runs.task_runs import TaskRuns
from lit_ft.runs.tasks import find_tasks


class SequenceCommand(Command):
    """Parses the options of `sequence`, and keeps the trainer's arguments, since each task gets a new `Trainer`."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add `--tasks`, `--metric`, `--score_on` and `--ckpt_path`."""
        parser.add_argument(
            "--tasks",
            type=list[str] | dict[str, str],
            default=[],
            help="Folders with train.*, test.* and perhaps val.*, as in '[a, b]'; or a map from name to folder.",
        )
        parser.add_argument(
            "--metric",
            type=str,
            default="exact_match",
            help="exact_match, rouge_l, token_accuracy, reward under GRPO, or a name in model.metrics.",
        )
        parser.add_argument(
            "--score_on", type=Literal["test", "val"], default="test", help="Which of each task's files is scored."
        )
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="The same command goes on from where it stopped. With `last`, it does so even with other options.",
        )

    def instantiate_trainer(self, **kwargs: object) -> Trainer:
        """Keep the trainer's arguments in `trainer_options`, and build a `Trainer` only to check them."""
        self.fill_in_precision()
        self.trainer_options = dict(vars(self.config_init["trainer"]))
        return self.trainer_class(**copy.deepcopy(self.trainer_options))

    def suits_fp16(self) -> bool:
        """Return whether the sequence can use `16-mixed`. One that began in fp32 goes on in fp32."""
        folder = self.config.trainer.default_root_dir
        if folder and Path(folder, sequence_file.NAME).exists():
            began_in = sequence_file.read(Path(folder))["settings"].get("trainer.precision")
            if began_in != "16-mixed":
                return False
        return super().suits_fp16()

    def run(self) -> None:
        """Train on the tasks, one after another."""
        config, options = self.config, self.trainer_options
        tasks = find_tasks(config.tasks, config.score_on)

        user_callbacks = as_list(options.get("callbacks"))
        options["callbacks"] = [*user_callbacks, *self.default_callbacks(user_callbacks)]

        runs = TaskRuns(self.model, self.datamodule, tasks, options)
        self._sequence = TaskSequence(runs, config.metric, config.score_on, self.config_text())
        self._sequence.run(config.ckpt_path)

    def options_to_start_again(self) -> list[str]:
        """Return the options that keep the sequence's folder, and any tasks that it has finished."""
        return [f"--trainer.default_root_dir={self._sequence.folder}", "--ckpt_path=last"]


def main(command: str, options: list[str]) -> None:
    """Train on the tasks that the command line names, one after another.

    `command` is the subcommand's name, and `options` are the arguments that follow it.
    """
    SequenceCommand.parse_and_run(command, options)
