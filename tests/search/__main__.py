"""Search for a combination of features that differs from the simplest run of the same thing.

`python -m tests.search --minutes 60 --seed 1` draws from every choice. To repeat a finding, give its name instead.
Verdicts go to stdout and the runs' logs to stderr. The exit status is 1 if there was a fault.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path

import torch

from lit_ft.reporting import report
from tests.search import compare, draw
from tests.search.choices import EVERY_CHOICE, Combination

_SOUND = (compare.EQUAL, compare.SENSITIVE, "refused")
_ROUND = 40
"""How many combinations share one launch of two ranks. The clock is read between rounds."""


def _rounds(seed, minutes, only):
    combinations = draw.at_random(EVERY_CHOICE, seed, only)
    end = time.monotonic() + 60 * minutes
    while time.monotonic() < end:
        yield list(dict.fromkeys(islice(combinations, _ROUND)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Combinations to run, in place of drawn ones.")
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", default=[], help="Choices to draw from, in place of all on their axes.")
    options = parser.parse_args()
    if unknown := set(options.only).difference(*EVERY_CHOICE):
        parser.error(f"No choice is named {min(unknown)}.")

    root = Path(tempfile.mkdtemp(prefix="lit-ft-search-"))
    os.environ.update(LIT_FT_CACHE=str(root / "cache"), PL_GLOBAL_SEED="0", OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    report.write_report = lambda folder: None

    named = [Combination(*name.split(",")) for name in options.names]
    counts = Counter()
    stdout = sys.stdout
    with redirect_stdout(sys.stderr):
        for combinations in [named] if named else _rounds(options.seed, options.minutes, options.only):
            for combination, verdict in compare.verdicts(root, combinations):
                kind = next((kind for kind in _SOUND if verdict.startswith(kind)), "faulty")
                counts[kind] += 1
                print(combination, "FAULT\n" + verdict if kind == "faulty" else verdict, file=stdout, flush=True)
            if not named:
                shutil.rmtree(root / "runs", ignore_errors=True)

    print(", ".join(f"{count} {kind}" for kind, count in counts.items()), f"in {root}")
    sys.exit(1 if counts["faulty"] else 0)


if __name__ == "__main__":
    main()
