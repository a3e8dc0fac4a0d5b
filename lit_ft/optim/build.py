"""Optimizers by name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from lit_ft._compat.bitsandbytes import keep_from_hub_kernel
from lit_ft._compat.torch import unscale_before_step
from lit_ft.common.errors import UsageError, check_choice, first_line, require_extra
from lit_ft.optim.galore import GaLore
from lit_ft.optim.groups import ParameterGroup, Trainable
from lit_ft.optim.lookup import import_class, typed_arguments
from lit_ft.optim.muon import MuonWithAdamW
from lit_ft.optim.options import Optim

Groups = list[dict[str, Any]]
Needs = Literal["elements", "matrices", "local tensors"]

# These treat every number apart from the others, so any way of cutting up the parameters gives the same step.
_ELEMENTWISE = ("Adadelta", "Adam", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")


@dataclass(frozen=True)
class Recipe:
    make: Callable[..., Optimizer]
    """Takes the groups, then the user's arguments."""
    needs: Needs
    """What it must see to be the algorithm that it claims to be. It may gather `matrices` from row shards itself."""
    special: tuple[str, Callable[[Trainable], bool]] | None = None
    """The parameters that it treats in their own way, and a label for their groups."""
    extra: str | None = None
    state: Callable[[Trainable, dict[str, Any]], float] = lambda trainable, _: 8 * trainable.shape.numel()
    """The bytes that it keeps for a parameter, given the user's arguments."""


def adamw(
    params: Groups,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    amsgrad: bool = False,
    fused: bool = True,
) -> Optimizer:
    return torch.optim.AdamW(params, betas=betas, eps=eps, amsgrad=amsgrad, fused=fused)


def sgd(params: Groups, momentum: float = 0.0, dampening: float = 0.0, nesterov: bool = False) -> Optimizer:
    return torch.optim.SGD(params, momentum=momentum, dampening=dampening, nesterov=nesterov)


def adafactor(
    params: Groups, beta1: float | None = None, decay_rate: float = -0.8, clip_threshold: float = 1.0
) -> Optimizer:
    """transformers', whose `lr` is absolute. torch's scales it by a weight's size, and LoRA's B starts at 0."""
    from transformers.optimization import Adafactor

    options = {"beta1": beta1, "decay_rate": decay_rate, "clip_threshold": clip_threshold}
    return Adafactor(params, lr=1e-3, scale_parameter=False, relative_step=False, **options)


def adamw_8bit(
    paged: bool, params: Groups, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, min_8bit_size: int = 4096
) -> Optimizer:
    keep_from_hub_kernel()
    from bitsandbytes.optim import AdamW8bit, PagedAdamW8bit

    class WithPreciseEmbeddings(PagedAdamW8bit if paged else AdamW8bit):  # type: ignore[misc]
        """Embeddings have sparse, uneven gradients, which 8 bits can't hold."""

        def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
            config = super().get_config(gindex, pindex, group)
            return {**config, "optim_bits": 32} if group.get("special") else config

    return WithPreciseEmbeddings(params, betas=betas, eps=eps, min_8bit_size=min_8bit_size)


def galore(
    bits: int,
    params: Groups,
    rank: int = 128,
    update_gap: int = 200,
    scale: float = 0.25,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
) -> Optimizer:
    inner = partial(adamw_8bit, False) if bits == 8 else partial(adamw, fused=False)
    return GaLore(params, partial(inner, betas=betas, eps=eps), rank, update_gap, scale)


def galore_adafactor(
    params: Groups, rank: int = 128, update_gap: int = 200, scale: float = 0.25, beta1: float | None = None
) -> Optimizer:
    return GaLore(params, partial(adafactor, beta1=beta1), rank, update_gap, scale)


def lomo(params: Groups) -> Optimizer:
    return torch.optim.SGD(params)


