"""From a model's source to one that is ready to train: load, adapt, freeze, cast."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lit_ft._compat.bitsandbytes import keep_from_hub_kernel, unseen_by_peft
from lit_ft._compat.deepspeed import whole_shape
from lit_ft._compat.transformers import fp32_modules
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.options import run_seed
from lit_ft.models import experts, quantize
from lit_ft.models.freezing import freeze_globs, freeze_layers, freeze_other_towers
from lit_ft.models.loading import Placement
from lit_ft.models.lora import LoRA, add_adapter, describe_adapter, linear_layers, resume_adapter
from lit_ft.models.source import ModelSource
from lit_ft.models.structure import blocks_of, embeddings_of, head_of
from lit_ft.models.tables import stored_tables, unlearnt_tokens
from lit_ft.models.vocabulary import TokenizerOptions, fit_vocabulary
from lit_ft.optim.groups import Trainable
from lit_ft.parallel import Backend
from lit_ft.processing.images import Vision


class ImageTowers(NamedTuple):
    vision: Vision
    encoders: list[nn.Module]
    aligners: list[nn.Module]
    cache_bytes: int


@dataclass
class LoadedModel:
    model: PreTrainedModel
    adapter: PeftModel | None
    """peft's wrapper, kept apart so that parameters have the model's own names."""
    size: int
    towers: ImageTowers | None
    brings_tables: bool
    """Whether the adapter came with embeddings of its own, which its export must keep."""


@dataclass
class ModelBuilder:
    """Knows the tokenizer and the config without loading any weights."""

    source: ModelSource
    tokenizer_options: TokenizerOptions
    lora: LoRA | None
    quantize: str | None
    freeze_layers: int | None
    freeze: list[str]
    is_frozen: bool = False
    """Whether it only runs forward, as a teacher does."""
    template_tokens: Sequence[int] = ()
    """The template's tokens in the data. A new adapter trains the rows of those that the base never learnt."""
    unlearnt: list[int] | None = None
    """Those rows, once they have been found or a checkpoint has named them."""

    def __post_init__(self) -> None:
        if self.source.pretrained is None and (self.lora is not None or self.source.revision is not None):
            raise UsageError("A model from scratch has no pretrained weights. Remove model.lora and model.revision.")
        if self.quantize is not None:
            check_choice("model.quantize", self.quantize, ["nf4", "int8"])
        if self.freeze_layers is not None and self.freeze_layers < 0:
            raise UsageError(f"model.freeze_layers can't be negative, and is {self.freeze_layers}.")

    @property
    def has_adapter(self) -> bool:
        return self.lora is not None or self.source.has_adapter

    @property
    def exports_merged(self) -> bool:
        """Whether it has an adapter that would be of no use apart from its base."""
        return False

    @property
    def is_chat_model(self) -> bool:
        """Whether it came with a template. One that the user gives a base model is still to be learnt."""
        return bool(self.tokenizer.chat_template) and self.tokenizer_options.chat_template is None

    @property
    def has_files(self) -> bool:
        return isinstance(self.source.pretrained, str)

    @cached_property
    def _tokenizer_and_new_tokens(self) -> tuple[PreTrainedTokenizerBase, list[int]]:
        return self.source.tokenizer(self.tokenizer_options)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.vision.processor.tokenizer if self.vision else self._tokenizer_and_new_tokens[0]

    @cached_property
    def vision(self) -> Vision | None:
        return self.source.vision(self._tokenizer_and_new_tokens[0])

    def never_train(self) -> None:
        """Hold a full model in the dtype that it is computed in: with no update, it needs no fp32 masters."""
        if self.has_files and not self.has_adapter:
            self.is_frozen = True

    def identity(self) -> dict[str, object]:
        """What must be the same for a checkpoint's weights to mean the same, under the names that a user knows."""
        lora, base = self.lora, self.source.fingerprint()  # an object that was made on the spot has none
        return {
            **({"model.pretrained": base} if base else {}),
            "model.revision": self.source.base[1],
            "model.quantize": self.quantize,
            "model.lora": lora and {name: lora.peft_arguments()[name] for name in ("r", "lora_alpha", "use_rslora")},
        }

    def load(self, dtype: torch.dtype, backend: Backend, is_lazy: bool = False) -> LoadedModel:
        """Under sharding, a rank reads its own part of a model's files. Any other model comes from rank 0."""
        if self.quantize and not isinstance(self.source.pretrained, str):
            raise UsageError("model.quantize applies as weights load. Give a name or a folder, not an object.")
        placement = Placement(dtype, backend.load_device, self.quantize, is_lazy=is_lazy)
        if backend.shards_weights and not (self.lora and self.lora.use_dora):  # which starts from whole rows' norms
            placement.own_part = backend.own_part
        awaits_values = backend.shards_weights and backend.rank > 0 and self.source.pretrained is None
        loaded = self._build(dtype, None if awaits_values else placement)
        if awaits_values:
            _give_storage(loaded.model)
        if loaded.adapter is not None and not self.is_frozen:
            log.info(describe_adapter(loaded.model))
        if names := self.tokenizer.convert_ids_to_tokens(self.unlearnt or []):
            log.info(f"The base model never learnt {', '.join(names)}, so their embeddings are trained too.")
        return loaded

    def skeleton(self, dtype: torch.dtype) -> LoadedModel:
        """The model's structure with its adapters, from its config alone."""
        with warnings.catch_warnings(action="ignore"), init_empty_weights(include_buffers=False):
            return self._build(dtype, None)

    def _build(self, dtype: torch.dtype, placement: Placement | None) -> LoadedModel:
        if self.has_adapter or self.quantize or self.source.quantized_by:
            keep_from_hub_kernel()
        tokenizer, new_tokens = self.tokenizer, self._tokenizer_and_new_tokens[1]
        gpus = [placement.device] if placement and placement.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):  # adapters and added tokens start the same under every strategy
            for generator in (torch.default_generator, *(torch.cuda.default_generators[one.index] for one in gpus)):
                generator.manual_seed(run_seed())
            model = self._read_weights(dtype, placement)
            tables = {} if self.source.adapter is None else stored_tables(model, self.source.adapter)
            if new_tokens or self.source.adapter is not None:
                rows = max(tables.values(), default=len(tokenizer))
                fit_vocabulary(model, rows, has_values=placement is not None, exactly=bool(tables))
            if self.unlearnt is None and placement is not None:
                self.unlearnt = self.find_unlearnt(model)
            with unseen_by_peft():
                adapter = self._adapt(model, sorted({*new_tokens, *(self.unlearnt or ())}))
        model = model if adapter is None else adapter.get_base_model()
        if not self.is_frozen:
            self._freeze_towers(model)
        if self.freeze_layers is not None:
            freeze_layers(model, self.freeze_layers)
        freeze_globs(model, self.freeze)
        if self.is_frozen and self.has_files:
            model.requires_grad_(False)
        quantize.keep_differentiable(model)
        experts.unpack_on_use(model)
        return LoadedModel(model, adapter, sum(map(size_of, model.parameters())), self._towers(model), bool(tables))

    def find_unlearnt(self, model: nn.Module) -> list[int]:
        if self.lora is None or self.source.has_adapter or "trainable_token_indices" in self.lora.args:
            return []
        new_tokens = self._tokenizer_and_new_tokens[1]
        return unlearnt_tokens(model, [token for token in self.template_tokens if token not in new_tokens])

    def _read_weights(self, dtype: torch.dtype, placement: Placement | None) -> PreTrainedModel:
        return self.source.model(dtype if self.has_adapter or self.is_frozen else torch.float32, placement)

    def _freeze_towers(self, model: nn.Module) -> None:
        freeze_other_towers(model)

    def _towers(self, model: nn.Module) -> ImageTowers | None:
        return None

    def _adapt(self, model: PreTrainedModel, new_tokens: list[int]) -> PeftModel | None:
        if self.source.has_adapter and new_tokens:
            raise UsageError("An existing adapter can't take new tokens. Merge it first with `lit-ft export --merge`.")
        if isinstance(model, PeftModel):
            if self.lora is not None:
                raise UsageError("The model object has an adapter already. Leave model.lora out to train that one.")
            return model
        if self.source.adapter is not None:
            return resume_adapter(model, self.source.adapter, self.lora)
        if self.lora is None:
            return None
        return add_adapter(model, self.lora, linear_layers(model), new_tokens, revision=self.source.revision)

    def cast(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Trained weights are fp32 masters. Under an adapter the rest is held in the dtype that it is computed in."""
        precise = ["lora_", *fp32_modules(model)]
        for name, parameter in model.named_parameters():
            if type(parameter) is nn.Parameter and parameter.is_floating_point():  # not bitsandbytes' kinds
                is_base = (self.has_adapter or self.quantize or self.is_frozen) and not parameter.requires_grad
                rounds = is_base and not any(part in name for part in precise)
                parameter.data = parameter.data.to(dtype if rounds else torch.float32)

    def describe(self, model: nn.Module, backend: Backend, lr: float) -> dict[str, Trainable]:
        """What the optimizer's groups need to know of each trainable parameter."""
        tables = [*embeddings_of(model), *filter(None, [head_of(model)])]
        embeddings = {parameter for module in tables for parameter in module.parameters()}
        hidden = {parameter for block in blocks_of(model) for parameter in block.parameters()}
        described = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                shape = backend.shape(parameter)
                is_embedding = parameter in embeddings or ".trainable_tokens_" in name or ".lora_embedding_" in name
                described[name] = Trainable(parameter, shape, is_embedding, parameter in hidden and len(shape) == 2)
        return described


def size_of(parameter: Any) -> int:
    """How many weights it stands for, whether or not they are packed."""
    state = getattr(parameter, "quant_state", None)
    return (
        getattr(parameter, "unpacked_size", None)
        or torch.Size(state.shape if state else whole_shape(parameter)).numel()
    )


def _give_storage(model: nn.Module) -> None:
    """Memory that is never written is never taken."""
    empty = {p: nn.Parameter(torch.empty_like(p, device="cpu"), p.requires_grad) for p in model.parameters()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, empty[parameter])
