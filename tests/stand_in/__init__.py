"""A stand-in CUDA device for torch's CPU build, on which the GPU path runs without a GPU.

Its tensors are plain tensors with the CUDA dispatch key, and CPU kernels compute their values. So autocast, autograd's
device threads and every `is_cuda` branch are the real ones. docs/architecture.md says what it shows and what it can't.

It must be installed before torch is imported. There are three ways to get it:

- Mark a test `stand_in`, and `plugin.py` runs it in a child process that all such tests share.
- Run `python -m tests.stand_in [--card T4] [--devices 2] MODULE ...`, where the module may be `lit_ft` or `pytest`.
- Call `install` first thing in a script.

After that, `cards.using` changes the card or its memory, `counts.counting` counts launches and host syncs, and
`torch.cuda` reports the memory in use and its peak.
"""

import importlib.util

from tests.stand_in import cards, library

_is_installed = False


def is_installed() -> bool:
    """Return whether `cuda` is the stand-in in this process."""
    return _is_installed


def install(card: str = "H100", devices: int = 1, memory: int | None = None) -> None:
    """Make `cuda` the stand-in for the rest of this process.

    Args:
        card: A name in `cards.CARDS`.
        devices: The number of devices.
        memory: Each device's memory in bytes, if it is not the card's.
    """
    global _is_installed
    library.load().set_device_count(devices)
    cards.select(card, memory)

    from tests.stand_in import compiler, graphs, kernels, nccl, operators, runtime  # these import torch

    runtime.install(devices)
    operators.install(kernels.DIFFERENT_ON_CUDA)
    kernels.install_sdpa()
    compiler.install()
    graphs.install()
    nccl.install()
    if importlib.util.find_spec("bitsandbytes"):
        kernels.install_bitsandbytes()
    _is_installed = True
