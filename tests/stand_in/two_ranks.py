"""What each of two ranks runs on the stand-in for `test_matrix.py`: `two_ranks MODELS OUT STRATEGY/CASE ...`."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from lit_ft.reporting import report
from tests.parallel.cases import CASES, Setting, outcome_of


def check_nccl():
    """Check the stand-in itself, in the process group that the last case has left."""
    assert dist.get_backend() == "nccl"
    rank = dist.get_rank()
    total = torch.tensor([rank + 1], device="cuda")
    dist.all_reduce(total)
    assert (total.item(), total.device.index) == (3, rank)

    on_other_device = total.to(f"cuda:{1 - rank}")
    with pytest.raises(RuntimeError, match="same device"):
        total + on_other_device
    with pytest.raises(ValueError, match="another rank's"):
        dist.all_reduce(on_other_device)
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(total.cpu())


def main(models, out, *cells):
    report.write_report = lambda folder: None
    for cell in cells:
        if cell == "nccl":
            check_nccl()
            outcome = "ran"
        else:
            strategy, name = cell.split("/")
            outcome = outcome_of(CASES[name], Setting(Path(models), Path(out, cell), strategy, "cuda"))
        print("CASE", json.dumps([cell, outcome]), flush=True)
        if outcome.startswith("Traceback"):  # the ranks are no longer in step
            break


if __name__ == "__main__":
    main(*sys.argv[1:])
