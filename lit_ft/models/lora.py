"""Add peft's LoRA adapters to a model, or load a saved adapter for more training, for the option `model.lora`.

A mixture-of-experts (MoE) model keeps each projection of a block's experts as one 3D parameter, a fused expert weight.
peft adapts those through `target_parameters`, and ordinary layers through `target_modules`.
"""

import copy
import dataclasses
import re
from collections.abc import Iterable, Mapping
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
from lit_ft.models.experts import experts_of, fused_weight_names
from lit_ft.models.structure import blocks_of, decoder_of

PeftArguments = dict[str, Any]
"""Keyword arguments of peft's `LoraConfig`."""

# The names by which `target_modules` can mean the experts' matrices.
_EXPERT_PROJECTIONS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")
# The arguments that `model.lora` can't change in an adapter that exists.
_FIXED_ARGUMENTS = ("r", "lora_alpha", "use_rslora", "use_dora", "target_modules")


@dataclass
class LoRA:
    """Low-rank adapters.

    Args:
        r: The rank.
        alpha: The update is scaled by alpha / r. The default is twice the rank.
        dropout: Dropout on the adapters' input. By default a new adapter has none, and a saved one keeps its own.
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
    dropout: float | None = None
    target_modules: list[str] | str | None = None
    use_rslora: bool = False
    use_dora: bool = False
    modules_to_save: list[str] | None = None
    args: dict[str, Any] = field(default_factory=dict)
    experts: bool | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.r, int) and self.r >= 1):
            raise UsageError(f"model.lora.r must be a whole number of at least 1, not {self.r!r}.")
        if self.dropout is not None and not 0 <= self.dropout < 1:
            raise UsageError(f"model.lora.dropout must be at least 0 and below 1, not {self.dropout}.")

        set_by_fields = self._arguments_from_fields()
        allowed_args = [option.name for option in dataclasses.fields(LoraConfig) if option.name not in set_by_fields]
        for name in self.args:
            check_choice("model.lora.args", name, allowed_args)

        init_method = self.args.get("init_lora_weights")
        if isinstance(init_method, str) and init_method not in ("gaussian", "orthogonal"):
            raise UsageError(
                f"model.lora.args.init_lora_weights={init_method} changes the base weights or needs data, so the "
                "exported adapter would not fit the base model. "
                "Make that start with peft, and give it as model.pretrained."
            )

    def peft_arguments(self) -> PeftArguments:
        """Return these options as keyword arguments of peft's `LoraConfig`."""
        return {**self._arguments_from_fields(), **self.args}

    def _arguments_from_fields(self) -> PeftArguments:
        """Return the arguments of `LoraConfig` that have a field here, and so can't be given in `args`."""
        alpha = 2 * self.r if self.alpha is None else self.alpha
        return {
            "r": self.r,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "lora_dropout": self.dropout or 0.0,
            "target_modules": self.target_modules,
            "use_rslora": self.use_rslora,
            "use_dora": self.use_dora,
            "modules_to_save": self.modules_to_save,
        }


def add_adapter(
    model: PreTrainedModel, lora: LoRA, default_targets: list[str], new_tokens: list[int], **peft_defaults: object
) -> PeftModel:
    """Insert a new LoRA adapter into the model, and return peft's wrapper around it.

    Args:
        model: The base model, which is changed in place.
        lora: The user's options.
        default_targets: The names of the layers to adapt if `lora.target_modules` names none.
        new_tokens: The ids of tokens whose embeddings are trained beside the adapter.
        **peft_defaults: More arguments of `LoraConfig`, which `lora` can override.
    """
    arguments: PeftArguments = {**peft_defaults, **lora.peft_arguments()}
    arguments |= _target_arguments(model, lora, default_targets)
    if new_tokens:
        token_indices = _trainable_token_indices(model, new_tokens, arguments["modules_to_save"] or [])
        arguments.setdefault("trainable_token_indices", token_indices or None)
    arguments.setdefault("task_type", "CAUSAL_LM" if hasattr(model, "prepare_inputs_for_generation") else None)

    try:
        return get_peft_model(model, LoraConfig(**arguments))
    except (ValueError, TypeError) as error:
        raise UsageError(f"model.lora: {first_line(error)}.") from None


