"""What is kept of a step's samples to train on, for one optimizer step or for several."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor

from lit_ft.common.batch import IGNORE, MAIN, Batch, Encoded, Totals
from lit_ft.compute.engine import Engine
from lit_ft.compute.output import output_of
from lit_ft.generation.rollouts import Rollout
from lit_ft.objectives.step_context import StepContext


@dataclass
class TrainedSample:
    """A sample that adds to the gradient."""

    position: int
    """The place of its prompt in the step."""
    rollout: Rollout
    advantage: float
    old_log_probs: list[float] | None = None
    """Each sampled token's log-probability under the weights that sampled it, if later weights train on it too."""

    def as_sequence(self, prompt: Encoded) -> Encoded:
        """Return the prompt and the sample as one sequence, with the fields that the loss reads."""
        sequence = self.rollout.after(prompt)
        sequence.fields = {
            "advantage": self.advantage,
            "sampler_log_probs": _at_labels(self.rollout.log_probs, sequence),
        }
        if self.old_log_probs is not None:
            sequence.fields["old_log_probs"] = _at_labels(self.old_log_probs, sequence)
        return sequence


@dataclass
class Experience:
    """One draw of samples over all ranks. It is the same on each, so a resume may divide the step in another way."""

    samples: list[TrainedSample]
    totals: Totals
    """The divisors of the loss, in which the samples that need no pass count too."""
    metrics: dict[str, float]

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild an experience from the result of `to_dict`."""
        samples = [TrainedSample(**sample | {"rollout": Rollout(**sample["rollout"])}) for sample in stored["samples"]]
        return cls(samples, stored["totals"], stored["metrics"])

    def to_dict(self) -> dict[str, object]:
        """Return the experience as plain values, for a checkpoint."""
        return asdict(self)

    def sequences_of(self, prompts: Mapping[int, Encoded]) -> dict[int, Encoded]:
        """Return the sequences of the samples of some prompts, by each sample's index in `samples`."""
        return {
            index: sample.as_sequence(prompts[sample.position])
            for index, sample in enumerate(self.samples)
            if sample.position in prompts
        }

    def record_old_log_probs(self, prompts: Mapping[int, Encoded], context: StepContext, temperature: float) -> None:
        """Score the samples with the present weights. All ranks call this together, each with its own prompts.

        The sampler's own log-probabilities would not do. They are rounded differently, or are another engine's.
        """
        engine = context.engine
        sequences = self.sequences_of(prompts)
        sample_indices = list(sequences)

        on_rank = {}
        for batch in engine.passes(context.collate([[sequence] for sequence in sequences.values()])):
            log_probs = engine.infer(partial(_log_probs, engine, batch, temperature)).cpu()
            by_sequence = log_probs.split(batch.trained.sum(1).tolist())
            for group, stream, values in zip(batch.groups, batch.streams, by_sequence, strict=True):
                if stream == MAIN:
                    on_rank[sample_indices[group]] = values.tolist()

        for of_rank in engine.backend.all_gather_object(on_rank):
            for index, old_log_probs in of_rank.items():
                self.samples[index].old_log_probs = old_log_probs


def _log_probs(engine: Engine, batch: Batch, temperature: float) -> Tensor:
    """Return the log-probabilities of a batch's trained tokens, (tokens,), under the model's present weights."""
    return output_of(engine.network, batch).log_probs_at(temperature)


def _at_labels(values: Sequence[float], sequence: Encoded) -> list[float]:
    """Spread one value for each trained token over all of a sequence's tokens, with 0 at the others."""
    spread = np.zeros(len(sequence.labels))
    spread[np.array(sequence.labels) != IGNORE] = values
    return spread.tolist()
