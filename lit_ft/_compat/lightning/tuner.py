"""The `Tuner`'s two searches, which take a trainer's callbacks away and restore it from a checkpoint of their own."""

from collections.abc import Callable, Iterator

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import batch_size_finder, lr_finder

from lit_ft._compat.patching import Override


def replaced_searches(find_lr: Callable[..., object], find_batch_size: Callable[[str, int], int]) -> Iterator[Override]:
    """Yield the overrides that replace Lightning's searches for a learning rate and for a batch size.

    Args:
        find_lr: Takes Lightning's own search function, and then that function's arguments.
        find_batch_size: Takes the search's mode and the largest size allowed.
    """
    lightning_lr_find = lr_finder._lr_find

    def lr_find(*args: object, **kwargs: object) -> object:
        return find_lr(lightning_lr_find, *args, **kwargs)

    def scale_batch_size(trainer: Trainer, mode: str, *arguments: int) -> int:
        largest_size = arguments[-1]
        return find_batch_size(mode, largest_size)

    yield lr_finder, "_lr_find", lr_find
    yield batch_size_finder, "_scale_batch_size", scale_batch_size


def without_checkpoints(trainer: Trainer) -> Iterator[Override]:
    """Yield the overrides that keep a search from saving, restoring and removing its temporary checkpoint."""

    def do_nothing(*arguments: object) -> None:
        pass

    yield trainer, "save_checkpoint", do_nothing
    yield trainer._checkpoint_connector, "restore", do_nothing
    yield trainer.strategy, "remove_checkpoint", do_nothing


def start_again(trainer: Trainer) -> None:
    """Have the fit go on after a search with new loaders and a new optimizer."""
    trainer.fit_loop._combined_loader = None
    trainer.strategy.setup_optimizers(trainer)
