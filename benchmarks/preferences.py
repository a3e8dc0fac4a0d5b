"""Time DPO steps of SmolLM2-135M-Instruct under LoRA beside TRL's `DPOTrainer`, on the same eight pairs a step.

TRL gets a bf16 base, no activation checkpointing, no clipping, and the fastest of several micro-batch sizes. The first
step is not timed. Both work out the reference's log-probabilities in every step, as in a first epoch.

With `--reward_model`, it times a reward model's steps beside TRL's `RewardTrainer` instead.
"""

import argparse
import random
import sys
import tempfile

from common import MODEL, machine, print_table, report, rows, run_in_child_process
from speed import BATCH_SIZE, LORA, now, peer_options

CHAT_MODEL = f"{MODEL}-Instruct"
STEPS = {"pandalm": 7, "qa_feedback": 3}
ROLES = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
LIT_FT = 0  # as a value of `--contender`; any other is TRL with that micro-batch size


def preference_pairs(args):
    """Return the pairs of the first workload in `args`, with each cell as a dialogue of one message."""
    workload = args.workloads[0]
    pairs = rows(f"preferences/{workload}/pairs.jsonl", None)
    if args.shuffle:
        random.Random(0).shuffle(pairs)
    pairs = pairs[: BATCH_SIZE * STEPS[workload]]
    return [{column: [{"role": role, "content": row[column]}] for column, role in ROLES.items()} for row in pairs]


def run_lit_ft(args):
    """Train with lit-ft, and return the time at which each step ended."""
    from lightning import Callback, Trainer

    from lit_ft import DPO, CausalLM, FineTuneData, SequenceClassifier

    step_ends = []

    class Clock(Callback):
        def on_train_batch_end(self, *_):
            step_ends.append(now())

    options = {"lora": {"r": 16, "alpha": 32}, "optim": {"lr": 1e-5}}
    if args.reward_model:
        model = SequenceClassifier(CHAT_MODEL, **options)
    else:
        model = CausalLM(CHAT_MODEL, objective=DPO(), **options)
    trainer = Trainer(devices=1, max_epochs=1, precision=args.precision, barebones=True, callbacks=[Clock()])
    trainer.fit(model, FineTuneData(preference_pairs(args), batch_size=BATCH_SIZE, shuffle=False))
    return step_ends


def run_trl(args, folder):
    """Train with TRL, and return the time at which each step ended."""
    import torch
    import transformers
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

    step_ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            step_ends.append(now())

    args.bf16 = args.precision == "bf16-mixed"
    args.device = "cuda" if torch.cuda.is_available() else "cpu"
    micro_batch = args.contender
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": BATCH_SIZE // micro_batch}
    plain = {"gradient_checkpointing": False, "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
    options = peer_options(args, folder, num_train_epochs=1, max_length=None, **sizes, **plain)

    dtype = torch.bfloat16 if args.bf16 else torch.float32
    shared = {"train_dataset": Dataset.from_list(preference_pairs(args)), "callbacks": [Clock()]}
    if args.reward_model:
        classifiers = transformers.AutoModelForSequenceClassification
        model = classifiers.from_pretrained(CHAT_MODEL, num_labels=1, dtype=dtype, use_cache=False)
        lora = LoraConfig(**{**LORA, "task_type": "SEQ_CLS"})
        RewardTrainer(model, RewardConfig(**options), peft_config=lora, **shared).train()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=dtype, use_cache=False)
        DPOTrainer(model, None, DPOConfig(**options), peft_config=LoraConfig(**LORA), **shared).train()
    return step_ends


def time_contender(args):
    """Train with the contender that `args` names, and report its mean seconds a step after the first."""
    with tempfile.TemporaryDirectory() as folder:
        step_ends = run_lit_ft(args) if args.contender == LIT_FT else run_trl(args, folder)
    report(seconds=(step_ends[-1] - step_ends[0]) / (len(step_ends) - 1))


def compare(workload, micro_batches):
    """Time lit-ft and TRL at each micro-batch size in child processes, and return the workload's line of the table."""

    def run_in_child(contender):
        return run_in_child_process(__file__, *sys.argv[1:], "--workloads", workload, "--contender", contender)[0]

    ours = run_in_child(LIT_FT)
    trl_results = [run_in_child(size) for size in micro_batches]
    fastest_trl = min(trl_results, key=lambda result: result["seconds"])
    cells = [f"{result['seconds']:.1f} ({result['peak_gib']:.1f})" for result in (ours, fastest_trl)]
    return [workload, *cells, f"{fastest_trl['seconds'] / ours['seconds']:.1f}×"]


def main():
    from lit_ft.cli.parser import default_precision

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(STEPS))
    parser.add_argument("--micro_batches", nargs="+", type=int, default=[1, 2], help="TRL's sizes to try, in pairs.")
    parser.add_argument("--shuffle", action="store_true", help="In the file's order, a prompt's pairs are adjacent.")
    parser.add_argument("--reward_model", action="store_true", help="Train a reward model, and not by DPO.")
    parser.add_argument("--precision", default=default_precision("auto"))
    parser.add_argument("--contender", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender is not None:
        time_contender(args)
        return

    lines = [compare(workload, args.micro_batches) for workload in args.workloads]
    print(f"Seconds a step (peak GiB) on {machine()}\n")
    print_table(["pairs", "lit-ft", "TRL", "ratio"], lines)


if __name__ == "__main__":
    main()
