"""Measure the peak memory of each step on one GPU, beside the total of `lit-ft plan`. It downloads nothing.

The model is random. Every row has the same length and shares no prefix, which is the case that a plan must allow for.
"""

import argparse
import gc
import importlib.util
import tempfile

import numpy as np
import torch
from common import report
from gpu_step import MODELS, TOKEN_IDS, number_tokenizer, random_model
from lightning import Callback, Trainer

from lit_ft import DPO, CausalLM, Distill, FineTuneData, LwF
from lit_ft.compute.budget import free_memory
from lit_ft.parallel import PlannedStrategy, Sharding
from lit_ft.runs import dry_run
from lit_ft.runs.plan import FitPlan, Hardware

STEPS = 3
BATCH_SIZE = 4
LORA = {"r": 16}
CASES = ["LoRA", "full", "DPO", "teacher", "keep", "QLoRA"]


class StepPeaks(Callback):
    """Notes the most bytes that tensors take in each step, and that torch has reserved for them in any."""

    def __init__(self):
        self.peaks = []
        self.reserved = 0

    def on_train_start(self, *_):
        torch.cuda.reset_peak_memory_stats()

    def on_train_batch_end(self, *_):
        self.peaks.append(torch.cuda.max_memory_allocated())
        self.reserved = max(self.reserved, torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()


def build(case, folder, tokens):
    """Return a case's module, data and callbacks, with groups of this many tokens."""
    rng = np.random.default_rng(0)

    def text(count):
        return "".join(f" {token}" for token in rng.integers(1, TOKEN_IDS, count))

    def row():
        if case == "DPO":
            return {"prompt": text(1), "chosen": text(tokens // 2 - 2), "rejected": text(tokens // 2 - 2)}
        return {"prompt": text(1), "completion": text(tokens - 2)}

    options = {
        "full": {"lora": None},
        "DPO": {"objective": DPO()},
        "teacher": {"objective": Distill(folder)},
        "QLoRA": {"quantize": "nf4"},
    }
    module = CausalLM(folder, **{"lora": LORA, **options.get(case, {})})
    data = FineTuneData([row() for _ in range(STEPS * BATCH_SIZE)], batch_size=BATCH_SIZE)
    callbacks = [LwF(reference=[row(), row()], examples_per_step=1)] if case == "keep" else []
    return module, data, callbacks


def planned_bytes(module, data, callbacks):
    """Return the total that `lit-ft plan` prints for this run on this GPU."""
    hardware = Hardware("cuda", free_memory(torch.device("cuda"), 1), 1, torch.bfloat16, Sharding())
    overrides = dry_run.trainer_overrides(PlannedStrategy(hardware.sharding, 1, "bf16-mixed"))
    trainer = Trainer(max_epochs=1, callbacks=callbacks, **overrides)
    return FitPlan(module, data, hardware, trainer).figures()["device_bytes"]["total"]


def measure(case, folder, tokens):
    """Plan a case, train it, and report both figures."""
    planned = planned_bytes(*build(case, folder, tokens))
    module, data, callbacks = build(case, folder, tokens)
    steps = StepPeaks()
    options = {"accelerator": "cuda", "devices": 1, "precision": "bf16-mixed"}
    Trainer(**options, max_epochs=1, barebones=True, callbacks=[*callbacks, steps]).fit(module, data)
    report(case=case, planned_bytes=planned, step_bytes=steps.peaks, reserved_bytes=steps.reserved)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="1B")
    parser.add_argument("--tokens", type=int, default=2048, help="Of each row.")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        random_model(args.model, "cuda").save_pretrained(folder)
        number_tokenizer().save_pretrained(folder)
        for case in CASES:
            gc.collect()
            torch.cuda.empty_cache()
            if case == "QLoRA" and importlib.util.find_spec("bitsandbytes") is None:
                report(check="QLoRA's plan", outcome="skipped", detail="needs bitsandbytes")
            else:
                measure(case, folder, args.tokens)


if __name__ == "__main__":
    main()
