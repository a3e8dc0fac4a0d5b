"""What else a user waits for, on SmolLM2-135M with LoRA: generation, EWC, LwF, long examples and start-up."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads
from common import DATA, MODEL, in_own_process, machine, report, rows


def trainer(**options):
    from lightning import Trainer

    from lit_ft.cli.parser import default_precision

    return Trainer(**{"accelerator": "cpu", "barebones": True, "precision": default_precision("cpu"), **options})


def generation():
    """In fp32 and batches of eight, on uneven prompts that follow one system prompt."""
    return "; ".join(f"{tokens} new tokens: {beside_generate(tokens)}" for tokens in (8, 32))


def beside_generate(tokens):
    import torch

    from lit_ft import CausalLM, FineTuneData

    system = " ".join((DATA / "chat/wiki_demo.txt").read_text(encoding="utf-8").split()[:200])
    prompts = [f"{system}\n\n{pair['prompt']}" for pair in workloads.pairs("instructions", 1 / 3)]
    module = CausalLM(MODEL, generation={"max_new_tokens": tokens})
    data = FineTuneData(predict=[{"prompt": prompt} for prompt in prompts])
    model, tokenizer = module.model, module.tokenizer
    start = time.perf_counter()
    ours = [row.token_ids for batch in trainer(precision="32-true").predict(module, data) for row in batch]
    middle, theirs = time.perf_counter(), []
    tokenizer.pad_token, end = tokenizer.eos_token, tokenizer.eos_token_id
    for first in range(0, len(prompts), 8):
        batch = tokenizer(prompts[first : first + 8], padding=True, padding_side="left", return_tensors="pt")
        with torch.inference_mode():
            output = model.eval().generate(**batch, max_new_tokens=tokens, do_sample=False, pad_token_id=end)
        theirs += [row[: [*row, end].index(end)] for row in output[:, batch["input_ids"].shape[1] :].tolist()]
    seconds = middle - start, time.perf_counter() - middle
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    times = f"predict {seconds[0]:.1f} s, generate {seconds[1]:.1f} s: {seconds[1] / seconds[0]:.1f}×"
    return f"{times}, {same} of {len(ours)} equal"


def continual():
    """Steps of maths take turns with no method, with EWC and with LwF, each on the same eight rows."""
    from lightning import Callback

    from lit_ft import EWC, CausalLM, FineTuneData, LwF

    pairs, times = workloads.pairs("maths", 1 / 6), {"plain": [], "EWC": [], "LwF": []}

    class TimedEWC(EWC):
        def _estimate(self, *arguments):
            super()._estimate(*arguments)  # so that its shapes are compiled, as the steps' are
            start, found = time.perf_counter(), super()._estimate(*arguments)
            self.seconds = time.perf_counter() - start
            return found

    ewc, lwf = TimedEWC(reference=pairs * 2), LwF()

    class Turns(Callback):
        def on_train_batch_start(self, trainer, module, *arguments):
            self.method, self.start = list(times)[trainer.global_step % 3], time.perf_counter()
            ewc.strength = float(self.method == "EWC")
            self.term = module.step.losses.pop("lwf", None) or self.term
            module.step.losses |= {"lwf": self.term} if self.method == "LwF" else {}

        def on_train_batch_end(self, *arguments):
            times[self.method].append(time.perf_counter() - self.start)

    trainer(max_epochs=12, callbacks=[ewc, lwf, Turns()]).fit(CausalLM(MODEL, lora={}), FineTuneData(pairs))
    plain, with_ewc, with_lwf = (statistics.median(own[1:]) for own in times.values())
    added = f"EWC {with_ewc / plain - 1:+.0%}, LwF {with_lwf / plain - 1:+.0%}"
    return (
        f"a step takes {plain:.2f} s; {added}; the Fisher of its examples takes {ewc.seconds / 2 / plain:.1f}× a step"
    )


def long_examples():
    from lit_ft import CausalLM, FineTuneData

    texts = [{"text": text} for text in (DATA / "chat/wiki_demo.txt").read_text(encoding="utf-8").splitlines()[:3]]
    data = FineTuneData(texts, max_length=2048, shuffle=False)
    module = CausalLM(MODEL, lora={})
    data.load(module, ("train",))
    [windows] = data.sets["train"]
    whole = [
        {"text": module.tokenizer.decode(windows.group(i)[0].input_ids[:-1])}
        for i in (windows.lengths == 2048).nonzero()[0][:8]
    ]
    data = FineTuneData(whole, max_length=2048)
    trainer(max_steps=1).fit(module, data)
    return f"one step of {len(data.sets['train'][0])} examples and {data.sets['train'][0].lengths.sum():,} tokens"


def growth():
    from lit_ft import CausalLM, FineTuneData

    module, times = CausalLM(MODEL, lora={}), []
    for share in (1 / 4, 1 / 4, 1):  # the first loads the model
        start = time.perf_counter()
        trainer(max_epochs=1).fit(module, FineTuneData(workloads.pairs("labels", share)))
        times.append(time.perf_counter() - start)
    return f"four times the examples take {times[2] / times[1]:.1f}× the time"


def start_up():
    def seconds(*arguments):
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return f"{time.perf_counter() - start:.2f} s"

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.json").write_text(json.dumps(rows("continual/banking77/train.jsonl", 8)), encoding="utf-8")
        fit = [
            "fit",
            "--drift=false",
            f"--model.pretrained={MODEL}",
            "--model.lora.r=16",
            f"--data.train={folder}/a.json",
            "--trainer.fast_dev_run=1",
        ]
        imports = "import lightning, peft; from transformers import LlamaForCausalLM"
        times = seconds("-m", "lit_ft", "--help"), seconds("-m", "lit_ft", *fit), seconds("-c", imports)
    return "--help {}; a fit of one step {}; importing Lightning, peft and transformers alone {}".format(*times)


PARTS = {part.__name__: part for part in (generation, continual, long_examples, growth, start_up)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(PARTS))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        report(text=PARTS[given.parts[0]]())
    else:
        found = {part: in_own_process(__file__, "--child", "--parts", part)[0] for part in given.parts}
        print(
            machine(),
            *(f"{part}: {one['text']} (peak {one['peak_gib']:.1f} GiB)" for part, one in found.items()),
            sep="\n",
        )
