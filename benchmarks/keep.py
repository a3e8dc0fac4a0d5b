"""Measure what `-c keep` keeps and what `-c recover` brings back, as SmolLM2-135M or its chat model learns a task.

The KL divergences are plain transformers', over the whole vocabulary, on questions that neither the guard nor `Drift`
has. Each run has one thread, and a step's time is the median of the processor's time.
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

from common import DATA, MODEL, machine, print_table, report, rows, run_in_child_process, wikipedia_articles

RUNS = ["chat, plain", "chat, keep", "chat, recover", "base, plain", "base, keep"]
ARTICLE_TOKENS = 96
SHORT_QUESTIONS = [
    "What should I call my bakery?",
    "Where do penguins live?",
    "Give me a word that rhymes with light.",
    "How do I get a coffee stain out of a shirt?",
    "Hi there, how are you?",
    "Name a famous composer.",
    "When did the Second World War end?",
    "I can't decide between tea and coffee.",
    "Suggest a gift for my grandmother.",
    "What does HTML stand for?",
    "Are whales fish?",
    "Write a slogan for a bicycle shop.",
]
COLUMNS = {
    "exact_match": "exact match",
    "lost": "KL, or rise of the loss",
    "first_token": "first token",
    "after_task": "after the task",
    "drift": "val/drift",
    "step_seconds": "seconds a step",
}


def folder_of(name, args):
    return args.keep / "_".join([*name.split(", "), args.task, str(args.steps or "epoch")])


def run(name, args, fit_options):
    """Train and test the named run, and return its score, its step time and what the model lost."""
    from lit_ft.cli import main as cli
    from lit_ft.reporting.history import History
    from lit_ft.training.step_control import StepControl

    kind, guard = name.split(", ")[:2]
    model = f"{MODEL}-Instruct" if kind == "chat" else MODEL
    task, folder = DATA / "continual" / args.task, folder_of(name, args)
    if guard == "recover":
        options = ["-c", "recover", f"--model.pretrained={folder_of(name.replace(guard, 'plain'), args)}"]
    else:
        options = ["-c", "full" if name.endswith("full") else "lora", f"--model.pretrained={model}"]
        options += ["-c", "keep"] if guard == "keep" else []
        options += [f"--trainer.max_steps={args.steps}"] if args.steps else []

    step_ends = []
    StepControl.on_train_batch_end = lambda *_: step_ends.append(time.process_time())
    shared = [f"--trainer.default_root_dir={folder}", "--trainer.devices=1", "--model.generation.max_new_tokens=8"]
    cli(["fit", *options, *fit_options, *shared, f"--data.train={task}"])
    figures = {
        "drift": json.loads((folder / "run.json").read_text(encoding="utf-8"))["drift"]["value"],
        "step_seconds": statistics.median(end - start for start, end in itertools.pairwise(step_ends)),
    }
    if not args.steps:
        cli(["test", *shared, f"--model.pretrained={folder}", f"--data.test={task}", "--data.eval_batch_size=64"])
        scores = History.from_run_folder(folder).records[-1]
        figures["exact_match"] = next(value for key, value in scores.items() if key.endswith("exact_match"))
    return figures | measure_forgetting(model, folder / "model", kind, args)


def measure_forgetting(starting_model, trained_model, kind, args):
    """Return the KL divergences for the chat model, and the rise of the loss on Wikipedia for the base model."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(starting_model, padding_side="left")
    before = AutoModelForCausalLM.from_pretrained(starting_model, dtype=torch.float32)
    after = AutoModelForCausalLM.from_pretrained(trained_model, dtype=torch.float32)
    with torch.no_grad():
        if kind == "base":
            return {"lost": rise_of_wikipedia_loss(before, after, tokenizer)}

        tasks = rows("instructions/seed_tasks.jsonl", 175)
        instructions = [task["instruction"] for task in tasks if not task["instances"][0]["input"]]
        fresh = [[{"role": "user", "content": text}] for text in [*instructions[:12], *SHORT_QUESTIONS]]
        after_task = [
            [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}, *question]
            for row, question in zip(rows(f"continual/{args.task}/test.jsonl", len(fresh)), fresh, strict=True)
        ]
        figures = {
            "first_token": divergence_at_first_token(before, after, tokenizer, fresh),
            "after_task": divergence_at_first_token(before, after, tokenizer, after_task),
        }
        if args.whole_answers:
            figures["lost"] = divergence_on_answers(before, after, tokenizer, instructions[:24])
        return figures


