"""A classifier for the families of causal models that have none in transformers, such as Granite, LFM2 and Mamba.

It is the family's backbone with one linear layer. An export carries the code that defines the class, for
`trust_remote_code=True`. lit-ft never runs that file.
"""

import inspect
import json
from functools import cache
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, MODEL_MAPPING

from lit_ft.models.classifier import last_token

AUTO_CLASS = "AutoModelForSequenceClassification"
_MODULE = "modeling_lit_ft_classifier"
_DEFINITION = """

from {backbone_module} import {backbone}
from {base_module} import {base}


class {name}(LastTokenClassifier, {base}):
    config_class = {backbone}.config_class
    base_model_prefix = "{prefix}"
"""


def needs_generic_class(config: PreTrainedConfig) -> bool:
    """Return whether transformers has a backbone for a config, and neither it nor the model's code has a classifier."""
    # An export names this module's class, and transformers registers that once it has loaded one.
    registered = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    origins = [registered and registered.__module__, getattr(config, "auto_map", {}).get(AUTO_CLASS)]
    has_own_class = any(origin and _MODULE not in origin for origin in origins)
    return not has_own_class and type(config) in MODEL_MAPPING


def generic_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Return a `*ForSequenceClassification` class for a config's family."""
    return _class_around(MODEL_MAPPING[type(config)])


@cache
def _class_around(backbone_class: type[PreTrainedModel]) -> type[PreTrainedModel]:
    base = next(parent for parent in backbone_class.__mro__ if parent.__name__.endswith("PreTrainedModel"))
    name = backbone_class.__name__.removesuffix("Model") + "ForSequenceClassification"
    attributes = {
        # transformers reads the source of a class's module, to tell which kinds of attention it can switch to.
        "__module__": backbone_class.__module__,
        "config_class": backbone_class.config_class,
        "base_model_prefix": backbone_class.base_model_prefix or "model",
    }
    return type(name, (last_token.LastTokenClassifier, base), attributes)


def write_definition(folder: Path, config: PreTrainedConfig) -> None:
    """Write the class's code into an exported model's folder, and name it in the `config.json` there."""
    model_class = generic_class(config)
    _, base = model_class.__bases__
    name = model_class.__name__
    backbone_class = MODEL_MAPPING[type(config)]
    code = inspect.getsource(last_token) + _DEFINITION.format(
        backbone_module=backbone_class.__module__,
        backbone=backbone_class.__name__,
        base_module=base.__module__,
        base=base.__name__,
        name=name,
        prefix=model_class.base_model_prefix,
    )
    (folder / f"{_MODULE}.py").write_text(code, encoding="utf-8")

    config_path = folder / "config.json"
    stored = json.loads(config_path.read_bytes())
    stored["auto_map"] = {AUTO_CLASS: f"{_MODULE}.{name}"}
    config_path.write_text(json.dumps(stored, indent=2, ensure_ascii=False), encoding="utf-8")
