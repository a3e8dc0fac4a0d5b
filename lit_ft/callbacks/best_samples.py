"""Choosing the best of each row's sampled answers by their rewards, as rejection sampling does."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lit_ft.common.batch import EvalBatch, Prediction
from lit_ft.common.console import format_count, log
from lit_ft.data.encoding.values import normalize_name
from lit_ft.generation.rollouts import Answer, as_answer
from lit_ft.rewards.functions import RewardSpec
from lit_ft.rewards.scoring import Rewards
from lit_ft.training.run import Run


class BestSample(NamedTuple):
    """The best answer to one row."""

    prediction: Prediction
    reward: float | None
    """Its reward, or None if no reward applies to any answer of the row."""
    sample_rewards: list[float | None]
    """The rewards of all the row's answers, in the order of their `sample`."""


@dataclass
class _Tally:
    """What has become of one set's rows so far."""

    rows: int = 0
    kept_rows: int = 0
    scored_samples: int = 0
    reward_sum: float = 0.0


class BestSamples:
    """Scores the answers of one call of `predict`, and refuses rewards that can't score its rows.

    Args:
        run: That call, whose data has been loaded.
        reward_funcs: The rewards, which are added up.
        min_reward: The least reward with which a row's best answer is kept.
    """

    def __init__(self, run: Run, reward_funcs: Sequence[RewardSpec], min_reward: float | None) -> None:
        self._run = run
        self._rewards = Rewards(reward_funcs, None, "PredictionWriter.reward_funcs")
        self._has_loaded_models = False
        self._min_reward = min_reward
        self._tallies: dict[str, _Tally] = defaultdict(_Tally)

        sets = run.data.sets["predict"]
        names = {name for data in sets for name in data.summary.columns}
        self._rewards.check(names, any(data.has_targets for data in sets))
        self._columns = sorted(name for name in names if "." not in name)  # the others are fields inside a column

    def choose(self, batch: EvalBatch, predictions: list[Prediction]) -> list[BestSample]:
        """Return the best answer to each row of all ranks' batches. All ranks call this together, and fail together."""
        if not self._has_loaded_models:  # only now is there a model to load them beside
            self._rewards.load_models(self._run.module.engine)
            self._has_loaded_models = True
        chosen_by_rank = self._run.backend.on_all_ranks(lambda: self._choose_on_rank(batch, predictions))
        chosen = [best for of_rank in chosen_by_rank for best in of_rank]

        tally = self._tallies[batch.set]
        rewards = [reward for best in chosen for reward in best.sample_rewards if reward is not None]
        tally.rows += len(chosen)
        tally.kept_rows += sum(map(self.is_kept, chosen))
        tally.scored_samples += len(rewards)
        tally.reward_sum += math.fsum(rewards)
        return chosen

    def is_kept(self, best: BestSample) -> bool:
        """Return whether a row's best answer is good enough to be written."""
        return self._min_reward is None or (best.reward is not None and best.reward >= self._min_reward)

    def log_outcome(self, set_name: str) -> None:
        """Log a set's mean reward, and how many of its rows were dropped."""
        tally = self._tallies[set_name]
        message = f"{set_name}: kept the best answer of {format_count(tally.kept_rows, 'row')}"
        if self._min_reward is not None:
            message += f", and dropped {tally.rows - tally.kept_rows:,} with no reward of {self._min_reward:g} or more"
        if tally.scored_samples:
            message += f". The mean reward of all answers is {tally.reward_sum / tally.scored_samples:.3g}."
        else:
            message += ". Every reward was None. Check that the rewards suit the rows' targets."
        (log.info if tally.kept_rows and tally.scored_samples else log.warning)(message)

    def _choose_on_rank(self, batch: EvalBatch, predictions: list[Prediction]) -> list[BestSample]:
        """Score this rank's predictions, of which those of one row are adjacent."""
        answers = self._answers(batch, predictions)
        # Every column of the sets is passed, so that a function gets the same keywords whichever rows a batch has.
        columns = {normalize_name(name): name for name in itertools.chain(self._columns, *batch.columns)}
        scores, _ = self._rewards.score(answers, list(columns.values()), self._run.data.trainer_state())

        chosen = []
        scored = zip(predictions, [score.total for score in scores], strict=True)
        for _, of_row in itertools.groupby(scored, lambda sample: sample[0].number):
            samples = list(of_row)
            prediction, reward = max(samples, key=lambda sample: _merit(*sample))
            chosen.append(BestSample(prediction, reward, [total for _, total in samples]))
        return chosen

    def _answers(self, batch: EvalBatch, predictions: list[Prediction]) -> list[Answer]:
        """Return the predictions in the form that GRPO's samples have for a reward."""
        rows = {query.number: (query, cells) for query, cells in zip(batch.queries, batch.columns, strict=True)}
        tokenizer = self._run.module.spec.tokenizer
        return [as_answer(*rows[prediction.number], prediction, tokenizer) for prediction in predictions]


def _merit(prediction: Prediction, reward: float | None) -> tuple[float, bool, bool]:
    """Return what answers are ranked by. Of those with equal rewards, one that can be trained on whole is better."""
    has_text = bool(prediction.prediction.strip())
    return -math.inf if reward is None else reward, has_text, prediction.finish_reason == "stop"
