"""The trial in which a GPU kernel must match the portable code before it is used. A failure is logged.

The portable code is plain PyTorch that computes the same on any device, and that runs if the kernel fails.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from lit_ft.common.console import log
from lit_ft.common.errors import first_line

Computation = Callable[[], Sequence[Tensor]]

_MAX_RELATIVE_ERROR = 0.03

_outcomes: dict[Hashable, bool] = {}
"""Whether each trial passed, by the kernel's name and variant."""


def passes_trial(name: str, variant: Hashable, run_kernel: Computation, run_portable: Computation) -> bool:
    """Return whether a kernel runs and gives the portable code's results. Each variant is tried once in a process.

    Args:
        name: The kernel's name in the log.
        variant: Whatever may make the kernel behave differently, such as shapes and dtypes.
        run_kernel: Computes some tensors with the kernel.
        run_portable: Computes the same tensors without it.
    """
    if (name, variant) not in _outcomes:
        failure = _failure_reason(run_kernel, run_portable)
        if failure is not None:
            log.warning(f"{name} is not used, and slower code is: {failure}.")
        _outcomes[name, variant] = failure is None
    return _outcomes[name, variant]


def _failure_reason(run_kernel: Computation, run_portable: Computation) -> str | None:
    """Run both computations, and return why the kernel can't be used, or None if their results agree."""
    try:
        # Activation checkpointing must not count the trial's saved tensors as the block's.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            pairs = list(zip(run_kernel(), run_portable(), strict=True))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers each have their own types of error
        return first_line(error)

    if any(is_close(actual, expected, _MAX_RELATIVE_ERROR) is False for actual, expected in pairs):
        return "it gave other values"
    return None


def is_close(actual: Tensor, expected: Tensor, max_relative_error: float) -> bool | None:
    """Return whether `actual` is this near to `expected` in norm, or None if `expected` is not finite."""
    error_norm = torch.linalg.vector_norm(actual.detach() - expected.detach(), dtype=torch.float32)
    expected_norm = torch.linalg.vector_norm(expected.detach(), dtype=torch.float32)
    if not expected_norm.isfinite():
        return None
    return bool(error_norm <= max_relative_error * expected_norm)  # false for NaN
