"""The inputs of a run's memory estimate, and the memory and time that the run took in the end.

A group is the sequences of one row that a loss compares, such as a chosen and a rejected answer. They are always
computed together. `data.streams` has the groups that callbacks add to each step for losses of their own, and `replay`
is earlier data that is mixed into training against forgetting.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from lit_ft.compute.budget import peak_memory
from lit_ft.compute.memory import MemoryConfig, MemoryEstimator
from lit_ft.data.base import PlannedData
from lit_ft.data.own_loaders import OwnLoaders
from lit_ft.data.sets import SequenceSet
from lit_ft.generation.memory import SamplingLoad
from lit_ft.models.factory import load_skeleton
from lit_ft.models.own_base import is_own_base
from lit_ft.models.spec import Purpose
from lit_ft.objectives.objective import Sampling
from lit_ft.optim.options import Optim
from lit_ft.parallel import Backend
from lit_ft.training.extension import Extension
from lit_ft.training.module import TrainableModule
from lit_ft.training.run import Run, callbacks_of


def memory_config_of(run: Run) -> MemoryConfig:
    """Return the settings of a run under a trainer that its memory estimate needs, besides the model itself."""
    module, backend = run.module, run.backend
    config = replace(
        build_memory_config(module, run.data, run.trainer, run.is_fit),
        device=backend.device.type,
        dtype=module.engine.network.compute_dtype,
        sharding=backend.sharding,
        splits_batches=not run.is_fit or obstacle_to_passes(module.optim, backend) is None,
    )
    return with_other_models(config, module)


def obstacle_to_passes(optim: Optim, backend: Backend) -> str | None:
    """Return, in words for an error, what forbids splitting a micro-batch into several backward passes, or None."""
    if not backend.allows_extra_backward:
        return "DDP's static_graph"
    return "a step in backward" if optim.steps_in_backward else None


def build_memory_config(
    module: TrainableModule, data: PlannedData, trainer: Trainer, trains: bool, assumed_length: int = 0
) -> MemoryConfig:
    """Return the `MemoryConfig` of a run on one CPU in fp32. The caller fills in the real devices and dtype.

    It asks nothing of the trainer's strategy, so `lit-ft plan` uses it too. `trains` is False for a run that only
    evaluates. `assumed_length` is the number of tokens of a row if nothing else tells it.
    """
    longest_main = _longest_main_group(data, trains) or assumed_length
    batch_size = data.batch_size if trains else data.eval_rows
    main_tokens = batch_size * longest_main
    if trains and (sampling := module.objective.sampling):
        longest_main, sample_tokens = _with_sample(longest_main, sampling, data)
        # Where samples that teach nothing are left out, a micro-batch has those of any of the step's prompts.
        prompts = batch_size * min(sampling.samples, trainer.accumulate_grad_batches)
        batch_size *= sampling.samples
        main_tokens = prompts * (longest_main - sample_tokens) + batch_size * sample_tokens

    streams = [(stream.per_step, _longest_group(stream.sets)) for stream in data.streams.values()]
    longest = max([longest_main, *(length for _, length in streams)])
    batch_tokens = (batch_size + sum(count for count, _ in streams)) * longest
    if not trains:
        return MemoryConfig("cpu", torch.float32, longest_tokens=longest, batch_tokens=batch_tokens)

    stream_tokens = sum(count * length for count, length in streams)
    packed_tokens = main_tokens + stream_tokens
    callbacks = callbacks_of(trainer)
    extensions = [callback for callback in callbacks if isinstance(callback, Extension)]
    callback_copies = sum(extension.weight_copies for extension in extensions)
    callback_copies += sum(isinstance(callback, WeightAveraging | StochasticWeightAveraging) for callback in callbacks)
    teachers = sum(extension.distills_from_snapshot for extension in extensions)
    batches_may_grow = module.objective.prepares_steps or isinstance(data, OwnLoaders)
    return MemoryConfig(
        "cpu",
        torch.float32,
        module.optim,
        weight_copies=callback_copies + module.objective.weight_copies,
        snapshots=teachers + module.objective.weight_copies,
        distills_from_snapshot=teachers > 0,
        longest_tokens=longest,
        batch_tokens=batch_tokens * module.sequence_parallel,  # such ranks pool their batches
        packed_batch_tokens=packed_tokens * module.sequence_parallel,
        packs=module.packing is not False,
        stream_tokens=stream_tokens,
        accumulates=trainer.accumulate_grad_batches > 1 or batches_may_grow,
        sequence_parallel=module.sequence_parallel,
        splits_batches=not module.optim.steps_in_backward,
    )


def sampling_load(
    module: TrainableModule, data: PlannedData, trainer: Trainer, assumed_length: int = 0
) -> SamplingLoad | None:
    """Return the most that a device samples in a step of a fit, or None if it samples nothing.

    Its prompts are taken to be as long as the longest, of validation too, or else to have `assumed_length` tokens.
    """
    sampling = module.objective.sampling
    if sampling is None or not sampling.is_local:
        return None
    held_out = [dataset for dataset in data.sets.get("val", []) if dataset.kind == "prompts"]
    longest_prompt = max(_longest_main_group(data, trains=True) or assumed_length, _longest_group(held_out))
    longest, sample_tokens = _with_sample(longest_prompt, sampling, data)
    prompts = data.batch_size * trainer.accumulate_grad_batches * module.sequence_parallel
    return SamplingLoad(prompts, sampling.samples, longest - sample_tokens, sample_tokens)


def room_for_samples(prompt_lengths: np.ndarray, sampling: Sampling, data: PlannedData) -> np.ndarray:
    """Return the most tokens of a sample of each of these prompts, within `data.max_length` and the context."""
    limit = data.max_length or data.spec.context_length
    if limit is None:
        return np.full_like(prompt_lengths, sampling.max_tokens)
    return np.clip(limit - prompt_lengths, 0, sampling.max_tokens)


def _with_sample(longest_prompt: int, sampling: Sampling, data: PlannedData) -> tuple[int, int]:
    """Return the most tokens of a prompt with its sample, and of a sample alone, which a shorter prompt may have."""
    lengths = [dataset.lengths for sets in data.sets.values() for dataset in sets if dataset.kind == "prompts"]
    shortest_prompt = 1 if data.streaming or not lengths else np.concatenate(lengths).min(initial=longest_prompt)
    prompt_lengths = np.array([longest_prompt, shortest_prompt])
    after_longest, after_shortest = room_for_samples(prompt_lengths, sampling, data).tolist()
    return longest_prompt + after_longest, after_shortest


def _longest_main_group(data: PlannedData, trains: bool) -> int:
    """Return the number of tokens in the largest group of the run's own data, or 0 if that is not known.

    Where rows have not been read yet, as in streaming, `data.max_length` stands in for them.
    """
    stages = ("train", "replay") if trains else ("val", "test")
    datasets = [dataset for stage in stages for dataset in data.sets.get(stage, [])]
    longest = _longest_group(datasets)

    has_unread_rows = (data.streaming and trains) or not datasets
    return max(longest, data.max_length or 0) if has_unread_rows else longest


def _longest_group(datasets: Sequence[SequenceSet]) -> int:
    return int(np.concatenate([[0], *(dataset.lengths for dataset in datasets)]).max())


def with_other_models(config: MemoryConfig, module: TrainableModule) -> MemoryConfig:
    """Return a copy of `config` that counts the models that the objective runs beside the trained one.

    Such a model, a teacher for one, is frozen. It is measured on a skeleton, which has its shapes and no weights.
    The trained adapter's own base is not loaded again, and runs as one more snapshot.
    """
    specs = module.objective.other_models(module.spec)
    own_bases = sum(is_own_base(spec, module.spec) for spec in specs)
    config = replace(
        config,
        weight_copies=config.weight_copies + own_bases,
        snapshots=config.snapshots + own_bases,
        has_teacher=any(spec.generates for spec in specs),
    )

    forward_only = replace(
        config, optim=None, weight_copies=0, snapshots=0, distills_from_snapshot=False, has_teacher=False
    )
    skeletons = [
        load_skeleton(spec, Purpose.ASSIST, config.dtype) for spec in specs if not is_own_base(spec, module.spec)
    ]
    estimators = [MemoryEstimator(skeleton, forward_only) for skeleton in skeletons]
    return replace(config, other_models=estimators)


def measure_cost(module: TrainableModule) -> dict[str, float]:
    """Return a fit's peak memory, its speed, and its model FLOPs utilization. All ranks call this together."""
    network = module.engine.network
    peaks = module.engine.backend.all_gather_object(peak_memory(network.device))
    figures = {"peak_bytes": float(max(peaks))}

    totals = module.step.totals
    if not totals["seconds"]:
        return figures
    figures["tokens_per_second"] = totals["tokens"] / totals["seconds"]

    if network.device.type == "cuda":
        with warnings.catch_warnings(action="ignore"):  # about a device that Lightning has no figure for
            peak_flops = get_available_flops(network.device, network.compute_dtype)
        if peak_flops:
            figures["mfu"] = totals["flops"] / totals["seconds"] / peak_flops
    return figures
