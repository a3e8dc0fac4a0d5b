"""Loading an exported adapter or a checkpoint onto the base model that it was trained on.

An adapter's own files name its base model, but not that model's commit, quantization or changed config. The record in
the adapter's folder does.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.checkpoints.model_check import as_recorded
from lit_ft.checkpoints.provenance import record_of
from lit_ft.checkpoints.record import RunRecord, Settings
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError, as_usage_error
from lit_ft.common.remote import local_path
from lit_ft.models.commits import branch_key
from lit_ft.models.spec import ModelSpec
from lit_ft.modules.refusals import check_quantization
from lit_ft.objectives.distillation import Distill
from lit_ft.objectives.objective import Objective
from lit_ft.objectives.preference import DPO, KTO, ORPO, SimPO
from lit_ft.parallel import Backend

LOSS_OPTIONS = ("objective", "loss", "label_smoothing")
"""The model options that choose a loss. With any of them, a checkpoint's objective is not restored."""
PREFERENCE_LOSSES: dict[str, type[Objective]] = {cls.__name__: cls for cls in (DPO, ORPO, SimPO, KTO)}
_REBUILT_OBJECTIVES = {**PREFERENCE_LOSSES, "Distill": Distill}
"""The objectives that a record may name. Importing any other class would let a file run code."""
_record_being_loaded: ContextVar[RunRecord | None] = ContextVar("record", default=None)
_KEYS_THAT_NAME_CODE = re.compile("implementation|auto_map")


def adapter_record(spec: ModelSpec) -> RunRecord | None:
    """Return the record of the run that made the adapter which `model.pretrained` names, if there is one."""
    return None if spec.source.adapter is None else record_of(spec.source)


@contextmanager
def loading_checkpoint(checkpoint: Checkpoint) -> Iterator[None]:
    """Have `at_trained_commits` use a checkpoint's commits within the block.

    Lightning's `load_from_checkpoint` builds a module and loads its weights, with no hook in between.
    """
    token = _record_being_loaded.set(checkpoint.record)
    try:
        yield
    finally:
        _record_being_loaded.reset(token)


def at_trained_commits(spec: ModelSpec) -> ModelSpec:
    """Return the spec at the commits on the Hub that its adapter, or a checkpoint being loaded, was trained on."""
    if (record := _record_being_loaded.get()) is not None:
        return as_recorded(spec, record)

    # Only the base is pinned. The adapter's run may have started from an older commit of this very adapter.
    record = adapter_record(spec)
    if record is None or record.commit is None or record.base != spec.source.base[0]:
        return spec
    return spec.at_commits({branch_key(*spec.source.base): record.commit})


def with_trained_config(spec: ModelSpec) -> ModelSpec:
    """Return the spec with the changes to the config that the adapter was trained with, under the user's own."""
    record = adapter_record(spec)
    if record is None or not (missing := _missing_config(spec, record)):
        return spec
    log.info(f"The adapter was trained with model.config={missing}, which is used again.")
    return spec.with_source(replace(spec.source, overrides={**missing, **spec.source.overrides}))


def with_trained_quantization(spec: ModelSpec, backend: Backend) -> ModelSpec:
    """Return the spec with the quantization that the adapter was trained on, unless it has one already.

    Where that can't be had, as without bitsandbytes, the spec stays as it is, and `warn_of_other_base` says so.
    """
    record = adapter_record(spec)
    if record is None or record.quantize is None or spec.quantize is not None:
        return spec
    with suppress(UsageError):
        quantized = replace(spec, quantize=record.quantize)
        check_quantization(quantized, backend, is_trained=False)
        log.info(f"The adapter was trained with model.quantize={record.quantize}, which is used again.")
        return quantized
    return spec


def warn_of_other_base(spec: ModelSpec) -> None:
    """Warn of each way in which the adapter's base model is not as it was in training."""
    record = adapter_record(spec)
    if record is None:
        return
    source = spec.source
    if record.quantize != spec.quantize:
        log.warning(
            f"{source.name} was trained with model.quantize={record.quantize or 'null'}, and is loaded with "
            f"{spec.quantize or 'null'}. Its scores and answers will differ from the run's."
        )
    if missing := _missing_config(spec, record):
        log.warning(f"{source.name} was trained with model.config={missing}, and is loaded without that.")
    if record.base_digest and source.base_digest not in (None, record.base_digest):
        log.warning(f"{source.name} was trained on other weights than {source.base[0]} has now.")


def open_checkpoint(location: object) -> Checkpoint | None:
    """Open the argument of `load_from_checkpoint`, or return None for what only Lightning reads, such as a buffer."""
    if not isinstance(location, str | Path):
        return None
    if Path(location).is_dir():
        return Checkpoint.open(Path(location))
    with suppress(UsageError):  # the caller may allow Lightning to read Python objects
        return Checkpoint.open(local_path(location, "checkpoint_path"))
    return None


def recorded_objective(checkpoint: Checkpoint) -> Objective | None:
    """Build the objective of a checkpoint's run. Return None for the default one, or with a warning if that fails."""
    record = checkpoint.record
    if record.objective in (None, "Supervised") or record.score_head is not None:
        return None

    settings = dict(record.objective_settings or {})
    if record.objective == "Distill":
        settings.setdefault("teacher", record.teacher)
    if obstacle := _obstacle_to_objective(record.objective, settings):
        log.warning(f"{checkpoint.path} was trained with {record.objective}, {obstacle}. To use it, pass objective=.")
        return None

    if record.objective_settings is None:
        log.warning(f"The run's settings of {record.objective} are gone with its config.yaml. These are defaults.")
    with as_usage_error(f"Can't build the objective of {checkpoint.path}"):
        return _REBUILT_OBJECTIVES[str(record.objective)](**settings)


def _obstacle_to_objective(name: str | None, settings: Settings) -> str | None:
    """Return why a recorded objective can't be built, or None if it can."""
    if name == "GRPO":
        return "whose rewards may be code, which a checkpoint is not trusted to name"
    if name == "Recover":
        return "which is one repair and no loss to go on with"
    if name not in _REBUILT_OBJECTIVES:
        return "which is not lit-ft's own and so is not imported"
    if name != "Distill":
        return None
    if settings["teacher"] is None:
        return "whose teacher is not recorded"
    folder = Path(str(settings["teacher"]))
    return f"whose teacher {folder} is gone" if folder.is_absolute() and not folder.is_dir() else None


def _missing_config(spec: ModelSpec, record: RunRecord) -> Settings:
    """Return the recorded changes to the config that the user hasn't given. A file is not trusted to choose code."""
    return {
        key: value
        for key, value in record.config.items()
        if key not in spec.source.overrides and not _KEYS_THAT_NAME_CODE.search(key)
    }
