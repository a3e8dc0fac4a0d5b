"""A model as a Hugging Face folder: at the end of a fit, or from a checkpoint. A large one goes a file at a time."""

import copy
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_ft._compat.torch import persistent_buffers
from lit_ft.common.errors import check_shapes
from lit_ft.common.files import atomic
from lit_ft.compute.engine import Engine
from lit_ft.models import blending, published, saving
from lit_ft.models.builder import LoadedModel, ModelBuilder
from lit_ft.models.merging import merged_weights
from lit_ft.models.structure import blocks_of
from lit_ft.processing.chat import Chat

FILE_BYTES = 5 * 10**9
_LEAST_FILE_BYTES = 2**26


def write_trained(engine: Engine, folder: Path, chat_template: str | None, card: str) -> None:
    """All ranks call this together."""
    builder, backend, loaded = engine.builder, engine.backend, engine.loaded
    if builder.exports_merged:  # in a copy, because this model may be sharded, and must stay as it is
        weights = backend.gather(engine.weights())

        def merge() -> None:
            with atomic(folder) as draft:
                write_checkpoint(builder, weights, "The trained model", draft, chat_template, merge=True)
                (draft / "README.md").write_text(card, encoding="utf-8")

        backend.on_rank_zero(merge)
        return
    exported = saving.exported_parameters(loaded.model, loaded.adapter, loaded.brings_tables)
    share = loaded.size / backend.shard_count  # in bytes, a quarter of a rank's weights
    limit = min(FILE_BYTES, max(_LEAST_FILE_BYTES, share)) if backend.shard_count > 1 else FILE_BYTES

    def write(units: Iterator[dict[str, Tensor]]) -> None:
        with atomic(folder) as draft:
            _write(draft, builder, loaded, units, chat_template, limit)
            (draft / "README.md").write_text(card, encoding="utf-8")

    backend.feed_rank_zero(write, (backend.gather(backend.shards(unit)) for unit in _units(loaded.model, exported)))


def write_checkpoint(
    builder: ModelBuilder,
    weights: Mapping[str, Any],
    origin: object,
    folder: Path,
    chat_template: str | None,
    merge: bool,
    dtype: torch.dtype = torch.float32,
    blend: float | None = None,
) -> None:
    """In one process. The base's matrices stay in their files until their turn comes."""
    plain = copy.copy(builder)
    plain.quantize = None
    engine = Engine(plain, is_lazy=True)
    loaded, trainable, buffers = engine.loaded, engine.trainable(), persistent_buffers(engine.loaded.model)
    check_shapes(origin, weights, engine.shapes() | {name: buffer.shape for name, buffer in buffers.items()})

    is_new = not builder.source.has_adapter
    if blend is not None:
        blending.prepare(loaded.adapter, is_new)

    def value(name: str, parameter: Any) -> Tensor:
        start = parameter.detach()
        own = engine.backend.shard_of(parameter, weights[name]) if name in weights else start
        changes = blend is not None and name not in buffers and (name in weights or "lora_" in name)
        return blending.blended(name, start, own, blend or 0.0, is_new) if changes else own

    for name, tensor in (buffers | (trainable if merge else {})).items():
        tensor.data = value(name, tensor).clone()
    if merge:
        units = merged_weights(loaded.adapter, Engine(builder).loaded.model if builder.quantize else None)
        loaded.adapter = None
    else:
        exported = saving.exported_parameters(loaded.model, loaded.adapter, loaded.brings_tables)
        units = ({name: value(name, p) for name, p in unit.items()} for unit in _units(loaded.model, exported))
    cast = ({name: tensor.to(dtype) for name, tensor in unit.items()} for unit in units)
    _write(folder, builder, loaded, cast, chat_template, FILE_BYTES)


def _units(model: nn.Module, parameters: Mapping[str, nn.Parameter]) -> Iterator[dict[str, nn.Parameter]]:
    """What belongs in one file: a block's parameters, which a file's layout may join, or else a single one."""
    block_of = {parameter: block for block in blocks_of(model) for parameter in block.parameters()}
    units: dict[object, dict[str, nn.Parameter]] = {}
    for name, parameter in parameters.items():
        units.setdefault(block_of.get(parameter, name), {})[name] = parameter
    return iter(units.values())


def _write(
    folder: Path,
    builder: ModelBuilder,
    loaded: LoadedModel,
    units: Iterator[dict[str, Tensor]],
    chat_template: str | None,
    file_bytes: float,
) -> None:
    model, adapter, source = loaded.model, loaded.adapter, builder.source
    stop_ids = Chat(builder.tokenizer).stop_ids(model)
    whole = None if builder.vision else source.published(model, with_values=adapter is None)
    folder.mkdir(exist_ok=True)
    if adapter is not None:
        saving.write_adapter(folder, adapter, {name: tensor for unit in units for name, tensor in unit.items()})
        if whole is not None:
            published.rename_adapter(folder, model, whole)
    else:
        units = units if whole is None else published.with_towers(units, model, whole)
        saving.write_model(folder, whole or model, units, file_bytes)
        has_tower = builder.vision is None and hasattr(getattr(whole or model, "config", None), "vision_config")
        for path in filter(None, map(source.file, published.PROCESSOR_FILES if has_tower else ())):
            shutil.copyfile(path, folder / path.name)
    saving.write_generation_config(folder, model, stop_ids)
    if builder.vision is None:
        saving.write_tokenizer(folder, builder.tokenizer, chat_template)
    else:
        builder.vision.processor.save_pretrained(folder)
