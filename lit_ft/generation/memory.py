"""The limits on the sampler's memory, and an estimate of what a training step's samples take within them.

The sampler gives its KV cache a share of whatever memory is spare, and decodes as many sequences at once as fit. So
less memory only makes it slower, until there is no room for one sequence. The cache is freed before the training pass.
"""

import bisect
import math
from typing import NamedTuple

from lit_ft.compute.budget import USABLE_SHARE
from lit_ft.compute.memory import MemoryEstimator
from lit_ft.generation.cache import KERNEL_PAGE, PAGE, POOL_GROWTH, estimate_bytes_per_token
from lit_ft.models.spec import ModelSpec

CACHE_SHARE = 0.5  # of the spare memory; the rest is for activations and copies
GATHERED_WEIGHTS_SHARE = 0.5  # of the spare memory; the KV cache then takes its share of the rest
MAX_PREFILL_TOKENS = 4096
# With more sequences than these, a matmul gets no faster for each.
_MAX_RUNNING_ON_CPU = 64
_MAX_RUNNING_ON_ACCELERATOR = 256
_BYTES_PER_LOGIT = 20  # five copies in fp32, as a token is picked
_GB = 1e9


def default_max_running(device: str) -> int:
    """Return the most sequences that are worth decoding at once on a type of device, such as "cpu" or "cuda"."""
    return _MAX_RUNNING_ON_CPU if device == "cpu" else _MAX_RUNNING_ON_ACCELERATOR


class SamplingLoad(NamedTuple):
    """What one device samples in a step, at the most."""

    prompts: int
    group_size: int
    """The number of samples of each prompt."""
    prompt_tokens: int
    sample_tokens: int


class SamplingEstimate(NamedTuple):
    """One device's memory while it samples a step, if every prompt and sample is as long as it can be."""

    samples: int
    samples_at_once: int
    """How many of them are decoded together. It is 0 if not even one fits."""
    kv_cache_bytes: int
    total_bytes: int
    """All that the device holds meanwhile, with the cache."""

    @property
    def fits(self) -> bool:
        """Whether there is room to decode a sample."""
        return self.samples_at_once > 0

    def describe(self) -> str:
        """Return the estimate in sentences."""
        cache, total = f"{self.kv_cache_bytes / _GB:.2f} GB", f"{self.total_bytes / _GB:.1f} GB"
        if not self.fits:
            return (
                f"Not even one sample fits at full length: with its KV cache of {cache}, a device needs {total}. "
                "Lower max_completion_length or data.max_length."
            )
        return (
            f"At full length, {self.samples_at_once:,} of a device's {self.samples:,} samples of a step decode at "
            f"once, in {total}. Their KV cache of {cache} is freed before the training pass."
        )


def estimate_sampling(
    estimator: MemoryEstimator, spec: ModelSpec, load: SamplingLoad, memory: float, pass_tokens: int
) -> SamplingEstimate:
    """Estimate what `LocalSampler` makes of the memory that a training run leaves between its steps.

    Args:
        estimator: The estimator of the run's model.
        spec: That model's description.
        load: What is sampled.
        memory: The bytes that the run may take on each device.
        pass_tokens: The most tokens of the run's passes, which limits a prefill too.
    """
    config = estimator.config
    held = estimator.bytes_between_steps()
    if estimator.gathered_bytes <= GATHERED_WEIGHTS_SHARE * (memory - held):
        held += estimator.gathered_bytes
    cache_limit = CACHE_SHARE * (memory - held)

    text_config = spec.source.config and spec.source.config.get_text_config()
    page = KERNEL_PAGE if config.device == "cuda" and config.dtype.itemsize == 2 else PAGE
    page_bytes = page * estimate_bytes_per_token(text_config, config.dtype)
    length = load.prompt_tokens + load.sample_tokens
    shared_pages = load.prompt_tokens // page if config.packs else 0
    own_pages = math.ceil(length / page) - shared_pages

    def needed_bytes(sequences: int) -> int:
        return page_bytes * (math.ceil(sequences / load.group_size) * shared_pages + sequences * own_pages)

    samples = load.prompts * load.group_size
    counts = range(1, min(samples, default_max_running(config.device)) + 1)
    at_once = max(1, bisect.bisect(counts, cache_limit, key=needed_bytes))  # one alone may exceed the limit
    cache = max(needed_bytes(at_once), min(POOL_GROWTH * needed_bytes(at_once), cache_limit))

    # A sequence that has had to make room for others is prefilled again, with its sample.
    prefill_tokens = max(load.prompt_tokens, min(load.prompts * load.prompt_tokens, pass_tokens, MAX_PREFILL_TOKENS))
    if 1 < at_once < len(counts):
        prefill_tokens = max(prefill_tokens, length)
    logits = _BYTES_PER_LOGIT * at_once * getattr(text_config, "vocab_size", 0)
    growing_pool = cache / (2 * max(1, len(estimator.blocks)))  # one layer's keys or values are held twice
    total = held + cache + estimator.prefill_bytes(prefill_tokens) + max(logits, growing_pool)

    if at_once == 1 and total > USABLE_SHARE * memory:
        at_once = 0
    return SamplingEstimate(samples, at_once, int(cache), int(total))
