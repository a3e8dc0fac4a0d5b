"""Time GRPO steps of SmolLM2-135M-Instruct under LoRA, sampling included, beside TRL's `GRPOTrainer`.

The task is to pick a word of some kind out of three. Both tools get the same prompts in the same order, and the same
reward, optimizer and loss. Each has a process of its own, and turns alternate. The first step is not timed.
"""

import argparse
import itertools
import random
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

from common import MODEL, machine, print_table, report, run_in_child_process
from speed import LORA, now, peer_options

CHAT_MODEL = f"{MODEL}-Instruct"
SAMPLES = 8
LR = 1e-4
WORDS = {
    "a fruit": ["apple", "banana", "cherry", "grape", "lemon", "mango", "peach", "pear"],
    "an animal": ["horse", "tiger", "rabbit", "sheep", "whale", "eagle", "snake", "mouse"],
    "a colour": ["blue", "green", "yellow", "purple", "black", "white", "brown", "pink"],
    "a country": ["France", "Japan", "Brazil", "Canada", "Egypt", "India", "Spain", "Kenya"],
    "a tool": ["hammer", "wrench", "drill", "shovel", "chisel", "pliers", "ladder", "scissors"],
}


class Workload(NamedTuple):
    """The size of a run, and TRL's fastest set-up for it on a CPU."""

    has_glossary: bool
    prompts: int
    """The number in each step."""
    steps: int
    trl_micro_batch: int
    trl_continuous_batching: bool


WORKLOADS = {
    "short": Workload(has_glossary=False, prompts=4, steps=3, trl_micro_batch=8, trl_continuous_batching=False),
    "long": Workload(has_glossary=True, prompts=2, steps=2, trl_micro_batch=1, trl_continuous_batching=True),
}


def questions(workload):
    """Return a row for each prompt of the run. With a glossary, all begin with the same long system message."""
    glossary = " ".join(f'The word "{word}" is the name of {kind}.' for kind in WORDS for word in WORDS[kind])
    system = [{"role": "system", "content": glossary}] if workload.has_glossary else []

    rng = random.Random(0)
    rows = []
    for _ in range(workload.prompts * workload.steps):
        choices = {kind: rng.choice(WORDS[kind]) for kind in rng.sample(list(WORDS), 3)}
        kind = rng.choice(list(choices))
        question = f"Which of these is {kind}: {', '.join(choices.values())}? Answer with that word alone."
        messages = [*system, {"role": "user", "content": question}]
        rows.append({"prompt": messages, "choices": list(choices.values()), "right": choices[kind]})
    return rows


class Log:
    """Gives both tools their reward, and notes what happens in each step."""

    def __init__(self, clock):
        self.clock = clock
        self.step_ends = []
        self.rewards = []
        self.lengths = []

    def picks_the_word(self, completions, completion_ids, choices, right, **_):
        """Return 1 for each completion that has the right word and neither of the others, and otherwise 0."""
        rewards = []
        for [reply], words, right_word in zip(completions, choices, right, strict=True):
            named = [word for word in words if word.lower() in reply["content"].lower()]
            rewards.append(float(named == [right_word]))
        self.rewards.append(statistics.mean(rewards))
        self.lengths.append(statistics.mean(map(len, completion_ids)))
        return rewards

    def end_step(self, *args, **kwargs):
        """Note the time. It takes the arguments of either tool's hook."""
        self.step_ends.append(self.clock())


def run_lit_ft(args, workload, log, folder):
    """Train with lit-ft, which chooses its own pass size."""
    from lightning import Trainer, seed_everything
    from lightning.pytorch.callbacks import LambdaCallback

    from lit_ft import GRPO, CausalLM, FineTuneData

    seed_everything(0)
    objective = GRPO(log.picks_the_word, num_generations=SAMPLES, max_completion_length=args.tokens)
    optim = {"lr": LR, "schedule": "constant"}
    model = CausalLM(CHAT_MODEL, lora={"r": 16, "alpha": 32}, objective=objective, optim=optim)
    options = {"accelerator": args.device, "devices": 1, "max_epochs": 1, "precision": args.precision}
    clock = LambdaCallback(on_train_batch_end=log.end_step)
    trainer = Trainer(**options, default_root_dir=folder, enable_checkpointing=False, logger=False, callbacks=[clock])
    trainer.fit(model, FineTuneData(questions(workload), batch_size=workload.prompts, shuffle=False))


