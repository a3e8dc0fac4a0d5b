"""Which rate and decay each trainable parameter has."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch
from torch import nn

from lit_ft.common.console import table
from lit_ft.common.errors import UsageError
from lit_ft.optim.options import Optim

_LORA_EMBEDDING_RATE = 1e-6  # under LoRA+, as in its paper


@dataclass
class Trainable:
    """What grouping needs to know of a parameter."""

    parameter: nn.Parameter
    shape: torch.Size
    """Its whole shape, however it is sharded."""
    is_embedding: bool = False
    is_hidden_matrix: bool = False
    """A 2-D weight inside a block, which Muon and GaLore treat in their own way."""
    tower: str = ""
    tower_lr: float | None = None


@dataclass
class ParameterGroup:
    name: str
    lr: float
    weight_decay: float
    special: bool
    """Whether the optimizer picked these out, as Muon does with hidden matrices."""
    members: dict[str, Trainable] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(member.shape.numel() for member in self.members.values())


def matches(name: str, glob: str) -> bool:
    """A glob names parameters, or the modules that hold them."""
    return fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")


def check_globs(option: str, globs: Iterable[str], names: Iterable[str]) -> None:
    names = list(names) or ["none"]
    for glob in globs:
        if not any(matches(name, glob) for name in names):
            raise UsageError(
                f"{option}: {glob!r} matches no trainable parameter. They have names like {names[len(names) // 2]}."
            )


def build_groups(
    trainables: Mapping[str, Trainable],
    optim: Optim,
    lr: float,
    special: tuple[str, Callable[[Trainable], bool]] | None,
) -> list[ParameterGroup]:
    """Every parameter lands in exactly one group, and no group is empty."""
    if not trainables:
        raise UsageError("Every parameter is frozen, so there is nothing to train.")
    check_globs("model.optim.groups", (rule.match for rule in optim.groups), trainables)
    groups: dict[str, ParameterGroup] = {}
    unused = list(optim.groups)
    for name, trainable in trainables.items():
        labels = [trainable.tower] if trainable.tower else []
        rate = lr if trainable.tower_lr is None else trainable.tower_lr
        if optim.lora_plus is not None and ".lora_B." in name:
            labels, rate = [*labels, "lora_B"], rate * optim.lora_plus
        elif optim.lora_plus is not None and ".lora_embedding_" in name:
            labels, rate = [*labels, "lora_embedding"], _LORA_EMBEDDING_RATE
        decays = sum(size > 1 for size in trainable.shape) > 1 or (len(trainable.shape) == 2 and ".lora_" in name)
        decays = decays and not name.endswith("bias")
        decay = optim.weight_decay if decays else 0.0
        if rule := next((rule for rule in optim.groups if matches(name, rule.match)), None):
            unused = [other for other in unused if other is not rule]
            labels.append(rule.match)
            rate = rule.lr if rule.lr is not None else rate * (1.0 if rule.lr_factor is None else rule.lr_factor)
            decay = decay if rule.weight_decay is None else rule.weight_decay
        is_special = special is not None and special[1](trainable)
        if special is not None and is_special:
            labels.append(special[0])
        key = "/".join([*labels, "decay" if decays else "no_decay"])
        groups.setdefault(key, ParameterGroup(key, rate, decay, is_special)).members[name] = trainable
    if unused:
        raise UsageError(f"model.optim.groups: earlier globs take all that {unused[0].match!r} matches. Put it first.")
    return list(groups.values())


def describe_groups(groups: list[ParameterGroup], total: int, how: str) -> str:
    trained = sum(group.size for group in groups)
    rows = [[group.name, f"{group.size:,}", f"{group.lr:.3g}", f"{group.weight_decay:g}"] for group in groups]
    headline = f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}) with {how}"
    return f"{headline}\n{table(['group', 'parameters', 'rate', 'decay'], rows)}"
