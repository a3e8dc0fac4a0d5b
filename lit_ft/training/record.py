"""Making the record of a run, and reporting how a resumed run differs from the one that its checkpoint records."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from lit_ft.checkpoints import provenance
from lit_ft.checkpoints.record import VERSION, RunRecord, Settings, Stage
from lit_ft.common.console import log
from lit_ft.common.options import is_placeholder, to_serializable
from lit_ft.training.extension import Extension
from lit_ft.training.run import Run, callbacks_of

# These say where something is, which may change, or hold a user's rows. Hashes and saved state cover their contents.
_LOCATION_ARGUMENTS = ("teacher", "original", "reference", "state")


def build_record(run: Run) -> RunRecord:
    """Return the record of a run that starts from the module's present weights."""
    module = run.module
    source = module.spec.source
    extensions = [callback for callback in callbacks_of(run.trainer) if isinstance(callback, Extension)]
    teachers = [spec.source for spec in module.objective.other_models(module.spec)]
    train_hash = run.data.identity().get("train_hash") if run.is_fit else None

    exported = provenance.record_of(source)
    earlier_training = module.lineage.training
    if earlier_training is None:
        earlier_training = exported.training if exported else []
    train_sets = run.data.sets.get("train", [])

    return RunRecord(
        version=VERSION,
        base=source.base[0] or None,
        commit=source.commit,
        commits=dict(source.commits),
        base_digest=source.base_digest,
        adapter_digest=source.adapter_digest,
        adapter_scale=source.adapter_scale,
        config=to_serializable(source.overrides),
        quantize=module.spec.quantize,
        score_head=module.spec.score_head.to_stored() if module.spec.score_head else None,
        objective=type(module.objective).__name__,
        objective_settings=settings_of(module.objective),
        teacher=teachers[0].name if teachers else None,
        teacher_commits={key: commit for teacher in teachers for key, commit in teacher.commits.items()},
        teacher_digests=[digest for teacher in teachers for digest in (teacher.base_digest, teacher.adapter_digest)],
        guards={guard.guard_name: settings_of(guard) for guard in extensions if guard.guard_name},
        optim=to_serializable(module.optim),
        data=to_serializable(train_hash),
        stages=stages_of_export(source.name),
        stages_in_memory=list(module.lineage.stages),
        origin=provenance.origin_of(source),
        earlier_training=earlier_training,
        data_sets={data.name: None if run.data.streaming else data.row_count for data in train_sets},
        has_adapter=module.spec.has_adapter,
        replays=bool(run.data.sets.get("replay")) and run.data.replay_share != 0,
    )


def record_at(run: Run, step: int) -> RunRecord:
    """Return the record that goes with the run's weights after a step."""
    return replace(run.record or build_record(run), steps=step, optim=to_serializable(run.module.optim))


def stages_of_export(name: str) -> list[Stage]:
    """Return the training that the model in a folder has had, as far as the folder records it."""
    record = RunRecord.from_export(Path(name)) if name else None
    if record is None or not record.version:
        return []
    return [*record.stages, *(record.stages_in_memory or []), record.stage]


def settings_of(instance: object) -> Settings:
    """Return the constructor arguments that an objective or a callback keeps, as far as they are plain values."""
    names = [name for name in inspect.signature(type(instance)).parameters if name not in _LOCATION_ARGUMENTS]
    values = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    return {name: to_serializable(value) for name, value in values.items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    """Return whether a value is a number, a truth value or a text, or a list of those, such as of rewards' names."""
    entries = value if type(value) is list else [value]
    return all(type(entry) in (bool, int, float, str) for entry in entries)


def log_changes(then: RunRecord, now: RunRecord, origin: Path) -> None:
    """Warn of the changes since a checkpoint that leave its state valid, and so are not refused."""
    changes = [*_changes_of_objective(then, now), *_changes_of_guards(then.guards, now.guards or {})]
    if changes:
        log.warning(
            f"The run goes on with another loss than {origin} had, so its losses before and after are not "
            f"comparable: {'; '.join(changes)}."
        )

    if optim_changes := list(_changed_settings("model.optim", then.optim, now.optim)):
        log.info(f"Since {origin}, {'; '.join(optim_changes)}.")


def _changes_of_objective(then: RunRecord, now: RunRecord) -> Iterator[str]:
    """Yield a phrase for each of the objective's settings that has changed, and for another teacher."""
    yield from _changed_settings("model.objective", then.objective_settings, now.objective_settings)
    if then.teacher_digests is not None and then.teacher_digests != now.teacher_digests:
        yield "the teacher has other weights"


def _changes_of_guards(then: Mapping[str, Settings] | None, now: Mapping[str, Settings]) -> Iterator[str]:
    """Yield a phrase for each guard against forgetting that was removed, added or set otherwise."""
    if then is None:
        return
    for name in sorted({*then, *now}):
        if name not in now:
            yield f"{name} no longer guards against forgetting"
        elif name not in then:
            yield f"{name} is new"
        else:
            yield from _changed_settings(name, then[name], now[name])


def _changed_settings(prefix: str, then: Settings | None, now: Settings | None) -> Iterator[str]:
    """Yield a phrase for each setting that both have, with different values."""
    for name, value in (now or {}).items():
        if then and name in then and then[name] != value and not is_placeholder(value):
            yield f"{prefix}.{name} has changed ({then[name]} then, {value} now)"
