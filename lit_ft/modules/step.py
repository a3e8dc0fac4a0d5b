"""The training step: a sum over trained tokens, divided by their count in the whole optimizer step."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_ft.common.batch import Tensors, run_seed, upload
from lit_ft.compute.head import Term
from lit_ft.compute.network import Network, TermMaker
from lit_ft.optim.in_backward import StepInBackward
from lit_ft.parallel import Verbs


def token_term(loss: Callable[[Tensor, Tensor], Tensor], network: Network, tokens: Tensors, labels: Tensor) -> Term:
    return Term("loss", loss, labels.__getitem__)


class Step:
    """Carries one optimizer step after another from its first micro-batch to its figures. It lasts for one fit."""

    def __init__(
        self, network: Network, verbs: Verbs, trainable: Mapping[str, nn.Parameter], in_backward: StepInBackward | None
    ) -> None:
        self.network, self.verbs, self.trainable, self.in_backward = network, verbs, trainable, in_backward
        self._sums: dict[str, Any] = defaultdict(float)
        self._rates: dict[str, float] = {}
        self._started = 0.0

    def seed(self, step: int, batch: int) -> None:
        """Dropout depends on the place in the run alone, so a resume needs no stored random state."""
        seed = int(np.random.SeedSequence([run_seed(), step, batch, self.verbs.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.verbs.device.type != "cpu":
            torch.get_device_module(self.verbs.device).manual_seed(seed)

    def loss(self, passes: Sequence[Tensors], step_tokens: int, terms: Sequence[TermMaker]) -> Tensor:
        """One micro-batch's share. All passes but the last are differentiated here, and the last is returned."""
        if not self._sums:
            self._started = time.perf_counter()
        share = 1 / max(1, step_tokens)
        for number, tokens in enumerate(passes, 1):
            scores = self.network(partial(Network.scores, tokens=tokens, makers=terms))
            self._sums["tokens"] += tokens["attention_mask"].sum()
            for name, value in scores.terms.items():
                self._sums[name] += value * share
            loss = scores.loss * (share * self.verbs.ranks)  # the strategy will average over the ranks
            if number < len(passes):
                with torch.autocast(self.verbs.device.type, enabled=False):
                    self.verbs.extra_backward(loss)
        if self.in_backward is not None:
            self.in_backward.begin(loss)
        return loss

    def add_penalty(self, label: str, penalty: Callable[[str, nn.Parameter], tuple[Tensor, Tensor]]) -> None:
        """A term that depends on the weights alone: it gives the value and the gradient of a rank's part."""
        share = 1 / self.verbs.ranks if self.verbs.parts_are_whole else 1
        self._sums[label] = torch.zeros((), device=self.verbs.device)

        def gradient(name: str, parameter: nn.Parameter) -> Tensor:
            value, slope = penalty(name, parameter)
            self._sums[label].add_(value.to(self.verbs.device), alpha=share)
            return slope

        self.verbs.add_to_gradients(self.trainable, gradient)

    def before_update(self, optimizer: Optimizer) -> None:
        if self.in_backward is not None:
            self.in_backward.end()
        elif self.verbs.is_step_boundary():
            self.verbs.guard_step(self.trainable)
        self._rates = {f"lr/{group['name']}": float(group["lr"]) for group in optimizer.param_groups}

    def figures(self) -> dict[str, float]:
        """Of the step that has just been taken, over all ranks."""
        totals = self.verbs.sum(torch.stack([upload(v.float(), self.network.device) for v in self._sums.values()]))
        sums = dict(zip(self._sums, totals.tolist(), strict=True))
        self._sums.clear()
        sums["grad_norm"] = self.in_backward.gradient_norm if self.in_backward else self.verbs.gradient_norm()
        sums["tokens_per_second"] = sums.pop("tokens") / (time.perf_counter() - self._started)
        return {**{f"train/{name}": value for name, value in sums.items()}, **self._rates}

    def free_gradients(self) -> None:
        for parameter in self.trainable.values():
            parameter.grad = None
