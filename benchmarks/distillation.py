"""Distil SmolLM2-360M-Instruct into SmolLM2-135M-Instruct under LoRA, on Self-Instruct prompts.

`speed` times on-policy steps, sampling included, beside TRL's `DistillationTrainer`. Both tools get the same prompts in
the same order, and the first step is not timed. `learning` trains on the student's samples and on the data's answers,
and scores each by the reverse KL divergence on its own answers to held-out prompts.
"""

import argparse
import itertools
import statistics
import sys
import tempfile

from common import MODEL, machine, print_table, report, rows, run_in_child_process
from speed import LORA, now, peer_options

STUDENT = f"{MODEL}-Instruct"
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS_PER_STEP = 8
HELD_OUT = 24
LR = 5e-4
MAX_PROMPT_CHARACTERS = 200


def examples():
    """Return the held-out and the training rows: the Self-Instruct tasks with a short prompt, with their answers."""
    tasks = rows("instructions/user_oriented_instructions.jsonl", None) + rows("instructions/seed_tasks.jsonl", None)
    pairs = [
        {"prompt": f"{task['instruction']}\n{instance['input']}".strip(), "completion": instance["output"]}
        for task in tasks
        for instance in task["instances"][:1]
    ]
    short = [pair for pair in pairs if len(pair["prompt"]) <= MAX_PROMPT_CHARACTERS and pair["completion"].strip()]
    return short[:HELD_OUT], short[HELD_OUT:]


def lit_ft_parts(args, on_policy, pretrained=STUDENT, **trainer_options):
    """Return a student and its trainer."""
    from lightning import Trainer, seed_everything

    from lit_ft import CausalLM, Distill

    seed_everything(0)
    length = args.tokens if on_policy else None
    objective = Distill(TEACHER, "reverse", weight=1, on_policy=on_policy, max_completion_length=length)
    model = CausalLM(pretrained, lora={"r": 16, "alpha": 32}, objective=objective, optim={"lr": LR})
    options = {"accelerator": args.device, "devices": 1, "precision": args.precision, "max_steps": args.steps}
    return model, Trainer(**options, barebones=True, **trainer_options)


def time_lit_ft(args, folder):
    """Return the time at which each step ended, and the mean length of each step's samples."""
    from lightning.pytorch.callbacks import LambdaCallback

    from lit_ft import FineTuneData

    ends, lengths = [], []

    def end_step(trainer, module, *_):
        ends.append(now())
        lengths.append(module.objective.step_metrics()["completion_length"])

    model, trainer = lit_ft_parts(args, on_policy=1, callbacks=[LambdaCallback(on_train_batch_end=end_step)])
    trainer.fit(model, FineTuneData(examples()[1], batch_size=PROMPTS_PER_STEP, shuffle=False))
    return ends, lengths


def time_trl(args, folder):
    """Do the same with TRL, without activation checkpointing or clipping."""
    import torch
    import transformers
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DistillationConfig, DistillationTrainer

    ends, lengths = [], []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ends.append(now())

        def on_log(self, *args, logs, **kwargs):
            if "completions/mean_length" in logs:
                lengths.append(logs["completions/mean_length"])

    options = peer_options(args, folder, learning_rate=LR, gradient_checkpointing=False, max_grad_norm=0)
    options.update(
        max_steps=args.steps,
        max_completion_length=args.tokens,
        per_device_train_batch_size=args.trl_micro_batch,
        gradient_accumulation_steps=PROMPTS_PER_STEP // args.trl_micro_batch,
        shuffle_dataset=False,
        logging_strategy="steps",
        logging_steps=1,
    )
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    student, teacher = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for name in (STUDENT, TEACHER)
    )
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in examples()[1]])
    config, lora = DistillationConfig(**options), LoraConfig(**LORA)
    DistillationTrainer(student, teacher, config, prompts, peft_config=lora, callbacks=[Clock()]).train()
    return ends, lengths


CONTENDERS = {"lit-ft": time_lit_ft, "TRL": time_trl}


def speed(args):
    """Run each contender in a process of its own, and print their times."""
    options = [*sys.argv[1:], "--precision", args.precision]
    results = {name: run_in_child_process(__file__, *options, "--contender", name)[0] for name in CONTENDERS}
    lines = []
    for name, result in results.items():
        speed_up = results["TRL"]["seconds"] / result["seconds"]
        time_and_memory = f"{result['seconds']:.1f} ({result['peak_gib']:.1f})"
        lines.append([name, time_and_memory, f"{speed_up:.1f}×", f"{result['length']:.1f}"])
    print_table(["tool", "seconds a step (peak GiB)", "speed-up", "tokens a sample"], lines)


def learning(args):
    """Train on-policy and off, and print the held-out divergence of each student and of the starting one."""
    from transformers import AutoTokenizer

    from lit_ft import FineTuneData

    held_out, train = examples()
    tokenizer = AutoTokenizer.from_pretrained(STUDENT)
    for row in train:  # so that both kinds of step have about as many tokens
        row["completion"] = tokenizer.decode(tokenizer.encode(row["completion"])[: args.tokens])

    def held_out_divergence(pretrained):
        model, trainer = lit_ft_parts(args, on_policy=1, pretrained=pretrained)
        trainer.validate(model, FineTuneData(val=held_out, batch_size=HELD_OUT), verbose=False)
        return f"{trainer.lit_ft_run.scores['val/loss']:.3f}"

    lines = [["none", held_out_divergence(STUDENT)]]
    for name, on_policy in (("the data's answers", 0), ("its own samples", 1)):
        model, trainer = lit_ft_parts(args, on_policy)
        trainer.fit(model, FineTuneData(train, batch_size=PROMPTS_PER_STEP))
        with tempfile.TemporaryDirectory() as folder:
            model.model.save_pretrained(folder)
            lines.append([name, held_out_divergence(folder)])
        print(lines, file=sys.stderr, flush=True)
    print_table(["the student's training", "held-out reverse KL"], lines)


def main():
    from lit_ft.cli.parser import default_precision

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "learning"])
    parser.add_argument("--tokens", type=int, default=32, help="The most that an answer may have.")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["bf16-mixed", "32-true"])
    parser.add_argument("--trl_micro_batch", type=int, default=PROMPTS_PER_STEP)
    parser.add_argument("--contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.precision = args.precision or default_precision(args.device)
    args.bf16 = args.precision == "bf16-mixed"
    if args.contender:
        with tempfile.TemporaryDirectory() as folder:
            ends, lengths = CONTENDERS[args.contender](args, folder)
        seconds = statistics.mean(end - start for start, end in itertools.pairwise(ends))
        report(seconds=seconds, length=statistics.mean(lengths[1 : args.steps]))
        return

    print(f"In {args.precision} on {machine(args.device)}\n")
    (speed if args.what == "speed" else learning)(args)


if __name__ == "__main__":
    main()
