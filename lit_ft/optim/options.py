"""The options under `model.optim`, which choose the optimizer, its parameter groups and its schedule."""

from dataclasses import dataclass, field
from typing import Any

from lit_ft.common.errors import UsageError
from lit_ft.common.options import from_dict

_DEFAULT_ADAPTER_LR = 5e-4
_DEFAULT_FULL_LR = 5e-5


@dataclass
class ParamGroup:
    """A rule that gives some parameters a learning rate or a weight decay of their own.

    Args:
        match: A glob over the names of parameters, such as `*.self_attn.*`.
        lr: Their learning rate.
        lr_factor: In place of `lr`, their learning rate as a multiple of the one that they would have had.
        weight_decay: Their weight decay, which then applies also to biases and norms.
    """

    match: str
    lr: float | None = None
    lr_factor: float | None = None
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        if self.lr is not None and self.lr_factor is not None:
            raise UsageError(f"model.optim.groups: give {self.match!r} either lr or lr_factor, not both.")
        if any(value is not None and not value >= 0 for value in (self.lr, self.lr_factor, self.weight_decay)):
            raise UsageError(f"model.optim.groups: the lr and weight_decay of {self.match!r} can't be negative.")


@dataclass
class Optim:
    """The options of the optimizer, its parameter groups and its learning rate schedule.

    Args:
        name: `adamw`, `sgd`, `adafactor`, `adamw_8bit`, `paged_adamw_8bit`, `muon`, `galore`, `galore_8bit`,
            `galore_adafactor`, `lomo`, or the class path of any `torch.optim.Optimizer`.
        lr: The learning rate. The default is 5e-4 under LoRA and 5e-5 otherwise, and lower for preferences.
        weight_decay: The weight decay of matrices. Biases and norms have none.
        args: The optimizer's own arguments, such as `betas` or GaLore's `rank`.
        schedule: `constant`, `linear`, `cosine`, or the class path of any scheduler. It spans the steps that the run
            will take.
        schedule_args: The arguments of a scheduler given by class path.
        warmup: The length of the linear warm-up: a number of steps, or a share of the run if below 1.
        lora_plus: For LoRA+, the learning rate of the B matrices as a multiple of `lr`, usually 10 to 16.
        groups: Globs with their own learning rate or weight decay. A parameter follows the first that matches it.
        in_backward: Update each parameter as soon as its gradient is ready, so that all gradients never exist at once.
    """

    name: str = "adamw"
    lr: float | None = None
    weight_decay: float = 0.0
    args: dict[str, Any] = field(default_factory=dict)
    schedule: str = "linear"
    schedule_args: dict[str, Any] = field(default_factory=dict)
    warmup: int | float = 0
    lora_plus: float | None = None
    groups: list[ParamGroup] = field(default_factory=list)
    in_backward: bool = False

    def __post_init__(self) -> None:
        self.groups = [from_dict(ParamGroup, group, "model.optim.groups") for group in self.groups]
        for name in ("lr", "weight_decay", "warmup", "lora_plus"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise UsageError(f"model.optim.{name} must be a number that is not negative, not {value!r}.")
        if self.warmup >= 1 and self.warmup != int(self.warmup):
            raise UsageError(f"model.optim.warmup must be a share below 1 or a number of steps, not {self.warmup}.")

    def learning_rate(self, has_adapter: bool, defaults: tuple[float, float] | None = None) -> float:
        """Return the base learning rate: the user's, or else the default for this kind of training.

        `defaults` may give an objective's own two defaults, for an adapter and for a full fine-tune.
        """
        if self.lr is not None:
            return self.lr
        adapter_lr, full_lr = defaults or (_DEFAULT_ADAPTER_LR, _DEFAULT_FULL_LR)
        return adapter_lr if has_adapter else full_lr

    @property
    def steps_in_backward(self) -> bool:
        """Whether parameters are updated during the backward pass, as they always are under LOMO."""
        return self.in_backward or self.name == "lomo"
