"""The parser and the options that `fit`, `preview`, `plan` and the like share, built on `LightningCLI`."""

import gc
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, cast

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lit_ft
from lit_ft.cli import layered_callbacks
from lit_ft.cli.config_files import resolve_configs
from lit_ft.cli.parser_errors import describe_failed_build, refuse_unknown_flags, shorten_parser_error
from lit_ft.common.console import log
from lit_ft.common.errors import Fp16Overflow, UsageError
from lit_ft.common.hardware import gpu_needs_fp16, has_native_bf16
from lit_ft.parallel import require_installed
from lit_ft.runs.defaults import default_epochs

# The parser accepts a class by its short name, as in `--model.objective DPO`, only once the class has been imported.
for _public_name in lit_ft.__all__:
    getattr(lit_ft, _public_name)

_DEFAULT_CLASSES = {"model": "CausalLM", "data": "FineTuneData"}

# The beginnings of the model types whose published weights give activations too large for fp16. Nothing in a model's
# structure shows that, and the few random tokens of a trial batch need not show what real text does.
_OVERFLOW_IN_FP16 = ("gemma2", "gemma3", "glm4", "plamo2")
# DeepSpeed takes no loss scale from us. The others train in child processes, from which a run can't start again.
_STRATEGIES_WITHOUT_FP16 = ("deepspeed", "spawn", "fork", "notebook")


class Parser(LightningArgumentParser):
    """Lightning's argument parser, with errors of one line and with the default classes' options in its help."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation would stop working as soon as another option began with it.
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)

    def parse_args(self, args: Any = None, *positional: Any, **kwargs: Any) -> Any:
        """Parse a command line, in which `null` is None however deep its option is nested.

        jsonargparse loads the value of `--model.objective.server null`, and then formats it into a flag for a nested
        parser, which would take Python's `None` for a string.
        """
        if args is not None and not self.exit_on_error:
            args = [re.sub(r"^(--[^=]+)=None$", r"\1=null", flag) for flag in args]
        return super().parse_args(args, *positional, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise a `UsageError` of one line, where argparse would print the whole usage text and exit."""
        if not self.exit_on_error:
            # This is a nested parser, whose caller catches the error and tries the next type of a union.
            super().error(message, ex)
        raise UsageError(shorten_parser_error(message))

    def format_help(self, *args: Any) -> str:
        """Return the help text, followed by the options of the default model and data classes.

        jsonargparse shows a class's options only when they are asked for by class, as in `--model.help CausalLM`.
        """
        help_text = super().format_help(*args)
        for key, class_name in _DEFAULT_CLASSES.items():
            if f"--{key} " in help_text:
                help_text += _class_help(getattr(lit_ft, class_name), key)
        return help_text


def _class_help(cls: type, key: str) -> str:
    """Return the help for a class's arguments as the options `--<key>.*`, with no usage line or description."""
    parser = LightningArgumentParser(add_help=False, usage="")
    parser.add_class_arguments(cls, key, fail_untyped=False)
    return parser.format_help().removeprefix("usage: \n").replace(str(parser.description), "")


