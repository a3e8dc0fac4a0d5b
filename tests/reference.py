"""This is the plain PyTorch that lit-ft must equal. It uses none of lit-ft's code."""

import torch
import transformers


def load(folder, **options):
    """Load a model in plain transformers, by default in fp32 with eager attention."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "use_kernels": False, **options}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def encode(tokenizer, row):
    """Return a row's ids and labels, each `(1, tokens)`. The completion and the end token are trained."""
    prompt = tokenizer.encode(row["prompt"])
    reply = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
    return torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])


def model_loss(model, ids, labels):
    """Return the mean cross-entropy that the model itself computes."""
    return model(input_ids=ids, labels=labels, use_cache=False).loss


def train(
    model, tokenizer, rows, step_size, optimizers, epochs=1, clip=None, schedule=None, loss=model_loss, before_step=None
):
    """Train on the rows in order, one example at a time, and return each step's loss.

    A step has `step_size` rows, and each example's `loss` is weighted by its share of the step's trained tokens.
    """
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


def _trainable(model):
    """Return the trainable parameters under the names that a checkpoint uses, which lack peft's prefix."""
    return {
        name.removeprefix("base_model.model."): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def trained(model):
    """Return copies of the trainable weights, named as in a checkpoint."""
    return {name: parameter.detach().clone() for name, parameter in _trainable(model).items()}


def greedy(model, tokenizer, prompt, max_new_tokens):
    """Return the token ids of the greedy answer to a prompt, without the end token."""
    ids = torch.tensor([tokenizer.encode(prompt)])
    output = model.eval().generate(input_ids=ids, max_new_tokens=max_new_tokens, do_sample=False, pad_token_id=1)
    answer = output[0, ids.shape[1] :].tolist()
    return answer[:-1] if answer[-1] == tokenizer.eos_token_id else answer


@torch.no_grad()
def logits(model, length=12):
    """Return the model's logits for a fixed sequence, as `(1, length, vocabulary)`."""
    return model.eval()(input_ids=torch.arange(5, 5 + length)[None]).logits


def fisher(model, examples, draw=None):
    """Return the diagonal Fisher by name: the sum of the examples' squared gradients, over the same for their logits.

    An example is its ids, its labels and optionally a dict of further inputs. If there is a `draw`, the labels are
    replaced by `draw(ids, probabilities)`.
    """
    parameters = _trainable(model.eval())
    squares = dict.fromkeys(parameters, 0)
    logit_squares = 0
    for ids, labels, *extra_inputs in examples:
        is_trained = labels[0, 1:] != -100
        scores = model(input_ids=ids, use_cache=False, **dict(*extra_inputs)).logits[0, :-1][is_trained]
        targets = draw(ids, scores.detach().softmax(-1)) if draw else labels[0, 1:][is_trained]
        loss = torch.nn.functional.cross_entropy(scores, targets, reduction="sum")

        grad_logits, *gradients = torch.autograd.grad(loss, [scores, *parameters.values()], materialize_grads=True)
        for name, gradient in zip(parameters, gradients, strict=True):
            squares[name] = squares[name] + gradient**2
        logit_squares += grad_logits.square().sum()
    return {name: square / logit_squares for name, square in squares.items()}