def _target_arguments(model: nn.Module, lora: LoRA, default_targets: list[str]) -> PeftArguments:
    """Return the arguments of `LoraConfig` that say which layers and which fused expert weights are adapted.

    In some model families, peft takes a dense layer's name, such as `up_proj`, to mean the experts' matrices too. That
    choice is left to peft only if the user's options say nothing about the experts and don't rule them out.
    """
    targets = lora.target_modules or []
    if lora.target_modules in (None, "all-linear"):
        targets = default_targets

    expert_modules = experts_of(model)
    expert_targets = _find_expert_targets(model, targets) if expert_modules else []
    if expert_targets:
        targets = [target for target in targets if target not in expert_targets]
    layer_names = matching_layers(model, targets)

    adapts_experts = lora.experts  # None while it is undecided
    if adapts_experts is None and expert_targets:
        adapts_experts = True
    unsupported = _option_unsupported_for_experts(lora)
    if adapts_experts and not expert_modules:
        raise UsageError("model.lora.experts is true, but the model has no fused expert weights. Remove it.")
    if adapts_experts and unsupported:
        raise UsageError(
            f"peft's adapters for experts have no {unsupported}. Remove it, or set model.lora.experts=false."
        )

    if not expert_modules or (adapts_experts is None and not unsupported):
        return {"target_modules": targets}
    arguments: PeftArguments = {"target_modules": _qualified_targets(model, layer_names)}
    if adapts_experts:
        arguments |= _expert_arguments(expert_modules, lora)
    return arguments


def _find_expert_targets(model: nn.Module, targets: Iterable[str]) -> list[str]:
    """Return the targets that can only mean the experts: the names of projections that no layer of the model has."""
    layer_names = _short_names(name for name, _ in model.named_modules())
    return [target for target in targets if target in _EXPERT_PROJECTIONS and target not in layer_names]


def _option_unsupported_for_experts(lora: LoRA) -> str | None:
    """Return the name of an option that is set and that peft's adapters for experts lack, if there is one."""
    if lora.dropout:
        return "dropout"
    if lora.use_dora:
        return "use_dora"
    return None


def _qualified_targets(model: nn.Module, layer_names: list[str]) -> list[str]:
    """Return targets that select exactly these layers, and that peft can't take for the names of experts.

    They have the form `mlp.up_proj` if that selects no other layer. Otherwise they are the full names.
    """
    with_parents = {".".join(name.split(".")[-2:]) for name in layer_names}
    is_exact = set(matching_layers(model, list(with_parents))) == set(layer_names)
    return sorted(with_parents if is_exact else layer_names)


def _expert_arguments(expert_modules: Mapping[str, nn.Module], lora: LoRA) -> PeftArguments:
    """Return the arguments of `LoraConfig` that adapt every fused weight of these experts modules."""
    weight_names: set[str] = set()  # such as `experts.down_proj`
    for module_name, module in expert_modules.items():
        weight_names.update(f"{_short_name(module_name)}.{name}" for name in fused_weight_names(module))

    # `gate_up_proj` is two matrices in one, so it gets twice the rank, and twice the alpha to keep its scale.
    gate_up_patterns = [rf".*\.{re.escape(name)}" for name in weight_names if name.endswith("gate_up_proj")]
    base_arguments = lora.peft_arguments()
    ranks = dict.fromkeys(gate_up_patterns, 2 * base_arguments["r"])
    alphas = dict.fromkeys(gate_up_patterns, 2 * base_arguments["lora_alpha"])
    return {
        "rank_pattern": ranks | lora.args.get("rank_pattern", {}),
        "alpha_pattern": alphas | lora.args.get("alpha_pattern", {}),
        "target_parameters": sorted({*weight_names, *lora.args.get("target_parameters", ())}),
    }


