"""`lit-ft plan` estimates whether a training run has enough memory, before weights are downloaded or GPUs rented."""

import json
import re
import warnings

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.plugins import Precision

from lit_ft.cli.parser import Command
from lit_ft.common.errors import UsageError
from lit_ft.common.options import as_list
from lit_ft.compute.budget import free_memory
from lit_ft.modules.refusals import compute_dtype
from lit_ft.parallel import PlannedStrategy, Sharding
from lit_ft.runs.dry_run import trainer_overrides
from lit_ft.runs.plan import FitPlan, Hardware

_PRECISION_ALIASES = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<prefix>[MGT])(?P<binary>i?)B?)?", re.IGNORECASE)
_PREFIX_POWERS = {"M": 2, "G": 3, "T": 4}
_MIN_PLAIN_BYTES = 1e6  # a smaller number without a unit is more likely meant as gigabytes


class PlanCommand(Command):
    """Parses the options of `fit`, and builds the model, the data, and a trainer that needs none of the devices."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        """Add the options that only `plan` has, and accept `--ckpt_path` as `fit` does."""
        parser.add_argument(
            "--device_memory", type=str | int | None, help="Of each GPU, as in 24GB. The default is this machine's."
        )
        parser.add_argument("--json", action="store_true", help="Print the figures as one object.")
        parser.add_argument("--ckpt_path", type=str | None, help="Taken as by `fit`. A resume needs the same memory.")

    def before_instantiate_classes(self) -> None:
        """Work out which devices the run is meant for, which this machine need not have."""
        trainer = self.config.trainer
        asks_for_gpu = trainer.accelerator not in ("auto", "cpu") or self.config.device_memory is not None
        self._on_gpu = trainer.accelerator != "cpu" and (asks_for_gpu or torch.cuda.is_available())
        if self._on_gpu and not torch.cuda.is_available():
            trainer.precision = trainer.precision or "bf16-mixed"

        strategy = trainer.strategy
        trainer.strategy = "auto"  # DeepSpeed need not be installed here
        super().before_instantiate_classes()

        self._local_ranks = _count_devices(trainer.devices, self._on_gpu)
        self._ranks = self._local_ranks * trainer.num_nodes
        self._sharding = Sharding.from_strategy(strategy, self._ranks, self._local_ranks)

    def instantiate_trainer(self, **kwargs: object) -> Trainer:
        """Build a trainer with a stand-in strategy, so that a config for eight GPUs can be planned on a laptop."""
        self.fill_in_precision()
        options = self.config_init.trainer
        of_plugins = [plugin.precision for plugin in as_list(options.plugins) if isinstance(plugin, Precision)]
        precision = str(of_plugins[0] if of_plugins else options.precision or "32-true")
        precision = _PRECISION_ALIASES.get(precision, precision)
        self._sharding.check_trainer(precision, options.gradient_clip_algorithm)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "GPU available but not used")
            overrides = trainer_overrides(PlannedStrategy(self._sharding, self._ranks, precision))
            return super().instantiate_trainer(**kwargs, **overrides)

    def hardware(self) -> Hardware:
        """Return the devices that the options describe."""
        device = "cuda" if self._on_gpu else "cpu"
        if self.config.device_memory is not None:
            capacity = _parse_bytes(str(self.config.device_memory))
        elif self._on_gpu and not torch.cuda.is_available():
            raise UsageError("This machine has no GPU. Give the size of one, as in --device_memory 24GB.")
        else:
            capacity = free_memory(torch.device(device), self._local_ranks)

        dtype = compute_dtype(self.trainer.precision)
        return Hardware(device, capacity, self._ranks, dtype, self._sharding)


def main(command: str, options: list[str]) -> None:
    """Print the estimated memory, steps and tokens of the training run that the options describe.

    `command` is the subcommand's name, and `options` are the arguments that follow it.
    """
    cli = PlanCommand(command, options)
    plan = FitPlan(cli.model, cli.datamodule, cli.hardware(), cli.trainer)
    print(json.dumps(plan.figures()) if cli.config.json else plan.text())


def _count_devices(devices: list[int] | str | int, on_gpu: bool) -> int:
    """Return the number of devices on each node that a value of `trainer.devices` asks for."""
    if isinstance(devices, list):
        return len(devices)

    text = str(devices)
    if text in ("auto", "-1"):
        return max(1, torch.cuda.device_count()) if on_gpu else 1
    if "," in text:  # their indices, as in "0,1"
        return len(text.strip(",").split(","))
    return int(text)


def _parse_bytes(size: str) -> float:
    """Return the number of bytes in a size such as "24GB", "80GiB" or "24000000000"."""
    match = _SIZE.fullmatch(size.strip())
    if match is None or (not match["prefix"] and float(match["number"]) < _MIN_PLAIN_BYTES):
        raise UsageError(f"--device_memory: {size!r} is not a size, such as 24GB or 80GiB.")

    number = float(match["number"])
    if not match["prefix"]:
        return number
    base = 1024 if match["binary"] else 1000
    return number * base ** _PREFIX_POWERS[match["prefix"].upper()]
