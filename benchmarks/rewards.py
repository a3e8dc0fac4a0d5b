"""Measure what GRPO teaches SmolLM2-135M under LoRA, on generated tasks, by the reward on held-out prompts.

`words` asks the chat model for the first word of a list, and `shuffled` is the same run with each step's rewards dealt
out at random. `orders` and `stock` start with a few supervised steps, and then use the same rows as prompts. An answer
in `stock` is a number that only a tool knows.
"""

import argparse
import json
import random
import runpy
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from common import MODEL, ROOT, machine, print_table
from lightning import Trainer, seed_everything
from transformers.utils import get_json_schema

from lit_ft import GRPO, CausalLM, FineTuneData
from lit_ft.common.console import quieten_dependencies

CHAT_MODEL = f"{MODEL}-Instruct"
PROMPTS_PER_STEP = 4
right_word = runpy.run_path(str(ROOT / "examples/rewards.py"))["right_word"]


def trainer(**options):
    return Trainer(
        devices=1, logger=False, enable_checkpointing=False, default_root_dir=tempfile.mkdtemp(dir="."), **options
    )


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def reward_before_and_after(model, train_rows, held_out, steps, scored_by=None):
    """Train a GRPO module, and return the held-out reward before and after, and the seconds that training took."""

    def held_out_reward():
        data = FineTuneData(val={"held_out": held_out}, batch_size=8)
        [scores] = trainer().validate(model, data, verbose=False)
        return scores[f"val/held_out/{scored_by or 'reward'}"]

    before = held_out_reward()
    started = time.perf_counter()
    Trainer(devices=1, max_steps=steps, barebones=True).fit(
        model, FineTuneData(train_rows, batch_size=PROMPTS_PER_STEP)
    )
    seconds = time.perf_counter() - started
    return before, held_out_reward(), seconds


def words(args, rewards=(right_word,), weights=None):
    runpy.run_path(str(ROOT / "examples/make_samples.py"))
    objective = GRPO(list(rewards), weights, max_completion_length=16)
    model = CausalLM(CHAT_MODEL, lora={"r": 16}, objective=objective, optim={"lr": args.lr})
    held_out = read_rows("samples/words/test.jsonl") + read_rows("samples/words/val.jsonl")
    return reward_before_and_after(model, "samples/words/train.jsonl", held_out, args.steps, "reward_right_word")


def shuffled(args):
    rng = random.Random(0)

    def dealt_at_random(**kwargs):
        rewards = right_word(**kwargs)
        return rng.sample(rewards, len(rewards))

    return words(args, (right_word, dealt_at_random), [0, 1])


def supervised_start(base, rows, steps, **options):
    """Take some supervised steps, and return the folder of the adapter."""
    start = trainer(max_steps=steps)
    model = CausalLM(base, lora={"r": 16}, optim={"lr": 2e-3}, generation={"max_new_tokens": 1}, **options)
    start.fit(model, FineTuneData(rows))
    return str(Path(start.default_root_dir, "model"))


def orders(args):
    rows = read_rows(ROOT / "examples/orders.jsonl")
    held_out, train_rows = rows[:24], rows[24:]
    adapter = supervised_start(MODEL, train_rows, args.supervised_steps)
    model = CausalLM(adapter, objective=GRPO("json_match", max_completion_length=36), optim={"lr": args.lr})
    return reward_before_and_after(model, train_rows, held_out, args.steps)


def count_stock(item: str) -> int:
    """Count an item.

    Args:
        item: Its name.
    """
    return random.Random(item).randint(10, 99)


def stock_dialogue(item):
    """Return a question about an item, a call of the tool, its result and the answer."""
    call = {"type": "function", "function": {"name": "count_stock", "arguments": {"item": item}}}
    messages = [
        {"role": "user", "content": f"How much {item} is left?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "count_stock", "content": str(count_stock(item))},
        {"role": "assistant", "content": str(count_stock(item))},
    ]
    return {"messages": messages, "tools": [get_json_schema(count_stock)]}


def stock(args):
    colours = ["red", "green", "blue", "white", "black", "grey", "brown", "pink", "yellow", "purple"]
    goods = ["paint", "paper", "wool", "silk", "glass", "ink", "rope", "wax", "chalk", "felt", "tape", "clay"]
    rows = [stock_dialogue(f"{colour} {good}") for colour in colours for good in goods]
    random.Random(0).shuffle(rows)
    held_out, train_rows = rows[:16], rows[16:]

    adapter = supervised_start(MODEL, train_rows, args.supervised_steps, chat_template="builtin")
    objective = GRPO("exact_match", max_completion_length=64, tools=[count_stock], max_tool_calling_iterations=1)
    model = CausalLM(adapter, objective=objective, optim={"lr": args.lr})
    return reward_before_and_after(model, train_rows, held_out, args.steps)


TASKS = {"words": words, "shuffled": shuffled, "orders": orders, "stock": stock}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=f"Any of {', '.join(TASKS)}.")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--supervised-steps", type=int, default=12)
    parser.add_argument("--lr", type=float, help="GRPO's learning rate, if not the default.")
    args = parser.parse_args()
    quieten_dependencies()

    lines = []
    for task in args.tasks:
        seed_everything(0)
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            before, after, seconds = TASKS[task](args)
        lines.append([task, args.steps, f"{before:.2f}", f"{after:.2f}", f"{seconds:.0f}"])
        print(lines[-1], flush=True)
    print(machine())
    print_table(["task", "steps", "reward before", "after", "seconds"], lines)
