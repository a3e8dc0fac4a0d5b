"""Writing a model as a Hugging Face folder, at the end of a fit or from a checkpoint.

The weights pass through in chunks, each a transformer block or one parameter, so a model is never whole in memory.
"""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from lit_ft._compat.torch import persistent_buffers
from lit_ft.checkpoints.record import RunRecord
from lit_ft.common.console import log
from lit_ft.common.errors import check_shapes
from lit_ft.common.files import atomic
from lit_ft.common.overrides import overriding
from lit_ft.compute.engine import Engine
from lit_ft.generation.exported import exported_generation_config
from lit_ft.generation.sampler import Settings
from lit_ft.models import base_files, blending, multimodal_export, saving
from lit_ft.models.classifier.source import write_head_files
from lit_ft.models.loaded import LoadedModel
from lit_ft.models.merging import merged_weights
from lit_ft.models.spec import ModelSpec, Purpose
from lit_ft.models.structure import blocks_of
from lit_ft.parallel import backend_for
from lit_ft.processing.chat import Chat

FILE_BYTES = 5 * 10**9
"""The size at which an export starts another safetensors file."""
_LEAST_FILE_BYTES = 2**26

Chunks = Iterator[dict[str, Tensor]]
"""A model's weights by name, in groups that must each go into one file."""


def write_trained(
    engine: Engine, folder: Path, chat_template: str | None, generation: Settings, card: str, record: RunRecord
) -> None:
    """Export the model that an engine holds, under any strategy. All ranks call this together.

    `chat_template` is the one that the training rows were rendered with, if any. `generation` is the option
    `model.generation`, and `card` is the text of `README.md`.
    """
    backend, loaded = engine.backend, engine.loaded

    def write_merged(weights: Mapping[str, Tensor]) -> None:
        with atomic(folder) as draft:
            write_checkpoint(engine.spec, weights, "The trained model", draft, chat_template, generation, merge=True)
            (draft / "README.md").write_text(card, encoding="utf-8")
            record.write(draft)

    def write(chunks: Chunks) -> None:
        with atomic(folder) as draft:
            write_folder(draft, loaded, chunks, chat_template, generation, _file_bytes(engine))
            (draft / "README.md").write_text(card, encoding="utf-8")
            record.write(draft)

    if engine.spec.exports_merged:  # the merge is done in a copy: this model may be sharded, and must stay as it is
        backend.on_rank_zero(write_merged, backend.gather(engine.weights()))
    else:
        backend.feed_rank_zero(write, (backend.gather(backend.shards(chunk)) for chunk in _exported_chunks(loaded)))


def write_checkpoint(
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    origin: object,
    folder: Path,
    chat_template: str | None,
    generation: Settings,
    merge: bool,
    dtype: torch.dtype = torch.float32,
    blend: float | None = None,
) -> None:
    """Export a checkpoint's weights, in one process.

    Each matrix of the base model is read from its file only when it is about to be written.

    Args:
        spec: The model that the checkpoint was trained from.
        weights: The checkpoint's trained weights and buffers.
        origin: What an error calls the checkpoint.
        folder: Where the files go.
        chat_template: The template that the training rows were rendered with, if any were.
        generation: The option `model.generation`, with which the model was scored.
        merge: Whether to add the adapter into the base's weights.
        dtype: The dtype of the exported weights.
        blend: The fraction of the fine-tuning's change to keep: 0 gives the starting model. By default it is all kept.
    """
    backend = backend_for(None)
    engine = Engine.build(replace(spec, quantize=None), backend, Purpose.EXPORT)
    loaded = engine.loaded
    buffers = persistent_buffers(loaded.model)
    check_shapes(origin, weights, engine.shapes() | {name: buffer.shape for name, buffer in buffers.items()})

    is_new_adapter = not spec.source.has_adapter
    if blend is not None:
        blending.prepare_adapter(loaded.adapter, is_new_adapter)

    def exported_value(name: str, tensor: Tensor) -> Tensor:
        """Return the checkpoint's value of a parameter or buffer, blended with its starting value if asked."""
        start = tensor.detach()
        trained = backend.shard_of(cast(nn.Parameter, tensor), weights[name]) if name in weights else start
        if blend is None or name in buffers or not (name in weights or "lora_" in name):
            return trained
        return blending.blend_parameter(name, start, trained, blend, is_new_adapter)

    # A merge reads the adapter from the model, so it is loaded first. Other weights are read as they are written.
    loaded_at_once = buffers | engine.trainable() if merge else buffers
    for name, tensor in loaded_at_once.items():
        tensor.data = exported_value(name, tensor).clone()

    chunks: Chunks
    if merge:
        # An adapter that was trained on quantized weights is merged into those, and not into the originals.
        quantized = Engine.build(spec, backend, Purpose.TRAIN).loaded.model if spec.quantize else None
        chunks = merged_weights(loaded.adapter, quantized)
        loaded = replace(loaded, adapter=None)
    else:
        chunks = (
            {name: exported_value(name, parameter) for name, parameter in chunk.items()}
            for chunk in _exported_chunks(loaded)
        )
    cast_chunks = ({name: tensor.to(dtype) for name, tensor in chunk.items()} for chunk in chunks)
    write_folder(folder, loaded, cast_chunks, chat_template, generation, FILE_BYTES)


