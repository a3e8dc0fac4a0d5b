"""Multiple-choice questions, scored as lm-evaluation-harness does."""

import numpy as np
import torch

from lit_ft.common.batch import Batch
from lit_ft.compute.output import ModelOutput
from lit_ft.objectives.objective import Objective, Terms


class MultipleChoice(Objective):
    def __call__(self, output: ModelOutput, batch: Batch) -> Terms:
        roles = np.array([role.split() for role in batch.roles]).reshape(-1, 2)
        is_right, characters, scores = (
            roles[:, 0] == "right",
            roles[:, 1].astype(int),
            output.sequence_log_probs.cpu().numpy(),
        )
        questions = [np.flatnonzero(batch.groups == group) for group in np.unique(batch.groups)]

        def hits(values: np.ndarray) -> torch.Tensor:
            return torch.tensor([bool(is_right[own[values[own].argmax()]]) for own in questions])

        return {
            "loss": (torch.tensor(-scores[is_right], device=output.device), "rows"),
            "accuracy": (hits(scores), "rows"),
            "accuracy_norm": (hits(scores / characters), "rows"),
        }
