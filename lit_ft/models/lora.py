"""`model.lora`: peft's adapters."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_ft.common.errors import UsageError, check_choice, first_line
from lit_ft.models.experts import experts_of, stacks_of
from lit_ft.models.structure import blocks_of, decoder_of

_EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")


@dataclass
class LoRA:
    """Low-rank adapters.

    Args:
        r: The rank.
        alpha: The update is scaled by alpha / r. The default is twice the rank.
        dropout: Dropout on the adapters' input.
        target_modules: Names of layers, or a regular expression, as in peft. The default is every linear layer of
            the blocks.
        use_rslora: Scale by alpha / sqrt(r).
        use_dora: Train each row's magnitude apart from its direction.
        modules_to_save: Modules that are trained in full beside the adapters.
        experts: Whether the routed experts of a mixture get adapters. By default they do where `target_modules`
            names their matrices, and the log says which way it went.
        args: Any other argument of peft's `LoraConfig`.
    """

    r: int = 16
    alpha: float | None = None
    dropout: float = 0.0
    target_modules: list[str] | str | None = None
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] | None = None
    args: dict[str, Any] = field(default_factory=dict)
    experts: bool | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.r, int) and self.r >= 1):
            raise UsageError(f"model.lora.r must be a whole number of at least 1, not {self.r!r}.")
        if not 0 <= self.dropout < 1:
            raise UsageError(f"model.lora.dropout must be at least 0 and below 1, not {self.dropout}.")
        ours = self.peft_arguments(with_args=False)
        for name in self.args:
            check_choice(
                "model.lora.args", name, [f.name for f in dataclasses.fields(LoraConfig) if f.name not in ours]
            )
        start = self.args.get("init_lora_weights")
        if isinstance(start, str) and start not in ("gaussian", "orthogonal"):
            raise UsageError(
                f"model.lora.args.init_lora_weights={start} changes the base weights or needs data, so the exported "
                "adapter would not fit the base model. Make that start with peft, and give it as model.pretrained."
            )

    def peft_arguments(self, with_args: bool = True) -> dict[str, Any]:
        alpha = 2 * self.r if self.alpha is None else self.alpha
        return {
            "r": self.r,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "lora_dropout": self.dropout,
            "target_modules": self.target_modules,
            "use_rslora": self.use_rslora,
            "use_dora": self.use_dora,
            "modules_to_save": self.modules_to_save,
            **(self.args if with_args else {}),
        }


def add_adapter(
    model: PreTrainedModel, lora: LoRA, default_targets: list[str], new_tokens: list[int], **more: Any
) -> PeftModel:
    arguments = {**more, **lora.peft_arguments()}
    arguments |= _targets(model, lora, default_targets)
    if new_tokens:
        arguments.setdefault("trainable_token_indices", _token_rows(model, new_tokens, arguments) or None)
    try:
        task = "CAUSAL_LM" if hasattr(model, "prepare_inputs_for_generation") else None
        return get_peft_model(model, LoraConfig(**{"task_type": task, **arguments}))
    except (ValueError, TypeError) as error:
        raise UsageError(f"model.lora: {first_line(error)}.") from None


def _targets(model: nn.Module, lora: LoRA, defaults: list[str]) -> dict[str, Any]:
    """peft's arguments for what is adapted. In some families, it takes a dense layer's name for the experts' too."""
    is_default = lora.target_modules in (None, "all-linear")
    targets, stacks = defaults if is_default else lora.target_modules or [], experts_of(model)
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    of_experts = [t for t in targets if t in _EXPERT_NAMES and t not in names] if stacks else []
    targets = [target for target in targets if target not in of_experts] if of_experts else targets
    layers, wanted = matching_layers(model, targets), bool(of_experts) or None if lora.experts is None else lora.experts
    obstacle = "dropout" if lora.dropout else "use_dora" if lora.use_dora else None
    if wanted and not stacks:
        raise UsageError("model.lora.experts is true, but the model has no stacks of experts. Remove it.")
    if wanted and obstacle:
        raise UsageError(f"peft's adapters for experts have no {obstacle}. Remove it, or set model.lora.experts=false.")
    if not stacks or (wanted is None and not obstacle):
        return {"target_modules": targets}
    short = {".".join(name.split(".")[-2:]) for name in layers}
    found: dict[str, Any] = {
        "target_modules": sorted(short if {*matching_layers(model, [*short])} == {*layers} else layers)
    }
    if wanted:
        own = {f"{name.rpartition('.')[2]}.{key}" for name, one in stacks.items() for key in stacks_of(one)}
        fused = [rf".*\.{re.escape(name)}" for name in own if name.endswith("gate_up_proj")]  # two matrices in one
        for option, name in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha")):
            found[option] = dict.fromkeys(fused, 2 * lora.peft_arguments()[name]) | lora.args.get(option, {})
        found["target_parameters"] = sorted({*own, *lora.args.get("target_parameters", ())})
    return found


