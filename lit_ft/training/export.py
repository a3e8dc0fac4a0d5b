"""A model as a Hugging Face folder: at the end of a fit, or from a checkpoint."""

import copy
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor, nn

from lit_ft.compute.engine import Engine
from lit_ft.models import published, saving
from lit_ft.models.builder import ModelBuilder
from lit_ft.models.merging import merged
from lit_ft.processing.chat import Chat


def gathered_writer(engine: Engine, chat_template: str | None) -> Callable[[Path], None]:
    """All ranks gather the weights together. What this returns writes them, on rank 0."""
    builder, backend, model, adapter = engine.builder, engine.backend, engine.loaded.model, engine.loaded.adapter
    exported = saving.exported_parameters(model, adapter, engine.loaded.brings_tables)
    own = engine.weights() if builder.exports_merged else backend.shards(exported)
    weights = backend.gather(own)

    def write(folder: Path) -> None:
        if builder.exports_merged:  # in a copy, because this model may be sharded, and must stay as it is
            write_unsharded(_rebuilt(builder, weights), folder, chat_template, merge=True)
        else:
            _write(folder, builder, model, adapter, weights, chat_template)

    return write


def write_unsharded(
    engine: Engine, folder: Path, chat_template: str | None, merge: bool, dtype: torch.dtype = torch.float32
) -> None:
    """Write a model that is outside any trainer. A merge uses it up."""
    model, adapter = engine.loaded.model, engine.loaded.adapter
    if merge:
        unquantized = None
        if engine.builder.quantize:
            builder = copy.copy(engine.builder)
            builder.quantize = None
            unquantized = _rebuilt(builder, engine.backend.gather(engine.weights())).loaded.adapter
        model, adapter = merged(adapter, unquantized), None
    exported = saving.exported_parameters(model, adapter, engine.loaded.brings_tables)
    weights = {name: p.detach().to(dtype) for name, p in exported.items()}
    _write(folder, engine.builder, model, adapter, weights, chat_template)


def _rebuilt(builder: ModelBuilder, weights: Mapping[str, Tensor]) -> Engine:
    engine = Engine(builder)
    engine.load_weights(weights, "The trained model")
    return engine


def _write(
    folder: Path,
    builder: ModelBuilder,
    model: nn.Module,
    adapter: PeftModel | None,
    weights: dict[str, Tensor],
    chat_template: str | None,
) -> None:
    stop_ids, source = Chat(builder.tokenizer).stop_ids(model), builder.source
    whole = None if builder.vision else source.published(model, with_values=adapter is None)
    if whole is not None and adapter is None:
        model, weights = whole, published.with_towers(weights, model, whole)
    saving.write_model(folder, model, adapter, weights, stop_ids)
    if whole is not None and adapter is not None:
        published.rename_adapter(folder, model, whole)
    if builder.vision is None and adapter is None and hasattr(getattr(model, "config", None), "vision_config"):
        for path in filter(None, map(source.file, published.PROCESSOR_FILES)):
            shutil.copyfile(path, folder / path.name)
    if builder.vision is None:
        saving.write_tokenizer(folder, builder.tokenizer, chat_template)
    else:
        builder.vision.processor.save_pretrained(folder)
