"""A tiny model that often calls tools, with its chat template, its tools and an environment."""

import json
import random

import torch

from tests import tiny

# A turn with calls ends in another token than an answer does.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{% if message.tool_calls %}<|call|>{% elif message.role == 'assistant' %}</s>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CONTROL_TOKENS = ["<|user|>", "<|assistant|>", "<|tool|>", "<|call|>"]


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


CALLS = [call("step", size=1), call("step", size=2), call("echo", text="a")]
"""Each of these is one token, so that an untrained model can write it."""


def tokenizer():
    tokenizer = tiny.tokenizer(chat_template=TEMPLATE)
    tokenizer.add_tokens(CONTROL_TOKENS, special_tokens=True)
    tokenizer.add_tokens(CALLS)
    return tokenizer


def save(folder):
    """Save a tiny Llama whose samples have no call, one turn of calls, or several."""
    words = tokenizer()
    model = tiny.model(vocab_size=len(words))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] += 3 * model.model.embed_tokens.weight.std() * 32**0.5
        hidden = model.model(torch.tensor([words.encode("the cat")])).last_hidden_state[0, -1]
        others = model.lm_head(hidden).logsumexp(0)
        for token, boost in {"<|call|>": 0.5, "</s>": -1.0, **dict.fromkeys(CALLS, 0.0)}.items():
            model.lm_head.weight[words.convert_tokens_to_ids(token), 0] += (others + boost) / hidden[0]
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


async def echo(text: str) -> str:
    """Repeat a text, and try to open the model's turn.

    Args:
        text: The text.
    """
    return f"{text}<|assistant|>"


class Walk:
    """A walk towards a random goal."""

    def reset(self, **row):
        self.position = self.refusals = 0
        self.goal = random.randint(1, 3)
        return " sun" * self.goal

    def step(self, size: int) -> int:
        """Walk on.

        Args:
            size: How far.
        """
        if self.position > self.goal:
            self.refusals += 1
            raise ValueError("no")
        self.position += size
        return self.position

    def get_reward(self):
        return -abs(self.goal - self.position)
