"""What is said of a run that trains on rewards: how its reward changed, and whether its groups gave a signal.

A *group* is the samples of one prompt. It has no signal if they all got the same reward, since none is then better than
another. Such a run's loss says nothing: it is about 0 in training, and minus the reward in validation.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

from lit_ft.reporting.history import History, Record

_MOST_STEPS_AT_AN_END = 10  # one step's reward is noisy, so the start and the end are each the mean of a few
_MOST_GROUPS = 0.5
_MOSTLY_TRUNCATED = 0.9


class ShownSample(TypedDict):
    """A sample as `run.json` holds it for the report."""

    text: str
    reward: float | None
    rewards: dict[str, float | None]
    advantage: float
    truncated: bool
    extras: dict[str, str]


class ShownGroup(TypedDict):
    """A prompt and its samples as `run.json` holds them for the report."""

    step: int
    """The number of steps that the weights which sampled them had had."""
    id: str | int
    prompt: str
    target: str | None
    samples: list[ShownSample]


class RepeatedSample(NamedTuple):
    """A sample, and how many of its group's samples are the same in text and rewards."""

    sample: ShownSample
    times: int


def rank_samples(group: ShownGroup) -> list[RepeatedSample]:
    """Return a group's different samples, from the highest reward to the lowest, and then those without one."""
    samples = group["samples"]
    distinct = [sample for index, sample in enumerate(samples) if sample not in samples[:index]]
    distinct.sort(key=lambda sample: (sample["reward"] is None, -(sample["reward"] or 0)))
    return [RepeatedSample(sample, samples.count(sample)) for sample in distinct]


def rewards_differ(group: ShownGroup) -> bool:
    """Return whether a group has a signal."""
    return len({sample["reward"] for sample in group["samples"]} - {None}) > 1


def format_reward(value: float | None) -> str:
    """Format a reward or an advantage with three significant digits, or more if it has more before the point."""
    if value is None:
        return "None"
    return f"{value:.0f}" if 1e3 <= round(abs(value)) < 1e6 else f"{value:.3g}"


def trains_on_rewards(records: Sequence[Record]) -> bool:
    """Return whether the records are those of a run whose objective samples groups and scores them."""
    return any(name.endswith("/no_signal") for record in records for name in record)


def is_negated_reward(name: str, record: Record) -> bool:
    """Return whether a metric of the record, such as `val/sums/loss`, is the loss of a set that rewards score."""
    return name.endswith("/loss") and f"{name.removesuffix('/loss')}/no_signal" in record


def repeats_reward(name: str, record: Record) -> bool:
    """Return whether a validation metric only repeats its set's reward. A loss of NaN beside a reward says more."""
    if not is_negated_reward(name, record):
        return False
    reward = record.get(f"{name.removesuffix('/loss')}/reward", math.nan)
    return math.isnan(reward) or not math.isnan(record[name])


def describe_training(history: History, last_step: int | None, advises: bool = True) -> list[str]:
    """Return sentences on how the training reward changed, and on groups without a signal if most had none.

    Args:
        history: The run's metrics. If it doesn't train on rewards, there are no sentences.
        last_step: The last step that counts, or None for the run's last.
        advises: Whether the sentences are for the user who trains, and say what to try.
    """
    steps = _steps_up_to(history, last_step)
    if not steps:
        return []

    count = min(_MOST_STEPS_AT_AN_END, max(1, len(steps) // 4))
    first, last, overall = _means(steps[:count]), _means(steps[-count:]), _means(steps)
    has_rewards = "reward" in first and "reward" in last
    sentences = []
    if has_rewards:
        ends = f"the first {count} steps and the last {count}" if count > 1 else "the first step and the last"
        change = f"from {format_reward(first['reward'])} to {format_reward(last['reward'])}"
        sentences.append(f"The training reward went {change}, between {ends}.")
    if overall["no_signal"] <= _MOST_GROUPS:
        return sentences

    fact = f"{overall['no_signal']:.0%} of the groups had no signal, because all their samples got the same reward."
    if not advises:
        sentences.append(fact)
    elif has_rewards and last["reward"] > first["reward"] and last["no_signal"] > first["no_signal"]:
        shares = f"from {first['no_signal']:.0%} to {last['no_signal']:.0%}"
        sentences.append(f"{fact} That share went {shares} as the reward rose, so harder prompts may teach more.")
    else:
        sentences.append(f"Warning: {fact} They taught nothing. {advice_without_signal(overall)}")
    return sentences


def _steps_up_to(history: History, last_step: int | None) -> list[Record]:
    """Return the records of the steps that sampled and led to the weights of `last_step`, without any rolled back."""
    records = [record for record in history.fit_records if "train/no_signal" in record]
    if not records:
        return []
    end = records[-1]["step"] if last_step is None else last_step
    latest_by_step = {record["step"]: record for record in records if record["step"] <= end}
    return list(latest_by_step.values())


def _means(steps: Sequence[Record]) -> dict[str, float]:
    """Return the means of the metrics that tell whether steps had a signal, by their names without `train/`."""
    means = {}
    for name in ("reward", "no_signal", "truncated"):
        if values := [record[f"train/{name}"] for record in steps if f"train/{name}" in record]:
            means[name] = statistics.fmean(values)
    return means


def advice_without_signal(metrics: Mapping[str, float]) -> str:
    """Return the likeliest reason why groups have no signal, and what to try.

    `metrics` has their share of `truncated` samples, and their mean `reward` unless every reward was None.
    """
    if "reward" not in metrics:
        return "Every reward was None. Check that the rewards suit the rows' targets."
    if metrics["truncated"] > _MOSTLY_TRUNCATED:
        return f"{metrics['truncated']:.0%} of the samples were truncated. Raise max_completion_length."
    return (
        f"The mean reward is {format_reward(metrics['reward'])}. If that is a failure, start with some supervised "
        "steps, give partial credit, add easier prompts or raise num_generations. If it is a success, use harder "
        "prompts."
    )
