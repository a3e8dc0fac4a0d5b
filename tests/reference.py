"""The plain PyTorch that lit-ft must equal. It uses none of lit-ft's code."""

import torch
import transformers


def load(folder, **options):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False, **options}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def encode(tokenizer, row):
    prompt = tokenizer.encode(row["prompt"])
    reply = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
    return torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])


def own_loss(model, ids, labels):
    return model(input_ids=ids, labels=labels, use_cache=False).loss


def train(
    model, tokenizer, rows, step_size, optimizers, epochs=1, clip=None, schedule=None, loss=own_loss, before_step=None
):
    """One example at a time, in order. Returns each step's loss."""
    model.train()
    losses = []
    for start in list(range(0, len(rows), step_size)) * epochs:
        examples = [encode(tokenizer, row) for row in rows[start : start + step_size]]
        counts = [int((labels != -100).sum()) for _, labels in examples]
        losses.append(0.0)
        for (ids, labels), count in zip(examples, counts, strict=True):
            share = loss(model, ids, labels) * count / sum(counts)
            share.backward()
            losses[-1] += share.item()
        if before_step:
            before_step()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        if schedule:
            schedule.step()
    return losses


def trained(model):
    """Named as in a checkpoint."""
    named = ((name.removeprefix("base_model.model."), p) for name, p in model.named_parameters() if p.requires_grad)
    return {name: parameter.detach().clone() for name, parameter in named}


def greedy(model, tokenizer, prompt, max_new_tokens):
    ids = torch.tensor([tokenizer.encode(prompt)])
    output = model.eval().generate(input_ids=ids, max_new_tokens=max_new_tokens, do_sample=False, pad_token_id=1)
    new = output[0, ids.shape[1] :].tolist()
    return new[:-1] if new[-1] == tokenizer.eos_token_id else new


@torch.no_grad()
def logits(model, length=12):
    return model.eval()(input_ids=torch.arange(5, 5 + length)[None]).logits


def fisher(model, examples, draw=None):
    """Each example's squared gradient, over the same for its logits. `draw(ids, probabilities)` replaces its labels."""
    named = {n.removeprefix("base_model.model."): p for n, p in model.eval().named_parameters() if p.requires_grad}
    squares, scale = dict.fromkeys(named, 0), 0
    for ids, labels, *more in examples:
        trained = labels[0, 1:] != -100
        scores = model(input_ids=ids, use_cache=False, **dict(*more)).logits[0, :-1][trained]
        targets = draw(ids, scores.detach().softmax(-1)) if draw else labels[0, 1:][trained]
        loss = torch.nn.functional.cross_entropy(scores, targets, reduction="sum")
        grad, *gradients = torch.autograd.grad(loss, [scores, *named.values()], materialize_grads=True)
        squares = {name: squares[name] + gradient**2 for name, gradient in zip(named, gradients, strict=True)}
        scale += grad.square().sum()
    return {name: square / scale for name, square in squares.items()}
