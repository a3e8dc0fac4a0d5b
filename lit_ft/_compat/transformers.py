"""The private names of transformers that lit-ft uses, and the patches of its registries and of its loading."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    core_model_loading,
    modeling_utils,
)

from lit_ft._compat.patching import Override, environment_variable, patched

ATTENTION_IMPLEMENTATION = "_attn_implementation_internal"
"""The attribute of a config that names its attention function. The public setter changes sub-configs too."""
HOOKS_INSTALLED = "_output_capturing_hooks_installed"
"""The attribute by which a model knows that it has the hooks that collect its MoE routers' logits."""


def register_attention(name: str, attention: Callable[..., object], make_mask: Callable[..., object]) -> None:
    """Register an attention function and the function that makes its mask, for configs that select `name`."""
    AttentionInterface.register(name, attention)
    AttentionMaskInterface.register(name, make_mask)


def can_replace_attention(model: PreTrainedModel) -> bool:
    """Return whether the model takes its attention function from transformers' registry."""
    return model._can_set_attn_implementation()


def fp32_modules(model: object) -> list[str]:
    """Return substrings of the names of the parameters that a model needs in fp32."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def skipped_key_patterns(model: object) -> list[str]:
    """Return regular expressions for the tensors that a model's published files have, and that it doesn't load."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def generation_config(model: PreTrainedModel, settings: Mapping[str, object]) -> GenerationConfig:
    """Return the config that `generate` would make of these settings, the model's own and transformers' defaults."""
    config, _ = model._prepare_generation_config(None, **settings)
    return config


@contextmanager
def watching_loads(on_loaded: Callable[[PreTrainedModel, str, torch.dtype], None], lazily: bool) -> Iterator[None]:
    """Have `from_pretrained` load one tensor at a time, and call `on_loaded` after each.

    Args:
        on_loaded: Takes the model, the tensor's name, and the dtype that the tensor is meant to have.
        lazily: Whether a matrix is still a view of its file at that point, in the dtype that it has there.
    """
    set_parameter = core_model_loading.set_param_for_module
    materialize = core_model_loading._materialize_copy

    def set_parameter_and_report(model: PreTrainedModel, name: str, value: Tensor, *arguments: object) -> None:
        module_name, _, attribute = name.rpartition(".")
        placeholder = getattr(model.get_submodule(module_name), attribute, None)
        dtype = getattr(placeholder, "dtype", value.dtype)
        set_parameter(model, name, value, *arguments)

        special_dtypes = model._get_dtype_plan(dtype)  # by a substring of the name
        dtype = next((special for pattern, special in special_dtypes.items() if pattern in name), dtype)
        on_loaded(model, name, dtype)

    def view_or_copy(stored: Tensor, device: object = None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = stored[...]  # this turns a safetensors slice into a view of its file
        if lazily and tensor.ndim > 1 and tensor.is_floating_point():
            return tensor
        return materialize(tensor, device, dtype)

    with (
        patched(core_model_loading, set_param_for_module=set_parameter_and_report, _materialize_copy=view_or_copy),
        patched(modeling_utils, caching_allocator_warmup=lambda *_: None),  # it reserves the unquantized sizes
        environment_variable("HF_DEACTIVATE_ASYNC_LOAD", "1"),
    ):
        yield


def as_published(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return some of a model's weights with the names and layout of its files, which loading may have changed."""
    return core_model_loading.revert_weight_conversion(model, weights)


def packed_parameter(packed: Tensor, shape: torch.Size) -> nn.Parameter:
    """Wrap quantized weights in a frozen parameter that transformers takes as loaded.

    peft makes adapters of the unquantized `shape` for it, because it reads a shape from `ds_shape`, as for ZeRO 3.
    """
    parameter = nn.Parameter(packed, requires_grad=False)
    vars(parameter)["ds_shape"] = shape
    mark_loaded(parameter)
    return parameter


def mark_loaded(*layers_or_parameters: Any) -> None:
    """Mark layers or parameters as loaded, so that transformers doesn't give them random values."""
    for target in layers_or_parameters:
        target._is_hf_initialized = True


def with_processors(model: PreTrainedModel, processors: LogitsProcessorList) -> Override:
    """Return the override with which the model's `generate` uses these logits processors in place of its own."""
    return model, "_get_logits_processor", lambda *_, **__: processors


def with_last_processor(model: PreTrainedModel, processor: Callable[..., Tensor]) -> Override:
    """Return the override with which the model's `generate` applies a logits processor after all the others.

    A processor that is passed to `generate` would run before the temperature and the other warpers.
    """
    build_processors = model._get_logits_processor

    def build_and_append(*args: object, **kwargs: object) -> LogitsProcessorList:
        processors = build_processors(*args, **kwargs)
        return type(processors)([*processors, processor])

    return model, "_get_logits_processor", build_and_append
