"""The examples that a Fisher is estimated from. A row that is only a prompt gets an answer that the model samples."""

from collections.abc import Iterator

from lit_ft.common.batch import MAIN, Batch
from lit_ft.common.options import run_seed
from lit_ft.compute.engine import Engine
from lit_ft.data.base import PlannedData
from lit_ft.data.sets import SequenceSet
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.rollouts import RolloutSampler
from lit_ft.generation.sampler import SamplingParams
from lit_ft.objectives.objective import Sampling

# A training sample's seed includes its step. The Fisher's samples put this number there, which no run's steps reach.
_FISHER_SEED = 2**32 - 2


def scored_batches(data: PlannedData, examples: SequenceSet) -> Iterator[Batch]:
    """Return this rank's batches of a set whose rows have trained tokens."""
    return (batch.scored for batch in data.example_loader(examples) if batch.scored)


def answered_batches(data: PlannedData, prompts: SequenceSet, engine: Engine, sampling: Sampling) -> Iterator[Batch]:
    """Sample one answer to each prompt of a set, and return this rank's batches of them.

    All ranks call this together. The answers are all sampled at once, before any gradient is taken.
    """
    loader = data.example_loader(prompts)
    prompts_by_batch = [batch.to_sample or {} for batch in loader]
    on_rank = {index: prompt for of_batch in prompts_by_batch for index, prompt in of_batch.items()}

    params = SamplingParams(max_new_tokens=sampling.max_tokens)
    sampler = RolloutSampler(LocalSampler(engine), engine.spec.tokenizer, params, data.max_length)
    sampled = sampler.sample(on_rank, 1, lambda index, *_: (run_seed(), _FISHER_SEED, index))
    answered = {index: rollout.after(on_rank[index]) for index, (rollout, _) in zip(on_rank, sampled, strict=True)}

    assert loader.collator is not None
    [like] = prompts.group(0)
    groups_by_batch = [[[answered[index]] for index in of_batch] for of_batch in prompts_by_batch]
    return (loader.config.collate(loader.collator, groups, [MAIN] * len(groups), like) for groups in groups_by_batch)
