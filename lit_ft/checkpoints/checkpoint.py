"""A checkpoint that has been opened, and the checks of whether it belongs to a model and a run.

An `identity` is a map of the settings that must be the same as when the checkpoint was saved. A model's has options
such as its base weights and its LoRA. A run's has the hashes of its data, its batch size and the like.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from lit_ft.checkpoints import checkpoint_file
from lit_ft.checkpoints.parts import NestedState
from lit_ft.checkpoints.record import RunRecord
from lit_ft.common.errors import UsageError

ENCODING_VERSION = 3
"""The version of the way that rows are turned into tokens. Raise it when a release gives the same rows other tokens."""

_START_ANEW = "To start a new run from its weights, give its export as model.pretrained."
_SETTING_DESCRIPTIONS = {
    "train_hash": "the hash of the training data's tokens",
    "val_hash": "the hash of the validation data's tokens",
    "replay_hash": "the hash of the replay data's tokens",
    "reference_hash": "the hash of the reference data's tokens",
    "generated_hash": "the hash of the generated rows' tokens",
    "train_roles_hash": "which training answers are good and which bad, or their weights,",
    "val_roles_hash": "which validation answers are good and which bad, or their weights,",
    "replay_roles_hash": "which replayed answers are good and which bad, or their weights,",
    "global_batch_size": "the global batch size (data.batch_size × accumulation × ranks)",
    "step_limit": "trainer.limit_train_batches, in steps",
}
"""What an error calls the settings whose stored keys are not the names of options."""

_LOCATION_OPTIONS = ("pretrained", "tokenizer", "vision_encoder")
"""The model options that name a folder or a Hub repository."""
_STRUCTURE_OPTIONS = (
    "lora",
    "quantize",
    "freeze_layers",
    "freeze",
    "packing",
    "generation",
    "special_tokens",
    "config",
    "revision",
    "projector",
    "vision",
    "aligner",
    "language",
    "processor",
    "chat_template_kwargs",
    "labels",
    "problem_type",
    "margin",
    "center_rewards_coefficient",
)
"""The model options that are safe to take from a file as they are."""


@dataclass
class Checkpoint:
    """An opened checkpoint, whose tensors are read from the disk only when they are used."""

    path: Path
    contents: NestedState
    """Lightning's checkpoint dict, with one more section for lit-ft."""

    @classmethod
    def open(cls, path: Path, contents: NestedState | None = None) -> "Checkpoint":
        """Open the checkpoint file or folder at `path`, unless a plugin has loaded its `contents` already."""
        checkpoint = cls(path, contents or checkpoint_file.read(path))
        # Earlier releases stored these sizes with the run's identity, and not with the position in the stream.
        file_sizes = checkpoint.metadata.get("run", {}).get("the size of the streamed files")
        if file_sizes is not None and checkpoint.metadata.get("stream"):
            checkpoint.metadata["stream"]["file_sizes"] = file_sizes
        return checkpoint

    @property
    def step(self) -> int:
        """The number of optimizer steps that the run had taken."""
        return self.contents["global_step"]

    @property
    def weights(self) -> dict[str, Tensor]:
        """The trained weights and the buffers, by name."""
        return self.contents["state_dict"]

    @property
    def metadata(self) -> NestedState:
        """The section that lit-ft adds to Lightning's: the model's and the run's settings, the history and more."""
        return self.contents[checkpoint_file.METADATA_KEY]

    @cached_property
    def record(self) -> RunRecord:
        """What the run is. For a checkpoint of an earlier release, it is as much of that as is known."""
        metadata = self.metadata
        if "record" in metadata:
            return RunRecord.from_dict(metadata["record"], self.path)

        from_config = RunRecord.from_config_file(self.path.parent.parent) or RunRecord()
        objective = metadata["run"].get("model.objective", "Supervised")
        guards = metadata.get("facts", {}).get("guards")
        options = self.contents.get("hyper_parameters", {})
        return RunRecord(
            config=options.get("config") or {},
            quantize=options.get("quantize"),
            objective=objective,
            objective_settings=from_config.objective_settings if from_config.objective == objective else None,
            guards=None if guards is None else {name: {} for name in guards},
            optim=options.get("optim"),
            data=metadata["run"].get("train_hash"),
            steps=self.step,
        )

    @property
    def model_class(self) -> str:
        """The name of the lit-ft class that rebuilds the model.

        It is never a user's subclass, because importing a class that a file names would let the file run code.
        """
        stored = self.metadata["class"]
        return stored if stored in ("MultimodalLM", "SequenceClassifier") else "CausalLM"

    def model_options(self) -> dict[str, Any]:
        """Return the stored options that rebuild the model.

        A file is not trusted with any option that would import or run code, or read other files.
        """
        stored = self.contents["hyper_parameters"]
        options = {name: stored[name] for name in _STRUCTURE_OPTIONS if name in stored}
        options |= {name: stored[name] for name in _LOCATION_OPTIONS if isinstance(stored.get(name), str)}

        is_template_text = "{" in str(stored.get("chat_template"))  # and not the path of a file
        if is_template_text:
            options["chat_template"] = stored["chat_template"]
        return options

    def check_model(self, identity: Mapping[str, object], way_out: str = "Use the model options that made it.") -> None:
        """Refuse a model whose settings, `identity`, differ from the stored ones. `way_out` ends the error message."""
        self._check_unchanged(self.metadata["model"], identity, way_out)

    def check_run(self, identity: Mapping[str, object]) -> bool:
        """Refuse to resume into a run whose settings, `identity`, differ from the stored ones.

        Returns:
            True if the data's tokens differ but the resume is allowed, so that the caller can warn. That happens only
            with a checkpoint of an older `ENCODING_VERSION`, whose release may have encoded the same rows differently.
        """
        stored = self.metadata["run"]
        excused_hashes = []
        if self.metadata.get("encoding", 1) < ENCODING_VERSION:
            excused_hashes = [name for name in stored if name.endswith("_hash") and stored[name] and identity.get(name)]

        compared = {name: value for name, value in identity.items() if name not in excused_hashes}
        self._check_unchanged(stored, compared, _START_ANEW)
        if not self.contents.get("optimizer_states"):
            raise UsageError(f"{self.path} holds weights only, so it can't be resumed. {_START_ANEW}")
        return any(stored[name] != identity[name] for name in excused_hashes)

    def change_of_row_counts(self, facts: Mapping[str, Any]) -> str | None:
        """Return a phrase that says how the sets' numbers of rows have changed, or None if they haven't.

        `facts` are those of the present run. The first release stored none, and a stream's rows are not counted.
        """
        stored_facts = self.metadata.get("facts", {})
        for key, description in (("data", "training rows"), ("replay", "replay rows")):
            then = " + ".join(map(str, stored_facts.get(key, {}).values()))
            now = " + ".join(map(str, facts[key].values()))
            if then and now and then != now:
                return f"{description} has changed ({then} then, {now} now)"
        return None

    def _check_unchanged(self, stored: Mapping[str, object], current: Mapping[str, object], way_out: str) -> None:
        """Raise a `UsageError` for the first setting that both mappings have, with different values."""
        for name, value in current.items():
            if name in stored and stored[name] != value:
                change = f"{_SETTING_DESCRIPTIONS.get(name, name)} has changed ({stored[name]} then, {value} now)"
                raise UsageError(f"{self.path} does not fit: {change}. {way_out}")
