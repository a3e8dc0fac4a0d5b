"""GaLore (Zhao et al., 2024), which runs another optimizer on a low-rank projection of each matrix's gradient."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lit_ft.optim.groups import TorchGroup
from lit_ft.parallel import full_tensor, shard_like

ParameterState = dict[str, Any]
"""An optimizer's state for one parameter, such as its moments and its count of steps."""


class GaLore(Optimizer):
    """An optimizer that keeps the moments of large matrices in a low-rank subspace, to save memory.

    A projected matrix's state holds its projector, as a plain tensor, beside the inner optimizer's own entries.

    Args:
        params: The parameter groups. Those whose `special` key is True hold the transformer blocks' matrices, which
            are projected if both their sides are longer than the rank.
        make_inner: Creates the optimizer that computes the updates, from the same groups.
        rank: The dimension of the subspace.
        update_gap: The number of steps after which a matrix's projector is computed anew.
        scale: The factor on an update that has been projected back.
    """

    def __init__(
        self,
        params: list[TorchGroup],
        make_inner: Callable[[list[TorchGroup]], Optimizer],
        rank: int,
        update_gap: int,
        scale: float,
    ) -> None:
        if rank < 1 or update_gap < 1:
            raise ValueError("rank and update_gap must be at least 1")
        self.rank = rank
        self.update_gap = update_gap
        self.scale = scale
        if not any(self._is_projected(parameter, group) for group in params for parameter in group["params"]):
            raise ValueError(f"no trainable matrix is larger than the rank, {rank}, so none would be projected")

        self._inner = make_inner(params)
        super().__init__(params, {})  # the inner optimizer has filled in each group's settings

    def _is_projected(self, parameter: Tensor, group: TorchGroup) -> bool:
        return group["special"] and min(parameter.shape) > self.rank

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the loss that `closure` computes, if there is one."""
        with torch.enable_grad():
            loss = closure() if closure else None

        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if self._is_projected(parameter, group):
                    self._step_projected(parameter, group)
                else:
                    # To an 8-bit inner optimizer, `special` marks the embeddings, whose moments keep 32 bits.
                    self._step_inner(parameter, self.state[parameter], {**group, "special": group["embeddings"]})
        return loss

    def _step_projected(self, parameter: Tensor, group: TorchGroup) -> None:
        """Update a matrix: project its gradient, step the inner optimizer there, and project the update back."""
        assert parameter.grad is not None
        gradient = full_tensor(parameter.grad)  # (out, in), gathered if it is sharded
        is_tall = gradient.shape[0] >= gradient.shape[1]

        # These entries are taken out for the inner step, since an optimizer sets itself up only on an empty state.
        state = self.state[parameter]
        projector = state.pop("projector", None)
        steps = state.pop("projected_steps", 0)
        is_due = steps % self.update_gap == 0
        # A gradient of zero, as in a step whose rewards are all equal, has no subspace. The next step's is taken.
        is_postponed = is_due and not gradient.any()
        if projector is None or (is_due and not is_postponed):  # the moments are kept, although their subspace changes
            projector = self._compute_projector(gradient, is_tall)

        # Stepping a tensor of zeros without weight decay leaves the update itself in it.
        projected = gradient @ projector.T if is_tall else projector.T @ gradient  # (out, rank) or (rank, in)
        update = torch.zeros_like(projected)
        update.grad = projected
        self._step_inner(update, state, {**group, "weight_decay": 0.0, "special": False})
        state.update(projector=projector, projected_steps=steps if is_postponed else steps + 1)

        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(shard_like(parameter, update @ projector if is_tall else projector @ update), alpha=self.scale)

    def _compute_projector(self, gradient: Tensor, is_tall: bool) -> Tensor:
        """Return the top singular vectors of an `(out, in)` gradient: `(rank, in)` if tall, or else `(out, rank)`."""
        left, _, right = torch.linalg.svd(gradient.float(), full_matrices=False)
        top_vectors = right[: self.rank] if is_tall else left[:, : self.rank]
        return top_vectors.clone(memory_format=torch.contiguous_format)  # a view would keep all the vectors alive

    def _step_inner(self, parameter: Tensor, state: ParameterState, group: TorchGroup) -> None:
        """Have the inner optimizer step a single tensor, with this state and this group's settings."""
        self._inner.param_groups = [{**group, "params": [parameter]}]
        self._inner.state = defaultdict(dict, {parameter: state})
        self._inner.step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state as torch does, but keep each tensor's dtype, so that 8-bit moments stay 8-bit."""
        super().load_state_dict({**state_dict, "state": {}})

        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for index, state in state_dict["state"].items():
            parameter = parameters[index]
            self.state[parameter] = {
                key: value.to(parameter.device) if isinstance(value, Tensor) and key != "step" else value
                for key, value in state.items()
            }
