"""What a user is shown of the samples: their statistics, a few whole groups, and a warning if they teach nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence

from transformers import PreTrainedTokenizerBase

from lit_ft.common.batch import Encoded
from lit_ft.common.console import log
from lit_ft.objectives.grpo.advantages import standard_deviation
from lit_ft.objectives.grpo.groups import Draw, Sample
from lit_ft.objectives.objective import Mean
from lit_ft.reporting.rewards import ShownGroup, ShownSample, advice_without_signal

SHOWN_GROUPS = 3
_SILENT_DRAWS_BEFORE_WARNING = 3


def has_signal(group: Sequence[Sample]) -> bool:
    """Return whether the rewards of a prompt's samples differ, without which none has an advantage."""
    return len({sample.score.total for sample in group} - {None}) > 1


def statistics_of(draw: Draw) -> dict[str, Mean]:
    """Return the metrics of all of a draw's samples, whether or not they are trained on."""
    groups = list(draw.groups.values())
    samples = [sample for group in groups for sample in group]
    reward_names = samples[0].score.by_name if samples else ()
    # The mean surprise at the sampler's own choices estimates its entropy, and takes no pass over the vocabulary.
    surprise = -math.fsum(math.fsum(sample.rollout.log_probs) for sample in samples)
    lengths = [len(sample.rollout.log_probs) for sample in samples]
    return draw.logged | {
        "reward": _mean(sample.score.total for sample in samples),
        **{f"reward_{name}": _mean(sample.score.by_name[name] for sample in samples) for name in reward_names},
        "group_std": _mean(standard_deviation([sample.score.total for sample in group]) for group in groups),
        "no_signal": _mean(not has_signal(group) for group in groups),
        "completion_length": _mean(lengths),
        "truncated": _mean(sample.rollout.is_truncated for sample in samples),
        "entropy": Mean(surprise, sum(lengths)),
        **_tool_statistics(samples),
    }


def _tool_statistics(samples: Sequence[Sample]) -> dict[str, Mean]:
    """Return the calls for each sample if the samples had tools, and the share of failed calls if there were any."""
    by_sample = [sample.rollout.failed_calls for sample in samples if sample.rollout.failed_calls is not None]
    means = {
        "tool_calls": _mean(map(len, by_sample)),
        "tool_failures": _mean(has_failed for calls in by_sample for has_failed in calls),
    }
    return {name: mean for name, mean in means.items() if mean.size}


def _mean(values: Iterable[float | None]) -> Mean:
    known = [value for value in values if value is not None]
    return Mean(math.fsum(known), len(known))


def show_group(
    step: int, prompt: Encoded, group: Sequence[Sample], advantages: Sequence[float], tokenizer: PreTrainedTokenizerBase
) -> ShownGroup:
    """Return a prompt and its samples as text, with their rewards."""
    assert prompt.query is not None
    samples = [
        ShownSample(
            text=str(tokenizer.decode(sample.rollout.token_ids, clean_up_tokenization_spaces=False)),
            reward=sample.score.total,
            rewards=sample.score.by_name,
            advantage=advantage,
            truncated=sample.rollout.is_truncated,
            extras=sample.score.extras,
        )
        for sample, advantage in zip(group, advantages, strict=True)
    ]
    return ShownGroup(step=step, id=prompt.id, prompt=prompt.query.prompt, target=prompt.query.target, samples=samples)


class SignalWatch:
    """Warns once if a fit begins with steps that teach nothing, which its loss of 0 would not show."""

    def __init__(self) -> None:
        self._silent_draws = 0
        self._is_settled = False

    def observe(self, metrics: Mapping[str, float], teaches: bool) -> None:
        """Note a draw's metrics, and whether any of its samples that are trained on has an advantage."""
        self._is_settled |= teaches
        if self._is_settled:
            return
        self._silent_draws += 1
        if self._silent_draws == _SILENT_DRAWS_BEFORE_WARNING:
            self._is_settled = True
            log.warning(
                f"No sample of the first {self._silent_draws} batches had an advantage over the others of its prompt, "
                f"so the rewards have taught nothing. {advice_without_signal(metrics)} "
                "`lit-ft preview` shows a prompt's samples."
            )
