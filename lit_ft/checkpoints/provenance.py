"""Where a model comes from: the published model that its training began with, and what its files record."""

from contextlib import suppress
from pathlib import Path

import yaml
from huggingface_hub import metadata_load

from lit_ft.checkpoints.record import FILE_NAME, Origin, RunRecord
from lit_ft.models.source import ModelSource

_LICENSE_KEYS = ("license", "license_name", "license_link")


def record_of(source: ModelSource) -> RunRecord | None:
    """Return the record of the run that exported a model, in a folder or on the Hub, if one did."""
    if source.adapter is not None:
        source.fetch_adapter_file(FILE_NAME)
        return RunRecord.from_export(source.adapter)
    return _record_of_base(source)


def origin_of(source: ModelSource) -> Origin | None:
    """Return the model that all of a source's training began with, or None if that was from scratch."""
    if source.pretrained is None:
        return None
    for record in (record_of(source), _record_of_base(source)):
        if record is not None and record.origin is not None:
            return record.origin
        if record is not None and record.commit and record.base != source.base[0]:  # an earlier release's export
            return Origin(name=record.base, commit=record.commit, license={})

    name, _ = source.base
    is_on_hub = bool(name) and not Path(name).exists()  # a local path means nothing to others, and may be private
    return Origin(name=name if is_on_hub else None, commit=source.commit, license=_license_of(source))


def _record_of_base(source: ModelSource) -> RunRecord | None:
    """Return the record in the files of the whole model: the source itself, or the base of its adapter."""
    name, _ = source.base
    if name and Path(name).is_dir():
        return RunRecord.from_export(Path(name))
    path = source.file(FILE_NAME) if source.commit else None
    return None if path is None else RunRecord.from_export(path.parent)


def _license_of(source: ModelSource) -> dict[str, str]:
    """Return the fields of the base's model card that name its licence."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        name, _ = source.base
        card = source.file("README.md") if source.commit or Path(name).is_dir() else None
        metadata = (card and metadata_load(card)) or {}
        return {key: metadata[key] for key in _LICENSE_KEYS if isinstance(metadata.get(key), str)}
    return {}
