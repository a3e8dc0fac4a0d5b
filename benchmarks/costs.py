"""What else a user waits for, on SmolLM2-135M with LoRA: EWC, LwF, long examples and start-up."""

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
    imports = "import lightning, peft; from transformers import LlamaForCausalLM"

    def seconds(*arguments, status=0):
        start = time.perf_counter()
        assert subprocess.run([sys.executable, *arguments], capture_output=True).returncode == status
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
        commands = {
            "importing Lightning, peft and transformers": ["-c", imports],
            "a fit of one step": ["-m", "lit_ft", *fit],
            "preview": ["-m", "lit_ft", "preview", *fit[1:]],
            "plan": ["-m", "lit_ft", "plan", *fit[1:]],
            "--help": ["-m", "lit_ft", "--help"],
        }
        times = {name: seconds(*command) for name, command in commands.items()}
        times["a mistyped option"] = seconds("-m", "lit_ft", *fit, "--data.batchsize=2", status=2)
    return "; ".join(f"{name} {time}" for name, time in times.items())


PARTS = {part.__name__: part for part in (continual, long_examples, growth, start_up)}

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
