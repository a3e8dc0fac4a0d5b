"""Which of the model's options can't work with each other or with the trainer's. It runs before any weights load."""

import math
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Trainer

from lit_ft.common.errors import UsageError, require_extra
from lit_ft.optim.build import find_recipe
from lit_ft.optim.options import Optim
from lit_ft.optim.schedule import factor_by_step
from lit_ft.parallel import Backend, backend_for

if TYPE_CHECKING:
    from lit_ft.modules.causal import CausalLM

_DTYPES = {"32-true": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def check(module: "CausalLM", fitting: bool) -> None:
    trainer, builder, optim, backend = module.trainer, module.builder, module.optim, backend_for(module.trainer)
    compute_dtype(trainer.precision)
    for other in module.objective.other_models(builder):
        _check_quantization(other.quantize, other.source.quantized_by, False, backend.for_another_model(), False)
    _check_quantization(builder.quantize, builder.source.quantized_by, builder.has_adapter, backend, fitting)
    if module.pass_tokens and (obstacle := obstacle_to_passes(optim, backend)):
        raise UsageError(f"model.pass_tokens can't split a batch under {obstacle}. Lower data.batch_size instead.")
    if fitting:
        _check_sequence_parallel(module, backend)
        _check_optimizer(optim, builder.has_adapter, trainer, backend)
        endless = trainer.max_epochs == -1 and trainer.max_steps == -1
        factor_by_step(optim, optim.rate(builder.has_adapter), math.inf if endless else 1)


def _check_sequence_parallel(module: "CausalLM", backend: Backend) -> None:
    size, config = module.sequence_parallel, module.builder.source.config
    if size == 1:
        return
    config = config and config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    obstacles = {
        f"it must divide the {backend.world_size} ranks": size < 1 or backend.world_size % size,
        "it needs the packed route; remove model.packing": module.packing is False,
        "it needs at least as many attention heads": getattr(config, "num_attention_heads", 0) < size,
        f"it can't divide {min(layers, default='')} layers": layers,
        "it takes no images": module.builder.vision,
        "it has no router loss; set model.config.output_router_logits=false": getattr(
            config, "output_router_logits", 0
        ),
    }
    if obstacle := next((text for text, applies in obstacles.items() if applies), None):
        raise UsageError(
            f"model.sequence_parallel is {size}, but {obstacle}. model.activation_offload also saves memory."
        )


def compute_dtype(precision: str) -> torch.dtype:
    if precision not in _DTYPES:
        raise UsageError(
            f"trainer.precision={precision} would not keep trained weights in fp32, and small updates would be lost. "
            "Use bf16-mixed, which holds frozen weights in bf16, or 32-true."
            if "16" in precision
            else f"trainer.precision={precision} is not supported. Use one of {', '.join(_DTYPES)}."
        )
    return _DTYPES[precision]


def _check_quantization(
    quantize: str | None, stored: str | None, has_adapter: bool, backend: Backend, fitting: bool
) -> None:
    """`stored` is the method by which the model comes quantized, if it does."""
    if stored and quantize:
        raise UsageError("The model is quantized already. Remove model.quantize.")
    if stored not in (None, "bitsandbytes"):
        raise UsageError(
            f"A model that is quantized by {stored} is not supported. Use its original, with model.quantize."
        )
    if not (quantize or stored):
        return
    require_extra("bitsandbytes", "model.quantize")
    if fitting and not has_adapter:
        raise UsageError("Quantized weights can't be trained. Add model.lora, or do without quantization.")
    if backend.flattens_parameters or (backend.shards_weights and quantize != "nf4"):
        raise UsageError(
            f"{backend.name} can't shard these quantized weights. "
            "Use strategy ddp, or fsdp with model.quantize=nf4 on a base that is not quantized."
        )


def _check_optimizer(optim: Optim, has_adapter: bool, trainer: Trainer, backend: Backend) -> None:
    recipe, _ = find_recipe(optim)
    if optim.lora_plus is not None and not has_adapter:
        raise UsageError("model.optim.lora_plus sets the rate of LoRA's B matrices. Add model.lora, or remove it.")
    if optim.name.startswith("galore") and has_adapter:
        raise UsageError("GaLore projects the gradients of whole matrices, and LoRA has none. Choose one of the two.")
    if backend.flattens_parameters and recipe.needs != "elements":
        others = "ddp or fsdp" if recipe.needs == "matrices" else "ddp"
        raise UsageError(
            f"{optim.name} needs each parameter whole, and {backend.name} gives it flat pieces of many, on which it is "
            f"another algorithm. Use strategy {others}, or adamw."
        )
    if backend.shards_weights and recipe.needs == "local tensors":
        raise UsageError(
            f"{optim.name} is not known to give the same step on the row shards of {backend.name}. "
            "Use strategy ddp, or adamw, muon or galore."
        )
    if optim.steps_in_backward:
        obstacles = {
            "accumulation; set trainer.accumulate_grad_batches=1": trainer.accumulate_grad_batches > 1,
            "clipping; remove trainer.gradient_clip_val": bool(trainer.gradient_clip_val),
            "a loss scale; use trainer.precision bf16-mixed or 32-true": trainer.precision == "16-mixed",
            f"averaging under {backend.name}; use one device": backend.is_parallel,
        }
        if obstacle := next((text for text, applies in obstacles.items() if applies), None):
            raise UsageError(f"A step in backward uses each gradient at once, which leaves no room for {obstacle}.")


def obstacle_to_passes(optim: Optim, backend: Backend) -> str | None:
    """What forbids more than one backward pass in a micro-batch, if anything."""
    if not backend.allows_extra_backward:
        return "DDP's static_graph"
    return "a step in backward" if optim.steps_in_backward else None
