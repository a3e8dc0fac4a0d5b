"""Count the kernel launches and host syncs of a decoded token and of a training step, on the stand-in CUDA device.

The model is a Llama with 32 blocks, as 8B has, at a tiny width. It needs no GPU and downloads nothing.
"""

# ruff: noqa: E402

import argparse
import logging
import os
import sys
import tempfile
import warnings
from functools import partial
from unittest.mock import patch

from common import ROOT, print_table

sys.path.insert(0, str(ROOT))
from tests import stand_in

os.environ["HF_HUB_OFFLINE"] = "1"
stand_in.install("H100")  # before anything imports torch

import torch
import transformers
from lightning import Callback, seed_everything
from peft import LoraConfig, get_peft_model

from lit_ft import DPO, CausalLM, FineTuneData, LwF
from tests import tiny
from tests.objectives.ranking import pairs
from tests.stand_in.counts import Counts, counting

SIZES = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.02}
LORA = {"r": 16}
DECODED_ROWS = 4
STEP_ROWS = 8
STEPS = 3  # the last one is counted, since the first has the kernels' trials


def trainer(**options):
    return tiny.trainer(accelerator="cuda", devices=1, precision="bf16-mixed", **options)


def per_token(generate, tokens=3):
    """Return the counts of one more than `tokens`, given a function that generates a number of tokens for each row."""
    generate(2)  # the first call loads the model, and has the kernels' trials
    with counting() as counts:
        generate(tokens)
        shorter = counts.take()
        generate(tokens + 1)
    return Counts(counts.launches - shorter.launches, counts.syncs - shorter.syncs)


def token(folder, earlier_tokens=3, **options):
    """Count a decoded token of `predict`. The first four are computed without a CUDA graph."""

    def generate(tokens):
        module = CausalLM(folder, generation={"max_new_tokens": tokens}, **options)
        module.never_train()  # as the commands do
        trainer().predict(module, FineTuneData(predict=tiny.rows(DECODED_ROWS)))

    return per_token(generate, earlier_tokens)


def step(folder, rows=tiny.rows, keep=False, **options):
    """Count a whole step of `fit`, from the start of one batch to the start of the next."""
    steps = []

    class TakeCounts(Callback):
        def on_train_batch_start(self, *arguments):
            steps.append(counts.take())

    callbacks = [TakeCounts()]
    if keep:  # the recipe's options, with rows of its own in place of generated ones
        callbacks.append(LwF(strength=3, temperature=1, reference=tiny.rows(5), examples_per_step=1))
    data = FineTuneData(rows(STEPS * STEP_ROWS), batch_size=STEP_ROWS)
    # A real step's tensors are large enough to be compiled.
    with patch("lit_ft.compute.cuda.elementwise._MIN_COMPILED_ELEMENTS", 0), counting() as counts:
        trainer(gradient_clip_val=1.0, callbacks=callbacks).fit(CausalLM(folder, lora=LORA, **options), data)
    return steps[-1]


def peer_model(folder, lora):
    """Load the model as transformers does, but without the kernels that it would download from the Hub."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, use_kernels=False).cuda()
    return get_peft_model(model, LoraConfig(**LORA, target_modules="all-linear")) if lora else model


def peer_token(folder, lora=False):
    """Count a decoded token of transformers' `generate`."""
    model = peer_model(folder, lora)
    ids = torch.randint(200, (DECODED_ROWS, 20), device="cuda")
    return per_token(lambda tokens: model.generate(input_ids=ids, max_new_tokens=tokens, do_sample=False))


def peer_step(folder):
    """Count a step of a bare loop with transformers, peft and fused AdamW."""
    model = peer_model(folder, lora=True).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    ids = torch.randint(200, (STEP_ROWS, 20), device="cuda")
    for _ in range(2):  # the first step makes the optimizer's state
        with counting() as counts:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return counts


# Each row's measurement of lit-ft, and of transformers if there is one.
ROWS = {
    "a decoded token": (token, peer_token),
    "a decoded token with LoRA": (partial(token, lora=LORA), partial(peer_token, lora=True)),
    "a decoded token with QLoRA": (partial(token, lora=LORA, quantize="nf4"), None),
    "a decoded token as a CUDA graph": (partial(token, earlier_tokens=7, lora=LORA), None),
    "a LoRA step": (step, peer_step),
    "a QLoRA step": (partial(step, quantize="nf4"), None),
    "a LoRA step with `keep`": (partial(step, keep=True), None),
    "a LoRA step of DPO": (partial(step, rows=pairs, objective=DPO()), None),
}


def cells(counts):
    return [f"{counts.launches.total():,}", f"{counts.syncs.total():,}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Count only the rows whose name contains this.")
    parser.add_argument("--sites", type=int, default=0, help="Print this many of lit-ft's most frequent sites.")
    parser.add_argument("--blocks", type=int, default=32, help="Fewer are quicker to count.")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    transformers.utils.logging.disable_progress_bar()
    seed_everything(0)

    lines = []
    with tempfile.TemporaryDirectory() as folder:
        tiny.save("llama", folder, **SIZES, num_hidden_layers=args.blocks, eos_token_id=None)
        for name, (measure, measure_peer) in ROWS.items():
            if args.only not in name:
                continue
            counts = measure(folder)
            if args.sites:
                print(f"{name}: {counts.describe(args.sites)}\n", flush=True)
            peer_cells = cells(measure_peer(folder)) if measure_peer else ["", ""]
            lines.append([name, *cells(counts), *peer_cells])
    print_table(["", "launches", "host syncs", "transformers' launches", "its host syncs"], lines)


if __name__ == "__main__":
    main()