def rise_of_wikipedia_loss(before, after, tokenizer):
    """Return how much higher the loss of `after` is than that of `before`, on the openings of Wikipedia articles."""
    import torch

    articles = [tokenizer.encode(text[:2000]) for text in wikipedia_articles()]
    ids = torch.tensor([tokens[:ARTICLE_TOKENS] for tokens in articles if len(tokens) >= ARTICLE_TOKENS])
    return float(after(ids, labels=ids).loss - before(ids, labels=ids).loss)


def last_divergences(before, after, ids, count):
    """Return KL(before || after) at the last `count` positions of one sequence."""
    log_before = before(ids, logits_to_keep=count).logits[0].log_softmax(-1)  # (count, vocabulary)
    log_after = after(ids, logits_to_keep=count).logits[0].log_softmax(-1)
    return (log_before.exp() * (log_before - log_after)).sum(-1).tolist()


def divergence_at_first_token(before, after, tokenizer, dialogues):
    """Return the mean KL(before || after) at the first token of the replies to some dialogues."""
    divergences = []
    for dialogue in dialogues:
        prompt = tokenizer.apply_chat_template(dialogue, add_generation_prompt=True, return_tensors="pt")
        divergences += last_divergences(before, after, prompt["input_ids"], 1)
    return statistics.mean(divergences)


def divergence_on_answers(before, after, tokenizer, instructions):
    """Return the mean KL(before || after) over the tokens of the answers that `before` gives to the instructions."""
    import torch

    dialogues = [[{"role": "user", "content": text}] for text in instructions]
    prompts = tokenizer.apply_chat_template(dialogues, add_generation_prompt=True, padding=True, return_tensors="pt")
    outputs = before.generate(**prompts, max_new_tokens=48, do_sample=False)

    divergences = []
    for output, mask in zip(outputs, prompts["attention_mask"], strict=True):
        prompt = output[: len(mask)][mask.bool()]
        reply = output[len(mask) :].tolist()
        if tokenizer.eos_token_id in reply:
            reply = reply[: reply.index(tokenizer.eos_token_id) + 1]
        divergences += last_divergences(before, after, torch.tensor([[*prompt, *reply[:-1]]]), len(reply))
    return statistics.mean(divergences)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", nargs="+", default=RUNS, help='Add ", full" to a name for a full fine-tune.')
    parser.add_argument("--task", default="banking77")
    parser.add_argument("--steps", type=int, help="In place of an epoch. Such a run is not tested.")
    parser.add_argument("--whole_answers", action="store_true", help="Also measure the KL over whole answers.")
    parser.add_argument("--keep", type=Path, help="A folder for the runs. `recover` starts from the plain run there.")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args, fit_options = parser.parse_known_args()
    if args.child:
        report(**run(args.runs[0], args, fit_options))
        return

    os.environ["OMP_NUM_THREADS"] = "1"
    lines = []
    with tempfile.TemporaryDirectory() as temporary:
        options = [f"--task={args.task}", f"--keep={args.keep or temporary}", *fit_options]
        options += [f"--steps={args.steps}"] * bool(args.steps) + ["--whole_answers"] * args.whole_answers
        for name in args.runs:
            [result] = run_in_child_process(__file__, "--child", *options, "--runs", name)
            lines.append([name, *(f"{result[key]:.3f}" if key in result else "" for key in COLUMNS)])

    print(f"{machine()}\n")
    print_table(["run", *COLUMNS.values()], lines)


if __name__ == "__main__":
    main()
