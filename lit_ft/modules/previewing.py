"""Sampling one group for a preview, outside any trainer, if this machine can run the model.

A group is the samples of one prompt. A config is often previewed on a machine that is far smaller than the one it is
for, so the model's size is judged from its config, before any weights are downloaded.
"""

import gc

import torch
from torch import nn

from lit_ft.common.batch import Encoded
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.hardware import has_native_bf16
from lit_ft.compute.budget import MemoryOptions, free_memory
from lit_ft.compute.engine import Engine
from lit_ft.compute.memory import MemoryConfig, MemoryEstimator
from lit_ft.data.preview import NoSamples
from lit_ft.generation.cache import estimate_bytes_per_token
from lit_ft.generation.picking import fork_global_rng
from lit_ft.models.factory import load_skeleton
from lit_ft.models.spec import ModelSpec, Purpose
from lit_ft.modules import reloading
from lit_ft.modules.refusals import check_quantization
from lit_ft.objectives.grpo.objective import GRPO
from lit_ft.objectives.objective import RunData
from lit_ft.parallel import backend_for
from lit_ft.parallel.standalone import backend_on
from lit_ft.reporting.rewards import ShownGroup
from lit_ft.training.module import TrainableModule

_GB = 1e9


def sample_group(
    module: TrainableModule, data: RunData, prompt: Encoded, may_use_gpu: bool
) -> ShownGroup | NoSamples | None:
    """Return the scored samples of a prompt, or why there are none, or None if the objective has no rewards.

    A module that is loaded samples with its present weights. Otherwise a frozen copy is loaded and freed again, so that
    a later fit loads the model as it would have. A fault of a reward is an error, as it is in a fit. No
    `GRPO.server` is asked, since it need not run yet.
    """
    objective = module.objective
    if not isinstance(objective, GRPO):
        return None
    objective.load_rewards(data)  # to refuse them before any weights load

    try:
        if module.is_loaded:
            engine = _prepare_loaded(module)
        else:
            spec = reloading.at_trained_commits(module.spec).starting_model()
            engine = _load_copy(spec, len(prompt.input_ids) + objective.max_completion_length, may_use_gpu)
    except UsageError as error:
        return NoSamples(str(error))
    except (ImportError, torch.OutOfMemoryError) as error:
        return NoSamples(f"The model can't be loaded here: {first_line(error)}.")

    try:
        return objective.sample_group(engine, data, prompt)
    finally:
        engine.release()
        del engine
        gc.collect()  # a copy's modules have reference cycles, and a fit may be about to need their memory


def _prepare_loaded(module: TrainableModule) -> Engine:
    """Return the module's own engine, ready to generate, or refuse one that can't run without other processes."""
    engine = module.engine
    if engine.backend.world_size > 1:
        raise UsageError("The model is loaded on several ranks. The run's report shows its samples.")
    engine.put_weights_on_device()
    engine.prepare(module.packing, training=False, quietly=True)
    return engine


def _load_copy(spec: ModelSpec, tokens: int, may_use_gpu: bool) -> Engine:
    """Load a frozen model on one device, or refuse it if it leaves no room there for a sequence of so many tokens."""
    if isinstance(spec.source.pretrained, nn.Module):  # the user's object stays on its device and in its dtype
        with fork_global_rng(torch.device("cpu")):
            return Engine.build(spec, backend_for(None), Purpose.ASSIST)

    device = torch.device("cuda", 0) if may_use_gpu and torch.cuda.is_available() else torch.device("cpu")
    dtype = torch.bfloat16 if has_native_bf16(device.type) else torch.float32
    backend = backend_on(device, dtype)
    check_quantization(spec, backend, is_trained=False)

    tokens = min(tokens, spec.source.context_length or tokens)
    skeleton = load_skeleton(spec, Purpose.ASSIST, dtype)
    estimator = MemoryEstimator(skeleton, MemoryConfig(device.type, dtype, longest_tokens=tokens))
    cache_bytes = tokens * estimate_bytes_per_token(spec.source.required_config.get_text_config(), dtype)
    free_bytes = free_memory(device)
    budget = MemoryOptions().budget(estimator, free_bytes - cache_bytes)

    needed_gb = (budget.estimate.total + cache_bytes) / _GB
    place = "GPU" if device.type == "cuda" else "CPU"
    if not budget.fits:
        raise UsageError(
            f"The model needs about {needed_gb:.1f} GB to sample, and this {place} has {free_bytes / _GB:.1f} GB free. "
            "To try the rewards, preview a smaller model.pretrained."
        )
    log.info(f"Loading the model to sample one group, in about {needed_gb:.1f} GB on the {place}.")
    with fork_global_rng(device):
        return Engine.build(spec, backend, Purpose.ASSIST, dtype)
