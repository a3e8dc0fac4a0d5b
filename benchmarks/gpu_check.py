"""Check lit-ft on one GPU, the most important first, within a time limit. It downloads nothing.

Each stage is a child process with a limit of its own. Every result is added to one JSONL file as soon as it is known,
so the file is whole up to wherever the run is cut. A line is a measurement, or a `check` with an `outcome`. A later
line about the same check replaces an earlier one.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import gpu_targets
from common import RESULT_PREFIX, ROOT
from packaging.requirements import Requirement

TEST_FILES = ["test_kernels.py", "test_decoding.py", "test_objectives.py", "test_runs.py"]  # these start first
MOST_TEST_PROCESSES = 12  # most of the tests' time is the host's, so several share the device
PINNED_PACKAGES = ("transformers", "peft")  # lit-ft relies on their code, so no other version will do
NEEDED_PACKAGES = ("jsonargparse", "charset-normalizer", "pyarrow", "pytest-xdist")  # a GPU's image may lack these
RECORDED_PACKAGES = (*PINNED_PACKAGES, "torch", "triton", "lightning", "bitsandbytes", "liger-kernel")
FALLBACK_MESSAGE = re.compile(r".* (?:is|are) not used, and slower code is.*")
BAD_OUTCOMES = ("failed", "missed", "cut off")


class Stage(NamedTuple):
    """A module that is run as a child process, and whose lines from `report` are its results."""

    name: str
    command: list[str]
    seconds: int
    """The most that it may take on a GPU."""
    judge: Callable | None = None
    """Its function in `gpu_targets`, which gets the measurements of all stages that have that function."""


def stages_for(rehearsal):
    """Return the stages in order. `rehearsal` is `cpu`, `stand_in`, or None for a GPU."""
    folder = ROOT / "tests" / "gpu"
    files = dict.fromkeys([*TEST_FILES, *sorted(path.name for path in folder.glob("test_*.py"))])
    tests = ["pytest", *(str(folder / name) for name in files), "-m", "", "-q", "--tb=short", "-p", "gpu_check_plugin"]
    decoding, step, plan = ["gpu_decoding"], ["gpu_step"], ["gpu_plan"]
    if rehearsal is None:
        tests += ["--numprocesses", str(min(MOST_TEST_PROCESSES, os.cpu_count())), "--maxschedchunk", "1"]
    else:
        device = ["--device", "cpu" if rehearsal == "cpu" else "cuda"]
        tests += ["--rehearse"] if rehearsal == "cpu" else []
        decoding += [*device, "--model", "tiny", "--rows", "3", "--prompt_tokens", "5", "--tokens", "10"]
        step += [*device, "--models", "tiny", "--batch_size", "4", "--steps", "1"]
        plan += ["--model", "tiny", "--tokens", "16"]

    stages = [
        Stage("tests", tests, 200),
        Stage("decoding", decoding, 120, gpu_targets.decoding),
        Stage("training", [*step, "--contender", "lit-ft"], 110, gpu_targets.training),
        Stage("peft", [*step, "--contender", "peft"], 90, gpu_targets.training),
    ]
    if rehearsal != "cpu":
        stages.append(Stage("plan", plan, 100, gpu_targets.plan))
        if version_of("liger-kernel"):
            stages.append(Stage("liger", [*step, "--contender", "peft, Liger"], 90, gpu_targets.training))
        stages.append(Stage("compiled", [*step, "--contender", "peft, compiled"], 200, gpu_targets.training))
    return stages


class Results:
    """The results so far, each of which is written to the file at once."""

    def __init__(self, path):
        self.checks = {}
        """The latest line about each check, by its name."""
        self._path = path
        self._measurements = {}
        self._start = time.monotonic()
        path.write_text("", encoding="utf-8")

    @property
    def seconds(self):
        """The time since the start."""
        return time.monotonic() - self._start

    def write(self, line):
        """Add a line to the file, with the time."""
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps({"at": round(self.seconds), **line}, ensure_ascii=False), file=file)

    def add(self, stage, line):
        """Record a check. Or record a measurement, and the checks that it makes possible or changes."""
        if "check" in line:
            if self.checks.get(line["check"]) != line:
                self.checks[line["check"]] = line
                self.write({"stage": stage.name, **line})
            return

        self.write({"stage": stage.name, **line})
        measurements = self._measurements.setdefault(stage.judge, [])
        measurements.append(line)
        for check in stage.judge(measurements):
            self.add(stage, check)


def run_stage(stage, launcher, seconds, results):
    """Run a stage for at most this many seconds, and record its results, how it ended and any kernel's failed trial."""
    search_path = [str(ROOT), str(ROOT / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])]
    # Each process would otherwise start a pool of compilers, which takes longer than these few kernels do.
    variables = {
        "PYTHONPATH": os.pathsep.join(search_path),
        "HF_HUB_OFFLINE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": os.environ | variables | {"LIT_FT_CACHE": folder}, "process_group": 0}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        child = subprocess.Popen([*launcher, *stage.command], **options, **pipes, encoding="utf-8", errors="replace")
        timer = threading.Timer(seconds, end_process_group, [child])
        timer.start()
        output = []
        try:
            for line in child.stdout:
                _, prefix, figures = line.partition(RESULT_PREFIX)
                if prefix and figures.startswith("{") and figures.endswith("}\n"):
                    results.add(stage, json.loads(figures))
                else:
                    output.append(line)
            child.wait()
        finally:
            timer.cancel()
            end_process_group(child)

    text = "".join(output)
    if stage.judge is not None:  # the tests look for these themselves
        for message in FALLBACK_MESSAGE.findall(text):
            results.add(stage, {"check": message.partition(",")[0], "outcome": "failed", "detail": message})
    outcome = {0: "passed", -signal.SIGKILL: "cut off"}.get(child.returncode, "failed")
    detail = "" if outcome == "passed" else text[-3000:]
    results.add(stage, {"check": f"the stage {stage.name}", "outcome": outcome, "detail": detail})


