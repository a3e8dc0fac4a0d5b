"""`lit-ft preview`: what would be trained, from the tokenizer alone."""

import json
import os
import sys
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from lit_ft.cli.parser import Command
from lit_ft.data.preview import Preview


class PreviewCommand(Command):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--examples", type=int, default=3, help="How many sequences of each set to show.")
        parser.add_argument(
            "--json", action="store_true", help="Print one line for each training sequence: id, input_ids, labels."
        )

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """None is needed, so a config for eight GPUs previews on a laptop."""
        return None  # type: ignore[return-value]


def main(command: str, options: list[str]) -> None:
    cli = PreviewCommand(command, options)
    preview: Preview = cli.datamodule.preview(cli.model, cli.config.examples)
    if not cli.config.json:
        print(preview.text(color=sys.stdout.isatty() and "NO_COLOR" not in os.environ))
        return
    for data in cli.datamodule.sets["train"]:
        for sequence in (sequence for index in range(len(data)) for sequence in data.group(index)):
            print(json.dumps({"id": sequence.id, "input_ids": sequence.input_ids, "labels": sequence.labels}))
