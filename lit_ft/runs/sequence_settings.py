"""The options that decide a task sequence's result, which `sequence.json` stores so that a resume can compare them."""

import json
from collections.abc import Mapping
from typing import Any

from lit_ft.common.options import as_list, run_seed, to_serializable
from lit_ft.data.base import PlannedData
from lit_ft.modules.causal import CausalLM
from lit_ft.training.config import arguments_of, is_ours

Settings = dict[str, object]
"""Options as JSON values, under names such as `model.optim` and `EWC.reference`."""

_TRAINER_OPTIONS = (
    "max_epochs",
    "max_steps",
    "gradient_clip_val",
    "precision",
    "limit_train_batches",
    "limit_test_batches",
)
# These leave the trained weights as they are. `batch_size` counts through `trainer.global_batch_size`.
_IGNORED_OPTIONS = (
    "metrics",
    "batch_size",
    "image_cache_mb",
    "num_workers",
    "cache_dir",
    "eval_batch_size",
    "packing",
    "pass_tokens",
    "activation_checkpointing",
    "activation_offload",
    "sequence_parallel",
)


def global_batch_size(data: PlannedData, trainer_options: Mapping[str, Any], world_size: int) -> int:
    """Return the number of examples in one optimizer step, over all its micro-batches and ranks."""
    micro_batches: int = trainer_options.get("accumulate_grad_batches", 1)
    return data.batch_size * micro_batches * world_size


def collect_settings(
    model: CausalLM, data: PlannedData, trainer_options: Mapping[str, Any], world_size: int
) -> Settings:
    """Return the options that decide the result, in the form that they have when they are read back from JSON.

    Of callbacks and objectives, only lit-ft's own have their arguments listed one by one.
    """
    trainer = {name: trainer_options.get(name) for name in _TRAINER_OPTIONS}
    trainer["global_batch_size"] = global_batch_size(data, trainer_options, world_size)

    sections = {"model": model.options, "data": data.options, "trainer": trainer}
    for callback in as_list(trainer_options.get("callbacks")):
        if is_ours(callback):
            sections[type(callback).__name__] = arguments_of(callback)
    objective = model.arguments["objective"]
    if type(objective).__module__.startswith("lit_ft."):
        sections["objective"] = arguments_of(objective)

    settings = {
        f"{section}.{name}": value
        for section, options in sections.items()
        for name, value in options.items()
        if name not in _IGNORED_OPTIONS
    }
    settings["seed"] = run_seed()
    if lora := model.options["lora"]:  # earlier releases stored a dropout that was not set as 0
        settings["model.lora"] = {**lora, "dropout": lora.get("dropout") or 0.0}
    return json.loads(json.dumps(to_serializable(settings)))


def changed_settings(stored: Settings, current: Settings) -> list[str]:
    """Return the names of the settings that differ from the stored ones.

    A setting that was not stored counts only if its whole section is new, as that of an added callback is. In a
    known section, it is an option that a later release has added.
    """
    changed = [name for name in stored if _differs(stored[name], current.get(name))]
    for name in current:
        section = name.partition(".")[0]
        if not any(stored_name.startswith(section) for stored_name in stored):
            changed.append(name)
    return changed


def _differs(stored: object, current: object) -> bool:
    """Return whether two values of a setting differ, where a missing key of a dict counts as None.

    A later release may add a field to a group of options, and the default of such a field is None.
    """
    if isinstance(stored, dict) and isinstance(current, dict):
        return any(_differs(stored.get(name), current.get(name)) for name in {*stored, *current})
    return stored != current
