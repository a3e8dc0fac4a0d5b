"""`lit-ft fit`, `validate`, `test` and `predict`."""

import json
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.cli import LightningArgumentParser

from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.cli import config_files
from lit_ft.cli.parser import Command
from lit_ft.modules.causal import CausalLM
from lit_ft.reporting import summary
from lit_ft.runs.defaults import missing_writer
from lit_ft.training.config import ParsedConfig
from lit_ft.training.run import callbacks_of, run_of


class TrainerCommand(Command):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint, or `last` or `best` of the run in trainer.default_root_dir. "
            "`fit` with `last` starts afresh if there is none.",
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        model = self.config.model.get("init_args") or {}
        if self.config.ckpt_path and not model.get("pretrained") and "model_type" not in (model.get("config") or {}):
            super().parse_arguments(parser, [*self._stored_options(), *args])  # first, so that every flag wins

    def _stored_options(self) -> list[str]:
        """For a command that names a checkpoint and no model: the model's options, and for `fit` the whole run's."""
        folder = Path(self.config.trainer.default_root_dir or ".")
        path = checkpoint_file.locate(self.config.ckpt_path, folder)
        if path is None:
            return []
        config = path.parent.parent / "config.yaml"
        if self.command == "fit" and config.exists():
            config_files.checked(["-c", str(config)])
            stored = yaml.safe_load(config.read_text(encoding="utf-8"))
            if self.config.trainer.callbacks:  # they would be added to the stored ones
                stored["trainer"].pop("callbacks", None)
            return [f"--config={json.dumps(stored)}"]
        saved = Checkpoint.open(path)
        return [
            f"--model={json.dumps({'class_path': f'lit_ft.{saved.model_class}', 'init_args': saved.model_options()})}"
        ]


def main(command: str, options: list[str]) -> None:
    cli = TrainerCommand(command, options)
    trainer, ckpt_path = cli.trainer, cli.config.pop("ckpt_path")
    callbacks_of(trainer).extend(cli.default_callbacks(callbacks_of(trainer)))
    callbacks_of(trainer).extend([*missing_writer(callbacks_of(trainer)), ParsedConfig(cli.config_text())])
    if command != "fit" and ckpt_path is None and isinstance(cli.model, CausalLM):
        cli.model.builder.never_train()
    quiet: dict[str, Any] = {"fit": {}, "predict": {"return_predictions": False}}.get(command, {"verbose": False})
    getattr(trainer, command)(cli.model, datamodule=cli.datamodule, ckpt_path=ckpt_path, **quiet)
    if command in ("validate", "test") and trainer.is_global_zero:
        print(summary.of_scores(run_of(trainer).scores))
