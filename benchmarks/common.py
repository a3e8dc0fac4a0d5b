"""The benchmarks share these helpers, which read the data, name the machine and run contenders in child processes."""

import itertools
import json
import os
import platform
import resource
import subprocess
import sys
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("LIT_FT_DATA", ROOT.parent / "shared" / "data"))
RESULT_PREFIX = "RESULT "


def rows(path, count):
    """Return the first `count` rows of a JSONL file in the data folder, or all of them if `count` is None."""
    if not (DATA / path).exists():
        sys.exit(f"{DATA / path} does not exist. Set LIT_FT_DATA to the folder that docs/benchmarks.md describes.")
    with (DATA / path).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in itertools.islice(lines, count)]


def wikipedia_articles():
    """Return the text of each article in the sample of Wikipedia."""
    return (DATA / "chat/wiki_demo.txt").read_text(encoding="utf-8").splitlines()


def machine(device="cpu"):
    """Return a line that names the hardware and the version of torch."""
    import torch

    from lit_ft.cli.parser import default_precision

    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.processor()
    return f"{name}, {os.cpu_count()} cores, {default_precision('cpu')}, torch {torch.__version__}"


def peak_gib():
    """Return this process's peak memory in GiB: the GPU's if CUDA is in use, and otherwise the host's."""
    torch = sys.modules.get("torch")  # importing it here would add to the peak
    if torch is not None and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**30
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak_kib / 2**20


def report(**figures):
    """Print a child process's figures and its peak memory, for `run_in_child_process` to read in the parent."""
    line = json.dumps({"peak_gib": peak_gib(), **figures})
    print(f"{RESULT_PREFIX}{line}\n", end="", flush=True)  # one write, so that two ranks' lines can't mix


def run_in_child_process(script, *arguments):
    """Run a script in a child process, and return the figures of each call that it or its ranks make to `report`."""
    child = subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True)
    result_lines = [line for line in child.stdout.splitlines() if line.startswith(RESULT_PREFIX)]
    results = [json.loads(line.removeprefix(RESULT_PREFIX)) for line in result_lines]
    if child.returncode or not results:
        sys.exit(f"{arguments} failed:\n{child.stderr[-3000:]}")

    print(*arguments, str(results)[:300], file=sys.stderr, flush=True)
    return results


def print_table(header, lines):
    """Print a Markdown table, whose header and lines are each a list of cells."""
    for cells in (header, ["---"] * len(header), *lines):
        print("|", " | ".join(map(str, cells)), "|")
