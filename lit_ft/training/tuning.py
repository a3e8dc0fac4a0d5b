"""Lightning's `Tuner`, and its two callbacks, on planned steps."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder

from lit_ft._compat.lightning import tuner
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.overrides import Override, overriding
from lit_ft.training.run import Run, callbacks_of
from lit_ft.training.steps import Prepare


class Tuning:
    def __init__(self, run: Run) -> None:
        self.run = run

    def overrides(self) -> Iterator[Override]:
        if any(isinstance(one, LearningRateFinder | BatchSizeFinder) for one in callbacks_of(self.run.trainer)):
            if not self.run.backend.is_replicated:
                raise UsageError(f"The Tuner can't search under {self.run.backend.name}. Use one device or ddp for it.")
            yield from tuner.replaced_searches(self._find_lr, self._find_batch_size)

    def _find_lr(self, search: Callable[..., Any], *args: Any, update_attr: bool, attr_name: str, **kwargs: Any) -> Any:
        """Lightning's sweep. The weights are kept on the host meanwhile, and the rate goes to `model.optim.lr`."""
        run, module = self.run, self.run.module
        Prepare(run).on_fit_start()
        weights: dict[str, Any] = module.engine.weights()
        start = {name: getattr(one, "parameter", one).detach().to("cpu", copy=True) for name, one in weights.items()}
        hooks: list[Override] = [
            (run.loop, "between_steps", lambda: None),
            (module, "on_train_batch_end", lambda *_: run.loop.is_last_micro_batch and module.step.finish()),
            (module, "on_before_optimizer_step", lambda _: module.step.before_update()),
        ]
        with overriding([*tuner.without_checkpoints(run.trainer), *hooks]):
            finder = search(*args, update_attr=update_attr and bool(attr_name), attr_name=attr_name, **kwargs)
        module.engine.load_weights(start, "The start")
        if update_attr and not attr_name and finder is not None and (lr := finder.suggestion()) is not None:
            module.set_optim(replace(module.optim, lr=float(lr)))
            log.info(f"model.optim.lr is now {lr:.3g}.")
        tuner.start_again(run.trainer)
        return finder

    def _find_batch_size(self, mode: str, most: int) -> int:
        """No size runs out of memory, because a batch is split into passes. So this is the largest that needs one."""
        run, data = self.run, self.run.data
        if not data.sets["train"]:
            raise UsageError("The Tuner can't change the batch size of your own DataLoader. Pass a FineTuneData.")
        data.set_batch_size(most := min(most, sum(map(len, data.sets["train"]))))
        Prepare(run).on_fit_start()
        size = min(most, max(1, run.module.engine.pass_tokens // run.module.engine.footprint.setting.longest))
        data.set_batch_size(2 ** (size.bit_length() - 1) if mode == "power" else size)
        log.info(f"data.batch_size is now {data.batch_size}, which takes one pass. A larger one would take several.")
        tuner.start_again(run.trainer)
        return data.batch_size
