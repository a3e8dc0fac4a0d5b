"""Control over Lightning's closure, which runs one micro-batch's `training_step`, backward pass and their hooks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.optimization.automatic import Closure

MicroBatchRun = Callable[[], object]
"""Runs one micro-batch from `training_step` to the end of backward. It can be called again, to run it again."""


def closure_override(trainer: Trainer, run: Callable[[MicroBatchRun], object]) -> tuple[object, str, object]:
    """Return an override that has Lightning hand each micro-batch to `run`, which returns what running it returned.

    `run` can then repeat a micro-batch that has run out of memory. No public hook surrounds both the forward and the
    backward pass. The override is an object, an attribute's name and a value, for `overriding` to apply.
    """
    loop = trainer.fit_loop.epoch_loop.automatic_optimization

    def run_without_keeping_graph(closure: Closure) -> Any:
        outcome: Any = run(closure.closure)
        outcome.closure_loss = outcome.loss  # Lightning would hold the graph until the optimizer has stepped
        return outcome

    def make_closure(*arguments: Any) -> Closure:
        closure = type(loop)._make_closure(loop, *arguments)
        return Closure(step_fn=partial(run_without_keeping_graph, closure))

    return loop, "_make_closure", make_closure
