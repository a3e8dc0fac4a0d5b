"""The GPU tests, then the timing of `gpu_step.py`, into one result file. It downloads nothing."""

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


def run_tests(rehearse):
    """The names of the tests by outcome, and why each failed."""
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
        else:
            outcomes["passed" if case.find("skipped") is None else "skipped"].append(case.get("name"))
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="On the CPU, with tiny models.")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    given, started = parser.parse_args(), time.monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    sys.path.insert(0, str(ROOT))
    import torch

    if not (given.rehearse or torch.cuda.is_available()):
        sys.exit("torch finds no CUDA device. `make gpu-rehearsal` runs the same code on the CPU.")
    result = {"machine": machine("cpu" if given.rehearse else "cuda"), "tests": run_tests(given.rehearse)}
    try:
        tiny = ["--device", "cpu", "--models", "tiny", "--batch_size", "4", "--steps", "1"]
        result["steps"] = gpu_step.compare(gpu_step.parse(tiny if given.rehearse else []))
    finally:
        result["minutes"] = round((time.monotonic() - started) / 60, 1)
        given.output.write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
    gpu_step.print_results(result["steps"])
    counts = ", ".join(f"{len(names)} {outcome}" for outcome, names in result["tests"].items())
    print(f"\nTests: {counts}. {result['minutes']} minutes on {result['machine']}. Results: {given.output}")
    sys.exit(bool(result["tests"]["failed"]) or not result["tests"]["passed"])


if __name__ == "__main__":
    main()