def _file_bytes(engine: Engine) -> float:
    """Return the size of an export's files. Rank 0 holds a file in memory, so under sharding they are smaller."""
    if engine.backend.shard_count == 1:
        return FILE_BYTES
    # A file has one byte for each weight that a rank holds, which is a quarter of that rank's shard in fp32.
    weights_per_rank = engine.loaded.size / engine.backend.shard_count
    return min(FILE_BYTES, max(_LEAST_FILE_BYTES, weights_per_rank))


def _exported_chunks(loaded: LoadedModel) -> Iterator[dict[str, nn.Parameter]]:
    """Return the exported parameters in chunks: all those of a block, or else a single one.

    A block's parameters stay together, because the model's files on the Hub may join several into one tensor.
    """
    parameters = saving.exported_parameters(loaded.model, loaded.adapter, loaded.adapter_has_embeddings)
    block_of = {parameter: block for block in blocks_of(loaded.model) for parameter in block.parameters()}
    chunks: dict[nn.Module | str, dict[str, nn.Parameter]] = {}
    for name, parameter in parameters.items():
        chunks.setdefault(block_of.get(parameter, name), {})[name] = parameter
    return iter(chunks.values())


def write_folder(
    folder: Path,
    loaded: LoadedModel,
    chunks: Chunks,
    chat_template: str | None,
    generation: Settings,
    file_bytes: float,
) -> None:
    """Write the adapter or the whole model, its generation config, its tokenizer or processor, and its license.

    `file_bytes` is the size at which a whole model's weights go on in another file.
    """
    spec, model, adapter = loaded.spec, loaded.model, loaded.adapter
    # If only the language model of a multimodal checkpoint was trained, the export is still the whole model.
    published_model = None if spec.vision else spec.source.load_multimodal_parent(model, with_values=adapter is None)
    folder.mkdir(exist_ok=True)

    if adapter is not None:
        saving.write_adapter(folder, adapter, {name: tensor for chunk in chunks for name, tensor in chunk.items()})
        if published_model is not None:
            multimodal_export.add_multimodal_names_to_adapter(folder, model, published_model)
    else:
        if published_model is not None:
            chunks = multimodal_export.add_other_towers(chunks, model, published_model)
        _write_whole_model(folder, spec, published_model or model, chunks, file_bytes)
        has_image_encoder = hasattr(getattr(published_model or model, "config", None), "vision_config")
        if has_image_encoder and spec.vision is None:
            for path in filter(None, map(spec.source.file, multimodal_export.PROCESSOR_FILES)):
                shutil.copyfile(path, folder / path.name)
    saving.make_weights_readable(folder)
    if not spec.generates:
        write_head_files(folder, model, is_adapter=adapter is not None)

    if spec.generates and getattr(model, "generation_config", None) is not None:
        stop_ids = Chat(spec.tokenizer).stop_ids(model)
        saving.write_generation_config(
            folder, exported_generation_config(model.generation_config, generation, stop_ids)
        )

    if spec.vision is None:
        saving.write_tokenizer(folder, spec.tokenizer, chat_template)
    else:
        spec.vision.processor.save_pretrained(folder)
    base_files.complete_tokenizer(folder, spec)
    base_files.copy_licenses(folder, spec.source)


def _write_whole_model(folder: Path, spec: ModelSpec, model: nn.Module, chunks: Chunks, file_bytes: float) -> None:
    """Write a model's config and weights, with those tensors of its base that transformers didn't load."""
    has_layout_of_base = spec.has_files and not spec.exports_merged
    base_tensors = base_files.skipped_tensors(spec.source, model) if has_layout_of_base else {}

    config_changes = []
    is_base_quantized = getattr(spec.source.config, "quantization_config", None) is not None
    if is_base_quantized and any(tensor.itemsize == 1 for tensor in base_tensors.values()):
        log.warning("The export leaves out the base's layers for multi-token prediction, which are stored quantized.")
        base_tensors = {}
        config_changes = base_files.without_mtp_layers(model)
    with overriding(config_changes):
        saving.write_model(folder, model, chunks, file_bytes, base_tensors)
