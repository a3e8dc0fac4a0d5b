"""The peak memory of each step of a fit on the stand-in, beside the total that `lit-ft plan` prints for its options.

`python -m tests.stand_in.peaks` prints the whole grid, and `... ddp/full/keep/split` the cells that it names.

The model is Llama 3.1 8B at 1/32 of its width, with 8 of its blocks. The tokens, the vocabulary and the sizes at which
lit-ft chunks logits and compiles kernels shrink alike, so each tensor has 1/1024 of its real size.
"""

import gc
import itertools
import json
import random
import sys
import tempfile
from collections.abc import Sequence
from contextlib import chdir, redirect_stdout
from io import StringIO
from typing import NamedTuple
from unittest.mock import patch

import torch
import transformers
from lightning import Callback
from tokenizers import Tokenizer, models, pre_tokenizers

from lit_ft import cli
from lit_ft.compute import head
from lit_ft.compute.cuda import elementwise, trial
from lit_ft.generation import self_generated
from lit_ft.reporting import report
from tests import stand_in, tiny
from tests.processes import together

_SHRINK = 32
_VOCABULARY = 128256 // _SHRINK
_TOKENS = 4096 // _SHRINK
_SAMPLE_TOKENS = _TOKENS // 8
_MODEL = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 8, "num_key_value_heads": 1}
_TEACHER = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 4, "num_key_value_heads": 1}
_STEPS = 3  # the first has the kernels' trials, and DDP arranges its buckets anew for the second
_LOWEST_SHARE = 0.85

STRATEGIES = {
    "alone": ["--trainer.devices=1"],
    "ddp": ["--trainer.devices=2", "--trainer.strategy=ddp"],
    "ddp_unused": ["--trainer.devices=2", "--trainer.strategy=ddp_find_unused_parameters_true"],
    "fsdp": ["--trainer.devices=2", "--trainer.strategy=fsdp"],
}
RECIPES = {
    "lora": ["-c", "lora", "--model.lora.r=1"],
    "qlora": ["-c", "qlora", "--model.lora.r=1"],
    "full": ["-c", "full"],
    "sgd": ["--model.optim.name=sgd"],  # without optimizer state, the first step has no room to spare
}
OBJECTIVES = {
    "plain": ["--data.train=rows.jsonl"],
    "keep": ["-c", "keep", "--data.train=rows.jsonl"],
    "dpo": ["-c", "dpo", "--data.train=pairs.jsonl"],
    "teacher": ["--model.objective=Distill", "--model.objective.teacher=teacher", "--data.train=rows.jsonl"],
    "grpo": [
        *["-c", "grpo", "--data.train=prompts.jsonl", "--model.objective.num_generations=2"],
        f"--model.objective.max_completion_length={_SAMPLE_TOKENS}",
        "--model.objective.reward_funcs=tests.objectives.grpo.rewards.alternating",
    ],
}
STEP_SHAPES = {
    "whole": ["--model.activation_checkpointing=false"],
    "split": ["--model.activation_checkpointing=true", f"--model.pass_tokens={_TOKENS}"],
    "accumulated": ["--model.activation_checkpointing=4", "--trainer.accumulate_grad_batches=2"],
}
_GRID_AXES = ["alone", "ddp", "fsdp"], ["lora", "qlora", "full"], OBJECTIVES, ["whole", "split"]
GRID = ["/".join(names) for names in itertools.product(*_GRID_AXES)]


class Figures(NamedTuple):
    """A cell's planned bytes, and the most bytes that any rank held in each of its steps."""

    planned: int
    peaks: list[int]

    @property
    def holds(self) -> bool:
        """Whether no step took more than was planned, and the later ones took nearly that.

        The first may take much less, because the optimizer makes its state only at the end of it.
        """
        return max(self.peaks) <= self.planned and min(self.peaks[1:]) >= _LOWEST_SHARE * self.planned


class StepPeaks(Callback):
    """Notes the peak of each step, from the end of the step before to the end of its own update."""

    peaks: list[int]

    def on_train_start(self, *_):
        StepPeaks.peaks = []
        torch.cuda.reset_peak_memory_stats()

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step > len(self.peaks):
            self.peaks.append(torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()


def write_files() -> None:
    """Write the models and the data into the current folder. Every row has the same length, and shares no prefix."""
    words = ["<s>", "</s>", *(f"w{number}" for number in range(_VOCABULARY - 2))]
    by_word = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, words[-1]))
    by_word.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=by_word, bos_token="<s>", eos_token="</s>")
    for folder, sizes in (("model", _MODEL), ("teacher", _TEACHER)):
        tiny.model(**sizes, vocab_size=_VOCABULARY, initializer_range=0.02).save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    rng = random.Random(0)

    def text(count):
        return "".join(f" {word}" for word in rng.choices(words[2:], k=count))

    row_count = 8 * _STEPS
    answer = _TOKENS // 2 - 2
    rows = [{"prompt": text(1), "completion": text(_TOKENS - 2)} for _ in range(row_count)]
    pairs = [{"prompt": text(1), "chosen": text(answer), "rejected": text(answer)} for _ in range(row_count)]
    prompts = [{"prompt": text(_TOKENS - _SAMPLE_TOKENS)} for _ in range(row_count)]
    tiny.write_jsonl("prompts.jsonl", prompts)
    tiny.write_jsonl("rows.jsonl", rows)
    tiny.write_jsonl("pairs.jsonl", pairs)


