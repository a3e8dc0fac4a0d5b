"""The preference and distillation losses of one step, one sequence at a time, in plain PyTorch."""

import torch
from torch.nn.functional import logsigmoid

from tests import reference, tiny


def log_prob(model, prompt, answer):
    """The answer's summed log-probability, and its length."""
    ids, labels = reference.encode(tiny.tokenizer(), {"prompt": prompt, "completion": answer})
    length = int((labels != -100).sum())
    return -model(input_ids=ids, labels=labels, use_cache=False).loss * length, length


def of_pairs(name, model, start, rows):
    losses, chosen = [], []
    for row in rows:
        (c, n_c), (r, n_r) = (log_prob(model, row["prompt"], row[side]) for side in ("chosen", "rejected"))
        c0, r0 = (log_prob(start, row["prompt"], row[side])[0].detach() for side in ("chosen", "rejected"))
        odds = [x - torch.log1p(-x.exp()) for x in (c / n_c, r / n_r)]
        loss_by_name = {
            "dpo": -logsigmoid(0.1 * (c - c0 - r + r0)),
            "ipo": ((c - c0) / n_c - (r - r0) / n_r - 5) ** 2,
            "orpo": -0.1 * logsigmoid(odds[0] - odds[1]),
            "simpo": -logsigmoid(2 * (c / n_c - r / n_r) - 0.5),
        }
        losses.append(loss_by_name[name.removesuffix("+sft")])
        chosen.append((-c, n_c))
    supervised = sum(value for value, _ in chosen) / sum(length for _, length in chosen)
    return torch.stack(losses).mean() + {"orpo": 1, "dpo+sft": 0.3}.get(name, 0) * supervised


def kto(model, start, rows):
    def ratio(prompt, answer):
        return log_prob(model, prompt, answer)[0] - log_prob(start, prompt, answer)[0].detach()

    others = [ratio(row["prompt"], rows[at - 1]["completion"]) for at, row in enumerate(rows)]
    baseline = torch.stack(others).mean().clamp(min=0).detach()
    losses = []
    for row in rows:
        weight, sign = (1.5, 1) if row["label"] else (1, -1)
        losses.append(weight * torch.sigmoid(0.1 * sign * (baseline - ratio(row["prompt"], row["completion"]))))
    return torch.stack(losses).mean()


def divergences(name, logits, teacher_logits, heat=1.0, beta=0.5):
    """Return the divergence at each position, times the square of the temperature."""
    q, p = (logits / heat).softmax(-1), (teacher_logits.detach() / heat).softmax(-1)
    m = beta * p + (1 - beta) * q
    pairs = {"forward": [(1, p, q)], "reverse": [(1, q, p)], "jsd": [(beta, p, m), (1 - beta, q, m)]}[name]
    return heat**2 * sum(share * (a * (a / b).log()).sum(-1) for share, a, b in pairs)


def distill(divergence, model, teacher, rows, heat=2.0, weight=0.7):
    total, tokens = 0, 0
    for row in rows:
        ids, labels = reference.encode(tiny.tokenizer(), row)
        trained, size = labels[0, 1:] != -100, model.config.vocab_size
        logits = model(input_ids=ids).logits[0, :-1][trained]
        wanted = teacher(input_ids=ids).logits[0, :-1][trained]
        total += weight * divergences(divergence, logits, wanted[:, :size], heat).sum()
        total += (1 - weight) * torch.nn.functional.cross_entropy(logits, labels[0, 1:][trained], reduction="sum")
        tokens += int(trained.sum())
    return total / tokens


def train(model, steps, loss, lr):
    """Returns each step's loss."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr), []
    for rows in steps:
        value = loss(rows)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.item())
    return losses
