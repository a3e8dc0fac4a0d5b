"""What a fit would take, from the model's config and tokenizer alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lit_ft.common.console import count, table
from lit_ft.compute.budget import Budget, usable
from lit_ft.compute.memory import MemoryConfig, MemoryEstimator
from lit_ft.data.base import PlannedData
from lit_ft.modules.causal import CausalLM
from lit_ft.training.memory import memory_setting, with_other_models

_ASSUMED_LENGTH = 4096


@dataclass
class FitPlan:
    model: CausalLM
    data: PlannedData
    callbacks: Sequence[object]
    devices: dict[str, Any]
    """The fields of a `MemoryConfig` that say where the run is."""
    capacity: float
    ranks: int
    trainer: Any
    """The trainer's options."""

    def __post_init__(self) -> None:
        self._has_data = self.data.sources["train"] is not None
        is_written = isinstance(replay := self.data.sources["replay"], str) and replay == "self"  # that takes weights
        self.data.load(self.model, ("train",) if is_written else ("train", "replay"))
        self.setting = self._setting(self.model)
        self.footprint, self.budget = self._budget(self.model, self.setting)

    def _setting(self, model: CausalLM, **changes: Any) -> MemoryConfig:
        setting = memory_setting(model, self.data, self.callbacks, trains=True)
        if not setting.longest:
            setting.longest = self.data.max_length or min(_ASSUMED_LENGTH, self.data.spec.context_length or math.inf)  # type: ignore[assignment]
            setting.batch = setting.longest * self.data.batch_size
        return with_other_models(replace(setting, **{**self.devices, **changes}), model)

    def _budget(self, model: CausalLM, setting: MemoryConfig) -> tuple[MemoryEstimator, Budget]:
        footprint = MemoryEstimator(model.builder.skeleton(setting.dtype), model.builder, setting)
        splits = not model.optim.steps_in_backward
        return footprint, model.memory.budget(footprint, usable(setting.device, self.capacity), splits)

    def _changes(self) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
        """Changes to the model's options and to the setting. Those that leave the result as it is come first."""
        options: dict[str, Any] = {"pass_tokens": None, "activation_checkpointing": "auto"}
        builder, setting = self.model.builder, self.setting
        yield "leaving out model.pass_tokens and model.activation_checkpointing", options, {}
        if self.ranks > 1 and setting.stage < 3:
            yield "trainer.strategy=fsdp", options, {"strategy": "fsdp", "shards": self.ranks}
        if setting.device != "cpu":
            yield "model.activation_offload=true", {**options, "activation_offload": True}, {}
        if not builder.has_adapter and builder.has_files:
            yield "model.optim.name=adafactor", {**options, "optim": {"name": "adafactor"}}, {"strategy": "ddp"}
            options = {**options, "lora": {}, "optim": {}}
            yield "model.lora.r=16", options, {}
        if not (builder.quantize or builder.source.quantized_by) and builder.has_files:
            yield (
                "model.quantize=nf4" + ", with model.lora.r=16" * ("lora" in options),
                {**options, "quantize": "nf4"},
                {},
            )
        for ranks in (2**power for power in range(1, 11) if 2**power > self.ranks):
            plain = {"pass_tokens": None, "activation_checkpointing": "auto"}
            yield f"{ranks} devices with trainer.strategy=fsdp", plain, {"strategy": "fsdp", "shards": ranks}

    def cheapest_change(self) -> str | None:
        for change, options, where in self._changes():
            model = self.model.changed(**options)
            if self._budget(model, self._setting(model, **where))[1].fits:
                return change
        return None

    def figures(self) -> dict[str, Any]:
        estimate, data, trainer = self.budget.estimate, self.data, self.trainer
        steps, tokens = max(trainer.max_steps, 0) or None, None
        if self._has_data and (sets := data.sets["train"]) and not data.streaming:
            size = data.batch_size * trainer.accumulate_grad_batches * self.ranks
            each = data.plan(size).steps
            steps = min(filter(None, (steps, each * max(trainer.max_epochs or 0, 0))), default=None)
            tokens = steps and round(steps / each * sum(int(one.lengths.sum()) for one in sets))
        parts = {
            name: getattr(estimate, name) for name in ("weights", "gradients", "optimizer", "activations", "total")
        }
        return {
            "fits": self.budget.fits,
            "pass_tokens": self.budget.pass_tokens,
            "checkpointed_blocks": self.budget.checkpointed,
            "host_bytes": estimate.host,
            "device_bytes": parts,
            "checkpoint_bytes": self.footprint.checkpoint_bytes,
            "steps": steps,
            "tokens": tokens,
            "cheapest_change": None if self.budget.fits else self.cheapest_change(),
        }

    def text(self) -> str:
        found, setting = self.figures(), self.setting
        rows = [[name, f"{size / 1e9:.1f}"] for name, size in found["device_bytes"].items()]
        longest = f"The longest example {'has' if self._has_data else 'is taken to have'} {setting.longest:,} tokens."
        repeated, tokens = found["checkpointed_blocks"], max(found["pass_tokens"], setting.longest)
        repeats = f", with activation checkpointing in {repeated} of {len(self.footprint.blocks)} blocks"
        host, saved = found["host_bytes"] / 1e9, found["checkpoint_bytes"] / 1e9
        lines = [
            f"{longest} Passes have up to {tokens:,}{repeats * bool(repeated)}.",
            table(["on each device", "GB"], rows),
            f"The host needs {host:.1f} GB for each device. A checkpoint is {saved:.2f} GB.",
        ]
        if found["tokens"]:
            lines.append(f"The run takes {count(found['steps'], 'step')} and {count(found['tokens'], 'token')}.")
        change = f"The cheapest change that would: {found['cheapest_change'] or 'a lower data.max_length'}."
        verdict = "It fits in {} GB." if found["fits"] else f"It does not fit in {{}} GB. {change}"
        return "\n".join([*lines, verdict.format(f"{self.capacity / 1e9:.3g}")])
