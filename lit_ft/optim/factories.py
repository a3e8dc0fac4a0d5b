"""The functions that create the built-in optimizers.

Each takes torch's list of parameter groups as `params`. Its later arguments are those that users may set in
`model.optim.args`, and are checked against its annotations. Any argument before `params` is fixed by the optimizer's
entry in `build.OPTIMIZERS`.
"""

from functools import partial

import torch
from torch.optim import Optimizer

from lit_ft._compat.bitsandbytes import block_hub_kernel
from lit_ft.optim.galore import GaLore
from lit_ft.optim.groups import TorchGroup

DEFAULT_GALORE_RANK = 128


def adamw(
    params: list[TorchGroup],
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    amsgrad: bool = False,
    fused: bool = True,
) -> Optimizer:
    """Create torch's AdamW, which is fused by default."""
    return torch.optim.AdamW(params, betas=betas, eps=eps, amsgrad=amsgrad, fused=fused)


def sgd(params: list[TorchGroup], momentum: float = 0.0, dampening: float = 0.0, nesterov: bool = False) -> Optimizer:
    """Create torch's SGD, which has no momentum by default."""
    return torch.optim.SGD(params, momentum=momentum, dampening=dampening, nesterov=nesterov)


def adafactor(
    params: list[TorchGroup], beta1: float | None = None, decay_rate: float = -0.8, clip_threshold: float = 1.0
) -> Optimizer:
    """Create transformers' Adafactor, with an absolute learning rate.

    torch's Adafactor scales the learning rate by a parameter's RMS, so LoRA's B matrices, which start at 0, would
    hardly move.
    """
    from transformers.optimization import Adafactor

    return Adafactor(
        params,
        lr=1e-3,  # it demands one, although each group has its own
        scale_parameter=False,
        relative_step=False,
        beta1=beta1,
        decay_rate=decay_rate,
        clip_threshold=clip_threshold,
    )


def adamw_8bit(
    paged: bool,
    params: list[TorchGroup],
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    min_8bit_size: int = 4096,
) -> Optimizer:
    """Create bitsandbytes' 8-bit AdamW, paged or not, with 32-bit moments for the embeddings.

    The groups of embeddings are those whose `special` key is True.
    """
    block_hub_kernel()
    from bitsandbytes.optim import AdamW8bit, PagedAdamW8bit

    class WithPreciseEmbeddings(PagedAdamW8bit if paged else AdamW8bit):  # type: ignore[misc]
        """8-bit AdamW that keeps 32 bits for embeddings, whose gradients are too sparse and uneven for 8."""

        def get_config(self, gindex: int, pindex: int, group: TorchGroup) -> dict[str, object]:
            """Return bitsandbytes' settings for one parameter of a group."""
            config = super().get_config(gindex, pindex, group)
            return {**config, "optim_bits": 32} if group.get("special") else config

    return WithPreciseEmbeddings(params, betas=betas, eps=eps, min_8bit_size=min_8bit_size)


def galore(
    bits: int,
    params: list[TorchGroup],
    rank: int = DEFAULT_GALORE_RANK,
    update_gap: int = 200,
    scale: float = 0.25,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
) -> Optimizer:
    """Create GaLore around an AdamW whose moments have 8 or 32 `bits`."""
    make_adamw = partial(adamw_8bit, False) if bits == 8 else partial(adamw, fused=False)
    return GaLore(params, partial(make_adamw, betas=betas, eps=eps), rank, update_gap, scale)


def galore_adafactor(
    params: list[TorchGroup],
    rank: int = DEFAULT_GALORE_RANK,
    update_gap: int = 200,
    scale: float = 0.25,
    beta1: float | None = None,
) -> Optimizer:
    """Create GaLore around Adafactor."""
    return GaLore(params, partial(adafactor, beta1=beta1), rank, update_gap, scale)


def lomo(params: list[TorchGroup]) -> Optimizer:
    """Create LOMO's optimizer, which is plain SGD. What makes it LOMO is that it steps during the backward pass."""
    return torch.optim.SGD(params)
