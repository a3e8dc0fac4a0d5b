"""Measure the time and peak memory of encoding generated rows, of finding them in the cache, and of planning."""

import argparse
import json
import random
import resource
import tempfile
import time
from pathlib import Path

from common import MODEL, machine, peak_gib, print_table, report, run_in_child_process

NOUNS = ("card", "order", "train", "cloud", "river", "table")
WORDS = [f"{noun}{ending}" for noun in NOUNS for ending in ("", "s", "ed")]


def write_rows(path, count, rng):
    """Write a JSONL file of prompts and completions, each of 5 to 25 random words."""

    def random_text():
        return " ".join(rng.choices(WORDS, k=rng.randint(5, 25)))

    with path.open("w", encoding="utf-8") as file:
        for _ in range(count):
            print(json.dumps({"prompt": random_text(), "completion": f" {random_text()}"}), file=file)


def time_first_batch(path):
    """Report the seconds until a file's first batch, and the peak memory of the workers that encode it."""
    from lightning import Trainer

    from lit_ft import CausalLM, FineTuneData

    model = CausalLM(MODEL)
    data = FineTuneData(path, cache_dir=path.parent)
    data.trainer = Trainer(accelerator="cpu", barebones=True)
    _ = model.tokenizer  # loaded before the clock starts

    start = time.perf_counter()
    data.load(model, ("train",))
    next(iter(data.train_dataloader()))
    seconds = time.perf_counter() - start
    report(seconds=seconds, worker_gib=resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)


def time_streaming(path):
    """Report the seconds and memory until the first batch of streaming data, and the memory after 100,000 more rows."""
    from lightning import Trainer

    from lit_ft import CausalLM, FineTuneData

    model = CausalLM(MODEL)
    data = FineTuneData(path, streaming=True, batch_size=100, cache_dir=path.parent)
    data.trainer = Trainer(accelerator="cpu", barebones=True, max_steps=1001)
    _ = model.tokenizer  # loaded before the clock starts

    start = time.perf_counter()
    data.load(model, ("train",))
    batches = iter(data.train_dataloader())
    next(batches)
    seconds = time.perf_counter() - start
    first_gib = peak_gib()

    later_rows = sum(map(len, batches))
    report(seconds=seconds, first_gib=first_gib, rows=later_rows)


def print_streaming():
    """Write ten million rows, stream them in a child process, and print its figures."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        write_rows(path, 10_000, random.Random(0))
        first_rows = path.read_bytes()
        with path.open("ab") as file:
            file.writelines([first_rows] * 999)
        print(run_in_child_process(__file__, "--child", path, "--streaming")[0])


def print_encoding(row_counts):
    """Load a file of each size in two child processes, of which the second finds the cache, and print a table."""
    rng = random.Random(0)
    lines = []
    for count in row_counts:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            write_rows(path, count, rng)
            [uncached] = run_in_child_process(__file__, "--child", path)
            [cached] = run_in_child_process(__file__, "--child", path)
        figures = uncached["seconds"], uncached["peak_gib"], uncached["worker_gib"], cached["seconds"]
        lines.append([f"{count:,}", *(f"{figure:.2f}" for figure in figures)])

    print(f"{machine()}\n")
    print_table(["rows", "seconds", "peak GiB", "of a worker", "seconds from the cache"], lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--streaming", action="store_true", help="Stream ten million rows instead.")
    args = parser.parse_args()

    if args.child:
        measure = time_streaming if args.streaming else time_first_batch
        measure(args.child)
    elif args.streaming:
        print_streaming()
    else:
        print_encoding(args.rows)


if __name__ == "__main__":
    main()
