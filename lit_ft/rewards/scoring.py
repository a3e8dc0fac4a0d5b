"""Scoring samples with several rewards, whose weighted sum is what is trained on."""

import inspect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from transformers import TrainerState

from lit_ft.common import event_loop
from lit_ft.common.errors import UsageError
from lit_ft.common.user_code import describe_failure
from lit_ft.compute.engine import Engine
from lit_ft.generation.rollouts import Answer
from lit_ft.rewards.functions import CallContext, Reward, RewardSpec, describe_rows, load_reward
from lit_ft.rewards.model import RewardModel, names_reward_model


@dataclass
class Score:
    """The rewards of one sample."""

    total: float | None
    """The weighted sum of the rewards that apply, or None if none does."""
    by_name: dict[str, float | None]
    extras: dict[str, str] = field(default_factory=dict)
    """What the functions have passed to `log_extra` about the sample, as text."""


class _Log:
    """Collects what reward functions log in one call."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.extras: dict[str, list[str]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        """Log a number. Those of one step are averaged."""
        self.metrics[name].append(float(value))

    def log_extra(self, column: str, values: Sequence[object]) -> None:
        """Log a value for each sample, which the report shows beside it."""
        self.extras[column] += map(str, values)


class Rewards:
    """Several rewards and their weights.

    Args:
        specs: The rewards. Loading them may import the user's code.
        weights: The weight of each. By default all are 1.
        option: The name of the option that lists them, for errors.
    """

    def __init__(self, specs: Sequence[RewardSpec], weights: Sequence[float] | None, option: str) -> None:
        self._rewards = [
            RewardModel(str(spec), option) if names_reward_model(spec) else load_reward(spec, option) for spec in specs
        ]
        self._models = [reward for reward in self._rewards if isinstance(reward, RewardModel)]
        self._weights = [1.0] * len(specs) if weights is None else weights

        times_named = Counter[str]()
        for reward in self._rewards:
            name = reward.name
            times_named[name] += 1
            if times_named[name] > 1:
                reward.name = f"{name}_{times_named[name]}"

    def check(self, columns: Collection[str], has_targets: bool) -> None:
        """Refuse data that some reward can't score. `columns` are those that any row has, in lower case."""
        for reward in self._rewards:
            reward.check(columns, has_targets)

    def load_models(self, beside: Engine) -> None:
        """Load any reward models on the devices of the model that they score. All ranks call this together."""
        for model in self._models:
            model.load(beside)

    def score(
        self, answers: Sequence[Answer], columns: Collection[str], state: TrainerState
    ) -> tuple[list[Score], dict[str, float]]:
        """Return each answer's score, and the means of what the functions have passed to `log_metric`.

        Each function is called once with all the answers, and `async` ones run side by side. One that fails raises a
        `UsageError` that names it and the row. With a reward model, all ranks must call this together.

        Args:
            answers: The samples. Those of one row are adjacent.
            columns: The columns that are passed to the functions.
            state: How far the run has come.
        """
        # The models go first, because a function may fail on one rank, and the others would wait for it.
        of_models: dict[Reward, object] = {model: model(answers) for model in self._models}
        if not answers:
            return [], {}

        log = _Log()
        context = _call_context(answers, columns, state, log)
        futures = {reward: _start(reward, answers, context) for reward in self._rewards if reward not in of_models}
        values_by_name = {}
        for reward in self._rewards:
            if reward in of_models:
                values_by_name[reward.name] = reward.read(of_models[reward], answers)
                continue
            future = futures[reward]
            if (error := future.exception()) is not None:
                rows = _find_failing_row(reward, answers, columns, state)
                raise UsageError(f"The reward {reward.name} failed on {rows}: {describe_failure(error)}.") from error
            values_by_name[reward.name] = reward.read(future.result(), answers)

        scores = []
        for index in range(len(answers)):
            by_name = {name: values[index] for name, values in values_by_name.items()}
            extras = {column: values[index] for column, values in log.extras.items() if index < len(values)}
            scores.append(Score(self._weighted_sum(list(by_name.values())), by_name, extras))
        return scores, {name: math.fsum(values) / len(values) for name, values in log.metrics.items()}

    def _weighted_sum(self, values: Sequence[float | None]) -> float | None:
        terms = [weight * value for weight, value in zip(self._weights, values, strict=True) if value is not None]
        return math.fsum(terms) if terms else None


def _call_context(answers: Sequence[Answer], columns: Collection[str], state: TrainerState, log: _Log) -> CallContext:
    arguments: dict[str, object] = {"trainer_state": state, "log_extra": log.log_extra, "log_metric": log.log_metric}
    if answers[0].environment is not None:
        arguments["environments"] = [answer.environment for answer in answers]
    return CallContext(columns, arguments)


def _start(reward: Reward, answers: Sequence[Answer], context: CallContext) -> Future[object]:
    """Call a reward, and return the future of its result or its error. Only an `async` one may still be running."""
    future = Future[object]()
    try:
        returned = reward(answers, context)
        if inspect.isawaitable(returned):
            return event_loop.start(returned)
        future.set_result(list(returned) if isinstance(returned, Iterator) else returned)
    except Exception as error:  # the user's code may raise anything
        future.set_exception(error)
    return future


def _find_failing_row(reward: Reward, answers: Sequence[Answer], columns: Collection[str], state: TrainerState) -> str:
    """Call a reward that has failed again for one row after another, and return words for the first that fails."""
    for _, of_row in itertools.groupby(answers, lambda answer: answer.prediction.id):
        row_answers = list(of_row)
        context = _call_context(row_answers, columns, state, _Log())
        if _start(reward, row_answers, context).exception() is not None:
            return describe_rows(row_answers)
    return describe_rows(answers)
