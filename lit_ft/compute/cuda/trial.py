"""A GPU kernel is used only once it has matched the portable code. If it fails, the log says so."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from lit_ft.common.console import log
from lit_ft.common.errors import first_line

Results = Callable[[], Sequence[Tensor]]

_verdicts: dict[Hashable, bool] = {}


def passes_trial(name: str, kind: Hashable, ours: Results, portable: Results) -> bool:
    """Tried once for each `kind`, which holds whatever may make the kernel behave differently."""
    if (name, kind) not in _verdicts:
        fault = _fault(ours, portable)
        if fault is not None:
            log.warning(f"{name} is not used, and slower code is: {fault}.")
        _verdicts[name, kind] = fault is None
    return _verdicts[name, kind]


def _fault(ours: Results, portable: Results) -> str | None:
    try:
        # Activation checkpointing must not count the trial's saved tensors as the block's.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            pairs = list(zip(ours(), portable(), strict=True))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers each have their own
        return first_line(error)
    for found, expected in ((a.detach(), b.detach()) for a, b in pairs):
        gap, size = (torch.linalg.vector_norm(part, dtype=torch.float32) for part in (found - expected, expected))
        if size.isfinite() and not gap <= 0.03 * size:
            return "it gave other values"
    return None
