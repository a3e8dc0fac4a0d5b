"""What `-c keep` keeps: SmolLM2-135M and its chat model learn banking77 with and without it.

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

from common import DATA, MODEL, in_own_process, machine, print_table, report, rows

RUNS = ["chat, plain", "chat, keep", "base, plain", "base, keep"]


def run(name, folder, more):
    from lit_ft.cli import main as cli
    from lit_ft.reporting.history import History
    from lit_ft.training.steps import Steps

    kind, guard = name.split(", ")[:2]
    model, task, ends = MODEL + "-Instruct" * (kind == "chat"), DATA / "continual/banking77", []
    Steps.on_train_batch_end = lambda *_: ends.append(time.process_time())
    shared = [f"--trainer.default_root_dir={folder}", "--trainer.devices=1", "--model.generation.max_new_tokens=8"]
    recipes = ["-c", "full" if name.endswith("full") else "lora", *["-c", "keep"] * (guard == "keep"), *more]
    cli(["fit", *recipes, *shared, f"--model.pretrained={model}", f"--data.train={task}"])
    cli(["test", *shared, f"--model.pretrained={folder}", f"--data.test={task}", "--data.eval_batch_size=64"])
    return {
        "exact_match": next(v for key, v in History.of_run(folder).rows[-1].items() if key.endswith("exact_match")),
        "drift": json.loads((folder / "run.json").read_text(encoding="utf-8"))["drift"]["value"],
        "step_seconds": statistics.median(b - a for a, b in itertools.pairwise(ends)),
        "lost": lost(model, folder / "model", kind),
    }


def lost(start, trained, kind):
    """For the chat model the KL divergence, and for the base model the rise of the loss on Wikipedia."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(start, padding_side="left")
    before, after = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (start, trained))
    with torch.no_grad():
        if kind == "base":
            articles = (DATA / "chat/wiki_demo.txt").read_text(encoding="utf-8").splitlines()
            ids = torch.tensor([own[:96] for one in articles if len(own := tokenizer.encode(one[:2000])) >= 96])
            return float(after(ids, labels=ids).loss - before(ids, labels=ids).loss)
        asked = [
            row["instruction"] for row in rows("instructions/seed_tasks.jsonl", 175) if not row["instances"][0]["input"]
        ]
        dialogues = [[{"role": "user", "content": text}] for text in asked[:24]]
        prompts = tokenizer.apply_chat_template(
            dialogues, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        answers, values = before.generate(**prompts, max_new_tokens=48, do_sample=False), []
        for ids, mask in zip(answers, prompts["attention_mask"], strict=True):
            prompt, reply = ids[: len(mask)][mask.bool()], ids[len(mask) :].tolist()
            reply = reply[: reply.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in reply else reply
            own = torch.tensor([[*prompt, *reply[:-1]]])
            p, q = (model(own, logits_to_keep=len(reply)).logits[0].log_softmax(-1) for model in (before, after))
            values += (p.exp() * (p - q)).sum(-1).tolist()
        return statistics.mean(values)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", default=RUNS, help='Add ", full" to a name for a full fine-tune.')
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    given, more = parser.parse_known_args()
    if given.child:
        report(**run(given.runs[0], given.child, more))
        return
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(given.jobs) as pool:

        def result(name):
            return in_own_process(__file__, "--child", Path(folder, name), *more, "--runs", name)[0]

        results = dict(zip(given.runs, pool.map(result, given.runs), strict=True))
    print(f"{machine()}\n")
    keys = ("exact_match", "lost", "drift", "step_seconds")
    lines = [[name, *(f"{found[key]:.3f}" for key in keys)] for name, found in results.items()]
    print_table(["run", "exact match", "KL, or rise of the loss", "val/drift", "seconds a step"], lines)


if __name__ == "__main__":
    main()
