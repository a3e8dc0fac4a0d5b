"""Building a classifier: its backbone's weights, its adapter, and a head with the outputs that the run needs."""

from dataclasses import replace
from pathlib import Path
from typing import cast

from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from peft.utils import get_peft_model_state_dict
from torch import nn
from transformers import PreTrainedModel

from lit_ft.common.errors import UsageError
from lit_ft.models.builder import ModelBuilder
from lit_ft.models.classifier.head import ScoreHead
from lit_ft.models.classifier.layers import change_head, head_modules
from lit_ft.models.classifier.source import ClassifierSource
from lit_ft.models.loaded import LoadedModel
from lit_ft.models.loading import Placement
from lit_ft.models.lora import LoRA, add_adapter, config_to_resume, linear_layers
from lit_ft.parallel import Backend

_TASK_TYPE = "SEQ_CLS"
_LM_HEAD = "lm_head"


class ClassifierBuilder(ModelBuilder):
    """Builds a model with a score head, which is trained in full beside any adapter and is never quantized."""

    @property
    def _source(self) -> ClassifierSource:
        return cast(ClassifierSource, self.spec.source)

    @property
    def _head(self) -> ScoreHead:
        """The head that the built model has."""
        head = self.spec.score_head or self._source.stored_head
        if head is None:
            raise UsageError(
                f"{self._source.name} has no classes yet. They come from data.train, so fit it, or set model.labels."
            )
        return head

    def _placement(self, backend: Backend) -> Placement:
        # Each rank needs the whole head, because its shard is another once the head has grown.
        names = self._source.head_module_names
        return replace(super()._placement(backend), unquantized=names, unsharded=names)

    def _read_weights(self, placement: Placement | None) -> PreTrainedModel:
        source = self._source
        present = source.base_head
        model = super()._read_weights(placement)
        change_head(model, present, source.adapter_head or self._head)

        pad_token_id = self.spec.tokenizer.pad_token_id
        for config in (model.config, model.config.get_text_config()):
            config.pad_token_id = pad_token_id
            if getattr(config, "output_router_logits", False):  # a classifier's class has no router loss
                config.output_router_logits = False
        return model

    def _adapt(self, model: PreTrainedModel, trainable_tokens: list[int]) -> PeftModel | None:
        source, lora = self._source, self.spec.lora
        if lora is not None and not source.has_adapter:
            lora = replace(lora, modules_to_save=[*source.head_module_names, *(lora.modules_to_save or ())])
            defaults = {"task_type": _TASK_TYPE, "revision": source.revision}
            return add_adapter(model, lora, linear_layers(model), trainable_tokens, **defaults)
        if source.adapter is not None and source.adapter_head is None and not trainable_tokens:
            return _resume_with_head(model, source.adapter, lora, source.head_module_names)

        adapter = super()._adapt(model, trainable_tokens)
        if source.adapter_head is not None:
            change_head(model, source.adapter_head, self._head)
        return adapter

    def _freeze_towers(self, model: nn.Module) -> None:
        in_head = [parameter for module in head_modules(model).values() for parameter in module.parameters()]
        trained = [parameter for parameter in in_head if parameter.requires_grad]
        super()._freeze_towers(model)
        for parameter in trained:
            parameter.requires_grad_()

    def _finish(self, loaded: LoadedModel) -> LoadedModel:
        return replace(loaded, spec=replace(loaded.spec, score_head=self._head))


def _resume_with_head(model: PreTrainedModel, folder: Path, lora: LoRA | None, head_names: list[str]) -> PeftModel:
    """Load a language model's adapter into a classifier, with a score head in place of what it has of the LM head."""
    config: LoraConfig = config_to_resume(folder, lora)
    config.task_type = _TASK_TYPE
    config.modules_to_save = [*head_names, *(name for name in config.modules_to_save or () if name != _LM_HEAD)]
    if isinstance(config.trainable_token_indices, dict):
        config.trainable_token_indices.pop(_LM_HEAD, None)

    adapter = get_peft_model(model, config)
    if next(model.parameters()).is_meta:
        return adapter

    stored = {name: weight for name, weight in load_peft_weights(str(folder), "cpu").items() if _LM_HEAD not in name}
    fresh = get_peft_model_state_dict(adapter, save_embedding_layers=False)
    head = {name: weight for name, weight in fresh.items() if any(f".{module}." in name for module in head_names)}
    if missing := fresh.keys() - stored.keys() - head.keys():
        raise UsageError(
            f"{folder} has no weight {min(missing)} for {type(model).__name__}. "
            "Merge it first with `lit-ft export --merge`."
        )
    for parameter in adapter.parameters():
        if parameter.requires_grad:  # peft has copied `modules_to_save` in the base's dtype, which would round them
            parameter.data = parameter.data.float()
    set_peft_model_state_dict(adapter, stored | head)
    return adapter
