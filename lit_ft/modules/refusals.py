"""Refusing model options that can't work with each other or with the trainer's, before any weights load.

A step in backward updates each parameter as soon as its gradient is ready. A pass is one forward and backward
computation, of a micro-batch or of a part of one.
"""

import math

import torch
from lightning.pytorch import Trainer

from lit_ft.common.errors import UsageError, require_extra
from lit_ft.common.hardware import gpu_needs_fp16, precisions_without_fp16
from lit_ft.models.spec import ModelSpec
from lit_ft.optim.build import find_optimizer_spec
from lit_ft.optim.options import Optim
from lit_ft.optim.schedule import build_lr_factor
from lit_ft.parallel import Backend, PlannedBackend, backend_for
from lit_ft.training.memory import obstacle_to_passes
from lit_ft.training.module import TrainableModule

_COMPUTE_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def check(module: TrainableModule, fitting: bool) -> None:
    """Raise a `UsageError` for the first of the module's options that can't be honoured under its trainer.

    Without `fitting`, the options that only training uses are not checked.
    """
    compute_dtype(module.trainer.precision)
    check_under(module, module.trainer, backend_for(module.trainer), fitting)


def check_under(module: TrainableModule, trainer: Trainer, backend: Backend, fitting: bool) -> None:
    """Refuse what `check` does, for a trainer that need not be running the module, and for any backend."""
    spec, optim = module.spec, module.optim
    for other_spec in module.objective.other_models(spec):
        check_quantization(other_spec, backend.for_another_model(), is_trained=False)
    check_quantization(spec, backend, is_trained=fitting)
    if module.memory.pass_tokens and (obstacle := obstacle_to_passes(optim, backend)):
        raise UsageError(f"model.pass_tokens can't split a batch under {obstacle}. Lower data.batch_size instead.")
    if not fitting:
        return

    if module.sequence_parallel != 1 and (obstacle := _obstacle_to_sequence_parallel(module, backend)):
        raise UsageError(
            f"model.sequence_parallel is {module.sequence_parallel}, but {obstacle}. "
            "model.activation_offload also saves memory."
        )
    _check_optimizer(optim, spec.has_adapter, backend)
    if optim.steps_in_backward and (obstacle := _obstacle_to_step_in_backward(trainer, backend)):
        raise UsageError(f"A step in backward uses each gradient at once, which leaves no room for {obstacle}.")
    # Building the schedule refuses one that decays, if the run has no end.
    is_endless = trainer.max_epochs == -1 and trainer.max_steps == -1
    build_lr_factor(optim, optim.learning_rate(spec.has_adapter), math.inf if is_endless else 1)


def compute_dtype(precision: str) -> torch.dtype:
    """Return the dtype of the matmuls under one of Lightning's precisions, or refuse that precision."""
    if precision in _COMPUTE_DTYPES:
        return _COMPUTE_DTYPES[precision]
    if "16" in precision:
        mixed = "16-mixed" if gpu_needs_fp16() else "bf16-mixed"
        raise UsageError(
            f"trainer.precision={precision} would not keep trained weights in fp32, and small updates would be lost. "
            f"Use {mixed}, which holds frozen weights in 16 bits, or 32-true."
        )
    raise UsageError(f"trainer.precision={precision} is not supported. Use one of {', '.join(_COMPUTE_DTYPES)}.")


def _obstacle_to_sequence_parallel(module: TrainableModule, backend: Backend) -> str | None:
    """Return why this model's sequences can't be split over `model.sequence_parallel` ranks, or None if they can."""
    group_size = module.sequence_parallel
    config = module.spec.source.config and module.spec.source.config.get_text_config()
    if group_size < 1 or backend.world_size % group_size:
        return f"it must divide the {backend.world_size} ranks"
    if module.packing is False:
        return "it needs the packed route; remove model.packing"
    if getattr(config, "num_attention_heads", 0) < group_size:
        return "it needs at least as many attention heads"
    if other_layers := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it can't divide {min(other_layers)} layers"
    if module.spec.vision:
        return "it takes no images"
    if getattr(config, "output_router_logits", False):
        return "it can't compute a router loss; set model.config.output_router_logits=false"
    return None


def check_quantization(spec: ModelSpec, backend: Backend, is_trained: bool) -> None:
    """Refuse quantized weights that can't be loaded, trained or sharded, from `model.quantize` or stored that way."""
    stored_method = spec.source.quantized_by
    if stored_method and spec.quantize:
        raise UsageError("The model is quantized already. Remove model.quantize.")
    if stored_method not in (None, "bitsandbytes"):
        raise UsageError(
            f"A model that is quantized by {stored_method} is not supported. Use its original, with model.quantize."
        )
    if not (spec.quantize or stored_method):
        return
    if not isinstance(backend, PlannedBackend):  # a plan may be for another machine
        require_extra("bitsandbytes", "model.quantize")
    if is_trained and not spec.has_adapter:
        raise UsageError("Quantized weights can't be trained. Add model.lora, or do without quantization.")
    if backend.flattens_parameters or (backend.shards_weights and spec.quantize != "nf4"):
        raise UsageError(
            f"{backend.name} can't shard these quantized weights. "
            "Use strategy ddp, or fsdp with model.quantize=nf4 on a base that is not quantized."
        )


def _check_optimizer(optim: Optim, has_adapter: bool, backend: Backend) -> None:
    """Refuse an optimizer that doesn't suit the adapter, or whose update this strategy's sharding would change."""
    optimizer_spec, _ = find_optimizer_spec(optim)
    if optim.lora_plus is not None and not has_adapter:
        raise UsageError(
            "model.optim.lora_plus sets the learning rate of LoRA's B matrices. Add model.lora, or remove it."
        )
    if optim.name.startswith("galore") and has_adapter:
        raise UsageError("GaLore projects the gradients of whole matrices, and LoRA has none. Choose one of the two.")
    if backend.flattens_parameters and optimizer_spec.needs != "elements":
        advice = "Use strategy ddp or fsdp" if optimizer_spec.needs == "matrices" else "Use strategy ddp"
        raise UsageError(
            f"{optim.name} needs each parameter whole, and {backend.name} gives it flat pieces of many, on which it is "
            f"another algorithm. {advice}, or adamw."
        )
    if backend.shards_weights and optimizer_spec.needs == "local tensors":
        raise UsageError(
            f"{optim.name} is not known to give the same step on the row shards of {backend.name}. "
            "Use strategy ddp, or adamw, muon or galore."
        )


def _obstacle_to_step_in_backward(trainer: Trainer, backend: Backend) -> str | None:
    """Return the trainer option that needs all gradients before any update, and how to change it, or None."""
    if trainer.accumulate_grad_batches > 1:
        return "accumulation; set trainer.accumulate_grad_batches=1"
    if trainer.gradient_clip_val:
        return "clipping; remove trainer.gradient_clip_val"
    if trainer.precision == "16-mixed":
        return f"a loss scale; use trainer.precision {precisions_without_fp16()}"
    if backend.is_parallel:
        return f"averaging under {backend.name}; use one device"
    return None
