"""The training step: each objective's sums, divided by their totals over the whole optimizer step."""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lit_ft.common.batch import MAIN, Batch, upload
from lit_ft.common.console import log
from lit_ft.common.options import run_seed
from lit_ft.compute.engine import Engine
from lit_ft.objectives.forward import StreamLoss, forward
from lit_ft.objectives.objective import Objective
from lit_ft.optim.build import build_optimizer, find_recipe
from lit_ft.optim.groups import build_groups, describe_groups
from lit_ft.optim.in_backward import StepInBackward
from lit_ft.optim.options import Optim
from lit_ft.optim.schedule import Schedule, factor_by_step


class TrainingStep:
    """Carries each optimizer step of one fit from its first micro-batch to its metrics."""

    def __init__(self, engine: Engine, objective: Objective, optim: Optim, trainer: Trainer) -> None:
        self.engine, self.backend, self.trainable = engine, engine.backend, engine.trainable()
        lr = optim.rate(engine.builder.has_adapter)
        described = engine.builder.describe(engine.loaded.model, self.backend, lr)
        groups = build_groups(described, optim, lr, find_recipe(optim)[0].special)
        self.optimizer = build_optimizer(optim, groups, scales_loss=trainer.precision == "16-mixed")
        self.schedule = Schedule(self.optimizer, factor_by_step(optim, lr, trainer.estimated_stepping_batches))
        log.info(
            describe_groups(groups, engine.loaded.size, f"{optim.name}, in {trainer.precision} on {self.backend.name}")
        )
        self.losses = {MAIN: StreamLoss(objective)}
        """By name. A callback may add its own for this fit."""
        self._in_backward = StepInBackward(self.optimizer) if optim.steps_in_backward else None
        self._sums: dict[str, Tensor] = defaultdict(partial(torch.zeros, ()))
        self._rates: dict[str, float] = {}
        self._started = 0.0

    def loss(self, batch: Batch, step: int, batch_idx: int) -> Tensor:
        """One micro-batch's share. All passes but the last are differentiated here, and the last is returned."""
        self._seed(step, batch_idx)
        if not self._sums:
            self._started = time.perf_counter()
        passes = self.engine.passes(batch)
        for number, part in enumerate(passes, 1):
            loss, sums = self.engine.network(partial(forward, self.engine.network, part, self.losses))
            self._sums["tokens"] += part.inputs["attention_mask"].sum()
            for name, stream, total, value in sums:
                self._sums[name] = self._sums[name] + value / max(1, batch.step_totals[stream][total])
            loss = loss * self.backend.world_size  # the strategy will average over the ranks
            if number < len(passes):
                with torch.autocast(self.backend.device.type, enabled=False):
                    self.backend.extra_backward(loss)
        if self._in_backward is not None:
            self._in_backward.begin(loss)
        return loss

    def _seed(self, step: int, batch_idx: int) -> None:
        """Dropout depends on the place in the run alone, so a resume needs no stored random state."""
        seed = int(np.random.SeedSequence([run_seed(), step, batch_idx, self.backend.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.backend.device.type != "cpu":
            torch.get_device_module(self.backend.device).manual_seed(seed)

    def add_penalty(self, label: str, penalty: Callable[[str, nn.Parameter], tuple[Tensor, Tensor]]) -> None:
        """Add a term that depends on the weights alone. `penalty` gives the value and gradient of a rank's shard."""
        share = 1 / self.backend.world_size if self.backend.is_replicated else 1
        self._sums[label] = torch.zeros((), device=self.backend.device)

        def gradient(name: str, parameter: nn.Parameter) -> Tensor:
            value, grad = penalty(name, parameter)
            self._sums[label].add_(value.to(self.backend.device), alpha=share)
            return grad

        self.backend.add_to_gradients(self.trainable, gradient)

    def before_update(self) -> None:
        if self._in_backward is not None:
            self._in_backward.end()
        elif self.backend.is_step_boundary():
            self.backend.check_gradients(self.trainable)
        self._rates = {f"lr/{group['name']}": float(group["lr"]) for group in self.optimizer.param_groups}

    def finish(self) -> dict[str, float]:
        """Free the gradients of the step that has been taken, and return its metrics over all ranks."""
        for parameter in self.trainable.values():
            parameter.grad = None
        own = torch.stack([upload(value.float(), self.engine.network.device) for value in self._sums.values()])
        sums = dict(zip(self._sums, self.backend.all_reduce(own).tolist(), strict=True))
        self._sums.clear()
        sums["grad_norm"] = self._in_backward.gradient_norm if self._in_backward else self.backend.gradient_norm()
        sums["tokens_per_second"] = sums.pop("tokens") / (time.perf_counter() - self._started)
        return {**{f"train/{name}": value for name, value in sums.items()}, **self._rates}
