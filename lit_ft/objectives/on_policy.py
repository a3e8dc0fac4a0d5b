"""The student's own answers, on which on-policy distillation compares it with its teacher (GKD, Agarwal et al. 2024).

No gradient goes through the sampling. An answer only chooses the positions at which the two models are compared.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from lit_ft.common.batch import IGNORE, Batch, Encoded
from lit_ft.common.errors import UsageError
from lit_ft.common.options import run_seed
from lit_ft.compute.engine import Engine
from lit_ft.compute.output import ModelOutput
from lit_ft.generation.local import LocalSampler
from lit_ft.generation.sampler import Request, SamplingParams
from lit_ft.metrics.set_sums import SetSums
from lit_ft.objectives.by_row import PassSums, sums_by_group
from lit_ft.objectives.objective import Mean, Terms
from lit_ft.objectives.step_context import StepContext

# A training sample's seed includes its step. Validation puts this number there, which no run's steps reach.
_VALIDATION_SEED = 2**32 - 1


class Prompt(NamedTuple):
    """What the student is to answer."""

    row: Encoded
    """A prompt alone, or a row with an answer, which is then left out."""
    max_tokens: int
    seed: int | Sequence[int]


class Student:
    """Samples the trained model's answers, and scores held-out ones. All ranks call its methods together.

    Args:
        engine: The trained model.
        temperature: What its logits are divided by.
        max_length: The most tokens of a prompt and its answer together, if that is less than the model's context.
    """

    def __init__(self, engine: Engine, temperature: float, max_length: int | None) -> None:
        self._engine = engine
        self._sampler = LocalSampler(engine)
        self._temperature = float(temperature)
        self._max_length = max_length
        self.metrics: dict[str, float] = {}
        """The mean length of the latest answers of all ranks, and the share of them that ran out of tokens."""

    def answer(self, prompts: Sequence[Prompt]) -> list[Encoded]:
        """Return each prompt with a sampled answer, whose tokens are labelled, the stop token too."""
        requests = [self._request(index, prompt) for index, prompt in enumerate(prompts)]
        completions = list(self._sampler.generate(requests))

        on_rank = [(len(completion.token_ids), completion.finish_reason == "length") for completion in completions]
        outcomes = [outcome for of_rank in self._engine.backend.all_gather_object(on_rank) for outcome in of_rank]
        self.metrics = {}
        if outcomes:
            self.metrics["completion_length"], self.metrics["truncated"] = np.mean(outcomes, 0).tolist()

        sequences = []
        for prompt, request, completion in zip(prompts, requests, completions, strict=True):
            labels = [IGNORE] * len(request.prompt_ids) + completion.token_ids
            sequences.append(Encoded(prompt.row.id, [*request.prompt_ids, *completion.token_ids], labels))
        return sequences

    def _request(self, key: int, prompt: Prompt) -> Request:
        if prompt.row.extras:
            raise UsageError(f"On-policy distillation can't go on from rows that have {min(prompt.row.extras)}.")
        prompt_ids = prompt.row.input_ids[: _prompt_length(prompt.row)]
        max_tokens = prompt.max_tokens
        if self._max_length is not None:
            max_tokens = max(1, min(max_tokens, self._max_length - len(prompt_ids)))
        params = SamplingParams(max_new_tokens=max_tokens, temperature=self._temperature)
        return Request(key, prompt_ids, params, prompt.seed)

    def score(
        self, sequences: Sequence[Encoded], prompts: Sequence[int], terms: Callable[[ModelOutput, Batch], Terms]
    ) -> dict[str, Mean]:
        """Return the means of some terms over the sequences of all ranks. `prompts` has each one's index in its set."""
        engine = self._engine

        def sum_pass(batch: Batch) -> list[PassSums]:
            # The result is in a list, because ZeRO 3 looks into whatever a forward pass returns.
            return [sums_by_group(engine.network, batch, terms)]

        on_rank = SetSums()
        for batch in engine.passes(Batch.from_sequences(sequences)):
            [pass_sums] = engine.infer(partial(sum_pass, batch))
            for term in pass_sums.terms:
                for group, totals, value in zip(pass_sums.groups, pass_sums.totals, term.sums.tolist(), strict=True):
                    on_rank.add(term.score, term.score, prompts[group], value, totals[term.total])

        on_all_ranks = SetSums()
        for of_rank in engine.backend.all_gather_object(on_rank):
            on_all_ranks.merge(of_rank)

        means = {}
        for (score, _), by_prompt in on_all_ranks.ratios.items():
            values, counts = zip(*by_prompt.values(), strict=True)
            means[score] = Mean(sum(values), sum(counts), by_prompt)
        return means


def _prompt_length(row: Encoded) -> int:
    """Return how many tokens come before a row's last reply. Of a plain text, the first half is the prompt."""
    is_labelled = np.array(row.labels) != IGNORE
    reply_starts = np.flatnonzero(is_labelled[1:] & ~is_labelled[:-1]) + 1
    if not is_labelled.any():
        return len(row.labels)
    if is_labelled[1:].all():
        return math.ceil(len(row.labels) / 2)
    return int(reply_starts[-1]) if len(reply_starts) else 1


def sampled_positions(share: float, context: StepContext) -> set[int]:
    """Return the positions in a whole step whose prompts the student answers itself.

    Their number is carried over from step to step, so the share holds even if a step has less than one such row.
    """
    size = context.step_size
    count = round(share * size * (context.step + 1)) - round(share * size * context.step)
    return set(np.random.default_rng([run_seed(), context.step]).permutation(size)[:count].tolist())


def validation_seed(*key: int) -> tuple[int, ...]:
    """Return the seed of a held-out prompt. It is the same in every validation, so only the weights change a score."""
    return run_seed(), _VALIDATION_SEED, *key
