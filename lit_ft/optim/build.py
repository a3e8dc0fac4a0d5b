"""Finds the optimizer that `model.optim.name` names, checks its arguments, and builds it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch.optim import Optimizer

from lit_ft._compat.torch import unscale_before_step
from lit_ft.common.errors import UsageError, check_choice, first_line, require_extra
from lit_ft.optim import factories, state_size
from lit_ft.optim.groups import ParameterGroup, SpecialParameters, TorchGroup
from lit_ft.optim.lookup import import_class, typed_arguments
from lit_ft.optim.muon import MuonWithAdamW
from lit_ft.optim.options import Optim

Needs = Literal["elements", "matrices", "local tensors"]
"""What an optimizer must see of the parameters to compute the right step, which limits how they may be sharded.

- `elements`: it treats every number on its own, so any sharding gives the same step.
- `matrices`: it needs whole matrices, and can gather them from FSDP's shards itself.
- `local tensors`: it needs whole, ordinary tensors on every rank.
"""

_ELEMENTWISE_TORCH_OPTIMIZERS = (
    "Adadelta",
    "Adam",
    "AdamW",
    "Adamax",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SGD",
)
_RESERVED_ARGUMENTS = ("params", "lr", "weight_decay")
"""The arguments that come from the parameter groups, and so can't be set in `model.optim.args`."""


@dataclass(frozen=True)
class OptimizerSpec:
    """A description of one kind of optimizer: how to create it, what it requires, and the memory that it takes."""

    make: Callable[..., Optimizer]
    """Creates the optimizer from the parameter groups and the user's arguments."""
    needs: Needs
    special: SpecialParameters | None = None
    """The parameters that need separate groups because the optimizer steps them differently, as Muon does matrices."""
    required_package: str | None = None
    """The optional package that must be installed."""
    state_bytes: state_size.StateBytes = state_size.adam
    """Gives the bytes of state that the optimizer keeps for a parameter."""


_32_BIT_EMBEDDINGS = SpecialParameters("32bit", lambda trainable: trainable.is_embedding)
_MUON_MATRICES = SpecialParameters("muon", lambda trainable: trainable.is_hidden_matrix)
_GALORE_MATRICES = SpecialParameters("galore", lambda trainable: trainable.is_hidden_matrix)

OPTIMIZERS = {
    "adamw": OptimizerSpec(factories.adamw, needs="elements"),
    "sgd": OptimizerSpec(factories.sgd, needs="elements", state_bytes=state_size.momentum_only),
    "adafactor": OptimizerSpec(factories.adafactor, needs="local tensors", state_bytes=state_size.momentum_only),
    "adamw_8bit": OptimizerSpec(
        partial(factories.adamw_8bit, False),
        needs="local tensors",
        special=_32_BIT_EMBEDDINGS,
        required_package="bitsandbytes",
        state_bytes=state_size.adam_8bit,
    ),
    "paged_adamw_8bit": OptimizerSpec(
        partial(factories.adamw_8bit, True),
        needs="local tensors",
        special=_32_BIT_EMBEDDINGS,
        required_package="bitsandbytes",
        state_bytes=state_size.adam_8bit,
    ),
    "muon": OptimizerSpec(MuonWithAdamW, needs="matrices", special=_MUON_MATRICES, state_bytes=state_size.muon),
    "galore": OptimizerSpec(
        partial(factories.galore, 32),
        needs="matrices",
        special=_GALORE_MATRICES,
        state_bytes=state_size.galore(state_size.adam, state_size.ADAM_BYTES),
    ),
    "galore_8bit": OptimizerSpec(
        partial(factories.galore, 8),
        needs="local tensors",
        special=_GALORE_MATRICES,
        required_package="bitsandbytes",
        state_bytes=state_size.galore(state_size.adam_8bit, state_size.ADAM_8BIT_BYTES),
    ),
    "galore_adafactor": OptimizerSpec(
        factories.galore_adafactor,
        needs="local tensors",
        special=_GALORE_MATRICES,
        state_bytes=state_size.galore(state_size.momentum_only, 0),
    ),
    "lomo": OptimizerSpec(factories.lomo, needs="elements", state_bytes=state_size.momentum_only),
}
"""The built-in optimizers, by the name that `model.optim.name` takes."""


def find_optimizer_spec(optim: Optim) -> tuple[OptimizerSpec, dict[str, object]]:
    """Return the spec of the optimizer that `optim` names, and the user's arguments, checked and converted."""
    if _is_class_path(optim.name):
        optimizer_spec = _spec_for_class(import_class("model.optim.name", optim.name, Optimizer))
    else:
        check_choice("model.optim.name", optim.name, OPTIMIZERS)
        optimizer_spec = OPTIMIZERS[optim.name]

    if optimizer_spec.required_package:
        require_extra(optimizer_spec.required_package, f"model.optim.name={optim.name}")
    return optimizer_spec, typed_arguments("model.optim.args", optimizer_spec.make, optim.args, _RESERVED_ARGUMENTS)


def _is_class_path(name: str) -> bool:
    return "." in name


def _spec_for_class(optimizer_class: type[Optimizer]) -> OptimizerSpec:
    """Describe a user's optimizer class. Unless it is known to be elementwise, it is assumed to need whole tensors."""
    is_elementwise = any(optimizer_class is getattr(torch.optim, name) for name in _ELEMENTWISE_TORCH_OPTIMIZERS)
    return OptimizerSpec(optimizer_class, needs="elements" if is_elementwise else "local tensors")


def build_optimizer(optim: Optim, groups: list[ParameterGroup], scales_loss: bool) -> Optimizer:
    """Create the optimizer that `optim` names, over `groups`.

    `scales_loss` says that an fp16 loss scaler is in use, whose scale must leave the gradients before they are clipped.
    """
    optimizer_spec, arguments = find_optimizer_spec(optim)
    if "lr" in inspect.signature(optimizer_spec.make).parameters:
        arguments["lr"] = groups[0].lr  # some classes demand it, although each group has its own

    torch_groups = [_to_torch_group(group) for group in groups]
    try:
        optimizer = optimizer_spec.make(torch_groups, **arguments)
    except (TypeError, ValueError) as error:
        raise UsageError(f"model.optim: {optim.name} refuses its arguments: {first_line(error)}.") from None

    ignores_weight_decay = _is_class_path(optim.name) and "weight_decay" not in optimizer.defaults
    if ignores_weight_decay and any(group.weight_decay for group in groups):
        raise UsageError(f"{optim.name} has no weight decay. Set model.optim.weight_decay=0.")
    if scales_loss:
        unscale_before_step(optimizer)
    return optimizer


def _to_torch_group(group: ParameterGroup) -> TorchGroup:
    """Convert a parameter group to the dict that a torch optimizer takes."""
    return {
        "params": [member.parameter for member in group.members.values()],
        "name": group.name,
        "lr": group.lr,
        "weight_decay": group.weight_decay,
        "special": group.special,
        "embeddings": any(member.is_embedding for member in group.members.values()),
    }
