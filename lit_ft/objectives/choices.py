"""Multiple-choice questions, scored as lm-evaluation-harness does."""

import numpy as np
import torch
from torch import Tensor

from lit_ft.common.batch import Batch
from lit_ft.compute.output import ModelOutput
from lit_ft.objectives.objective import Objective, Terms


class MultipleChoice(Objective):
    """Scores questions by whether the right choice is the likeliest.

    Each choice is one sequence of the batch, and `batch.groups` says which question it belongs to.
    """

    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        """Return the right choices' negative log-probability, and two accuracies.

        `accuracy` ranks the choices by log-probability, and `accuracy_norm` by log-probability per character.
        """
        is_right = batch.sequence_field("is_right").bool().numpy()
        characters = batch.sequence_field("characters").long().numpy()
        log_probs = output.sequence_log_probs.cpu().numpy()
        questions = [np.flatnonzero(batch.groups == group) for group in np.unique(batch.groups)]

        def is_best_right(scores: np.ndarray) -> Tensor:
            """Return for each question whether the choice with the highest score is right."""
            best_choices = [choices[scores[choices].argmax()] for choices in questions]
            return torch.tensor([bool(is_right[choice]) for choice in best_choices])

        return {
            "loss": (torch.tensor(-log_probs[is_right], device=output.device), "rows"),
            "accuracy": (is_best_right(log_probs), "rows"),
            "accuracy_norm": (is_best_right(log_probs / characters), "rows"),
        }
