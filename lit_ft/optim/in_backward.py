"""Stepping in the backward pass: layer-wise GaLore, LOMO, or any other optimizer that treats parameters apart."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


class StepInBackward:
    """Updates each parameter as soon as its gradient is complete, and frees the gradient."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._squared_norm = 0.0
        self._hooks: list[RemovableHandle] = []

    def begin(self, loss: Tensor) -> None:
        """Covers one backward pass, so that the model has no hooks between steps or afterwards."""
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._step, index))
            for index, group in enumerate(self._optimizer.param_groups)
            for parameter in group["params"]
        ]
        self._squared_norm = 0.0 if loss.isfinite() else math.nan

    @property
    def gradient_norm(self) -> float:
        return math.sqrt(self._squared_norm)

    def _step(self, group: int, parameter: Tensor) -> None:
        self._squared_norm += float(torch.linalg.vector_norm(parameter.grad).square())
        if math.isfinite(self._squared_norm):  # from the first bad gradient on, the rest of the step is skipped
            groups = self._optimizer.param_groups
            self._optimizer.param_groups = [{**groups[group], "params": [parameter]}]
            try:
                self._optimizer.step()
            finally:
                self._optimizer.param_groups = groups
        parameter.grad = None

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()
