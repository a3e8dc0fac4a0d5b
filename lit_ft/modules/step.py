"""The training step: each objective's sums, divided by their totals over the whole optimizer step."""

import gc
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lit_ft.common.batch import MAIN, Batch, upload
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.options import run_seed
from lit_ft.common.overrides import in_eval_mode, overriding
from lit_ft.compute.engine import Engine
from lit_ft.objectives.forward import StreamLoss, forward
from lit_ft.objectives.objective import Objective
from lit_ft.optim.build import build_optimizer, find_recipe
from lit_ft.optim.groups import build_groups, describe_groups
from lit_ft.optim.in_backward import StepInBackward
from lit_ft.optim.options import Optim
from lit_ft.optim.schedule import Schedule, factor_by_step
from lit_ft.training.run import callbacks_of


class TrainingStep:
    """Carries each optimizer step of one fit from its first micro-batch to its metrics."""

    def __init__(self, engine: Engine, objective: Objective, optim: Optim, trainer: Trainer, sharing: int = 1) -> None:
        self.engine, self.backend, self.trainable = engine, engine.backend, engine.trainable()
        self._sharing, self._sequence_group = sharing, self.backend.sequence_group(sharing)
        self._objective, lr = objective, optim.rate(engine.builder.has_adapter, objective.default_lrs)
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
        self._started, self._micro_batches = 0.0, trainer.accumulate_grad_batches
        self._done: list[tuple[Batch, int, int]] = []
        """This step's micro-batches so far, each with its place in the run."""
        self._recovers = not (self.backend.is_parallel or _watches_backward(trainer)) and engine.splits_batches
        self.deferred: list[tuple[Tensor, list[Batch], tuple[int, int]]] | None = None
        """Not None inside a subclass's `training_step`."""
        self.totals = Counter[str]()
        """The `seconds`, `tokens` and `flops` of this fit's steps."""

    def loss(self, batch: Batch, step: int, batch_idx: int) -> Tensor:
        """One micro-batch's share of the step's loss, times the number of micro-batches, which Lightning divides by."""
        if not self._done:
            self._started, self.engine.network.loss_scale = time.perf_counter(), self.backend.loss_scale()
            self.engine.network.computed.clear()
            self._objective.begin_step(self.engine, batch)
        self._done.append((batch, step, batch_idx))
        if self.deferred is not None:
            return self._for_a_subclass(batch)
        if self._recovers:
            return (self._with_retries() * self._micro_batches).requires_grad_()
        self._seed(step, batch_idx)
        return self._finished(self._all_but_last_backward(self.engine.passes(batch)) * self._micro_batches)

    def _forward(self, part: Batch, counts: bool = True) -> Tensor:
        network = self.engine.network
        mode = nullcontext() if self._objective.dropout else in_eval_mode(network)
        with mode, overriding([(network, "sequence_group", self._sequence_group)]):
            loss, sums = network(partial(forward, network, part, self.losses))
        if counts:
            self._sums["tokens"] += part.inputs["attention_mask"].sum() / self._sharing
            for name, stream, total, value in sums:
                self._sums[name] = self._sums[name] + value / max(1, part.step_totals[stream][total])
        return loss * self.backend.world_size  # the strategy will average over the ranks

    def _backward(self, loss: Tensor) -> Tensor:
        with torch.autocast(self.backend.device.type, enabled=False):
            self.backend.extra_backward(loss)
        return loss.detach()

    def _all_but_last_backward(self, passes: list[Batch], factor: Tensor | float = 1.0, counts: bool = True) -> Tensor:
        """The sum of the passes' losses. The last backward is Lightning's, in which a strategy reduces gradients."""
        earlier = sum(self._backward(self._forward(part, counts) * factor) for part in passes[:-1])
        return earlier + self._forward(passes[-1], counts) * factor

    def _finished(self, loss: Tensor) -> Tensor:
        if self._in_backward is not None:
            self._in_backward.begin(loss)
        return loss

    def _with_retries(self) -> Tensor:
        """Run every backward here. After running out of memory, start the step again with smaller passes."""
        engine, todo = self.engine, self._done[-1:]
        while True:
            try:
                for batch, *place in todo:
                    self._seed(*place)
                    loss = self._backward(self._all_but_last_backward(engine.passes(batch)))
                return loss
            except torch.OutOfMemoryError:
                largest = min(engine.pass_tokens, batch.labels.numel())
                if largest <= batch.labels.shape[1] or len(set(batch.groups)) == 1:
                    raise
            engine.pass_tokens, todo = max(largest // 2, batch.labels.shape[1]), self._done
            log.warning(f"Out of memory. The step starts again, with passes of up to {engine.pass_tokens:,} tokens.")
            self._sums.clear()
            self.optimizer.zero_grad()
            gc.collect()

    def _for_a_subclass(self, batch: Batch) -> Tensor:
        """Of several passes only the value is taken, because a subclass may yet scale it. `settle` does the rest."""
        assert self.deferred is not None
        self._seed(*self._done[-1][1:])
        if len(passes := self.engine.passes(batch)) == 1:
            return self._forward(passes[0]) * self._micro_batches
        with torch.no_grad():
            value = torch.stack([self._forward(part) for part in passes]).sum() * self._micro_batches
        self.deferred.append((value.requires_grad_(), passes, self._done[-1][1:]))
        return value.clone()

    def settle(self, loss: Tensor) -> Tensor:
        """What a subclass made of the loss, with the gradient of the passes that were put off."""
        deferred, self.deferred = self.deferred or [], None
        for value, passes, place in deferred:
            [factor] = (
                torch.autograd.grad(loss, value, retain_graph=True, materialize_grads=True)
                if loss.requires_grad
                else [0.0]
            )
            self._seed(*place)
            again = self._all_but_last_backward(passes, factor, counts=False) * self._micro_batches
            loss = loss + (again - again.detach())
        return self._finished(loss)

    def _seed(self, step: int, batch_idx: int) -> None:
        """Dropout depends on the place in the run alone, so a resume needs no stored random state."""
        seed = int(np.random.SeedSequence([run_seed(), step, batch_idx, self.backend.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.backend.device.type != "cpu":
            torch.get_device_module(self.backend.device).manual_seed(seed)

    def add_penalty(self, label: str, penalty: Callable[[str, nn.Parameter], tuple[Tensor, Tensor]]) -> None:
        """Add a term that depends on the weights alone. `penalty` gives the value and gradient of a rank's shard."""
        share = self.backend.shard_count / self.backend.world_size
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
        self._done, self.engine.network.loss_scale = [], None
        sums["grad_norm"] = self._in_backward.gradient_norm if self._in_backward else self.backend.gradient_norm()
        seconds, computed = time.perf_counter() - self._started, self.engine.network.computed
        flops = self.engine.footprint.flops(computed["tokens"], computed["positions"])
        self.totals.update(seconds=seconds, tokens=sums["tokens"], flops=flops)  # type: ignore[call-overload]
        sums["tokens_per_second"] = sums.pop("tokens") / seconds
        return {**{f"train/{name}": value for name, value in sums.items()}, **self._rates}


def _watches_backward(trainer: Trainer) -> bool:
    """Whether a user's hook expects the loss to have its graph when Lightning gets it."""
    owners = trainer.lightning_module, *callbacks_of(trainer)
    hooks = (getattr(owner, name, None) for owner in owners for name in ("on_before_backward", "backward"))
    return any(
        not getattr(hook, "__module__", "").startswith(("lightning.", "lit_ft.")) for hook in filter(None, hooks)
    )


def changing_the_loss(training_step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a subclass's `training_step`."""

    @wraps(training_step)
    def wrapped(module: Any, *args: Any, **kwargs: Any) -> Any:
        if module.step.deferred is not None:  # called by a subclass of the subclass
            return training_step(module, *args, **kwargs)
        module.step.deferred = []
        result = training_step(module, *args, **kwargs)
        if result is None:
            raise UsageError("Every step is planned, so training_step can't skip one. Return 0 * loss instead.")
        if isinstance(result, Tensor):
            return module.step.settle(result)
        return {**result, "loss": module.step.settle(result["loss"])}

    return wrapped