def _moments(trainable: Trainable, arguments: dict[str, Any], bytes_each: float = 8, projects: bool = False) -> float:
    size, rank = trainable.shape.numel(), arguments.get("rank", 128)
    if projects and trainable.is_hidden_matrix and min(trainable.shape) > rank:
        return rank * (bytes_each * max(trainable.shape) + 4 * min(trainable.shape))
    first = 4 * size * bool(arguments.get("momentum") or arguments.get("beta1"))
    return size * (8 if trainable.is_embedding else bytes_each) if bytes_each else first


def _muon_state(trainable: Trainable, _: dict[str, Any]) -> float:
    return trainable.shape.numel() * (4 if trainable.is_hidden_matrix else 8)


_NO_MOMENTS, _8_BITS = partial(_moments, bytes_each=0), partial(_moments, bytes_each=2.03)
_EMBEDDINGS = ("32bit", lambda trainable: trainable.is_embedding)
_PROJECTED = ("galore", lambda trainable: trainable.is_hidden_matrix)
RECIPES = {
    "adamw": Recipe(adamw, "elements"),
    "sgd": Recipe(sgd, "elements", state=_NO_MOMENTS),
    "adafactor": Recipe(adafactor, "local tensors", state=_NO_MOMENTS),
    "adamw_8bit": Recipe(partial(adamw_8bit, False), "local tensors", _EMBEDDINGS, "bitsandbytes", _8_BITS),
    "paged_adamw_8bit": Recipe(partial(adamw_8bit, True), "local tensors", _EMBEDDINGS, "bitsandbytes", _8_BITS),
    "muon": Recipe(
        MuonWithAdamW, "matrices", ("muon", lambda trainable: trainable.is_hidden_matrix), state=_muon_state
    ),
    "galore": Recipe(partial(galore, 32), "matrices", _PROJECTED, state=partial(_moments, projects=True)),
    "galore_8bit": Recipe(
        partial(galore, 8), "local tensors", _PROJECTED, "bitsandbytes", partial(_8_BITS, projects=True)
    ),
    "galore_adafactor": Recipe(
        galore_adafactor, "local tensors", _PROJECTED, state=partial(_NO_MOMENTS, projects=True)
    ),
    "lomo": Recipe(lomo, "elements", state=_NO_MOMENTS),
}


def find_recipe(optim: Optim) -> tuple[Recipe, dict[str, Any]]:
    """The recipe that `optim` names, and its checked arguments."""
    if "." in optim.name:
        kind = import_class("model.optim.name", optim.name, Optimizer)
        elementwise = any(kind is getattr(torch.optim, name) for name in _ELEMENTWISE)
        recipe = Recipe(kind, "elements" if elementwise else "local tensors")
    else:
        check_choice("model.optim.name", optim.name, RECIPES)
        recipe = RECIPES[optim.name]
    if recipe.extra:
        require_extra(recipe.extra, f"model.optim.name={optim.name}")
    return recipe, typed_arguments("model.optim.args", recipe.make, optim.args, ("params", "lr", "weight_decay"))


def build_optimizer(optim: Optim, groups: list[ParameterGroup], scales_loss: bool) -> Optimizer:
    recipe, arguments = find_recipe(optim)
    if "lr" in inspect.signature(recipe.make).parameters:
        arguments["lr"] = groups[0].lr  # some classes demand it, although each group has its own
    params = [
        {
            "params": [member.parameter for member in group.members.values()],
            "name": group.name,
            "lr": group.lr,
            "weight_decay": group.weight_decay,
            "special": group.special,
            "embeddings": any(member.is_embedding for member in group.members.values()),
        }
        for group in groups
    ]
    try:
        optimizer = recipe.make(params, **arguments)
    except (TypeError, ValueError) as error:
        raise UsageError(f"model.optim: {optim.name} refuses its arguments: {first_line(error)}.") from None
    if "." in optim.name and "weight_decay" not in optimizer.defaults and any(g.weight_decay for g in groups):
        raise UsageError(f"{optim.name} has no weight decay. Set model.optim.weight_decay=0.")
    if scales_loss:
        unscale_before_step(optimizer)
    return optimizer
