"""Runs the optimizer during the backward pass, for layer-wise GaLore, LOMO or any other per-parameter optimizer.

That saves memory, since the gradients of all parameters never exist at once.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class StepInBackward:
    """Hooks that update each parameter as soon as its gradient is complete, and then free that gradient.

    Call `begin` before each backward pass and `end` after it, so that the model has no hooks at any other time.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._squared_norm = 0.0
        self._hooks: list[RemovableHandle] = []

    def begin(self, loss: Tensor) -> None:
        """Put the hooks on the parameters for the backward pass of `loss`. If that is not finite, none is updated."""
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._step_parameter, group_index))
            for group_index, group in enumerate(self._optimizer.param_groups)
            for parameter in group["params"]
        ]
        self._squared_norm = 0.0 if loss.isfinite() else math.nan

    def end(self) -> None:
        """Remove the hooks that `begin` has put on the parameters."""
        for hook in self._hooks:
            hook.remove()

    @property
    def gradient_norm(self) -> float:
        """The norm of all the gradients of the last backward pass together, for the log."""
        return math.sqrt(self._squared_norm)

    def _step_parameter(self, group_index: int, parameter: Tensor) -> None:
        """Step the optimizer on a single parameter, and free its gradient."""
        self._squared_norm += float(torch.linalg.vector_norm(parameter.grad).square())
        if math.isfinite(self._squared_norm):  # from the first bad gradient on, the rest of the step is skipped
            all_groups = self._optimizer.param_groups
            self._optimizer.param_groups = [{**all_groups[group_index], "params": [parameter]}]
            try:
                self._optimizer.step()
            finally:
                self._optimizer.param_groups = all_groups
        parameter.grad = None