def run_trl(args, workload, log, folder):
    """Train with TRL, without activation checkpointing or clipping, and sample all of a step's answers at once."""
    import torch
    import transformers
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    class Clock(transformers.TrainerCallback):
        on_step_end = log.end_step

    micro_batch = args.trl_micro_batch or workload.trl_micro_batch
    is_continuous = workload.trl_continuous_batching if args.trl_sampler is None else args.trl_sampler == "continuous"
    # On a CPU, the default cache would take half of the machine's memory.
    cache_sizes = {"num_blocks": 64, "max_batch_tokens": 512} if args.device == "cpu" else {}
    options = peer_options(
        args,
        folder,
        learning_rate=LR,
        lr_scheduler_type="constant",
        num_train_epochs=1,
        num_generations=SAMPLES,
        max_completion_length=args.tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts * SAMPLES // micro_batch,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        max_grad_norm=0,
        use_transformers_continuous_batching=is_continuous,
        transformers_continuous_batching_config=cache_sizes,
    )

    dtype = torch.bfloat16 if args.bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=dtype)
    rows = Dataset.from_list(questions(workload))
    lora = LoraConfig(**LORA)
    GRPOTrainer(model, log.picks_the_word, GRPOConfig(**options), rows, peft_config=lora, callbacks=[Clock()]).train()


CONTENDERS = {"lit-ft": run_lit_ft, "TRL": run_trl}


def time_contender(args):
    """Train with the contender that `args` names, and report the seconds of each step but the first."""
    workload = WORKLOADS[args.workloads[0]]
    workload = workload._replace(steps=args.steps or workload.steps)
    log = Log(time.process_time if args.cpu_time else now)
    with tempfile.TemporaryDirectory() as folder:
        CONTENDERS[args.contender](args, workload, log, folder)

    seconds = [end - start for start, end in itertools.pairwise(log.step_ends)]
    report(seconds=seconds, rewards=log.rewards, lengths=log.lengths)


def compare(workload, args):
    """Run the contenders in turns on one workload, and return its lines of the table."""
    results = {name: [] for name in CONTENDERS}
    for name in [*CONTENDERS] * args.turns:
        options = ["--contender", name, "--workloads", workload, "--precision", args.precision]
        results[name] += run_in_child_process(__file__, *sys.argv[1:], *options)

    seconds = {name: statistics.median(statistics.mean(run["seconds"]) for run in results[name]) for name in results}
    lines = []
    for name, runs in results.items():
        peak_gib = max(run["peak_gib"] for run in runs)
        length = statistics.mean(runs[0]["lengths"][1:])
        rewards = ", ".join(f"{reward:.2f}" for reward in runs[0]["rewards"])
        speed_up = seconds["TRL"] / seconds[name]
        lines.append(
            [workload, name, f"{seconds[name]:.1f} ({peak_gib:.1f})", f"{speed_up:.1f}×", f"{length:.1f}", rewards]
        )
    return lines


def main():
    from lit_ft.cli.parser import default_precision

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--tokens", type=int, default=16, help="The most that a sample may have.")
    parser.add_argument("--steps", type=int, help="At least 2, in place of each workload's own number.")
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"])
    parser.add_argument("--trl_micro_batch", type=int, help="In samples, in place of the fastest that we found.")
    parser.add_argument("--trl_sampler", choices=["generate", "continuous"], help="In place of the faster one.")
    parser.add_argument("--cpu_time", action="store_true", help="Count the process's CPU time, for a busy machine.")
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.precision = args.precision or default_precision(args.device)
    args.bf16 = args.precision == "bf16-mixed"
    if args.contender:
        time_contender(args)
        return

    lines = [line for workload in args.workloads for line in compare(workload, args)]
    print(f"In {args.precision} on {machine(args.device)}\n")
    header = ["prompts", "tool", "seconds a step (peak GiB)", "speed-up", "tokens a sample", "each step's reward"]
    print_table(header, lines)


if __name__ == "__main__":
    main()
