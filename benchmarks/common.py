"""What the benchmarks share: the data, the machine's name, and contenders in processes of their own."""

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


def rows(path, count):
    if not (DATA / path).exists():
        sys.exit(f"{DATA / path} does not exist. Set LIT_FT_DATA to the folder that docs/benchmarks.md describes.")
    with (DATA / path).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in itertools.islice(lines, count)]


def machine(device="cpu"):
    import torch

    from lit_ft.cli.parser import default_precision

    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.processor()
    return f"{name}, {os.cpu_count()} cores, {default_precision('cpu')}, torch {torch.__version__}"


def peak_gib():
    if "torch" in sys.modules and (cuda := sys.modules["torch"].cuda).is_initialized():
        return cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def report(**figures):
    """From a contender's process to `in_own_process`."""
    line = json.dumps({"peak_gib": peak_gib(), **figures})
    print(f"RESULT {line}\n", end="", flush=True)  # one write, so that two ranks' lines can't mix


def in_own_process(script, *arguments):
    """The figures that each rank of the script reports."""
    done = subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True)
    results = [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("RESULT ")]
    if done.returncode or not results:
        sys.exit(f"{arguments} failed:\n{done.stderr[-3000:]}")
    print(*arguments, str(results)[:300], file=sys.stderr, flush=True)
    return results


def print_table(header, lines):
    for cells in (header, ["---"] * len(header), *lines):
        print("|", " | ".join(map(str, cells)), "|")
