"""Time and peak memory of preparing generated rows, of finding them in the cache, and of planning an epoch."""

import argparse
import json
import random
import resource
import tempfile
import time
from pathlib import Path

from common import MODEL, in_own_process, machine, peak_gib, print_table, report


def prepare(path):
    from lightning import Trainer

    from lit_ft import CausalLM, FineTuneData

    model, data = CausalLM(MODEL), FineTuneData(path, cache_dir=path.parent)
    data.trainer, _ = Trainer(accelerator="cpu", barebones=True), model.tokenizer
    start = time.perf_counter()
    data.load(model, ("train",))
    next(iter(data.train_dataloader()))
    report(
        seconds=time.perf_counter() - start, worker_gib=resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    )


def stream(path):
    """The first batch, then 100,000 rows more."""
    from lightning import Trainer

    from lit_ft import CausalLM, FineTuneData

    model, data = CausalLM(MODEL), FineTuneData(path, streaming=True, batch_size=100, cache_dir=path.parent)
    data.trainer, _ = Trainer(accelerator="cpu", barebones=True, max_steps=1001), model.tokenizer
    start = time.perf_counter()
    data.load(model, ("train",))
    next(batches := iter(data.train_dataloader()))
    seconds, first = time.perf_counter() - start, peak_gib()
    report(seconds=seconds, first_gib=first, rows=sum(map(len, batches)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--streaming", action="store_true", help="Stream ten million rows instead.")
    given, lines, rng = parser.parse_args(), [], random.Random(0)
    if given.child:
        return (stream if given.streaming else prepare)(given.child)
    words = [
        f"{noun}{ending}"
        for noun in ("card", "order", "train", "cloud", "river", "table")
        for ending in ("", "s", "ed")
    ]
    for count in [10_000] if given.streaming else given.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            with path.open("w", encoding="utf-8") as file:
                for _ in range(count):
                    prompt, completion = (" ".join(rng.choices(words, k=rng.randint(5, 25))) for _ in range(2))
                    print(json.dumps({"prompt": prompt, "completion": f" {completion}"}), file=file)
            if given.streaming:
                part = path.read_bytes()
                with path.open("ab") as file:
                    file.writelines([part] * 999)
                return print(in_own_process(__file__, "--child", path, "--streaming")[0])
            first, second = (in_own_process(__file__, "--child", path)[0] for _ in range(2))
        figures = first["seconds"], first["peak_gib"], first["worker_gib"], second["seconds"]
        lines.append([f"{count:,}", *(f"{figure:.2f}" for figure in figures)])
    print(f"{machine()}\n")
    return print_table(["rows", "seconds", "peak GiB", "of a worker", "seconds from the cache"], lines)


if __name__ == "__main__":
    main()
