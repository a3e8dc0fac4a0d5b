"""Building the model that a spec describes: read its weights, add tokens and an adapter, and freeze the rest.

A `ModelSpec` holds the user's options for a model. A `Purpose` says whether it is loaded to be trained, only run, or
exported. A tower is one of a multimodal model's parts, such as its image encoder.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from lit_ft._compat.bitsandbytes import block_hub_kernel, hide_bitsandbytes_from_peft
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.options import run_seed
from lit_ft.models import experts, quantize
from lit_ft.models.embeddings import select_untrained_tokens, stored_vocabulary_sizes
from lit_ft.models.freezing import freeze_globs, freeze_layers, freeze_other_towers
from lit_ft.models.loaded import LoadedModel, size_of
from lit_ft.models.loading import Placement
from lit_ft.models.lora import (
    add_adapter,
    describe_adapter,
    linear_layers,
    resume_adapter,
    turn_off_all_in_one_kernels,
    turn_off_coefficient_clipping,
)
from lit_ft.models.spec import ModelSpec, Purpose
from lit_ft.models.vocabulary import resize_vocabulary
from lit_ft.parallel import Backend


class ModelBuilder:
    """Builds one text model from a spec. A subclass overrides single steps for other kinds of model."""

    def __init__(self, spec: ModelSpec, purpose: Purpose, compute_dtype: torch.dtype) -> None:
        self.spec = spec
        self.purpose = purpose
        self.compute_dtype = compute_dtype

    def load(self, backend: Backend) -> LoadedModel:
        """Build the model with its weights.

        If the strategy shards weights, each rank reads only its own shard from the model's files. A model from scratch
        is initialized on rank 0 alone, and the other ranks receive their values when it is sharded.
        """
        spec = self.spec
        if spec.quantize and not spec.has_files:
            raise UsageError("model.quantize applies as weights load. Give a name or a folder, not an object.")

        if backend.shards_weights and backend.rank > 0 and spec.source.pretrained is None:
            loaded = self._build(placement=None)
            _allocate_parameters(loaded.model)
        else:
            loaded = self._build(self._placement(backend))

        if loaded.adapter is not None and not self.purpose.is_frozen:
            log.info(describe_adapter(loaded.model))
        if tokens := spec.tokenizer.convert_ids_to_tokens(loaded.spec.untrained_tokens or []):
            log.info(f"The base model never learnt {', '.join(tokens)}, so their embeddings are trained too.")
        return loaded

    def skeleton(self) -> LoadedModel:
        """Build the model's structure and adapters from its config alone, on the meta device.

        The result has shapes and no values, which is enough to estimate memory before any weight is read.
        """
        with warnings.catch_warnings(action="ignore"):
            return self._build(placement=None, is_skeleton=True)

    def _placement(self, backend: Backend) -> Placement:
        """Return where the weights go as they are read, and how much of each matrix this rank reads."""
        # DoRA is initialized from the norms of whole matrix rows, so it needs more than a rank's shard.
        uses_dora = self.spec.lora is not None and self.spec.lora.use_dora
        return Placement(
            self.compute_dtype,
            backend.load_device,
            self.spec.quantize,
            future_shard_of=backend.future_shard_of if backend.shards_weights and not uses_dora else None,
            is_lazy=self.purpose is Purpose.EXPORT,
        )

    def _build(self, placement: Placement | None, is_skeleton: bool = False) -> LoadedModel:
        """Run the steps of building in order.

        Without a placement, the parameters have no values. In a skeleton the buffers have none either, and no tensor is
        allocated even for a moment: one layer's experts may be larger than the host's memory.
        """
        spec = self.spec
        if spec.has_adapter or spec.quantize or spec.source.quantized_by:
            block_hub_kernel()
        # A model from scratch takes its vocabulary size from the tokenizer, which must therefore load first.
        vocabulary_size = len(spec.tokenizer)
        added_tokens = spec.preprocessor.added_tokens
        has_values = placement is not None

        with _seeded_from_run(placement.device if placement else torch.device("cpu")):
            with torch.device("meta") if is_skeleton else nullcontext():
                model = self._read_weights(placement)
            adapter_embeddings = (
                {} if spec.source.adapter is None else stored_vocabulary_sizes(model, spec.source.adapter)
            )
            if added_tokens or spec.source.adapter is not None:
                vocabulary_size = max(adapter_embeddings.values(), default=vocabulary_size)
                resize_vocabulary(model, vocabulary_size, has_values=has_values, exactly=bool(adapter_embeddings))
            if spec.untrained_tokens is None and has_values:
                spec = replace(spec, untrained_tokens=find_untrained_tokens(spec, model))
            with hide_bitsandbytes_from_peft():
                adapter = self._adapt(model, sorted({*added_tokens, *(spec.untrained_tokens or ())}))

        if adapter is not None:
            model = adapter.get_base_model()
            turn_off_coefficient_clipping(model)
            turn_off_all_in_one_kernels(model)
        self._freeze(model)
        quantize.keep_differentiable(model)
        quantize.flatten_int8_inputs(model)
        quantize.dequantize_for_dora(model)
        experts.dequantize_on_forward(model)
        size = sum(map(size_of, model.parameters()))
        return self._finish(LoadedModel(spec, self.purpose, model, adapter, size, bool(adapter_embeddings)))

    def _read_weights(self, placement: Placement | None) -> PreTrainedModel:
        """Read the base model from its source."""
        return self.spec.source.model(self._weight_dtype(), placement)

    def _weight_dtype(self) -> torch.dtype:
        """Return the dtype to read the weights in: the compute dtype if they stay frozen, and otherwise fp32."""
        stays_frozen = self.spec.has_adapter or self.purpose.is_frozen
        return self.compute_dtype if stays_frozen else torch.float32

    def _adapt(self, model: PreTrainedModel, trainable_tokens: list[int]) -> PeftModel | None:
        """Return the model's adapter: the one that it came with, a new one, or None for a full fine-tune.

        A new adapter also trains the embeddings of `trainable_tokens`.
        """
        source, lora = self.spec.source, self.spec.lora
        if source.has_adapter and trainable_tokens:
            raise UsageError("An existing adapter can't take new tokens. Merge it first with `lit-ft export --merge`.")
        if isinstance(model, PeftModel):
            if lora is not None:
                raise UsageError("The model object has an adapter already. Leave model.lora out to train that one.")
            return model
        if source.adapter is not None:
            return resume_adapter(model, source.adapter, lora)
        if lora is None:
            return None
        return add_adapter(model, lora, linear_layers(model), trainable_tokens, revision=source.revision)

    def _freeze(self, model: nn.Module) -> None:
        """Turn off the gradient of every parameter that the options or the `Purpose` leave untrained."""
        if not self.purpose.is_frozen:
            self._freeze_towers(model)
        if self.spec.freeze_layers is not None:
            freeze_layers(model, self.spec.freeze_layers)
        freeze_globs(model, list(self.spec.freeze))
        if self.purpose.is_frozen and self.spec.has_files:  # a user's object may be trained afterwards
            model.requires_grad_(False)

    def _freeze_towers(self, model: nn.Module) -> None:
        """Freeze any image or audio encoder, which gets no gradient from training on text."""
        freeze_other_towers(model)

    def _finish(self, loaded: LoadedModel) -> LoadedModel:
        """Return the result of the build. A subclass adds to it here."""
        return loaded


def find_untrained_tokens(spec: ModelSpec, model: nn.Module) -> list[int]:
    """Return the template tokens that pretraining never saw, if a new adapter would otherwise leave them frozen.

    These are the chat template's special tokens, such as `<|im_end|>`, which a base model may have in its vocabulary
    without having learnt them. The adapter trains their embeddings, so that the model can learn to write them.
    """
    if spec.lora is None or spec.source.has_adapter or "trainable_token_indices" in spec.lora.args:
        return []
    added_tokens = spec.preprocessor.added_tokens
    return select_untrained_tokens(model, [token for token in spec.template_tokens if token not in added_tokens])


@contextmanager
def _seeded_from_run(device: torch.device) -> Iterator[None]:
    """Draw random numbers from the run's seed for a block, so that new weights start alike under every strategy."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(run_seed())
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(run_seed())
        yield


def _allocate_parameters(model: nn.Module) -> None:
    """Replace each meta parameter by an uninitialized one on the CPU, keeping tied parameters tied.

    The operating system commits only the pages that are written later, so this takes no memory yet.
    """
    allocated = {
        parameter: nn.Parameter(torch.empty_like(parameter, device="cpu"), parameter.requires_grad)
        for parameter in model.parameters()
    }
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, allocated[parameter])
