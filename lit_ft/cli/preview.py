"""`lit-ft preview` shows which tokens would be trained. It loads no weights, except to sample a group under GRPO."""

import json
import os
import sys

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from lit_ft.cli.parser import Command
from lit_ft.data.finetune import FineTuneData
from lit_ft.data.preview import Preview, group_text


class PreviewCommand(Command):
    """Parses the options of `preview`, which takes the same model, data and trainer options as `fit`."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add `--examples` and `--json`."""
        parser.add_argument("--examples", type=int, default=3, help="How many sequences of each set to show.")
        parser.add_argument(
            "--json",
            action="store_true",
            help="Print one line for each training sequence: id, input_ids, labels. This samples nothing.",
        )

    def instantiate_trainer(self, **kwargs: object) -> Trainer:
        """Build no trainer, so that a config for eight GPUs can be previewed on a laptop."""
        return None  # type: ignore[return-value]


def main(command: str, options: list[str]) -> None:
    """Encode the data, and print a few sequences of each set, or with `--json` every training sequence.

    `command` is the subcommand's name, and `options` are the arguments that follow it.
    """
    cli = PreviewCommand(command, options)
    preview: Preview = cli.datamodule.preview_rows(cli.model, cli.config.examples)  # this also loads the data sets
    if cli.config.json:
        _print_training_sequences(cli.datamodule)
        return

    use_color = sys.stdout.isatty() and "NO_COLOR" not in os.environ
    print(preview.text(color=use_color), flush=True)  # before the weights, which may take minutes to load
    if group := cli.datamodule.preview_group(may_use_gpu=cli.config.trainer.accelerator != "cpu"):
        print(f"\n{group_text(group, use_color)}")


def _print_training_sequences(datamodule: FineTuneData) -> None:
    """Print the id, the token ids and the labels of each training sequence as a line of JSON."""
    for dataset in datamodule.sets["train"]:
        for index in range(len(dataset)):
            for sequence in dataset.group(index):  # one row may give several, as a preference pair does
                print(json.dumps({"id": sequence.id, "input_ids": sequence.input_ids, "labels": sequence.labels}))
