"""Worker processes that make batches ahead of the model."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Protocol, TypeVar, cast

import torch
from torch.utils.data import DataLoader, Dataset

from lit_ft.common.batch import Batch, EvalBatch
from lit_ft.common.errors import UsageError
from lit_ft.processing.images import Vision

Loaded = TypeVar("Loaded", bound=EvalBatch | list[Batch], covariant=True)


class BatchSource(Protocol[Loaded]):
    """A loader that can make any of its evaluation batches, or the micro-batches of any of its steps."""

    def __getitem__(self, index: int, /) -> Loaded:
        """Return the batch, or the step, with this number."""


def load_in_order(source: BatchSource[Loaded], indices: range, workers: int, vision: Vision | None) -> Iterator[Loaded]:
    """Return `source[index]` for each index, made ahead in worker processes or, with none, when it is asked for."""
    if not workers:
        return (source[index] for index in indices)

    loader = DataLoader(
        cast(Dataset[Loaded], source),
        batch_size=None,
        sampler=indices,
        num_workers=workers,
        collate_fn=partial(_decode_images, vision),
        worker_init_fn=_obey_only_the_parent,
        generator=torch.Generator(),  # without one of its own, it would draw from the model's random numbers
    )
    return iter(loader)


def _decode_images(vision: Vision | None, loaded: EvalBatch | list[Batch]) -> EvalBatch | list[Batch]:
    """Give each image of some batches its inputs for the model, in a worker, and return the batches.

    Without workers the model decodes an image itself, and only if it hasn't seen that image.
    """
    if vision is None:
        return loaded

    if isinstance(loaded, list):
        all_inputs = [batch.inputs for batch in loaded]
    else:
        all_inputs = [{} if loaded.scored is None else loaded.scored.inputs, loaded.prompts or {}]

    for inputs in all_inputs:
        for sequence_images in inputs.get("images", ()):
            for image in sequence_images:
                with suppress(UsageError):  # the model will meet it too, and raise it without a worker's traceback
                    image.inputs = vision.inputs(image)
    return loaded


def _obey_only_the_parent(worker_id: int) -> None:
    """Make a worker ignore Ctrl-C, and any SIGTERM that doesn't come from the training process.

    Terminals and schedulers signal every process, and workers must last until the run has saved.
    """

    def exit_on_parents_signal() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=exit_on_parents_signal, daemon=True).start()
