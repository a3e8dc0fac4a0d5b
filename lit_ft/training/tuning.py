"""Making the searches of Lightning's `Tuner`, for a learning rate and a batch size, work with our training step."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from torch import Tensor

from lit_ft._compat.lightning import tuner
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.overrides import Override, overriding
from lit_ft.parallel import Shard
from lit_ft.training.prepare import prepare_model
from lit_ft.training.run import Run, callbacks_of


class Tuning:
    """Stands in for the `Tuner`'s searches, which would take a run's callbacks away and restore it from a file."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def overrides(self) -> Iterator[Override]:
        """Yield the replacements of Lightning's searches, if the trainer has a callback that runs one."""
        callbacks = callbacks_of(self.run.trainer)
        if not any(isinstance(callback, LearningRateFinder | BatchSizeFinder) for callback in callbacks):
            return
        if not self.run.backend.is_replicated:
            raise UsageError(f"The Tuner can't search under {self.run.backend.name}. Use one device or ddp for it.")
        finds_lr = any(isinstance(callback, LearningRateFinder) for callback in callbacks)
        if finds_lr and self.run.module.objective.has_rewards:
            raise UsageError(
                f"The Tuner finds a learning rate by how the loss falls, and {type(self.run.module.objective).__name__}"
                "'s stays near 0 however well it learns. Compare the reward of a few short runs instead."
            )
        yield from tuner.replaced_searches(self._find_lr, self._find_batch_size)

    def _find_lr(
        self, search: Callable[..., Any], *args: object, update_attr: bool, attr_name: str, **kwargs: object
    ) -> object:
        """Run Lightning's learning rate sweep, restore the weights, and set `model.optim.lr` to its suggestion.

        `search` is Lightning's own function, whose result is returned. `update_attr` says whether to apply the
        suggestion. If `attr_name` names another attribute, Lightning sets that one and `model.optim.lr` stays.
        """
        run, module = self.run, self.run.module
        prepare_model(run)
        starting_weights = {name: _copy_to_host(weight) for name, weight in module.engine.weights().items()}
        with overriding([*tuner.without_checkpoints(run.trainer), *self._hooks_for_sweep()]):
            finder = search(*args, update_attr=update_attr and bool(attr_name), attr_name=attr_name, **kwargs)
        module.engine.load_weights(starting_weights, "The start")

        if update_attr and not attr_name and finder is not None and (lr := finder.suggestion()) is not None:
            module.set_optim(replace(module.optim, lr=float(lr)))
            log.info(f"model.optim.lr is now {lr:.3g}.")
        tuner.start_again(run.trainer)
        return finder

    def _hooks_for_sweep(self) -> Iterator[Override]:
        """Yield hooks that drive each optimizer step while the sweep has taken our callbacks away."""
        loop, module = self.run.loop, self.run.module

        def finish_step(*_: object) -> None:
            if loop.is_last_micro_batch:
                module.step.finish()

        yield loop, "between_steps", lambda: None
        yield module, "on_before_optimizer_step", lambda _: module.step.before_update()
        yield module, "on_train_batch_end", finish_step

    def _find_batch_size(self, mode: str, upper_bound: int) -> int:
        """Set `data.batch_size` to the largest that is computed in one forward pass, and return it.

        No size runs out of memory, because a micro-batch is split into passes that fit. So nothing needs trying.
        The size is at most `upper_bound`, and a power of two if `mode` is `power`.
        """
        run, data = self.run, self.run.data
        if not data.sets["train"]:
            raise UsageError("The Tuner can't change the batch size of your own DataLoader. Pass a FineTuneData.")
        upper_bound = min(upper_bound, sum(map(len, data.sets["train"])))
        data.set_batch_size(upper_bound)
        prepare_model(run)

        engine = run.module.engine
        assert engine.memory_plan is not None
        row_tokens = engine.memory_plan.estimator.config.longest_tokens
        if (sampling := run.module.objective.sampling) is not None:
            row_tokens += (sampling.samples - 1) * sampling.max_tokens  # the longest sequence has one already
        batch_size = min(upper_bound, max(1, engine.pass_tokens // row_tokens))
        if mode == "power":
            batch_size = 2 ** (batch_size.bit_length() - 1)
        data.set_batch_size(batch_size)
        log.info(f"data.batch_size is now {batch_size}, which takes one pass. A larger one would take several.")
        tuner.start_again(run.trainer)
        return batch_size


def _copy_to_host(weight: Shard | Tensor) -> Tensor:
    tensor = weight.parameter if isinstance(weight, Shard) else weight
    return tensor.detach().to("cpu", copy=True)
