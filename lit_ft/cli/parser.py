"""The options that `fit` and its siblings share, on top of LightningCLI."""

import re
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lit_ft
from lit_ft.cli import config_files, option_names
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.hardware import has_native_bf16
from lit_ft.common.options import listed
from lit_ft.parallel import require_installed
from lit_ft.runs.defaults import default_epochs

for _name in lit_ft.__all__:
    getattr(lit_ft, _name)  # the parser knows a class by its short name once it is imported

_DEFAULT_CLASSES = {"model": "lit_ft.CausalLM", "data": "lit_ft.FineTuneData"}


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation would stop working as soon as another option began with it.
        super().__init__(*args, **{**kwargs, "allow_abbrev": False})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:  # a nested parser, whose caller tries the next type
            super().error(message, ex)
        raise UsageError(_one_line(message.replace("init_args.", "")))

    def format_help(self, *args: Any) -> str:
        """The options of the default classes too, which the parser otherwise shows only when asked for by class."""
        text = super().format_help(*args)
        for key, kind in (("model", lit_ft.CausalLM), ("data", lit_ft.FineTuneData)):
            if f"--{key} " in text:
                part = LightningArgumentParser(add_help=False, usage="")
                part.add_class_arguments(kind, key, fail_untyped=False)
                text += part.format_help().removeprefix("usage: \n").replace(str(part.description), "")
        return text


def _one_line(message: str) -> str:
    """The option and the cause, in place of the usage text and a tree of types that were tried."""
    keys = [key for key in dict.fromkeys(re.findall(r'Parser key "([^"]+)"', message)) if key != "value"]
    unknown = (
        r"(?:option|key) '([\w.]+)' is not (?:accepted|expected)"
        r"|not accept option '([\w.]+)'|unrecognized arguments: (\S+)"
    )
    if found := re.search(unknown, message, re.IGNORECASE):
        name = found[found.lastindex or 0].lstrip("-").partition("=")[0]
        return option_names.unknown(".".join([*keys[:1], name]))
    noise = (
        "Does not validate",
        "Subtypes:",
        "Errors:",
        "Given value",
        "Expected a <class 'NoneType'>",
        "Problem with given",
    )
    lines = (re.sub(r'^(- )?(Parser key "[^"]+":)?', "", line.strip()).strip() for line in message.splitlines())
    causes = "; ".join(dict.fromkeys(line for line in lines if line and not line.startswith(noise)))
    causes = re.sub(r"<class '([\w.]+)'>", r"\1", causes)
    return f"{'.'.join(keys)}: {causes}" if keys else causes


class Command(LightningCLI):
    """Parses one command's options and builds the model, the data and the trainer. It runs nothing."""

    def __init__(self, command: str, options: list[str]) -> None:
        self.command = command
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "LightningCLI's args parameter")
            warnings.filterwarnings("ignore", module="jsonargparse")
            super().__init__(
                LightningModule,
                LightningDataModule,
                subclass_mode_model=True,
                subclass_mode_data=True,
                save_config_callback=None,
                seed_everything_default=0,
                trainer_defaults={"logger": False, "log_every_n_steps": 1},
                parser_class=Parser,
                parser_kwargs={
                    "prog": f"lit-ft {command}",
                    "description": None,
                    "dump_header": [f"lit-ft {lit_ft.__version__}"],
                },
                args=config_files.checked(options),
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_core_arguments_to_parser(parser)
        parser.add_argument(
            "--drift", type=bool, default=True, help="Measure how far a fit moves a text model's general behaviour."
        )
        parser.set_defaults({key: {"class_path": path} for key, path in _DEFAULT_CLASSES.items()})

    def before_instantiate_classes(self) -> None:
        trainer = self.config.trainer
        require_installed(trainer.strategy)
        if trainer.precision is None and "Precision" not in str(trainer.plugins):
            trainer.precision = default_precision(str(trainer.accelerator))
        trainer.max_epochs = default_epochs(trainer)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (ValueError, TypeError, MisconfigurationException) as error:
            ours = next((cause for cause in _causes(error) if isinstance(cause, UsageError)), None)
            raise ours or UsageError(f"{first_line(error)}.") from None

    def default_callbacks(self, given: Any) -> list[Callback]:
        has_drift = any(isinstance(one, lit_ft.Drift) for one in listed(given))
        fits = self.command in ("fit", "sequence") and isinstance(self.datamodule, lit_ft.FineTuneData)
        return (
            [lit_ft.Drift()] if fits and self.config.drift and not has_drift and lit_ft.Drift.suits(self.model) else []
        )

    def config_text(self) -> str:
        return self.parser.dump(self.config, skip_none=False)


def default_precision(accelerator: str) -> str:
    device = "cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu"
    return "bf16-mixed" if has_native_bf16(device) else "32-true"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
