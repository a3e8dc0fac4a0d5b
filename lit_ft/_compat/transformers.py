"""transformers' private names."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, core_model_loading, modeling_utils

ATTENTION_IMPLEMENTATION = "_attn_implementation_internal"
"""The attribute of a config that names its attention function. The public setter would change its towers' too."""
HOOKS_INSTALLED = "_output_capturing_hooks_installed"
"""The attribute by which a model knows that it has the hooks that collect its routers' logits."""


def can_replace_attention(model: PreTrainedModel) -> bool:
    return model._can_set_attn_implementation()


def fp32_modules(model: object) -> list[str]:
    """Parts of the names of the parameters that a model needs in fp32."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def generation_config(model: PreTrainedModel, settings: dict[str, Any]) -> GenerationConfig:
    """What `generate` makes of these settings, the model's own and its defaults."""
    return model._prepare_generation_config(None, **settings)[0]


@contextmanager
def watching_loads(loaded: Callable[[PreTrainedModel, str, torch.dtype], None], lazily: bool) -> Iterator[None]:
    """Have `from_pretrained` take one tensor at a time, and then call `loaded` with its name and its due dtype.

    If `lazily`, a matrix is still a view of its file at that point, in the dtype that it has there.
    """
    set_parameter, read = core_model_loading.set_param_for_module, core_model_loading._materialize_copy

    def set_and_tell(model: PreTrainedModel, name: str, value: Tensor, *others: Any) -> None:
        owner, _, own = name.rpartition(".")
        due = getattr(getattr(model.get_submodule(owner), own, None), "dtype", value.dtype)
        set_parameter(model, name, value, *others)
        plan = model._get_dtype_plan(due)
        loaded(model, name, next((plan[part] for part in plan if part in name), due))

    def view(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = stored[...]
        return tensor if lazily and tensor.ndim > 1 and tensor.is_floating_point() else read(tensor, device, dtype)

    with (
        patch.multiple(core_model_loading, set_param_for_module=set_and_tell, _materialize_copy=view),
        patch.object(modeling_utils, "caching_allocator_warmup", lambda *_: None),  # it reserves unquantized sizes
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield


def as_published(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of a model's weights, with the names and layout that its files have."""
    return core_model_loading.revert_weight_conversion(model, weights)


def packed_parameter(packed: Tensor, shape: torch.Size) -> torch.nn.Parameter:
    """Quantized weights that transformers takes as loaded, and that peft makes adapters of this shape for."""
    parameter: Any = torch.nn.Parameter(packed, requires_grad=False)
    parameter.ds_shape = shape
    mark_loaded(parameter)
    return parameter


def mark_loaded(*parts: Any) -> None:
    """So that transformers doesn't give these layers or parameters random values."""
    for part in parts:
        part._is_hf_initialized = True


def with_last_processor(model: PreTrainedModel, processor: Any) -> tuple[object, str, Any]:
    """An override. `generate` would put a processor that it is given before the temperature and the other warpers."""
    own = model._get_logits_processor
    return (
        model,
        "_get_logits_processor",
        lambda *args, **kwargs: type(found := own(*args, **kwargs))([*found, processor]),
    )
