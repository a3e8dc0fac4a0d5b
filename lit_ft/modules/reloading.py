"""Loading an exported adapter or a checkpoint onto the base model that it was trained on.

An adapter's own files name its base model, but not that model's commit, quantization or changed config. The record in
the adapter's folder does.
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.checkpoints.record import RunRecord, Settings
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.models.digest import hub_commit
from lit_ft.models.spec import ModelSpec
from lit_ft.modules.refusals import check_quantization
from lit_ft.parallel import Backend

_KEYS_THAT_NAME_CODE = re.compile("implementation|auto_map")


def adapter_record(spec: ModelSpec) -> RunRecord | None:
    """Return the record of the run that made the adapter which `model.pretrained` names, if there is one."""
    return None if spec.source.adapter is None else RunRecord.from_export(spec.source.adapter)


def at_trained_commit(spec: ModelSpec) -> ModelSpec:
    """Return the spec with the adapter's base at the commit that it was trained on."""
    record = adapter_record(spec)
    return spec if record is None else spec.at_commit(record.base, record.commit)


def with_trained_config(spec: ModelSpec) -> ModelSpec:
    """Return the spec with the changes to the config that the adapter was trained with, under the user's own."""
    record = adapter_record(spec)
    if record is None or not (missing := _missing_config(spec, record)):
        return spec
    log.info(f"The adapter was trained with model.config={missing}, which is used again.")
    return spec.with_source(replace(spec.source, overrides={**missing, **spec.source.overrides}))


def with_trained_quantization(spec: ModelSpec, backend: Backend) -> ModelSpec:
    """Return the spec with the quantization that the adapter was trained on, unless the user has chosen one.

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

    has_same_commit = record.commit is not None and record.commit == source.commit
    if record.base_digest and not has_same_commit and source.base_digest not in (None, record.base_digest):
        log.warning(f"{source.name} was trained on other weights than {source.base[0]} has now.")


def open_checkpoint(location: object) -> Checkpoint | None:
    """Open the argument of `load_from_checkpoint`, or return None for one that only Lightning reads, such as a URL."""
    if not (isinstance(location, str | Path) and Path(location).exists()):
        return None
    if Path(location).is_dir():
        return Checkpoint.open(Path(location))
    with suppress(UsageError):  # the caller may allow Lightning to read Python objects
        return Checkpoint.open(Path(location))
    return None


def recorded_revision(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the `revision` that gives a checkpoint's base model, if its branch has moved on the Hub. Else nothing."""
    record = checkpoint.record
    if record.base is None or record.commit is None or record.adapter_digest is not None:
        return {}  # with a starting adapter, `revision` is that adapter's
    revision = checkpoint.metadata["model"].get("model.revision")
    has_moved = hub_commit(record.base, revision) != record.commit
    return {"revision": record.commit} if has_moved and hub_commit(record.base, record.commit) else {}


def _missing_config(spec: ModelSpec, record: RunRecord) -> Settings:
    """Return the recorded changes to the config that the user hasn't given. A file is not trusted to choose code."""
    return {
        key: value
        for key, value in record.config.items()
        if key not in spec.source.overrides and not _KEYS_THAT_NAME_CODE.search(key)
    }