def _trainable_token_indices(
    model: PreTrainedModel, tokens: list[int], modules_to_save: list[str]
) -> dict[str, list[int]]:
    """Return peft's argument that trains these tokens in the input embeddings, and in an LM head that isn't tied.

    A layer in `modules_to_save` is left out, since all of it is trained anyway.
    """
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    layers = [embeddings] if head is None or head.weight is embeddings.weight else [embeddings, head]
    layer_names = [name for name, module in model.named_modules() if module in layers]
    return {name: tokens for name in layer_names if not name.endswith(tuple(modules_to_save))}


def describe_adapter(model: nn.Module) -> str:
    """Return a message for the log that names the layers with LoRA, and says whether any experts have it."""
    lora_layers = {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}
    dense_names = [_short_name(name) for name, layer in lora_layers.items() if not isinstance(layer, ParamWrapper)]
    dense_names = list(dict.fromkeys(dense_names))  # each once, in the model's order

    expert_modules = {module for experts in experts_of(model).values() for module in experts.modules()}
    if any(layer.get_base_layer() in expert_modules for layer in lora_layers.values()):
        adapted = ", ".join([*dense_names, "and the experts"])
        return f"LoRA adapts {adapted} (model.lora.experts=false leaves those out)."

    message = f"LoRA adapts {', '.join(dense_names)}."
    if expert_modules:
        message += " The experts are frozen (model.lora.experts=true adapts them)."
    return message


def matching_layers(model: nn.Module, targets: list[str] | str) -> list[str]:
    """Return the full names of the layers that peft would select for `targets`, and refuse a target that selects none.

    As in peft, a list holds the endings of names, and a string is a regular expression for the whole name. peft itself
    ignores a misspelt target as long as another one matches.
    """
    names = [name for name, _ in model.named_modules()]
    if isinstance(targets, str):
        matches_by_target = {targets: [name for name in names if re.fullmatch(targets, name)]}
    else:
        matches_by_target = {
            target: [name for name in names if f".{name}".endswith(f".{target}")] for target in targets
        }

    for target, matches in matches_by_target.items():
        if not matches:
            known = ", ".join(sorted(_short_names(linear_layers(model))))
            raise UsageError(f"model.lora.target_modules: no layer is called {target!r}. There are {known}.")
    return [name for matches in matches_by_target.values() for name in matches]


def linear_layers(model: nn.Module) -> list[str]:
    """Return LoRA targets that select every adaptable linear layer of the language model's blocks, and nothing else.

    They are short names, such as `q_proj`, unless another module has one of those names too. Then they are full names.
    """
    blocks = blocks_of(decoder_of(model)) or [model]
    in_blocks = {module for block in blocks for module in block.modules()}
    modules = dict(model.named_modules())
    full_names = {name for name, module in modules.items() if module in in_blocks and is_adaptable(name, modules)}

    short_names = _short_names(full_names)
    is_ambiguous = short_names & _short_names(modules.keys() - full_names)
    return sorted(full_names if is_ambiguous else short_names)


def is_adaptable(name: str, modules: dict[str, nn.Module]) -> bool:
    """Return whether the module of this name, among a model's `modules`, is a linear layer that can take LoRA.

    An MoE router is left out. So are the layers whose weights a Mamba-style layer (a mixer) or torch's attention reads
    without calling them, since that would bypass an adapter.
    """
    module = modules[name]
    parent_name, _, short_name = name.rpartition(".")
    parent = modules[parent_name]

    is_linear = isinstance(module, nn.Linear | Conv1D) and not type(module).__name__.endswith("Router")
    is_read_by_mixer = hasattr(parent, "A_log") and short_name in ("out_proj", "dt_proj")
    return is_linear and not is_read_by_mixer and not isinstance(parent, nn.MultiheadAttention)


