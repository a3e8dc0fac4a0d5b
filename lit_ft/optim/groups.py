"""Sorts the trainable parameters into the optimizer's groups, by their learning rate and weight decay."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from lit_ft.common.console import format_table
from lit_ft.common.errors import UsageError
from lit_ft.optim.options import Optim, ParamGroup

TorchGroup = dict[str, Any]
"""An entry of a torch optimizer's `param_groups`.

Beside torch's keys it has `name`, `special` (see `ParameterGroup`) and `embeddings` (whether it holds any).
"""

_LORA_PLUS_EMBEDDING_LR = 1e-6  # as in the LoRA+ paper


@dataclass
class TrainableParameter:
    """A trainable parameter, with the facts that decide its group."""

    parameter: nn.Parameter
    shape: torch.Size
    """The parameter's whole shape, however it is sharded."""
    is_embedding: bool = False
    is_hidden_matrix: bool = False
    """Whether it is a 2-D weight inside a transformer block, the only kind that Muon and GaLore apply to."""
    tower: str = ""
    """The name of the component of a multimodal model that it belongs to, such as the vision encoder, or empty."""
    tower_lr: float | None = None
    """That component's own learning rate, if it has one."""


class SpecialParameters(NamedTuple):
    """The parameters that an optimizer steps differently from the rest, as Muon does the hidden matrices."""

    label: str
    """The word that their groups' names contain."""
    includes: Callable[[TrainableParameter], bool]


@dataclass
class ParameterGroup:
    """Parameters that share a learning rate and a weight decay."""

    name: str
    """The labels that set the group apart, such as `lora_B/decay`. The learning rate is logged under this name."""
    lr: float
    weight_decay: float
    special: bool
    """Whether the members are the optimizer's `SpecialParameters`."""
    members: dict[str, TrainableParameter] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The number of weights in the group, over all ranks."""
        return sum(member.shape.numel() for member in self.members.values())


def matches_glob(name: str, glob: str) -> bool:
    """Return whether a glob matches a parameter's name, or the name of a module that holds the parameter."""
    return fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")


def check_globs(option: str, globs: Iterable[str], names: Iterable[str]) -> None:
    """Raise a `UsageError` about `option` for the first glob that matches none of the parameters' `names`."""
    names = list(names) or ["none"]
    for glob in globs:
        if not any(matches_glob(name, glob) for name in names):
            example = names[len(names) // 2]
            raise UsageError(f"{option}: {glob!r} matches no trainable parameter. They have names like {example}.")


def build_groups(
    trainables: Mapping[str, TrainableParameter], optim: Optim, lr: float, special: SpecialParameters | None
) -> list[ParameterGroup]:
    """Sort the parameters into groups, so that each is in exactly one and no group is empty.

    Args:
        trainables: The trainable parameters, by name.
        optim: The user's options. A parameter follows the first rule in `optim.groups` that matches it.
        lr: The learning rate of the parameters that are given no other.
        special: The parameters that the optimizer wants in groups of their own.
    """
    if not trainables:
        raise UsageError("Every parameter is frozen, so there is nothing to train.")
    check_globs("model.optim.groups", (rule.match for rule in optim.groups), trainables)

    groups: dict[str, ParameterGroup] = {}
    unused_rules = list(optim.groups)
    for name, trainable in trainables.items():
        rule = next((rule for rule in optim.groups if matches_glob(name, rule.match)), None)
        unused_rules = [unused for unused in unused_rules if unused is not rule]

        group = _empty_group_for(name, trainable, optim, lr, rule, special)
        group = groups.setdefault(group.name, group)
        group.members[name] = trainable

    if unused_rules:
        raise UsageError(
            f"model.optim.groups: earlier globs take all that {unused_rules[0].match!r} matches. Put it first."
        )
    return list(groups.values())


def _empty_group_for(
    name: str,
    trainable: TrainableParameter,
    optim: Optim,
    lr: float,
    rule: ParamGroup | None,
    special: SpecialParameters | None,
) -> ParameterGroup:
    """Work out the name and the settings of the group that a parameter belongs in.

    The base `lr` is changed by the parameter's tower (its component of a multimodal model), then by LoRA+, and then by
    the user's `rule`. Each of those adds a label to the group's name.
    """
    labels = [trainable.tower] if trainable.tower else []
    if trainable.tower_lr is not None:
        lr = trainable.tower_lr

    if optim.lora_plus is not None:
        if ".lora_B." in name:
            labels.append("lora_B")
            lr *= optim.lora_plus
        elif ".lora_embedding_" in name:
            labels.append("lora_embedding")
            lr = _LORA_PLUS_EMBEDDING_LR

    decays = _decays_by_default(name, trainable.shape)
    weight_decay = optim.weight_decay if decays else 0.0

    if rule is not None:
        labels.append(rule.match)
        if rule.lr is not None:
            lr = rule.lr
        else:
            lr *= 1.0 if rule.lr_factor is None else rule.lr_factor
        if rule.weight_decay is not None:
            weight_decay = rule.weight_decay

    is_special = False
    if special is not None and special.includes(trainable):
        is_special = True
        labels.append(special.label)

    labels.append("decay" if decays else "no_decay")
    return ParameterGroup("/".join(labels), lr, weight_decay, is_special)


def _decays_by_default(name: str, shape: torch.Size) -> bool:
    """Return whether a parameter is a matrix, which has weight decay, and not a bias or a norm's vector."""
    is_matrix = sum(size > 1 for size in shape) > 1
    is_lora_matrix = len(shape) == 2 and ".lora_" in name  # at rank 1 it has a vector's shape
    return (is_matrix or is_lora_matrix) and not name.endswith("bias")


def describe_groups(groups: list[ParameterGroup], total: int, how: str) -> str:
    """Format the summary that a run prints: how many of the model's `total` weights are trained, and in what groups.

    `how` ends the headline, and names the optimizer, the precision and the strategy.
    """
    trained = sum(group.size for group in groups)
    headline = f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}) with {how}"
    cells = [[group.name, f"{group.size:,}", f"{group.lr:.3g}", f"{group.weight_decay:g}"] for group in groups]
    return f"{headline}\n{format_table(['group', 'parameters', 'learning rate', 'decay'], cells)}"
