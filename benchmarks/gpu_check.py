"""Run the GPU tests, then the timing of `gpu_step.py`, and write one result file. It downloads nothing."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import gpu_step
from common import ROOT, machine

REHEARSAL_OPTIONS = ["--device", "cpu", "--models", "tiny", "--batch_size", "4", "--steps", "1"]


def run_tests(rehearse):
    """Run `tests/gpu`, and return the names of its tests by outcome, with the reason for each failure."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "tests.xml")
        # Most of their time goes into compiling on the host, so several share the device.
        options = ["--rehearse"] if rehearse else ["--numprocesses", str(min(8, os.cpu_count()))]
        command = [sys.executable, "-m", "pytest", "tests/gpu", "-q", "--tb=short", f"--junitxml={log}", *options]
        subprocess.run(command, cwd=ROOT)
        cases = list(ElementTree.parse(log).iter("testcase"))

    outcomes = {"passed": [], "skipped": [], "failed": {}}
    for case in cases:
        faults = [*case.iter("failure"), *case.iter("error")]
        if faults:
            outcomes["failed"][case.get("name")] = faults[0].text
        elif case.find("skipped") is not None:
            outcomes["skipped"].append(case.get("name"))
        else:
            outcomes["passed"].append(case.get("name"))
    return outcomes


def use_this_checkout():
    """Make this process and its children import lit-ft from this checkout, whether or not it is installed."""
    paths = [str(ROOT)]
    if os.environ.get("PYTHONPATH"):
        paths.append(os.environ["PYTHONPATH"])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    sys.path.insert(0, str(ROOT))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="On the CPU, with tiny models.")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    args = parser.parse_args()
    started = time.monotonic()

    os.environ["HF_HUB_OFFLINE"] = "1"
    use_this_checkout()
    import torch

    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit("torch finds no CUDA device. `make gpu-rehearsal` runs the same code on the CPU.")

    result = {"machine": machine("cpu" if args.rehearse else "cuda"), "tests": run_tests(args.rehearse)}
    try:
        step_args = gpu_step.parse_args(REHEARSAL_OPTIONS if args.rehearse else [])
        result["steps"] = gpu_step.compare(step_args)
    finally:
        result["minutes"] = round((time.monotonic() - started) / 60, 1)
        args.output.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")

    gpu_step.print_results(result["steps"])
    counts = ", ".join(f"{len(names)} {outcome}" for outcome, names in result["tests"].items())
    print(f"\nTests: {counts}. {result['minutes']} minutes on {result['machine']}. Results: {args.output}")
    sys.exit(bool(result["tests"]["failed"]) or not result["tests"]["passed"])


if __name__ == "__main__":
    main()