def turn_off_coefficient_clipping(model: nn.Module) -> None:
    """Have Gemma 3n's AltUp modules call their linear layers in training, as they do in inference.

    To clip those layers' weights, they read them directly. That bypasses an adapter and fails on quantized weights, and
    frozen weights need no clipping. The model's own config, which is exported, stays as it is.
    """
    for module in model.modules():
        if hasattr(module, "correction_coefs"):
            config = copy.copy(module.config)
            vars(config)["altup_coef_clip"] = None  # the module takes None, but the config's own check doesn't
            vars(module)["config"] = config


def turn_off_all_in_one_kernels(model: nn.Module) -> None:
    """Have Mamba's mixers call their linear layers in training, as they do in inference, if one is more than a weight.

    In training mode, a mixer hands those layers' weights to one kernel of `mamba-ssm`, if that is installed. That
    bypasses an adapter and fails on quantized weights. A mixer's mode decides nothing else, and its layers keep theirs.
    """
    for module in model.modules():
        layers = [getattr(module, name) for name in ("x_proj", "out_proj") if hasattr(module, name)]
        if hasattr(module, "A_log") and any(type(layer) is not nn.Linear for layer in layers):
            module.register_forward_pre_hook(_leave_training_mode)


def _leave_training_mode(module: nn.Module, _: object) -> None:
    module.training = False


def _short_name(name: str) -> str:
    """Return the last segment of a module's dotted name, such as `q_proj`."""
    return name.rpartition(".")[2]


def _short_names(names: Iterable[str]) -> set[str]:
    return {_short_name(name) for name in names}


def resume_adapter(model: PreTrainedModel, folder: Path, lora: LoRA | None) -> PeftModel:
    """Load the adapter saved in `folder` into the model for more training, with its trainable weights in fp32."""
    config = config_to_resume(folder, lora)
    if next(model.parameters()).is_meta:  # a model without values needs only the adapter's structure
        return get_peft_model(model, config)

    adapter = PeftModel.from_pretrained(model, str(folder), is_trainable=True, config=config, torch_device="cpu")
    # peft rounds `modules_to_save` to the base model's dtype, so those are made fp32 and read again.
    trainable = [parameter for parameter in adapter.parameters() if parameter.requires_grad]
    if rounded := [parameter for parameter in trainable if parameter.dtype != torch.float32]:
        for parameter in rounded:
            parameter.data = parameter.data.float()
        adapter.load_adapter(str(folder), "default", is_trainable=True, torch_device="cpu")
    return adapter


def config_to_resume(folder: Path, lora: LoRA | None) -> LoraConfig:
    """Return the config with which the adapter saved in `folder` is trained on.

    `lora` may be given too. It may then set the dropout, and must agree with the adapter's rank, scale and targets.
    """
    config = LoraConfig.from_pretrained(str(folder))
    if lora is not None:
        _check_options_agree(lora, config, folder)
        if lora.dropout is not None:
            config.lora_dropout = lora.dropout
    config.inference_mode = False
    return config


def _check_options_agree(lora: LoRA, saved_config: LoraConfig, folder: Path) -> None:
    """Refuse options that ask for another rank, scale or set of targets than the adapter saved in `folder` has."""

    def comparable(value: object) -> object:
        return _short_names(value) if isinstance(value, list | set) else value

    requested_arguments = lora.peft_arguments()
    for name in _FIXED_ARGUMENTS:
        saved = comparable(getattr(saved_config, name))
        requested = comparable(requested_arguments[name])
        if requested not in (None, "all-linear") and requested != saved:
            raise UsageError(
                f"{folder} is an adapter with {name}={saved}, but model.lora asks for {requested}. Leave model.lora "
                "out to go on training it, or merge it first with `lit-ft export --merge` to start a new one."
            )
