"""A Lightning module's model as a Hugging Face folder: at the end of a fit, or from a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lit_ft.models import saving
from lit_ft.models.merging import merged


def gathered_writer(module: Any, chat_template: str | None) -> Callable[[Path], None]:
    """All ranks gather the weights together. What this returns writes them, on rank 0."""
    model, adapter = module.built.network.model, module.built.adapter
    weights = (
        module.gather_weights()
        if module.exports_merged
        else module.verbs.gather(saving.exported_parameters(model, adapter))
    )

    def write(folder: Path) -> None:
        if module.exports_merged:
            whole = module.changed()  # this one may be sharded, and must stay as it is
            whole.load_weights(weights, "The trained model")
            write_unsharded(whole, folder, chat_template, merge=True)
        else:
            saving.write_model(folder, model, adapter, weights, module.answerer.stop_ids)
            _write_preprocessor(module, folder, chat_template)

    return write


def write_unsharded(
    module: Any, folder: Path, chat_template: str | None, merge: bool, dtype: torch.dtype = torch.float32
) -> None:
    """For a module outside any trainer. A merge uses it up."""
    model, adapter = module.built.network.model, module.built.adapter
    if merge:
        unquantized = None
        if module.assembly.quantize:
            unquantized = module.changed(quantize=None)
            unquantized.load_weights(module.gather_weights(), "The quantized model")
        model, adapter = merged(adapter, unquantized and unquantized.built.adapter), None
    weights = {name: p.detach().to(dtype) for name, p in saving.exported_parameters(model, adapter).items()}
    saving.write_model(folder, model, adapter, weights, module.answerer.stop_ids)
    _write_preprocessor(module, folder, chat_template)


def _write_preprocessor(module: Any, folder: Path, chat_template: str | None) -> None:
    if module.image_processing is None:
        saving.write_tokenizer(folder, module.tokenizer, chat_template)
    else:
        module.image_processing.processor.save_pretrained(folder)
