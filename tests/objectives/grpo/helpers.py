"""A tiny model whose samples end at different lengths, and short GRPO runs of it."""

import torch

from lit_ft import GRPO, CausalLM, FineTuneData
from tests import tiny

LR = 0.05
SGD = {"name": "sgd", "lr": LR, "schedule": "constant", "warmup": 0, "weight_decay": 0}
PROMPTS = [{"id": row["id"], "prompt": row["prompt"]} for row in tiny.rows(6)]


def save_talker(folder):
    """Save a tiny Llama that ends about every fifth token."""
    model, tokenizer = tiny.model(), tiny.tokenizer()
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] += 3 * model.model.embed_tokens.weight.std() * 32**0.5
        hidden = model.model(torch.tensor([tokenizer.encode(PROMPTS[0]["prompt"])])).last_hidden_state[0, -1]
        model.lm_head.weight[tokenizer.eos_token_id, 0] += (model.lm_head(hidden).logsumexp(0) - 1.4) / hidden[0]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def objective(rewards, **options):
    return GRPO(rewards, **{"num_generations": 4, "max_completion_length": 5, **options})


def fit(base, grpo, rows=PROMPTS, folder=None, model=None, data=None, ckpt_path=None, **trainer):
    """Train with SGD on three prompts a step, and return the module."""
    module = CausalLM(base, objective=grpo, **{"optim": SGD, "generation": {"max_new_tokens": 2}, **(model or {})})
    datamodule = FineTuneData(rows, **{"batch_size": 3, **(data or {})})
    tiny.trainer(folder, **trainer).fit(module, datamodule, ckpt_path=ckpt_path)
    return module
