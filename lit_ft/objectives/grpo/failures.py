"""Noticing what would pass for a normal step without signal: a model that has broken down, or rows without a reward."""

import math

from lit_ft.common.console import format_count, log
from lit_ft.generation.rollouts import Rollout
from lit_ft.objectives.grpo.experience import TrainedSample
from lit_ft.objectives.grpo.groups import Draw
from lit_ft.objectives.step_context import StepContext

_REPEATED_TOKENS = 16  # a sample that ends in this many copies of one token is stuck
_IDENTICAL_GROUPS = 32
_ADVICE = "If training has caused that, lower model.optim.lr, set GRPO.beta above 0, or check what the rewards favour."


def non_finite_samples(draw: Draw) -> list[TrainedSample]:
    """Return the samples whose logits were not finite, with an advantage of NaN.

    Training on one makes the step's gradient NaN. The step is then skipped, and several in a row stop or restart a run.
    """
    samples = [
        TrainedSample(position, sample.rollout, math.nan)
        for position, group in draw.groups.items()
        for sample in group
        if not all(map(math.isfinite, sample.rollout.log_probs))
    ]
    if samples:
        log.warning(
            f"The model's logits were not finite in {format_count(len(samples), 'sample')}. The step is skipped."
        )
    return samples


class CollapseWatch:
    """Warns once if most samples are stuck on one token, or if the model gives one answer whatever the prompt."""

    def __init__(self) -> None:
        self._has_warned = False
        self._answer: list[int] = []
        self._identical_groups = 0
        """How many groups in a row have had `_answer` as every sample."""

    def observe(self, draw: Draw) -> None:
        """Note the samples of a step."""
        for group in draw.groups.values():
            first, *others = (sample.rollout.token_ids for sample in group)
            if first != self._answer:
                self._answer = first
                self._identical_groups = 0
            self._identical_groups = self._identical_groups + 1 if all(other == first for other in others) else 0

        are_stuck = [_is_stuck(sample.rollout) for group in draw.groups.values() for sample in group]
        if 2 * sum(are_stuck) > len(are_stuck):
            self._warn(f"{sum(are_stuck):,} of a step's {len(are_stuck):,} samples end by repeating one token")
        elif self._identical_groups >= _IDENTICAL_GROUPS:
            self._warn(f"every sample of the last {self._identical_groups:,} prompts was the same text")

    def _warn(self, symptom: str) -> None:
        if not self._has_warned:
            log.warning(f"The model may have collapsed: {symptom}. {_ADVICE}")
        self._has_warned = True


class UnrewardedWatch:
    """Warns once of a row that no reward applies to, such as a replayed one without a target."""

    def __init__(self) -> None:
        self._has_warned = False

    def observe(self, draw: Draw, context: StepContext) -> None:
        """Note the samples of a step."""
        for position, group in draw.groups.items():
            if not self._has_warned and all(sample.score.total is None for sample in group):
                self._has_warned = True
                [prompt] = context.read_group(position)
                log.warning(
                    f"Every reward is None for each sample of the row {prompt.id}, so rows like it teach nothing and "
                    "guard nothing. Add a reward that suits them. To stay near the starting model, use `-c keep`."
                )


def _is_stuck(rollout: Rollout) -> bool:
    """Return whether a sample ran out of tokens while it was repeating one."""
    ending = rollout.token_ids[-_REPEATED_TOKENS:]
    return rollout.is_truncated and len(ending) == _REPEATED_TOKENS and len(set(ending)) == 1
