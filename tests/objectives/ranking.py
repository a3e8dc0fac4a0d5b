"""A user's objective, and the plain loop that it must equal."""

import torch
import torch.nn.functional as F

from lit_ft import Objective
from tests import reference, tiny


class Ranking(Objective):
    rows = "pairs"

    def __call__(self, output, batch):
        scores = output.sequence_log_probs / output.lengths
        gap = scores[batch.chosen] - scores[batch.rejected]
        likelihood = -output.sequence_log_probs[batch.chosen]
        return {"loss": [(F.softplus(-gap), "pairs"), (0.1 * likelihood, "chosen_tokens")], "right": (gap > 0, "pairs")}


def pairs(count, seed=0):
    both = zip(tiny.rows(count, seed), tiny.rows(count, seed + 1), strict=True)
    return [{"prompt": a["prompt"], "chosen": a["completion"], "rejected": b["completion"]} for a, b in both]


def log_probs(model, rows, role):
    """Each answer's summed log-probability and its length, from one forward pass for each."""
    examples = [reference.encode(tiny.tokenizer(), {"prompt": row["prompt"], "completion": row[role]}) for row in rows]
    lengths = torch.stack([(labels != -100).sum() for _, labels in examples])
    return -torch.stack([reference.model_loss(model, *example) for example in examples]) * lengths, lengths


def plain_ranking(model, rows):
    (chosen, n_chosen), (rejected, n_rejected) = (log_probs(model, rows, role) for role in ("chosen", "rejected"))
    gap = chosen / n_chosen - rejected / n_rejected
    return F.softplus(-gap).mean() - 0.1 * chosen.sum() / n_chosen.sum(), (gap > 0).float().mean()


def verdicts(count):
    """Prompts and answers of equal length, so that no mismatched pair is cut."""
    words = [f" {word}" for word in tiny.WORDS]
    return [
        {"prompt": "the" + words[at] + words[at + 2], "completion": words[at % 3] * (1 + at % 2), "label": at % 4 != 1}
        for at in range(count)
    ]
