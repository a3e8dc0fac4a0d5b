"""Time what else a user waits for, on SmolLM2-135M with LoRA: EWC, LwF, long examples and start-up."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads
from common import MODEL, machine, report, rows, run_in_child_process, wikipedia_articles

LONG_TOKENS = 2048


def cpu_trainer(**options):
    """Return a trainer for the CPU that writes nothing."""
    from lightning import Trainer

    from lit_ft.cli.parser import default_precision

    return Trainer(accelerator="cpu", barebones=True, precision=default_precision("cpu"), **options)


def continual():
    """Time steps that take turns with no method, with EWC and with LwF, each on the same eight rows of maths."""
    from lightning import Callback

    from lit_ft import EWC, CausalLM, FineTuneData, LwF

    pairs = workloads.pairs("maths", 1 / 6)
    step_seconds = {"plain": [], "EWC": [], "LwF": []}
    methods = list(step_seconds)

    class TimedEWC(EWC):
        """Estimates the Fisher twice, and times the second estimate."""

        def _estimate_fisher(self, *arguments):
            super()._estimate_fisher(*arguments)  # so that its shapes are compiled, as the steps' are
            start = time.perf_counter()
            fisher = super()._estimate_fisher(*arguments)
            self.seconds = time.perf_counter() - start
            return fisher

    class TakeTurns(Callback):
        """Switches on only the method whose turn it is, and times the step."""

        def on_train_batch_start(self, trainer, module, *arguments):
            self.method = methods[trainer.global_step % len(methods)]
            self.start = time.perf_counter()

            ewc.strength = 1.0 if self.method == "EWC" else 0.0
            if "lwf" in module.step.losses:
                self.lwf_loss = module.step.losses.pop("lwf")
            if self.method == "LwF":
                module.step.losses["lwf"] = self.lwf_loss

        def on_train_batch_end(self, *arguments):
            step_seconds[self.method].append(time.perf_counter() - self.start)

    reference_copies = 2
    ewc = TimedEWC(reference=pairs * reference_copies)
    trainer = cpu_trainer(max_epochs=12, callbacks=[ewc, LwF(), TakeTurns()])
    trainer.fit(CausalLM(MODEL, lora={}), FineTuneData(pairs))

    # Each method's first step is a warm-up.
    plain, with_ewc, with_lwf = (statistics.median(seconds[1:]) for seconds in step_seconds.values())
    added = f"EWC {with_ewc / plain - 1:+.0%}, LwF {with_lwf / plain - 1:+.0%}"
    fisher_in_steps = ewc.seconds / reference_copies / plain
    return f"a step takes {plain:.2f} s; {added}; the Fisher of its examples takes {fisher_in_steps:.1f}× a step"


def long_examples():
    """Train one step on eight long examples, so that its peak memory is reported."""
    from lit_ft import CausalLM, FineTuneData

    articles = [{"text": text} for text in wikipedia_articles()[:3]]
    data = FineTuneData(articles, max_length=LONG_TOKENS, shuffle=False)
    module = CausalLM(MODEL, lora={})
    data.load(module, ("train",))

    [windows] = data.sets["train"]
    [full_windows] = (windows.lengths == LONG_TOKENS).nonzero()
    texts = [module.tokenizer.decode(windows.group(index)[0].input_ids[:-1]) for index in full_windows[:8]]

    data = FineTuneData([{"text": text} for text in texts], max_length=LONG_TOKENS)
    cpu_trainer(max_steps=1).fit(module, data)
    examples = data.sets["train"][0]
    return f"one step of {len(examples)} examples and {examples.lengths.sum():,} tokens"


def growth():
    """Compare the time of an epoch with that of an epoch on a quarter of the rows."""
    from lit_ft import CausalLM, FineTuneData

    module = CausalLM(MODEL, lora={})

    def time_epoch(share):
        start = time.perf_counter()
        cpu_trainer(max_epochs=1).fit(module, FineTuneData(workloads.pairs("labels", share)))
        return time.perf_counter() - start

    time_epoch(1 / 4)  # this loads the model
    quarter_seconds = time_epoch(1 / 4)
    whole_seconds = time_epoch(1)
    return f"four times the examples take {whole_seconds / quarter_seconds:.1f}× the time"


def time_python(*arguments):
    """Return the seconds that Python takes with these arguments."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
    return time.perf_counter() - start


def start_up():
    """Time short commands from start to exit, beside the imports that a fit cannot avoid."""
    imports = "import lightning, peft; from transformers import LlamaForCausalLM"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.json").write_text(json.dumps(rows("continual/banking77/train.jsonl", 8)), encoding="utf-8")
        options = [
            "--drift=false",
            f"--model.pretrained={MODEL}",
            "--model.lora.r=16",
            f"--data.train={folder}/a.json",
            "--trainer.fast_dev_run=1",
        ]
        seconds = {
            "importing Lightning, peft and transformers": time_python("-c", imports),
            "a fit of one step": time_python("-m", "lit_ft", "fit", *options),
            "preview": time_python("-m", "lit_ft", "preview", *options),
            "plan": time_python("-m", "lit_ft", "plan", *options),
            "--help": time_python("-m", "lit_ft", "--help"),
        }
    return "; ".join(f"{name} {duration:.2f} s" for name, duration in seconds.items())


# Each returns its result as a line of text.
MEASUREMENTS = {measure.__name__: measure for measure in (continual, long_examples, growth, start_up)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(MEASUREMENTS))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        measure = MEASUREMENTS[args.parts[0]]
        report(text=measure())
        return

    results = {name: run_in_child_process(__file__, "--child", "--parts", name)[0] for name in args.parts}
    print(machine())
    for name, result in results.items():
        print(f"{name}: {result['text']} (peak {result['peak_gib']:.1f} GiB)")


if __name__ == "__main__":
    main()
