"""Whether a model is the one that a checkpoint's weights were trained in.

A checkpoint leaves frozen weights out, so it means something only with the base model that its record names.
"""

import re
from dataclasses import replace

from lit_ft.checkpoints.checkpoint import Checkpoint
from lit_ft.checkpoints.record import RunRecord
from lit_ft.common.console import log
from lit_ft.common.errors import UsageError
from lit_ft.common.options import is_placeholder, to_serializable
from lit_ft.models.classifier.head import ScoreHead
from lit_ft.models.source import ModelSource
from lit_ft.models.spec import ModelSpec

_USE_ITS_OPTIONS = "Use the model options that made it."
_HARMLESS_CONFIG_KEYS = re.compile("drop|use_cache|implementation|router_|initializer|max_position|_token_id")
"""The keys of a config that regularize, or set limits and speed. Trained weights keep their meaning if these change."""


def as_recorded(spec: ModelSpec, record: RunRecord) -> ModelSpec:
    """Return the spec with what a run's options left open set as it was in that run.

    That is the commits on the Hub of the model and its teacher, and a classifier's head, which came from the data.
    """
    if record.score_head is not None and not spec.generates:
        spec = replace(spec, score_head=ScoreHead.from_stored(record.score_head))
    return replace(spec.at_commits(record.commits), teacher_commits=record.teacher_commits)


def check_model(
    checkpoint: Checkpoint, spec: ModelSpec, needs_start: bool, trains: bool = False, way_out: str = _USE_ITS_OPTIONS
) -> None:
    """Refuse a model in which a checkpoint's weights would be wrong, and warn of its other differences.

    Args:
        checkpoint: The trained weights and their record.
        spec: The model that they are to be loaded into.
        needs_start: Whether the starting weights are used too, as a preference loss's reference or in a blend.
        trains: Whether the run is resumed, and not only scored or exported.
        way_out: What ends the error message.
    """
    identity = spec.identity()
    if spec.source.commit and spec.source.commit == checkpoint.record.commit:
        del identity["model.revision"]  # the commit may be named in place of its branch
    checkpoint.check_model(identity, way_out)
    _check_starting_weights(checkpoint, spec, needs_start or trains, way_out)
    _check_config(checkpoint, spec.source, trains)


def check_loaded_model(checkpoint: Checkpoint, spec: ModelSpec, names_base: bool) -> None:
    """Do as `check_model` for `load_from_checkpoint`, whose caller may change the model's options on purpose.

    Only other frozen weights are refused, and not even those if the caller has named them, as `names_base` says. A
    model that has none takes all its weights from the checkpoint.
    """
    _check_config(checkpoint, spec.source, trains=False)
    if not (spec.has_adapter or _freezes_weights(spec)):
        return

    way_out = "Name the right one with pretrained=."
    stored, identity = checkpoint.metadata["model"], spec.identity()
    # An earlier release's checkpoint has only a fingerprint, which can't tell a Hub model from its local copy.
    fingerprints = [str(options.get("model.pretrained")) for options in (stored, identity)]
    try:
        _check_starting_weights(checkpoint, spec, needs_start=False, way_out=way_out)
        if not checkpoint.record.base_digest and all(value.startswith("sha256:") for value in fingerprints):
            checkpoint.check_model({"model.pretrained": identity["model.pretrained"]}, way_out)
    except UsageError as refusal:
        if not names_base:
            raise
        log.warning(f"{refusal} It is loaded all the same, as you asked.")

    for option in ("model.quantize", "model.lora"):
        if stored.get(option) != identity[option]:
            change = f"{option} has changed ({stored.get(option)} then, {identity[option]} now)"
            log.warning(f"Since {checkpoint.path}, {change}.")


def _freezes_weights(spec: ModelSpec) -> bool:
    """Return whether the options may leave weights out of training that would otherwise be in the checkpoint."""
    return bool(spec.freeze) or spec.freeze_layers is not None or spec.vision is not None


def _check_starting_weights(checkpoint: Checkpoint, spec: ModelSpec, needs_start: bool, way_out: str) -> None:
    """Refuse other base weights, and another starting adapter unless the checkpoint replaces all that is used of it."""
    record, source = checkpoint.record, spec.source
    if record.base_digest and source.base_digest not in (None, record.base_digest):
        trained_on = f"{record.base} at commit {record.commit}" if record.commit else record.base
        raise UsageError(
            f"{checkpoint.path} does not fit: model.pretrained has changed. It was trained on {trained_on}, and "
            f"{source.base[0]} now has other weights. {way_out}"
        )

    is_same_adapter = (record.adapter_digest, record.adapter_scale) == (source.adapter_digest, source.adapter_scale)
    if is_same_adapter or not (record.base_digest and spec.has_files):
        return
    change = "the adapter that model.pretrained starts from has changed"
    has_other_scale = record.adapter_scale and source.adapter_scale and record.adapter_scale != source.adapter_scale
    if needs_start or has_other_scale or _freezes_weights(spec):
        raise UsageError(f"{checkpoint.path} does not fit: {change}. {way_out}")
    log.warning(f"Since {checkpoint.path}, {change}. Its weights are replaced by the checkpoint's.")


def _check_config(checkpoint: Checkpoint, source: ModelSource, trains: bool) -> None:
    """Warn of each change to `model.config`, or in a resume refuse one that makes the model compute something else."""
    is_known = checkpoint.record.version or "config" in checkpoint.contents.get("hyper_parameters", {})
    if not (is_known and isinstance(source.pretrained, str | None)):  # an object takes no changes to its config
        return
    then, now = checkpoint.record.config, to_serializable(source.overrides)
    if then.keys() != now.keys() and source.pretrained is not None:  # a key that is left out has the base's value
        base_config = to_serializable(replace(source, overrides={}).required_config.to_dict())
        base_values = {key: base_config.get(key) for key in (*then, *now)}
        then = base_values | then
        now = base_values | now

    for key in sorted({*then, *now}):
        if then.get(key) == now.get(key) or is_placeholder(now.get(key)):
            continue
        change = f"model.config.{key} has changed ({then.get(key)} then, {now.get(key)} now)"
        if trains and not _HARMLESS_CONFIG_KEYS.search(key):
            raise UsageError(f"{checkpoint.path} does not fit: {change}. {_USE_ITS_OPTIONS}")
        log.warning(f"Since {checkpoint.path}, {change}.")
