"""GaLore (Zhao et al. 2024): another optimizer, run on a low-rank projection of each matrix's gradient."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_ft.parallel import placed_like, whole


class GaLore(Optimizer):
    """A matrix's state is its projector, as a plain tensor, beside the inner optimizer's state for the projection."""

    def __init__(
        self,
        params: list[dict[str, Any]],
        inner: Callable[[list[dict[str, Any]]], Optimizer],
        rank: int,
        update_gap: int,
        scale: float,
    ) -> None:
        if rank < 1 or update_gap < 1:
            raise ValueError("rank and update_gap must be at least 1")
        if not any(group["special"] and any(min(p.shape) > rank for p in group["params"]) for group in params):
            raise ValueError(f"no trainable matrix is larger than the rank, {rank}, so none would be projected")
        self.rank, self.update_gap, self.scale = rank, update_gap, scale
        self._inner = inner(params)
        super().__init__(params, {})  # the inner optimizer has filled in each group's settings

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if group["special"] and min(parameter.shape) > self.rank:
                    self._step_projected(parameter, group)
                else:
                    self._step_inner(parameter, self.state[parameter], {**group, "special": group["embeddings"]})
        return loss

    def _step_projected(self, parameter: Tensor, group: dict[str, Any]) -> None:
        assert parameter.grad is not None
        gradient, state = whole(parameter.grad), self.state[parameter]
        tall = gradient.shape[0] >= gradient.shape[1]
        projector, steps = state.pop("projector", None), state.pop("projected_steps", 0)
        if steps % self.update_gap == 0:  # the moments are kept
            left, _, right = torch.linalg.svd(gradient.float(), full_matrices=False)
            projector = (right[: self.rank] if tall else left[:, : self.rank]).clone(
                memory_format=torch.contiguous_format
            )
        projected = gradient @ projector.T if tall else projector.T @ gradient
        # Stepping a zero without decay leaves the update itself.
        update = torch.zeros_like(projected)
        update.grad = projected
        self._step_inner(update, state, {**group, "weight_decay": 0.0, "special": False})
        state.update(projector=projector, projected_steps=steps + 1)
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(placed_like(parameter, update @ projector if tall else projector @ update), alpha=self.scale)

    def _step_inner(self, parameter: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        self._inner.param_groups = [{**group, "params": [parameter]}]
        self._inner.state = defaultdict(dict, {parameter: state})
        self._inner.step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but 8-bit state keeps its dtype."""
        super().load_state_dict({**state_dict, "state": {}})
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for index, state in state_dict["state"].items():
            device = parameters[index].device
            self.state[parameters[index]] = {
                key: value.to(device) if isinstance(value, Tensor) and key != "step" else value
                for key, value in state.items()
            }