def options_of(cell: str) -> list[str]:
    """Return the command line of a cell, which `plan` and `fit` both take."""
    strategy, recipe, objective, step_shape = cell.split("/")
    return [
        *RECIPES[recipe],
        *OBJECTIVES[objective],
        *STEP_SHAPES[step_shape],
        *STRATEGIES[strategy],
        "--model.pretrained=model",
        "--model.generation.max_new_tokens=1",
        "--data.batch_size=2",
        "--trainer.accelerator=cuda",
        "--trainer.precision=bf16-mixed",
        f"--trainer.max_steps={_STEPS}",
        f"--trainer.default_root_dir=runs/{cell}",
        "--trainer.enable_checkpointing=false",
        "--trainer.enable_progress_bar=false",
        "--drift=false",
    ]


def plan_and_fit(cell: str) -> Figures:
    """Run a cell in this process, which has the stand-in, and return this rank's figures."""
    with redirect_stdout(StringIO()) as printed:
        cli.main(["plan", *options_of(cell), "--json"])

    gc.collect()
    earlier_bytes = torch.cuda.memory_allocated()
    with patch.object(trial, "_outcomes", {}):
        cli.main(["fit", *options_of(cell), f"--trainer.callbacks+={__name__}.StepPeaks"])
    peaks = [peak - earlier_bytes for peak in StepPeaks.peaks]
    plan = json.loads(printed.getvalue())
    sampling_bytes = plan["sampling"]["total_bytes"] if plan["sampling"] else 0
    return Figures(max(plan["device_bytes"]["total"], sampling_bytes), peaks)


def run_as_rank(cells: Sequence[str]) -> None:
    """Print this rank's figures for each cell."""
    row_count, answer_tokens = 8, 256 // _SHRINK
    with (
        patch.object(head, "_DEFAULT_CHUNK_LOGITS", head._DEFAULT_CHUNK_LOGITS // _SHRINK**2),
        patch.object(head, "_DEFAULT_BLOCK_LOGITS", head._DEFAULT_BLOCK_LOGITS // _SHRINK**2),
        patch.object(elementwise, "_MIN_COMPILED_ELEMENTS", elementwise._MIN_COMPILED_ELEMENTS // _SHRINK**2),
        patch.dict(self_generated._SIZES, small=(row_count, answer_tokens)),
        patch.object(report, "write_report"),
    ):
        for cell in cells:
            print("CELL", json.dumps([cell, plan_and_fit(cell)]), flush=True)


def measure(cells: Sequence[str]) -> dict[str, Figures]:
    """Return the figures of these cells, from one process for those of one device and one pair for the others."""
    figures: dict[str, Figures] = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_files()
        for devices in (1, 2):
            own_cells = [cell for cell in cells if cell.startswith("alone") == (devices == 1)]
            if not own_cells:
                continue
            environments = [{"LOCAL_RANK": str(rank), "LIT_FT_CACHE": f"{folder}/cache"} for rank in range(devices)]
            command = ["-m", "tests.stand_in", "--devices", devices, "tests.stand_in.peaks", *own_cells]
            for rank in together(environments, *command, timeout=3600):
                assert rank.returncode == 0, rank.stderr[-4000:]
                for line in rank.stdout.splitlines():
                    if line.startswith("CELL "):
                        cell, (planned, peaks) = json.loads(line.removeprefix("CELL "))
                        other_peaks = figures[cell].peaks if cell in figures else peaks
                        figures[cell] = Figures(planned, list(map(max, peaks, other_peaks)))
    return figures


def main(cells: Sequence[str]) -> None:
    """Print a table of these cells, or of the whole grid, and fail if the plan doesn't hold in one of them."""
    figures = measure(cells or GRID)
    for cell, (planned, peaks) in figures.items():
        shares = " ".join(f"{peak / planned:6.1%}" for peak in peaks)
        print(f"{cell:26} planned {planned / 1e6:6.2f} MB, peaks {shares} {'' if figures[cell].holds else 'MISSED'}")
    sys.exit(not all(cell_figures.holds for cell_figures in figures.values()))


if __name__ == "__main__":
    (run_as_rank if stand_in.is_installed() else main)(sys.argv[1:])
