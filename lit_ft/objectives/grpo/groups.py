"""Drawing and scoring a group of samples for each prompt, on all ranks together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from transformers import TrainerState

from lit_ft.common.batch import Encoded
from lit_ft.generation.rollouts import Answer, Rollout, RolloutSampler, Seeds
from lit_ft.objectives.objective import Mean
from lit_ft.objectives.step_context import StopBetweenSteps
from lit_ft.parallel import Backend
from lit_ft.rewards.scoring import Rewards, Score


@dataclass
class Sample:
    """One answer to a prompt, and its rewards."""

    rollout: Rollout
    score: Score


class Draw(NamedTuple):
    """The samples of one step, or of one round of validation."""

    groups: dict[int, list[Sample]]
    """The samples of each prompt, by the prompt's key, in the order of the keys."""
    logged: dict[str, Mean]
    """What the reward functions have passed to `log_metric`."""


class GroupSampler:
    """Samples and scores each rank's prompts, and gives every rank the results of all.

    Advantages and metrics are then computed from the same numbers in the same order, however a step is divided.

    Args:
        rollouts: What samples the answers.
        rewards: What scores them.
        group_size: The number of samples of each prompt.
        backend: The run's ranks.
    """

    def __init__(self, rollouts: RolloutSampler, rewards: Rewards, group_size: int, backend: Backend) -> None:
        self._rollouts = rollouts
        self._rewards = rewards
        self._group_size = group_size
        self._backend = backend

    def draw(self, prompts: Mapping[int, Encoded], seeds: Seeds, state: TrainerState) -> Draw:
        """Return the scored samples of all ranks' prompts. All ranks call this together, each with its own.

        If the user's code fails on any rank, all raise `StopBetweenSteps`.
        """
        rank_columns = [name for prompt in prompts.values() for name in prompt.columns]
        columns = sorted({name for names in self._backend.all_gather_object(set(rank_columns)) for name in names})

        # No rank scores before all have sampled, because a reward model may need them all.
        sampled: list[tuple[Rollout, Answer]] = []
        on_all_ranks = partial(self._backend.on_all_ranks, error_type=StopBetweenSteps)
        on_all_ranks(lambda: sampled.extend(self._rollouts.sample(prompts, self._group_size, seeds)))
        return _merge(on_all_ranks(lambda: self._score_on_rank(prompts, sampled, columns, state)))

    def _score_on_rank(
        self, prompts: Iterable[int], sampled: list[tuple[Rollout, Answer]], columns: list[str], state: TrainerState
    ) -> Draw:
        """Score the samples of this rank's prompts, which are given by their keys."""
        size = self._group_size
        scores, logged = self._rewards.score([answer for _, answer in sampled], columns, state)

        samples = [Sample(rollout, score) for (rollout, _), score in zip(sampled, scores, strict=True)]
        groups = {key: samples[index * size : (index + 1) * size] for index, key in enumerate(prompts)}
        return Draw(groups, {name: Mean(value * len(samples), len(samples)) for name, value in logged.items()})


def _merge(draws: list[Draw]) -> Draw:
    """Join the ranks' draws. Ranks that share their sequences have the same prompts, and take the first's samples."""
    groups: dict[int, list[Sample]] = {}
    logged: dict[str, Mean] = defaultdict(lambda: Mean(0.0, 0))
    for draw in draws:
        groups = draw.groups | groups
        for name, mean in draw.logged.items():
            logged[name] = Mean(logged[name].total + mean.total, logged[name].size + mean.size)
    return Draw(dict(sorted(groups.items())), dict(logged))
