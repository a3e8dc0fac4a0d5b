"""Measure what `-c keep` keeps: SmolLM2-135M and its chat model learn banking77 with and without it.

The KL divergence is plain transformers', over the whole vocabulary, on the starting model's answers to prompts that
the guard never saw. Each run has one thread, and a step's time is the median of the processor's time.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import DATA, MODEL, machine, print_table, report, rows, run_in_child_process, wikipedia_articles

RUNS = ["chat, plain", "chat, keep", "base, plain", "base, keep"]
TASK = DATA / "continual/banking77"
ARTICLE_TOKENS = 96


def run(name, folder, fit_options):
    """Train and test the named run in `folder`, and return its score, its step time and what the model lost."""
    from lit_ft.cli import main as cli
    from lit_ft.reporting.history import History
    from lit_ft.training.step_control import StepControl

    kind, guard = name.split(", ")[:2]
    model = f"{MODEL}-Instruct" if kind == "chat" else MODEL
    recipes = ["-c", "full" if name.endswith("full") else "lora"]
    if guard == "keep":
        recipes += ["-c", "keep"]

    step_ends = []
    StepControl.on_train_batch_end = lambda *_: step_ends.append(time.process_time())
    shared = [f"--trainer.default_root_dir={folder}", "--trainer.devices=1", "--model.generation.max_new_tokens=8"]
    cli(["fit", *recipes, *fit_options, *shared, f"--model.pretrained={model}", f"--data.train={TASK}"])
    cli(["test", *shared, f"--model.pretrained={folder}", f"--data.test={TASK}", "--data.eval_batch_size=64"])

    scores = History.from_run_folder(folder).records[-1]
    return {
        "exact_match": next(value for key, value in scores.items() if key.endswith("exact_match")),
        "drift": json.loads((folder / "run.json").read_text(encoding="utf-8"))["drift"]["value"],
        "step_seconds": statistics.median(end - start for start, end in itertools.pairwise(step_ends)),
        "lost": measure_forgetting(model, folder / "model", kind),
    }


def measure_forgetting(starting_model, trained_model, kind):
    """Return the KL divergence for the chat model, and the rise of the loss on Wikipedia for the base model."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(starting_model, padding_side="left")
    before = AutoModelForCausalLM.from_pretrained(starting_model, dtype=torch.float32)
    after = AutoModelForCausalLM.from_pretrained(trained_model, dtype=torch.float32)
    with torch.no_grad():
        if kind == "base":
            return rise_of_wikipedia_loss(before, after, tokenizer)
        return divergence_on_answers(before, after, tokenizer)


def rise_of_wikipedia_loss(before, after, tokenizer):
    """Return how much higher the loss of `after` is than that of `before`, on the openings of Wikipedia articles."""
    import torch

    articles = [tokenizer.encode(text[:2000]) for text in wikipedia_articles()]
    ids = torch.tensor([tokens[:ARTICLE_TOKENS] for tokens in articles if len(tokens) >= ARTICLE_TOKENS])
    return float(after(ids, labels=ids).loss - before(ids, labels=ids).loss)


def divergence_on_answers(before, after, tokenizer):
    """Return the mean KL(before || after) over the tokens of the answers that `before` gives to 24 instructions."""
    import torch

    tasks = rows("instructions/seed_tasks.jsonl", 175)
    instructions = [task["instruction"] for task in tasks if not task["instances"][0]["input"]]
    dialogues = [[{"role": "user", "content": text}] for text in instructions[:24]]
    prompts = tokenizer.apply_chat_template(dialogues, add_generation_prompt=True, padding=True, return_tensors="pt")
    outputs = before.generate(**prompts, max_new_tokens=48, do_sample=False)

    divergences = []
    for output, mask in zip(outputs, prompts["attention_mask"], strict=True):
        prompt = output[: len(mask)][mask.bool()]
        reply = output[len(mask) :].tolist()
        if tokenizer.eos_token_id in reply:
            reply = reply[: reply.index(tokenizer.eos_token_id) + 1]

        ids = torch.tensor([[*prompt, *reply[:-1]]])
        log_before = before(ids, logits_to_keep=len(reply)).logits[0].log_softmax(-1)  # (reply tokens, vocabulary)
        log_after = after(ids, logits_to_keep=len(reply)).logits[0].log_softmax(-1)
        divergences += (log_before.exp() * (log_before - log_after)).sum(-1).tolist()
    return statistics.mean(divergences)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", default=RUNS, help='Add ", full" to a name for a full fine-tune.')
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    args, fit_options = parser.parse_known_args()
    if args.child:
        report(**run(args.runs[0], args.child, fit_options))
        return

    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(args.jobs) as pool:

        def run_in_child(name):
            return run_in_child_process(__file__, "--child", Path(folder, name), *fit_options, "--runs", name)[0]

        results = dict(zip(args.runs, pool.map(run_in_child, args.runs), strict=True))

    print(f"{machine()}\n")
    keys = ("exact_match", "lost", "drift", "step_seconds")
    lines = [[name, *(f"{result[key]:.3f}" for key in keys)] for name, result in results.items()]
    print_table(["run", "exact match", "KL, or rise of the loss", "val/drift", "seconds a step"], lines)


if __name__ == "__main__":
    main()
