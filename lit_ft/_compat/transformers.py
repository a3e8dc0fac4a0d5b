"""transformers' private names."""

from typing import Any

from transformers import GenerationConfig, PreTrainedModel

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
