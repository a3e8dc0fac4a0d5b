"""The training step: each objective's sums, divided by their totals over the whole optimizer step.

An optimizer step has micro-batches, and a micro-batch is split into passes that fit in memory. The backward of each
pass but the last runs here. The last is Lightning's, so that hooks get a loss with a graph and a strategy can reduce
the gradients.

A total is a count to divide by, such as the step's trained tokens. A stream is the sequences of a batch that are there
for one loss: the main stream is the training data, and a callback may add another. A group is the sequences of one row
that a loss compares, and is never split between passes.
"""

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lit_ft._compat.lightning.closures import MicroBatchRun
from lit_ft.common.batch import MAIN, Batch, upload
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.options import run_seed
from lit_ft.common.overrides import in_eval_mode
from lit_ft.compute.engine import Engine
from lit_ft.data.sampling.loaders import StepShare
from lit_ft.models.loaded import LoadedModel
from lit_ft.objectives.forward import StreamLoss, forward
from lit_ft.objectives.objective import Objective
from lit_ft.optim.build import build_optimizer, find_optimizer_spec
from lit_ft.optim.groups import ParameterGroup, build_groups, describe_groups
from lit_ft.optim.in_backward import StepInBackward
from lit_ft.optim.options import Optim
from lit_ft.optim.schedule import Schedule, build_lr_factor
from lit_ft.parallel import Backend
from lit_ft.training.step_preparation import StepPreparation

_LOSS_SCALE_BACKOFF = 4  # what fp16's loss scale is divided by when a step starts again
_MIN_LOSS_SCALE = 1.0


class _DeferredLoss(NamedTuple):
    """A micro-batch's loss that a subclass has been given without its graph, and what it takes to compute it again."""

    value: Tensor
    passes: list[Batch]
    seed: int


def parameter_groups(loaded: LoadedModel, backend: Backend, objective: Objective, optim: Optim) -> list[ParameterGroup]:
    """Return the optimizer's groups of a model's trainable parameters. The model may be a skeleton."""
    lr = optim.learning_rate(loaded.spec.has_adapter, objective.default_lrs)
    special = find_optimizer_spec(optim)[0].special  # such as Muon's matrices
    return build_groups(loaded.describe_trainable(backend, lr), optim, lr, special)


