"""From a model's origin to a network that is ready to train: load, adapt, freeze, cast, shard."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from lit_ft.common.batch import run_seed
from lit_ft.common.errors import UsageError
from lit_ft.compute.attention import recompute_context
from lit_ft.compute.fused import fuse
from lit_ft.compute.network import Network
from lit_ft.models import quantize
from lit_ft.models.freezing import freeze_globs, freeze_layers, freeze_other_towers
from lit_ft.models.lora import LoRA, add_adapter, linear_layers, resume_adapter
from lit_ft.models.source import Origin
from lit_ft.models.structure import blocks_of, embeddings_of, head_of
from lit_ft.models.vocabulary import fit_vocabulary
from lit_ft.optim.groups import Trainable
from lit_ft.parallel import Verbs


@dataclass
class Built:
    network: Network
    adapter: PeftModel | None
    """peft's wrapper, kept outside the network so that parameters have the model's own names."""
    size: int
    sharded_by: str | None = None
    routed: bool = False


@dataclass
class Assembly:
    origin: Origin
    lora: LoRA | None
    quantize: str | None
    freeze_layers: int | None
    freeze: list[str]
    activation_checkpointing: bool

    def __post_init__(self) -> None:
        if self.freeze_layers is not None and self.freeze_layers < 0:
            raise UsageError(f"model.freeze_layers can't be negative, and is {self.freeze_layers}.")

    @property
    def has_adapter(self) -> bool:
        return self.lora is not None or self.origin.has_adapter

    @property
    def saves_memory(self) -> bool:
        return self.activation_checkpointing or self.quantize is not None

    def build(
        self, tokenizer: Any, new_tokens: list[int], dtype: torch.dtype, verbs: Verbs, built: Built | None
    ) -> Built:
        """Build the network, or make the one that is `built` ready for another trainer."""
        if built is None:
            with torch.random.fork_rng(devices=[]):  # adapters and added tokens start the same under every strategy
                torch.default_generator.manual_seed(run_seed())
                built = self._load(len(tokenizer), new_tokens, dtype, verbs)
        built.network.device = torch.device("cpu") if verbs.device.type == "cpu" else verbs.device
        if built.sharded_by is None:
            self._cast(built.network.model, dtype)
            built.network.compute_dtype = dtype
            verbs.shard(built.network, built.network.blocks(), dtype)
            built.sharded_by = verbs.name if verbs.shards_weights else None
        elif (built.sharded_by, built.network.compute_dtype) != (verbs.name, dtype):
            raise UsageError(
                f"This model is sharded by {built.sharded_by}, in {built.network.compute_dtype}. "
                "For another strategy or precision, load the run's model/ folder into a new one."
            )
        return built

    def _load(self, vocabulary: int, new_tokens: list[int], dtype: torch.dtype, verbs: Verbs) -> Built:
        options = quantize.loading_options(self.quantize, dtype, verbs.device)
        if options and not isinstance(self.origin.pretrained, str):
            raise UsageError("model.quantize applies as weights load. Give a name or a folder, not an object.")
        with_values = verbs.rank == 0 or not verbs.shards_weights
        model = self._read_weights(dtype, with_values, options)
        if new_tokens or self.origin.adapter is not None:
            fit_vocabulary(model, vocabulary, with_values)
        adapter = self._adapt(model, new_tokens)
        model = model if adapter is None else adapter.get_base_model()
        self._freeze_towers(model)
        if self.freeze_layers is not None:
            freeze_layers(model, self.freeze_layers)
        freeze_globs(model, self.freeze)
        if self.activation_checkpointing or getattr(model, "is_activation_checkpointing", False):
            _checkpoint_activations(model)
        quantize.keep_differentiable(model)
        fuse(model)
        size = adapter.get_nb_trainable_parameters()[1] if adapter else sum(p.numel() for p in model.parameters())
        return Built(self._network(model), adapter, size)

    def _read_weights(self, dtype: torch.dtype, with_values: bool, options: dict[str, Any]) -> Any:
        return self.origin.model(dtype if self.has_adapter else torch.float32, with_values, **options)

    def _freeze_towers(self, model: nn.Module) -> None:
        freeze_other_towers(model)

    def _network(self, model: nn.Module) -> Network:
        return Network(model)

    def _adapt(self, model: Any, new_tokens: list[int]) -> PeftModel | None:
        if self.origin.has_adapter and new_tokens:
            raise UsageError("An existing adapter can't take new tokens. Merge it first with `lit-ft export --merge`.")
        if isinstance(model, PeftModel):
            if self.lora is not None:
                raise UsageError("The model object has an adapter already. Leave model.lora out to train that one.")
            return model
        if self.origin.adapter is not None:
            return resume_adapter(model, self.origin.adapter, self.lora)
        if self.lora is None:
            return None
        return add_adapter(model, self.lora, linear_layers(model), new_tokens, revision=self.origin.revision)

    def _cast(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Trained weights are fp32 masters. Under an adapter the rest is held in the dtype that it is computed in."""
        precise = ["lora_", *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
        for name, parameter in model.named_parameters():
            if type(parameter) is nn.Parameter and parameter.is_floating_point():  # not bitsandbytes' kinds
                is_base = (self.has_adapter or self.quantize) and not parameter.requires_grad
                rounds = is_base and not any(part in name for part in precise)
                parameter.data = parameter.data.to(dtype if rounds else torch.float32)

    def describe(self, built: Built, verbs: Verbs, lr: float) -> dict[str, Trainable]:
        model = built.network.model
        tables = [*embeddings_of(model), *filter(None, [head_of(model)])]
        embeddings = {parameter for module in tables for parameter in module.parameters()}
        hidden = {parameter for block in blocks_of(model) for parameter in block.parameters()}
        described = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                shape = verbs.shape(parameter)
                is_embedding = parameter in embeddings or ".trainable_tokens_" in name or ".lora_embedding_" in name
                described[name] = Trainable(parameter, shape, is_embedding, parameter in hidden and len(shape) == 2)
        return described


def _checkpoint_activations(model: Any) -> None:
    options = {"use_reentrant": False, "context_fn": recompute_context}
    if getattr(model, "supports_gradient_checkpointing", False):
        model.activation_checkpointing_enable(options)
        model.disable_input_require_grads()  # only the reentrant kind needs it, and it costs a gradient
        return
    if isinstance(model, PreTrainedModel) or not blocks_of(model):
        raise UsageError(f"{type(model).__name__} does not support model.activation_checkpointing. Turn it off.")
    for block in blocks_of(model):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
