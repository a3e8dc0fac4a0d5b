"""The `Tuner`'s two searches, which take a trainer's callbacks away and restore it from a checkpoint of their own."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import batch_size_finder, lr_finder

Override = tuple[object, str, Any]


def replaced_searches(find_lr: Callable[..., Any], find_batch_size: Callable[[str, int], int]) -> Iterator[Override]:
    """`find_lr` is given Lightning's own search and its arguments, and `find_batch_size` a mode and an upper bound."""
    search = lr_finder._lr_find
    yield lr_finder, "_lr_find", lambda *args, **kwargs: find_lr(search, *args, **kwargs)
    yield batch_size_finder, "_scale_batch_size", lambda _, mode, *others: find_batch_size(mode, others[-1])


def without_checkpoints(trainer: Trainer) -> Iterator[Override]:
    for owner, name in (
        (trainer, "save_checkpoint"),
        (trainer._checkpoint_connector, "restore"),
        (trainer.strategy, "remove_checkpoint"),
    ):
        yield owner, name, lambda *_: None


def start_again(trainer: Trainer) -> None:
    """With new loaders and a new optimizer."""
    trainer.fit_loop._combined_loader = None
    trainer.strategy.setup_optimizers(trainer)