def end_process_group(child):
    """Kill a child and whatever it has started."""
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


def version_of(package):
    """Return the installed version of a package, or None."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def require_packages():
    """Exit at once, with all that is wrong, if every stage would fail for a package that is missing or too old."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    missing = [package for package in NEEDED_PACKAGES if version_of(package) is None]
    for requirement in map(Requirement, project["dependencies"]):
        if requirement.name in PINNED_PACKAGES and (version_of(requirement.name) or "0") not in requirement.specifier:
            missing.append(str(requirement))
    if missing:
        sys.exit(f"This Python lacks {' and '.join(missing)}.")


def name_of_gpu():
    """Return the GPU's name, or exit if there is none. A child asks, so that this process takes none of its memory."""
    program = "import torch; print(torch.cuda.get_device_name())"
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if child.returncode:
        sys.exit("torch finds no CUDA device. `make gpu-rehearsal` runs the same code without one.")
    return child.stdout.strip()


def print_summary(results):
    """Print the targets, whatever has failed or was skipped, and the number of checks with each outcome."""
    for name, check in results.checks.items():
        if check["outcome"] != "passed":
            last_line = check["detail"].strip().rpartition("\n")[2]
            print(f"{check['outcome']}: {name}: {last_line}")
    counts = Counter(check["outcome"] for check in results.checks.values())
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()), f"in {results.seconds:.0f} seconds.")


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse",
        nargs="?",
        const="cpu",
        choices=["cpu", "stand_in"],
        help="With tiny models and no time limit, on the CPU or the stand-in device. No target counts there.",
    )
    parser.add_argument(
        "--stages",
        nargs="+",
        choices=[stage.name for stage in stages_for(None)],
        help="Only these, with no limit for each.",
    )
    parser.add_argument("--seconds", type=int, default=570, help="The limit for all stages together.")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.jsonl"))
    return parser.parse_args()


def main():
    args = parse_args()
    require_packages()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # so that the running stage is ended too
    rehearsal = args.rehearse
    launcher = [sys.executable, "-m", *(["tests.stand_in"] if rehearsal == "stand_in" else [])]

    results = Results(args.output)
    versions = {package: version_of(package) for package in RECORDED_PACKAGES}
    results.write({"device": rehearsal or name_of_gpu(), "python": platform.python_version(), **versions})
    for stage in stages_for(rehearsal):
        if args.stages and stage.name not in args.stages:
            continue
        seconds = args.seconds - results.seconds
        if rehearsal:
            seconds = threading.TIMEOUT_MAX
        elif not args.stages:
            seconds = min(seconds, stage.seconds)
        print(f"{results.seconds:.0f} s: {stage.name}", flush=True)
        run_stage(stage, launcher, max(seconds, 0), results)

    print_summary(results)
    print(f"Results: {args.output}")
    bad_outcomes = ("failed", "cut off") if rehearsal else BAD_OUTCOMES
    sys.exit(any(check["outcome"] in bad_outcomes for check in results.checks.values()))


if __name__ == "__main__":
    main()