class Command(LightningCLI):
    """Parses a subcommand's options, and builds its `model`, `datamodule` and `trainer` without running anything.

    Args:
        command: The subcommand's name, such as `fit`.
        options: The arguments that follow the name on the command line.
    """

    def __init__(self, command: str, options: list[str]) -> None:
        self.command = command
        self._has_chosen_fp16 = False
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
                args=resolve_configs(options),
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    @classmethod
    def parse_and_run(cls, command: str, options: list[str]) -> None:
        """Run a command. If its model overflows in fp16, which the user didn't ask for, start it again in fp32.

        The overflow shows on a trial batch as the model is prepared, before any step is trained or any row is scored.
        """
        cli = cls(command, options)
        if not cli._has_chosen_fp16:
            cli.run()
            return

        try:
            with warnings.catch_warnings(action="error", category=Fp16Overflow):
                cli.run()
            return
        except Fp16Overflow:
            log.warning("A model overflows in fp16, which is this GPU's default. The run starts again in 32-true.")
        options = [*options, *cli.options_to_start_again(), "--trainer.precision=32-true"]
        del cli
        gc.collect()  # a trainer and its model refer to each other, and the fp16 weights must go before the others load
        cls(command, options).run()

    def run(self) -> None:
        """Do the command's work with what has been built."""
        raise NotImplementedError

    def options_to_start_again(self) -> list[str]:
        """Return the options with which a new command takes up what an unfinished `run` has left."""
        return []

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add Lightning's `--model`, `--data` and `--trainer`, with our classes as their defaults, and `--drift`."""
        super().add_core_arguments_to_parser(parser)
        parser.add_argument(
            "--drift", type=bool, default=True, help="Measure how far a fit moves a text model's general behaviour."
        )
        action = parser.add_argument(layered_callbacks.FLAG, action=layered_callbacks.LayeredCallbacks)
        self._layers = cast(layered_callbacks.LayeredCallbacks, action)
        parser.set_defaults({key: {"class_path": f"lit_ft.{name}"} for key, name in _DEFAULT_CLASSES.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        """Parse the command line into `self.config`."""
        assert isinstance(args, list)
        try:
            super().parse_arguments(parser, self._layers.mark_layers(args))
        except UsageError as error:
            # The parser asks for the value of `--model.anything` before it looks at the name, and so misses a typo.
            if "expected one argument" in str(error):
                refuse_unknown_flags(args)
            raise
        self._strategy = str(self.config.trainer.strategy).lower()  # `plan` replaces it in the config

    def before_instantiate_classes(self) -> None:
        """Check that the strategy is installed, and fill in the default number of epochs."""
        for warning in self._layers.warnings:
            log.warning(warning)
        trainer_options = self.config.trainer
        require_installed(trainer_options.strategy)
        trainer_options.max_epochs = default_epochs(trainer_options)

    def instantiate_classes(self) -> None:
        """Build the model, the data module and the trainer, and report a constructor's refusal as a `UsageError`."""
        try:
            super().instantiate_classes()
        except (ValueError, TypeError, MisconfigurationException) as error:
            # jsonargparse wraps what a constructor raises, so a message of ours may be further down the chain.
            for cause in _exception_chain(error):
                if isinstance(cause, UsageError):
                    raise cause from None
            raise UsageError(describe_failed_build(error)) from None

    def instantiate_trainer(self, **kwargs: object) -> Trainer:
        """Build the trainer, once the model and the data module are built."""
        self.fill_in_precision()
        return super().instantiate_trainer(**kwargs)

    def fill_in_precision(self) -> None:
        """Set the trainer's precision to the fastest that suits the device and the run, unless the user has set one."""
        options = self.config.trainer
        if options.precision is not None or "Precision" in str(options.plugins):
            return
        accelerator = str(options.accelerator)
        self._has_chosen_fp16 = accelerator != "cpu" and gpu_needs_fp16() and self.suits_fp16()
        options.precision = "16-mixed" if self._has_chosen_fp16 else default_precision(accelerator)
        self.config_init["trainer"].precision = options.precision

    def suits_fp16(self) -> bool:
        """Return whether the run can use `16-mixed`: its model doesn't overflow, and nothing rules a loss scale out."""
        model = self.model
        if not isinstance(model, lit_ft.CausalLM) or any(name in self._strategy for name in _STRATEGIES_WITHOUT_FP16):
            return False
        model_type = getattr(model.spec.source.config, "model_type", "")
        return not (model.optim.steps_in_backward or model_type.startswith(_OVERFLOW_IN_FP16))

    def default_callbacks(self, user_callbacks: Sequence[Callback]) -> list[Callback]:
        """Return the callbacks to add to the user's: `Drift`, if the command trains and the user has not set one up.

        `Drift` logs the KL divergence from the starting model on general prompts, so that a run can warn that the model
        has lost abilities. It is left out under `--drift false`, and for models and data that it can't measure.
        """
        trains = self.command in ("fit", "sequence") and isinstance(self.datamodule, lit_ft.FineTuneData)
        has_drift = any(isinstance(callback, lit_ft.Drift) for callback in user_callbacks)
        if trains and self.config.drift and not has_drift and lit_ft.Drift.suits(self.model):
            return [lit_ft.Drift()]
        return []

    def config_text(self) -> str:
        """Return every parsed option as YAML that `--config` can read back, for the run's `config.yaml`."""
        return self.parser.dump(self.config, skip_none=False)


def default_precision(accelerator: str) -> str:
    """Return Lightning's `bf16-mixed` if the device that will be used computes bf16 natively, or else `32-true`."""
    device = "cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu"
    return "bf16-mixed" if has_native_bf16(device) else "32-true"


def _exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an exception, then the exception that caused it, and so on."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
