"""The record of what a run is, which each of its checkpoints and exports holds.

It has plain values only. Checkpoints and exports of earlier releases have none, so a partial one is made up from what
they do hold.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict

import yaml

from lit_ft.common.errors import UsageError, as_usage_error
from lit_ft.models.classifier.head import StoredHead

VERSION = 1
FILE_NAME = "lit_ft.json"
"""The record's file in an exported model's folder."""

Settings = dict[str, object]
"""The values of some options, by name."""


class Stage(TypedDict):
    """Some training that a model's weights have had."""

    objective: str | None
    data: str | None
    """The hash of the training data's tokens. For weights that a user has loaded, it is a hash of those."""
    steps: int


class Training(TypedDict):
    """A stage as a model card tells it. Of an earlier release's, only the objective and the steps are known."""

    objective: str | None
    data: dict[str, int | None]
    """The rows of each training set, or None for one that was streamed."""
    steps: int
    has_adapter: bool | None
    guards: list[str]
    merged: NotRequired[list[list["Training"]]]
    """For a merge, the stages of each of its models."""


class Origin(TypedDict):
    """The model that the first stage began with."""

    name: str | None
    """Its Hub id, or None for a local model."""
    commit: str | None
    license: dict[str, str]
    """The fields of its model card that name its licence."""


def as_training(stage: Stage) -> Training:
    """Return what can be told of a stage whose record has no more than this."""
    return Training(objective=stage["objective"], data={}, steps=stage["steps"], has_adapter=None, guards=[])


@dataclass
class RunRecord:
    """What a run started from, and what it was trained with. A field is None where there is no such thing."""

    version: int = 0
    """The version of the format. It is 0 in a partial record, in which None may also mean that a value is unknown."""
    base: str | None = None
    """The base model's Hub id or folder."""
    commit: str | None = None
    """The base model's commit on the Hub."""
    commits: dict[str, str] = field(default_factory=dict)
    """The commits of all the model's parts that are from the Hub: the base, the starting adapter and the encoder."""
    base_digest: str | None = None
    adapter_digest: str | None = None
    """The digest of the adapter that the run went on training."""
    adapter_scale: Settings | None = None
    """That adapter's rank and alpha."""
    config: Settings = field(default_factory=dict)
    """The value of `model.config`."""
    quantize: str | None = None
    score_head: StoredHead | None = None
    """A classifier's outputs."""

    objective: str | None = None
    """The name of the objective's class."""
    objective_settings: Settings | None = None
    teacher: str | None = None
    """The Hub id or folder of the objective's teacher."""
    teacher_commits: dict[str, str] = field(default_factory=dict)
    teacher_digests: list[str | None] | None = None
    guards: dict[str, Settings] | None = None
    """The settings of each callback that guards against forgetting, by its name."""
    optim: Settings | None = None
    data: str | None = None
    """The hash of the training data's tokens."""

    stages: list[Stage] = field(default_factory=list)
    """The runs that made the files which this one loaded, as far as those files say."""
    stages_in_memory: list[Stage] | None = None
    """What changed the weights between their loading and this run, such as an earlier fit of the same module.

    The weights after these are a preference loss's reference.
    """
    steps: int = 0
    """The number of steps after which the weights beside this record were saved."""

    origin: Origin | None = None
    earlier_training: list[Training] | None = None
    """All that `stages` and `stages_in_memory` stand for, as a model card tells it."""
    data_sets: dict[str, int | None] = field(default_factory=dict)
    """The rows of each of this run's training sets, or None for one that was streamed."""
    has_adapter: bool | None = None
    replays: bool = False
    merged: list[list[Training]] = field(default_factory=list)
    """If the weights are a merge, the stages of each of its models."""

    @property
    def training(self) -> list[Training]:
        """Every stage that has led to the weights beside this record."""
        earlier = self.earlier_training
        if earlier is None:
            earlier = [as_training(stage) for stage in (*self.stages, *(self.stages_in_memory or []))]
        guards = [*(self.guards or {}), *(["replay"] if self.replays else [])]
        latest = Training(
            objective=self.objective, data=self.data_sets, steps=self.steps, has_adapter=self.has_adapter, guards=guards
        )
        if self.merged:
            latest["merged"] = self.merged
        return [*earlier, latest]

    @property
    def stage(self) -> Stage:
        """This run, as a stage before a later one."""
        return Stage(objective=self.objective, data=self.data, steps=self.steps)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], origin: Path) -> Self:
        """Return the record that `asdict` has made `stored` from. `origin` is its file, for errors."""
        if stored["version"] > VERSION:
            raise UsageError(f"{origin} has a record of version {stored['version']}, from a newer lit-ft. Upgrade.")
        return cls(**{entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored})

    @classmethod
    def from_export(cls, folder: Path) -> Self | None:
        """Return the record of an exported model's folder, or None if there is no sign that a run wrote it."""
        path = folder / FILE_NAME
        if path.is_file():
            with as_usage_error(f"Can't read {path}"):
                return cls.from_dict(json.loads(path.read_bytes()), path)
        return cls.from_config_file(folder.parent) if folder.name == "model" else None

    @classmethod
    def from_config_file(cls, run_folder: Path) -> Self | None:
        """Return the partial record that a run's `config.yaml` gives, or None if there is no such file."""
        with suppress(OSError, AttributeError, KeyError, TypeError, yaml.YAMLError):
            options = yaml.safe_load((run_folder / "config.yaml").read_bytes())["model"]["init_args"]
            record = cls(config=options.get("config") or {}, quantize=options.get("quantize"))
            if isinstance(objective := options.get("objective"), dict):
                record.objective = objective["class_path"].rpartition(".")[2]
                record.objective_settings = objective.get("init_args") or {}
            return record
        return None

    def write(self, folder: Path) -> None:
        """Write the record into the draft of an exported model's folder, which may be published."""
        # A local path is of no use to anyone else.
        record = replace(self, base=self.base if self.commit else None, teacher=None)
        (folder / FILE_NAME).write_text(json.dumps(asdict(record), indent=1), encoding="utf-8")