def describe_adapter(model: nn.Module) -> str:
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, LoraLayer)]
    names = dict.fromkeys(name.rpartition(".")[2] for name, one in layers if not isinstance(one, ParamWrapper))
    stacks = {module for one in experts_of(model).values() for module in one.modules()}
    if any(module.get_base_layer() in stacks for _, module in layers):
        return f"LoRA adapts {', '.join([*names, 'and the experts'])} (model.lora.experts=false leaves those out)."
    return f"LoRA adapts {', '.join(names)}." + " The experts are frozen (model.lora.experts=true adapts them)." * bool(
        stacks
    )


def matching_layers(model: nn.Module, targets: list[str] | str) -> list[str]:
    """The layers that peft would match. It would pass over a misspelt name if another one matched."""
    names = [name for name, _ in model.named_modules()]
    found = {
        target: [n for n in names if (re.fullmatch(target, n) if target is targets else f".{n}".endswith(f".{target}"))]
        for target in ([targets] if isinstance(targets, str) else targets)
    }
    if missing := [target for target, own in found.items() if not own]:
        known = ", ".join(sorted(_short(linear_layers(model))))
        raise UsageError(f"model.lora.target_modules: no layer is called {missing[0]!r}. There are {known}.")
    return [name for own in found.values() for name in own]


def _token_rows(model: PreTrainedModel, new_tokens: list[int], arguments: dict[str, Any]) -> dict[str, list[int]]:
    """The rows of added tokens are trained, in the embeddings and in a head that isn't tied to them."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embeddings] if head is None or head.weight is embeddings.weight else [embeddings, head]
    whole = arguments["modules_to_save"] or []
    names = [name for name, module in model.named_modules() if module in tables]
    return {name: new_tokens for name in names if not any(name.endswith(saved) for saved in whole)}


def linear_layers(model: nn.Module) -> list[str]:
    """Names that select every linear layer of the blocks and nothing else, as short as they can be."""
    inside = {module for block in blocks_of(decoder_of(model)) or [model] for module in block.modules()}
    modules = dict(model.named_modules())
    chosen = {name for name, module in modules.items() if module in inside and is_adaptable(name, modules)}
    others = {name.rpartition(".")[2] for name in modules if name not in chosen}
    short = {name.rpartition(".")[2] for name in chosen}
    return sorted(chosen if short & others else short)


def is_adaptable(name: str, modules: dict[str, nn.Module]) -> bool:
    """State-space mixers and torch's attention read some layers' weights directly, which would bypass an adapter."""
    parent_name, _, own = name.rpartition(".")
    parent = modules[parent_name]
    reads_weights = hasattr(parent, "A_log") and own in ("out_proj", "dt_proj")
    is_linear = isinstance(modules[name], nn.Linear | Conv1D) and not type(modules[name]).__name__.endswith("Router")
    return is_linear and not reads_weights and not isinstance(parent, nn.MultiheadAttention)


def _short(targets: Iterable[str]) -> set[str]:
    return {target.rpartition(".")[2] for target in targets}


def resume_adapter(model: PreTrainedModel, folder: Path, lora: LoRA | None) -> PeftModel:
    """An exported adapter, to be trained on. `lora` may be given too, but can't reshape it."""
    config = LoraConfig.from_pretrained(str(folder))
    if lora is not None:
        wanted = lora.peft_arguments()
        for name in ("r", "lora_alpha", "use_rslora", "use_dora", "target_modules"):
            own, given = (_short(v) if isinstance(v, list | set) else v for v in (getattr(config, name), wanted[name]))
            if given not in (None, "all-linear") and given != own:
                raise UsageError(
                    f"{folder} is an adapter with {name}={own}, but model.lora asks for {given}. Leave model.lora out "
                    "to train it on, or merge it first with `lit-ft export --merge` to start a new one."
                )
        config.lora_dropout = lora.dropout
    config.inference_mode = False
    if next(model.parameters()).is_meta:
        return get_peft_model(model, config)
    adapter = PeftModel.from_pretrained(model, str(folder), is_trainable=True, config=config, torch_device="cpu")
    if rounded := [p for p in adapter.parameters() if p.requires_grad and p.dtype != torch.float32]:
        for parameter in rounded:  # peft gives `modules_to_save` the base's dtype
            parameter.data = parameter.data.float()
        adapter.load_adapter(str(folder), "default", is_trainable=True, torch_device="cpu")
    return adapter
