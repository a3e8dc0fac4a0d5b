"""Estimates the memory, steps and tokens of a training run for `lit-ft plan`, without loading the model's weights.

A "fit" is a call of `Trainer.fit`, while `fits` says that the memory suffices. A pass is one forward and backward
computation, of which a batch may take several. A `Budget` is the most tokens in a pass and the number of blocks under
activation checkpointing, chosen for the memory that there is. A skeleton is a model's structure without its weights.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypedDict, cast

import torch
from lightning.pytorch import Trainer

from lit_ft.common.console import format_count, format_table
from lit_ft.common.errors import UsageError
from lit_ft.compute.budget import Budget, describe_checkpointing, usable_memory
from lit_ft.compute.memory import MemoryConfig, MemoryEstimator
from lit_ft.compute.memory_plan import options_for_model
from lit_ft.data.base import PlannedData
from lit_ft.data.sets import SequenceSet
from lit_ft.generation.memory import SamplingEstimate, estimate_sampling
from lit_ft.generation.self_generated import check_fits_one_device
from lit_ft.models.factory import load_skeleton
from lit_ft.models.spec import Purpose
from lit_ft.modules.causal import CausalLM
from lit_ft.modules.refusals import check_under
from lit_ft.optim.build import build_optimizer
from lit_ft.parallel import PlannedBackend, PlannedStrategy, Sharding, backend_for
from lit_ft.runs import dry_run
from lit_ft.training.memory import build_memory_config, room_for_samples, sampling_load, with_other_models
from lit_ft.training.prepare import limited_micro_batches
from lit_ft.training.step import parameter_groups

_ASSUMED_LENGTH = 4096  # of an example, when neither the data nor data.max_length says
_DEVICE_COUNTS = [2**power for power in range(1, 11)]  # those that the advice may name
_GB = 1e9


@dataclass(frozen=True)
class Hardware:
    """The devices that a fit is planned for, and how it uses them.

    Attributes:
        device: The type of device, "cpu" or "cuda".
        capacity: The bytes of memory that each device has.
        ranks: The number of devices on all nodes together.
        dtype: The compute dtype.
        sharding: How the strategy divides the model among the devices.
    """

    device: str
    capacity: float
    ranks: int
    dtype: torch.dtype
    sharding: Sharding


class PlanFigures(TypedDict):
    """What `lit-ft plan --json` prints.

    `host_bytes` and `device_bytes` are for each device. `steps` and `tokens` are the whole run's, or None if unknown.
    `sampling` has the fields of a `SamplingEstimate` if the devices sample. With samples, `tokens` is an upper bound.
    `written_tokens` is the most that the model generates as its own data before the first step.
    """

    fits: bool
    pass_tokens: int
    checkpointed_blocks: int
    host_bytes: int
    device_bytes: dict[str, int]
    sampling: dict[str, int] | None
    checkpoint_bytes: int
    steps: int | None
    tokens: int | None
    written_tokens: int
    cheapest_change: str | None


class _Change(NamedTuple):
    """A way to take less memory: the words for it, and the model's options and the sharding that it leads to."""

    description: str
    model_options: Mapping[str, object]
    sharding: Sharding


