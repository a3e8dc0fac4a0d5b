"""Load the text model, multimodal model or classifier that a `ModelSpec` describes, with its weights or without."""

import torch

from lit_ft.common.errors import UsageError
from lit_ft.models.builder import ModelBuilder
from lit_ft.models.classifier.builder import ClassifierBuilder
from lit_ft.models.classifier.source import is_exported_classifier
from lit_ft.models.loaded import LoadedModel
from lit_ft.models.spec import ModelSpec, Purpose
from lit_ft.models.vision.builder import VisionModelBuilder
from lit_ft.models.vision.spec import VisionModelSpec
from lit_ft.parallel import Backend


def load_model(spec: ModelSpec, purpose: Purpose, compute_dtype: torch.dtype, backend: Backend) -> LoadedModel:
    """Load a model with its weights, or under sharding with this rank's shard of them."""
    return _builder_for(spec, purpose, compute_dtype).load(backend)


def load_skeleton(spec: ModelSpec, purpose: Purpose, compute_dtype: torch.dtype) -> LoadedModel:
    """Build a model's structure and adapters from its config alone, to estimate the memory that it would need.

    Its parameters are on the meta device, so no weights are read.
    """
    return _builder_for(spec, purpose, compute_dtype).skeleton()


def _builder_for(spec: ModelSpec, purpose: Purpose, compute_dtype: torch.dtype) -> ModelBuilder:
    if not spec.generates:
        return ClassifierBuilder(spec, purpose, compute_dtype)
    if is_exported_classifier(spec.source):  # it would get an LM head that was never trained
        raise UsageError(
            f"{spec.source.name} is a classifier, which generates nothing. Use --model SequenceClassifier."
        )
    builder_class = VisionModelBuilder if isinstance(spec, VisionModelSpec) else ModelBuilder
    return builder_class(spec, purpose, compute_dtype)
