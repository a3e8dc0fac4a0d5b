"""`lit-ft plan`: whether a fit would fit, before anything is downloaded or rented."""

import json
import re
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from lit_ft.cli.parser import Command
from lit_ft.common.errors import UsageError
from lit_ft.common.options import listed
from lit_ft.compute.budget import free_memory
from lit_ft.modules.refusals import compute_dtype
from lit_ft.runs.plan import FitPlan

_PRECISIONS = {"32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}


class PlanCommand(Command):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--device_memory", type=str | int | None, help="Of each GPU, as in 24GB. The default is this machine's."
        )
        parser.add_argument("--json", action="store_true", help="Print the figures as one object.")
        parser.add_argument("--ckpt_path", type=str | None, help="Taken as by `fit`. A resume needs the same memory.")

    def before_instantiate_classes(self) -> None:
        trainer = self.config.trainer
        names_gpu = trainer.accelerator not in ("auto", "cpu") or self.config.device_memory is not None
        self.on_gpu = trainer.accelerator != "cpu" and (names_gpu or torch.cuda.is_available())
        if self.on_gpu and not torch.cuda.is_available():
            trainer.precision = trainer.precision or "bf16-mixed"
        strategy, trainer.strategy = trainer.strategy, "auto"  # DeepSpeed need not be installed here
        super().before_instantiate_classes()
        self.strategy = _strategy_name(strategy)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """None is needed, so a config for eight GPUs is planned on a laptop."""
        return None  # type: ignore[return-value]


def main(command: str, options: list[str]) -> None:
    cli = PlanCommand(command, options)
    trainer, devices = cli.config.trainer, cli.config.trainer.devices
    here = max(1, torch.cuda.device_count() * cli.on_gpu)
    local = (
        len(devices) if isinstance(devices, list) else here if str(devices) in ("auto", "-1") else _count(str(devices))
    )
    ranks, precision = local * trainer.num_nodes, str(trainer.precision or "32-true")
    if cli.config.device_memory is not None:
        capacity = _bytes(str(cli.config.device_memory))
    elif cli.on_gpu and not torch.cuda.is_available():
        raise UsageError("This machine has no GPU. Give the size of one, as in --device_memory 24GB.")
    else:
        capacity = free_memory(torch.device("cuda" if cli.on_gpu else "cpu"), local)
    where: dict[str, Any] = {
        "device": "cuda" if cli.on_gpu else "cpu",
        "dtype": compute_dtype(_PRECISIONS.get(precision, precision)),
    }
    where |= {"strategy": cli.strategy, "shards": local if cli.strategy == "hsdp" else ranks}
    plan = FitPlan(
        cli.model, cli.datamodule, listed(cli.config_init.trainer.callbacks), where, capacity, ranks, trainer
    )
    print(json.dumps(plan.figures()) if cli.config.json else plan.text())


def _count(devices: str) -> int:
    return len(devices.strip(",").split(",")) if "," in devices else int(devices)


def _strategy_name(given: Any) -> str:
    if isinstance(given, str):
        return "deepspeed_stage_2" if given == "deepspeed" else given
    if "DeepSpeed" not in given.class_path:
        return "ddp" if "DDP" in given.class_path or "SingleDevice" in given.class_path else "fsdp"
    if given.init_args.config:
        raise UsageError("`plan` doesn't read a DeepSpeed config. Name its stage, as in deepspeed_stage_3_offload.")
    return f"deepspeed_stage_{given.init_args.stage}" + "_offload" * given.init_args.offload_optimizer


def _bytes(size: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([MGT])(i?)B?)?", size.strip(), re.IGNORECASE)
    if found is None or (not found[2] and float(found[1]) < 1e6):
        raise UsageError(f"--device_memory: {size!r} is not a size, such as 24GB or 80GiB.")
    return float(found[1]) * (1024 if found[3] else 1000) ** ("  MGT".index(found[2].upper()) if found[2] else 0)
