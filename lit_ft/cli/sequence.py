"""`lit-ft sequence`."""

import copy
from typing import Any, Literal

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from lit_ft.cli.parser import Command
from lit_ft.common.options import listed
from lit_ft.runs.sequence import TaskSequence
from lit_ft.runs.tasks import find_tasks


class SequenceCommand(Command):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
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
            help="exact_match, rouge_l, token_accuracy, or a name in model.metrics.",
        )
        parser.add_argument(
            "--score_on", type=Literal["test", "val"], default="test", help="Which of each task's files is scored."
        )
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="The same command goes on from where it stopped. With `last`, it does so even with other options.",
        )

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """Each task gets its own. This one only shows that the options make one."""
        self.trainer_options = dict(vars(self.config_init["trainer"]))
        return self.trainer_class(**copy.deepcopy(self.trainer_options))


def main(command: str, options: list[str]) -> None:
    cli = SequenceCommand(command, options)
    given = cli.config
    tasks = find_tasks(given.tasks, given.score_on)
    callbacks = listed(cli.trainer_options.get("callbacks"))
    cli.trainer_options["callbacks"] = [*callbacks, *cli.default_callbacks(callbacks)]
    sequence = TaskSequence(cli.model, cli.datamodule, tasks, given.metric, given.score_on, cli.trainer_options)
    sequence.config = cli.config_text()
    sequence.run(given.ckpt_path)