class TrainingStep:
    """Carries each optimizer step of one fit from its first micro-batch to its metrics.

    Args:
        engine: The trained model.
        objective: The loss of the main stream.
        optim: The options of the optimizer and its schedule, which are built here.
        trainer: The trainer of the fit.
        sequence_parallel: How many ranks each sequence is split over.
    """

    def __init__(
        self, engine: Engine, objective: Objective, optim: Optim, trainer: Trainer, sequence_parallel: int = 1
    ) -> None:
        self.engine = engine
        self.backend = engine.backend
        self.trainable = engine.trainable()
        self._objective = objective
        self._micro_batches = trainer.accumulate_grad_batches
        self._sequence_parallel = sequence_parallel
        self._sequence_group = self.backend.sequence_group(sequence_parallel)
        self._preparation = StepPreparation(engine, objective, sequence_parallel)

        lr = optim.learning_rate(engine.spec.has_adapter, objective.default_lrs)
        groups = parameter_groups(engine.loaded, self.backend, objective, optim)
        self.optimizer = build_optimizer(optim, groups, scales_loss=trainer.precision == "16-mixed")
        self.schedule = Schedule(self.optimizer, build_lr_factor(optim, lr, trainer.estimated_stepping_batches))
        self._step_in_backward = StepInBackward(self.optimizer) if optim.steps_in_backward else None
        setting = f"{optim.name}, in {trainer.precision} on {self.backend.name}"
        log.info(describe_groups(groups, engine.loaded.size, setting))
        self.backend.free_gradients(self.trainable)

        self.losses = {MAIN: StreamLoss(objective)}
        """The losses that are added up, by name. A callback may add its own for this fit."""
        self.totals: dict[str, float] = {"seconds": 0, "tokens": 0, "flops": 0}
        """The time, tokens and FLOPs of this fit's steps so far, for the report. They divide no loss."""
        self.deferred: list[_DeferredLoss] | None = None
        """Inside a subclass's `training_step`, the losses whose gradient waits for `settle`. Otherwise it is None."""

        # The rest describes the step that is under way.
        self._start_time: float | None = None
        self._loss_scale: float | None = None
        self._metrics: dict[str, Tensor] = defaultdict(partial(torch.zeros, ()))
        self._learning_rates: dict[str, float] = {}
        self._micro_batch_runs: list[MicroBatchRun] = []
        self._latest_batch: Batch | None = None

    def prepare(self, share: StepShare, step: int) -> list[Batch]:
        """Return this rank's micro-batches of a step, as the objective prepares them from the rank's `share` of groups.

        The loader calls this on all ranks, for an objective that must see a whole step first: to replace its sequences,
        such as by answers that it samples, or to count divisors of its own. Other steps come ready from the loader.
        """
        self._start_step()
        return self._preparation.micro_batches(share, step)

    def _start_step(self) -> None:
        """Start the step's clock and its count of computed tokens, and read fp16's loss scale, if there is one."""
        self._start_time = time.perf_counter()
        self._loss_scale = self.backend.loss_scale()
        self.engine.network.computed.clear()

    def loss(self, batch: Batch, step: int, batch_idx: int) -> Tensor:
        """Return a micro-batch's share of the step's loss, times the number of micro-batches.

        Lightning divides by that number. Only the last pass has a graph in the result, and the gradient of the others
        has been accumulated already. `step` and `batch_idx` only seed the dropout.
        """
        if self._start_time is None:
            self._start_step()
        self._latest_batch = batch

        seed = self._dropout_seed(step, batch_idx)
        self._set_seed(seed)
        passes = self.engine.passes(batch)
        if self.deferred is not None and len(passes) > 1:
            return self._defer(passes, seed)

        loss = self._run_passes(passes)
        if self.deferred is None:  # otherwise the loss is not final before `settle`
            self._before_last_backward(loss)
        return loss

    def _run_passes(self, passes: list[Batch], factor: Tensor | float = 1.0, reports: bool = True) -> Tensor:
        """Run every pass forward and all but the last backward, and return their loss in the form that `loss` does.

        Args:
            passes: The parts of one micro-batch.
            factor: What each pass's loss is multiplied by.
            reports: Whether the passes add to the step's metrics.
        """
        self.backend.before_passes(len(passes))
        earlier = sum(self._backward(self._forward(batch, reports) * factor) for batch in passes[:-1])
        return (earlier + self._forward(passes[-1], reports) * factor) * self._micro_batches

    def _forward(self, batch: Batch, reports: bool = True) -> Tensor:
        """Run one pass forward, add to the step's metrics if it `reports`, and return its share of the step's loss."""
        network = self.engine.network
        # The network itself stays in training mode, in which it adds a router's loss.
        mode = nullcontext() if self._objective.dropout else in_eval_mode(network.model)
        with mode:
            loss, sums = network(partial(forward, network, batch, self.losses), self._sequence_group, self._loss_scale)

        if reports:
            self._metrics["tokens"] += batch.inputs["attention_mask"].sum() / self._sequence_parallel
            for name, stream, total, value in sums:
                divisor = max(1, batch.step_totals[stream].get(total, 0))
                self._metrics[name] = self._metrics[name] + value / divisor
        return loss * self.backend.world_size  # the strategy will average over the ranks

    def _backward(self, loss: Tensor) -> Tensor:
        """Accumulate the gradient of a pass that is not its micro-batch's last, and return its loss without a graph."""
        with torch.autocast(self.backend.device.type, enabled=False):
            self.backend.extra_backward(loss)
        return loss.detach()

    def _before_last_backward(self, loss: Tensor) -> None:
        """Give the final loss to an optimizer that updates during backward, so it can skip a non-finite step."""
        if self._step_in_backward is not None:
            self._step_in_backward.begin(loss)

    def _defer(self, passes: list[Batch], seed: int) -> Tensor:
        """Return the loss of several passes for a subclass to change, and leave their gradient to `settle`.

        The subclass may yet scale the loss, and a gradient that has been accumulated can't be scaled afterwards.
        `seed` is the passes' dropout seed, with which `settle` repeats them exactly.
        """
        assert self.deferred is not None
        with torch.no_grad():
            value = torch.stack([self._forward(batch) for batch in passes]).sum() * self._micro_batches
        self.deferred.append(_DeferredLoss(value.requires_grad_(), passes, seed))
        return value.clone()

    def settle(self, loss: Tensor, deferred: list[_DeferredLoss]) -> Tensor:
        """Run the deferred passes again, scaled as a subclass scaled their value, and return its loss with their graph.

        Args:
            loss: What the subclass's `training_step` returned.
            deferred: The values that the subclass was given.
        """
        for value, passes, seed in deferred:
            factor: Tensor | float = 0.0
            if loss.requires_grad:
                [factor] = torch.autograd.grad(loss, value, retain_graph=True, materialize_grads=True)

            self._set_seed(seed)
            recomputed = self._run_passes(passes, factor, reports=False)
            loss = loss + (recomputed - recomputed.detach())  # adds the last pass's graph, and no value

        self._before_last_backward(loss)
        return loss

    def run_with_retries(self, run_micro_batch: MicroBatchRun, is_last: bool, may_shrink_passes: bool) -> object:
        """Run a micro-batch, and the whole step so far again if memory runs out or fp16's loss scale is too high.

        The gradients are unusable after either, so the step's earlier micro-batches are run again too, each with a
        subclass's `training_step` and the hooks around backward.

        Args:
            run_micro_batch: Runs the micro-batch forward and backward.
            is_last: Whether the step's gradient is complete after it.
            may_shrink_passes: Whether running out of memory is answered with smaller passes.
        """
        self._micro_batch_runs.append(run_micro_batch)
        outcome = self._run_within_memory([run_micro_batch], may_shrink_passes)
        if not is_last or self._loss_scale is None:
            return outcome

        first_scale = scale = self._loss_scale
        while not self.backend.measure_gradients(self.trainable).isfinite():
            scale /= _LOSS_SCALE_BACKOFF
            if scale < _MIN_LOSS_SCALE:  # the scale is not the cause, so it is put back and the step is skipped
                self.backend.set_loss_scale(first_scale)
                break
            self._loss_scale = scale
            self.backend.set_loss_scale(scale)
            self._discard_gradients()
            outcome = self._run_within_memory(self._micro_batch_runs, may_shrink_passes)
        return outcome

    def _run_within_memory(self, runs: list[MicroBatchRun], may_shrink_passes: bool) -> object:
        """Run the step's latest micro-batches, and return the last one's outcome.

        If memory runs out, all of the step's micro-batches so far are run again with smaller passes.
        """
        while True:
            try:
                for run_earlier in runs[:-1]:
                    run_earlier()
                return runs[-1]()
            except torch.OutOfMemoryError:
                pass_tokens = self._smaller_pass_tokens() if may_shrink_passes else None
                if pass_tokens is None:
                    raise

            # Outside the handler, whose traceback keeps the failed pass's tensors alive.
            self.engine.lower_pass_tokens(pass_tokens)
            log.warning(f"Out of memory. The step starts again, with passes of up to {pass_tokens:,} tokens.")
            self._discard_gradients()
            gc.collect()
            runs = self._micro_batch_runs

    def _discard_gradients(self) -> None:
        """Drop the gradients and the metrics of the step so far, before it starts again."""
        self._metrics.clear()
        self.backend.free_gradients(self.trainable)

    def _smaller_pass_tokens(self) -> int | None:
        """Return about half the tokens of the latest micro-batch's passes, or None if it can't be split further."""
        batch = self._latest_batch
        if batch is None:
            return None

        width = batch.labels.shape[1]
        largest_pass = min(self.engine.pass_tokens, batch.labels.numel())
        if largest_pass <= width or len(set(batch.groups)) == 1:
            return None
        return max(largest_pass // 2, width)

    def _dropout_seed(self, step: int, batch_idx: int) -> int:
        """Return a micro-batch's seed, which follows from its place in the run, so a resume needs no random state."""
        return int(np.random.SeedSequence([run_seed(), step, batch_idx, self.backend.rank]).generate_state(1)[0])

    def _set_seed(self, seed: int) -> None:
        """Seed torch's generators of the host and of this rank's device."""
        torch.default_generator.manual_seed(seed)
        if self.backend.device.type != "cpu":
            torch.get_device_module(self.backend.device).manual_seed(seed)

    def add_penalty(self, label: str, penalty: Callable[[str, nn.Parameter], tuple[Tensor, Tensor]]) -> None:
        """Add to this step's loss a term that depends on the weights alone. Call it just before the last backward.

        EWC's penalty, which pulls weights back to their earlier values, is one. Its gradient is added directly.

        Args:
            label: The name of the term among the metrics.
            penalty: Gives the term's value and gradient for this rank's shard of a named parameter.
        """
        share = self.backend.shard_count / self.backend.world_size  # ranks that hold the same shard count it once
        self._metrics[label] = torch.zeros((), device=self.backend.device)

        def gradient(name: str, parameter: nn.Parameter) -> Tensor:
            value, grad = penalty(name, parameter)
            self._metrics[label].add_(value.to(self.backend.device), alpha=share)
            return grad

        self.backend.add_to_gradients(self.trainable, gradient)

    def before_update(self) -> None:
        """Measure and check the step's complete gradient, and note the learning rates that the optimizer will use."""
        if self._step_in_backward is not None:
            self._step_in_backward.end()
        elif self.backend.is_step_boundary():
            self.backend.check_gradients(self.trainable)
        self._learning_rates = {f"lr/{group['name']}": float(group["lr"]) for group in self.optimizer.param_groups}

    def finish(self) -> dict[str, float]:
        """Free the gradients of the step that has been taken, and return its metrics over all ranks."""
        network = self.engine.network
        self.backend.free_gradients(self.trainable)

        rank_values = torch.stack([upload(value.float(), network.device) for value in self._metrics.values()])
        metrics = dict(zip(self._metrics, self.backend.all_reduce(rank_values).tolist(), strict=True))
        if self._step_in_backward is not None:
            metrics["grad_norm"] = self._step_in_backward.gradient_norm
        else:
            metrics["grad_norm"] = self.backend.gradient_norm()

        assert self._start_time is not None
        seconds = time.perf_counter() - self._start_time
        tokens = metrics.pop("tokens")
        metrics["tokens_per_second"] = tokens / seconds
        self.totals["seconds"] += seconds
        self.totals["tokens"] += tokens
        if (plan := self.engine.memory_plan) is not None:
            self.totals["flops"] += plan.estimator.flops(network.computed["tokens"], network.computed["positions"])

        self._forget_step()
        return {f"train/{name}": value for name, value in metrics.items()} | self._learning_rates

    def _forget_step(self) -> None:
        """Drop what was kept of the finished step, so that the next micro-batch starts a new one."""
        self._start_time = None
        self._metrics.clear()
        self._micro_batch_runs.clear()
        self._latest_batch = None


def wrap_training_step(training_step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a subclass's `training_step`, so that the gradient of every pass is that of the loss which it returns."""

    @wraps(training_step)
    def wrapped(module: Any, *args: object, **kwargs: object) -> Tensor | Mapping[str, object]:
        step: TrainingStep = module.step
        if step.deferred is not None:  # called by a subclass of the subclass, whose own wrapper settles the loss
            return training_step(module, *args, **kwargs)

        deferred = step.deferred = []
        try:
            output = training_step(module, *args, **kwargs)
        finally:
            step.deferred = None

        if output is None:
            raise UsageError("Every step is planned, so training_step can't skip one. Return 0 * loss instead.")
        if isinstance(output, Tensor):
            return step.settle(output, deferred)
        return {**output, "loss": step.settle(output["loss"], deferred)}

    return wrapped
