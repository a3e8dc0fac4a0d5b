"""DPO steps of SmolLM2-135M-Instruct under LoRA, beside TRL's `DPOTrainer`. Both take the same eight pairs a step.

TRL gets a bf16 base, no activation checkpointing, no clipping, and the fastest of several micro-batch sizes. The first
step is not timed. Both work out the reference's log-probabilities in every step, as in a first epoch.
"""

import argparse
import random
import sys
import tempfile

from common import MODEL, in_own_process, machine, print_table, report, rows
from speed import LORA, STEP, now, peer_options

CHAT_MODEL, STEPS = f"{MODEL}-Instruct", {"pandalm": 7, "qa_feedback": 3}


def pairs(given):
    name = given.workloads[0]
    every = rows(f"preferences/{name}/pairs.jsonl", None)
    if given.shuffle:
        random.Random(0).shuffle(every)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    own = every[: STEP * STEPS[name]]
    return [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in own]


def run_lit_ft(given, folder, ends):
    from lightning import Callback, Trainer

    from lit_ft import DPO, CausalLM, FineTuneData

    class Clock(Callback):
        def on_train_batch_end(self, *_):
            ends.append(now())

    model = CausalLM(CHAT_MODEL, lora={"r": 16, "alpha": 32}, objective=DPO(), optim={"lr": 1e-5})
    trainer = Trainer(devices=1, max_epochs=1, precision=given.precision, barebones=True, callbacks=[Clock()])
    trainer.fit(model, FineTuneData(pairs(given), batch_size=STEP, shuffle=False))


def run_trl(given, folder, ends):
    import torch
    import transformers
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ends.append(now())

    given.bf16, given.device = given.precision == "bf16-mixed", "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"per_device_train_batch_size": given.contender, "gradient_accumulation_steps": STEP // given.contender}
    plain = {"gradient_checkpointing": False, "max_grad_norm": 0, "train_sampling_strategy": "sequential"}
    config = DPOConfig(**peer_options(given, folder, num_train_epochs=1, max_length=None, **sizes, **plain))
    dtype = torch.bfloat16 if given.bf16 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=dtype, use_cache=False)
    examples = Dataset.from_list(pairs(given))
    DPOTrainer(model, None, config, train_dataset=examples, peft_config=LoraConfig(**LORA), callbacks=[Clock()]).train()


def main():
    from lit_ft.cli.parser import default_precision

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=list(STEPS))
    parser.add_argument("--micro_batches", nargs="+", type=int, default=[1, 2], help="TRL's sizes to try, in pairs.")
    parser.add_argument("--shuffle", action="store_true", help="In the file's order, a prompt's pairs are adjacent.")
    parser.add_argument("--precision", default=default_precision("auto"))
    parser.add_argument("--contender", type=int, help=argparse.SUPPRESS)
    given, lines = parser.parse_args(), []
    if given.contender is not None:
        with tempfile.TemporaryDirectory() as folder:
            (run_trl if given.contender else run_lit_ft)(given, folder, ends := [])
        return report(seconds=(ends[-1] - ends[0]) / (len(ends) - 1))
    for name in given.workloads:
        ours, *theirs = (
            in_own_process(__file__, *sys.argv[1:], "--workloads", name, "--contender", size)[0]
            for size in (0, *given.micro_batches)
        )
        best = min(theirs, key=lambda one: one["seconds"])
        cells = [f"{one['seconds']:.1f} ({one['peak_gib']:.1f})" for one in (ours, best)]
        lines.append([name, *cells, f"{best['seconds'] / ours['seconds']:.1f}×"])
    print(f"Seconds a step (peak GiB) on {machine()}\n")
    return print_table(["pairs", "lit-ft", "TRL", "ratio"], lines)


if __name__ == "__main__":
    main()