@dataclass
class FitPlan:
    """The memory, steps and tokens of a training run, and what to change if the memory is too little."""

    model: CausalLM
    data: PlannedData
    hardware: Hardware
    trainer: Trainer
    """A trainer that was built with `dry_run.trainer_overrides`."""

    def __post_init__(self) -> None:
        model, hardware = self.model, self.hardware
        self._has_data = self.data.sources["train"] is not None
        if self._has_data:
            dry_run.set_up_fit(self.trainer, model, self.data)
        else:  # what the callbacks and the trainer's limits need of the data can't be told
            self.data.load(model, ("train",))
            self._check(model, hardware.sharding)
        if self.data.self_generated_files:
            check_fits_one_device(model.spec.starting_model(), hardware.device, hardware.dtype, hardware.capacity)

        self._estimator, self._budget, self._sampling = self._estimate(model, hardware.sharding)

    def _check(self, model: CausalLM, sharding: Sharding) -> None:
        """Raise the `UsageError` with which `fit` would refuse the model's options under this sharding."""
        ranks = max(self.hardware.ranks, sharding.shards)  # advice may be to use more devices
        check_under(model, self.trainer, PlannedBackend(PlannedStrategy(sharding, ranks)), fitting=True)

    def _estimate(self, model: CausalLM, sharding: Sharding) -> tuple[MemoryEstimator, Budget, SamplingEstimate | None]:
        """Return a model's estimator, its budget and any sampling's memory. Refuse options that don't suit it."""
        config = self._memory_config(model, sharding)
        skeleton = load_skeleton(model.spec, Purpose.TRAIN, config.dtype)
        groups = parameter_groups(skeleton, backend_for(None), model.objective, model.optim)
        build_optimizer(model.optim, groups, scales_loss=False)  # called only for the errors that it may raise

        estimator = MemoryEstimator(skeleton, config)
        options = options_for_model(model.memory, skeleton.model, has_blocks=bool(estimator.blocks))
        memory = usable_memory(self.hardware.device, self.hardware.capacity)
        budget = options.budget(estimator, memory)

        load = sampling_load(model, self.data, self.trainer, self._assumed_length)
        if load is None:
            return estimator, budget, None
        sampling = estimate_sampling(estimator, model.spec, load, memory, budget.pass_tokens)
        return estimator, budget._replace(fits=budget.fits and sampling.fits), sampling

    @property
    def _assumed_length(self) -> int:
        """The tokens of the longest row, if neither the data nor `data.max_length` says."""
        return min(_ASSUMED_LENGTH, self.data.spec.context_length or _ASSUMED_LENGTH)

    def _memory_config(self, model: CausalLM, sharding: Sharding) -> MemoryConfig:
        """Return what the memory estimate must know of this run, if it had the given model and sharding.

        Without training data, the longest example is taken to have `data.max_length` tokens, or else a default.
        """
        config = build_memory_config(model, self.data, self.trainer, trains=True, assumed_length=self._assumed_length)
        config = replace(config, device=self.hardware.device, dtype=self.hardware.dtype, sharding=sharding)
        return with_other_models(config, model)

    def _changes(self) -> Iterator[_Change]:
        """Yield the ways to take less memory, the cheapest first. The first ones don't change what is learnt."""
        spec = self.model.spec
        ranks = self.hardware.ranks
        sharding = self.hardware.sharding
        automatic = {"pass_tokens": None, "activation_checkpointing": "auto"}

        yield _Change("leaving out model.pass_tokens and model.activation_checkpointing", automatic, sharding)
        if ranks > 1 and not sharding.shards_weights:
            yield _Change("trainer.strategy=fsdp", automatic, Sharding.fsdp(ranks))
        if self.hardware.device != "cpu":
            yield _Change("model.activation_offload=true", {**automatic, "activation_offload": True}, sharding)

        if spec.has_files:
            with_lora: dict[str, object] = {**automatic, "lora": {}, "optim": {}}
            if not spec.has_adapter:
                # Adafactor needs whole matrices, so it runs without sharding.
                adafactor = "model.optim.name=adafactor"
                if sharding.shards_optimizer:
                    adafactor += ", with trainer.strategy=ddp"
                unsharded = Sharding.ddp() if sharding.shards_optimizer else sharding
                yield _Change(adafactor, {**automatic, "optim": {"name": "adafactor"}}, unsharded)
                yield _Change("model.lora.r=16", with_lora, sharding)

            can_quantize = not (spec.quantize or spec.source.quantized_by)
            if can_quantize and spec.has_adapter:
                yield _Change("model.quantize=nf4", {**automatic, "quantize": "nf4"}, sharding)
            elif can_quantize:
                yield _Change("model.quantize=nf4, with model.lora.r=16", {**with_lora, "quantize": "nf4"}, sharding)

        for devices in _DEVICE_COUNTS:
            if devices > ranks:
                yield _Change(f"{devices} devices with trainer.strategy=fsdp", automatic, Sharding.fsdp(devices))

    def cheapest_change(self) -> str | None:
        """Return the cheapest change of options with which the run would have enough memory, if there is one."""
        for change in self._changes():
            model = self.model.changed(**change.model_options)
            try:
                self._check(model, change.sharding)
                _, budget, _ = self._estimate(model, change.sharding)
            except UsageError:
                continue  # `fit` would refuse this change
            if budget.fits:
                return change.description
        return None

    def _count_steps_and_tokens(self) -> tuple[int | None, int | None]:
        """Return the fit's optimizer steps and the tokens that it trains on, with None for what can't be known."""
        data = self.data
        trainer = self.trainer
        max_steps = max(trainer.max_steps, 0) or None  # Lightning takes -1 for no limit
        if not (self._has_data and data.sets["train"]) or data.streaming:
            return max_steps, None

        global_batch_size = data.batch_size * trainer.accumulate_grad_batches * self.hardware.ranks
        steps_of_all_rows = data.plan(global_batch_size).steps
        micro_batches = limited_micro_batches(trainer, steps_of_all_rows * trainer.accumulate_grad_batches)
        steps_per_epoch = math.ceil(micro_batches / trainer.accumulate_grad_batches)
        steps_of_all_epochs = steps_per_epoch * max(trainer.max_epochs or 0, 0)
        limits = [limit for limit in (max_steps, steps_of_all_epochs) if limit]
        if not limits:
            return None, None

        steps = min(limits)
        tokens_per_epoch = sum(map(self._tokens_of, data.sets["train"])) * self.model.objective.steps_per_batch
        return steps, round(steps / steps_of_all_rows * tokens_per_epoch)

    def _tokens_of(self, dataset: SequenceSet) -> int:
        """Return a set's tokens. A prompt that is sampled counts once, with all its samples at full length."""
        tokens = int(dataset.lengths.sum())
        if sampling := self.model.objective.sampling:
            tokens += sampling.samples * int(room_for_samples(dataset.lengths, sampling, self.data).sum())
        return tokens

    def figures(self) -> PlanFigures:
        """Return the plan as data."""
        budget = self._budget
        estimate = budget.estimate
        steps, tokens = self._count_steps_and_tokens()
        return {
            "fits": budget.fits,
            "pass_tokens": budget.pass_tokens,
            "checkpointed_blocks": budget.checkpointed_count,
            "host_bytes": estimate.host,
            "device_bytes": {
                "weights": estimate.weights,
                "gradients": estimate.gradients,
                "optimizer": estimate.optimizer,
                "activations": estimate.activations,
                "total": estimate.total,
            },
            "sampling": self._sampling._asdict() if self._sampling else None,
            "checkpoint_bytes": self._estimator.checkpoint_bytes,
            "steps": steps,
            "tokens": tokens,
            "written_tokens": sum(cast(PlannedStrategy, self.trainer.strategy).written_tokens.values()),
            "cheapest_change": None if budget.fits else self.cheapest_change(),
        }

    def text(self) -> str:
        """Return the plan as it is printed for the user."""
        figures = self.figures()
        device_sizes = [[name, f"{size / _GB:.1f}"] for name, size in figures["device_bytes"].items()]
        host_gb = figures["host_bytes"] / _GB
        checkpoint_gb = figures["checkpoint_bytes"] / _GB
        lines = [
            self._describe_passes(),
            format_table(["on each device", "GB"], device_sizes),
            f"The host needs {host_gb:.1f} GB for each device. A checkpoint is {checkpoint_gb:.2f} GB.",
        ]
        if self._sampling:
            lines.append(self._sampling.describe())
        if written_tokens := figures["written_tokens"]:
            lines.append(f"First the model writes up to {written_tokens:,} tokens of its own, unless they are cached.")
        steps, tokens = figures["steps"], figures["tokens"]
        if steps and tokens:
            bound = "at most " if self.model.objective.sampling else ""
            lines.append(f"The run takes {format_count(steps, 'step')} and {bound}{format_count(tokens, 'token')}.")

        capacity = f"{self.hardware.capacity / _GB:.3g} GB"
        if figures["fits"]:
            lines.append(f"It fits in {capacity}.")
        else:
            change = figures["cheapest_change"] or "a lower data.max_length"
            lines.append(f"It does not fit in {capacity}. The cheapest change that would: {change}.")
        return "\n".join(lines)

    def _describe_passes(self) -> str:
        """Return the sentences that give the longest example, the size of a pass and the checkpointed blocks."""
        budget = self._budget
        longest = self._estimator.config.longest_tokens
        verb = "has" if self._has_data else "is taken to have"

        passes = f"Passes have up to {max(budget.pass_tokens, longest):,}"
        passes += describe_checkpointing(budget, self._estimator)
        example = "prompt with its sample" if self.model.objective.sampling else "example"
        return f"The longest {example} {verb} {longest:,} tokens. {passes}."
