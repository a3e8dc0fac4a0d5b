"""Multiple-choice questions, scored as lm-evaluation-harness does."""

import numpy as np
import torch

from lit_ft.common.batch import Batch
from lit_ft.compute.output import ModelOutput
from lit_ft.objectives.objective import Objective, Terms


class MultipleChoice(Objective):
    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        is_right = batch.sequence_field("is_right").bool().numpy()
        characters = batch.sequence_field("characters").long().numpy()
        scores = output.sequence_log_probs.cpu().numpy()
        questions = [np.flatnonzero(batch.groups == group) for group in np.unique(batch.groups)]

        def hits(values: np.ndarray) -> torch.Tensor:
            return torch.tensor([bool(is_right[own[values[own].argmax()]]) for own in questions])

        return {
            "loss": (torch.tensor(-scores[is_right], device=output.device), "rows"),
            "accuracy": (hits(scores), "rows"),
            "accuracy_norm": (hits(scores / characters), "rows"),
        }
