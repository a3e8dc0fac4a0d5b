"""Telling whether another model is the one that an adapter sits on, so that it need not be loaded a second time."""

from lit_ft.models.spec import ModelSpec

# With any of these arguments of peft's `LoraConfig`, an adapter whose matrices are zero still changes its base.
_CHANGE_THE_BASE = ("use_dora", "modules_to_save", "trainable_token_indices", "layer_replication")


def is_own_base(other: ModelSpec, spec: ModelSpec) -> bool:
    """Return whether `other` computes what the model of `spec` would if its adapter's matrices were zero."""
    if not (spec.has_files and spec.has_adapter) or other.has_adapter or not other.generates:
        return False
    if spec.source.overrides != other.source.overrides or spec.quantize != other.quantize:
        return False
    if spec.freeze or spec.freeze_layers is not None or spec.preprocessor.added_tokens or spec.vision is not None:
        return False

    arguments = spec.source.adapter_config or (spec.lora.peft_arguments() if spec.lora else {})
    # PiSSA and its like move a part of the base's weights into the adapter.
    has_plain_start = arguments.get("init_lora_weights", True) in (True, False, "gaussian", "orthogonal")
    if not has_plain_start or arguments.get("bias", "none") != "none" or any(map(arguments.get, _CHANGE_THE_BASE)):
        return False

    # A digest reads samples of the weights, and knows nothing of the config. So only the same files will do.
    return (other.source.base[0], other.source.commit) == (spec.source.base[0], spec.source.commit)
