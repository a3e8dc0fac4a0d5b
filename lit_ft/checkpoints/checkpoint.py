"""A checkpoint that has been opened, and whether it fits a model and a run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lit_ft.checkpoints import checkpoint_file
from lit_ft.common.errors import UsageError

ENCODING = 2
"""Raised whenever a release gives the same rows other tokens."""
_START_ANEW = "To start a new run from its weights, give its export as model.pretrained."
_IN_WORDS = {
    "train_hash": "the hash of the training data's tokens",
    "val_hash": "the hash of the validation data's tokens",
    "replay_hash": "the hash of the replay data's tokens",
    "reference_hash": "the hash of the reference data's tokens",
    "global_batch_size": "the global batch size (data.batch_size × accumulation × ranks)",
    "step_limit": "trainer.limit_train_batches, in steps",
}
_PLACES = ("pretrained", "tokenizer", "vision_encoder")
_STRUCTURE = (
    *("lora", "quantize", "freeze_layers", "freeze", "packing", "generation", "special_tokens", "config", "revision"),
    *("projector", "vision", "aligner", "language", "processor", "chat_template_kwargs"),
)


@dataclass
class Checkpoint:
    path: Path
    contents: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        return cls(path, checkpoint_file.read(path))

    @property
    def step(self) -> int:
        return self.contents["global_step"]

    @property
    def ours(self) -> dict[str, Any]:
        return self.contents[checkpoint_file.KEY]

    def check_model(self, identity: dict[str, Any], way_out: str = "Use the model options that made it.") -> None:
        self._check_same(self.ours["model"], identity, way_out)

    def check_run(self, identity: dict[str, Any]) -> bool:
        """Return whether other tokens were excused: those of data that has been encoded differently since."""
        stored = self.ours["run"]
        excused = [name for name in stored if name.endswith("_hash") and stored[name] and identity.get(name)]
        excused = excused if self.ours.get("encoding", 1) < ENCODING else []
        self._check_same(stored, {name: identity[name] for name in identity if name not in excused}, _START_ANEW)
        if not self.contents.get("optimizer_states"):
            raise UsageError(f"{self.path} holds weights only, so it can't be resumed. {_START_ANEW}")
        return any(stored[name] != identity[name] for name in excused)

    def _check_same(self, stored: dict[str, Any], now: dict[str, Any], way_out: str) -> None:
        for name, value in now.items():
            if name in stored and stored[name] != value:
                change = f"{_IN_WORDS.get(name, name)} has changed ({stored[name]} then, {value} now)"
                raise UsageError(f"{self.path} does not fit: {change}. {way_out}")

    @property
    def model_class(self) -> str:
        """The name of our class that rebuilds the model. A user's subclass is not imported on a file's word."""
        return "MultimodalLM" if self.ours["class"] == "MultimodalLM" else "CausalLM"

    def model_options(self) -> dict[str, Any]:
        """The options that rebuild the model. A file has no say in any that import, run or read other files."""
        stored = self.contents["hyper_parameters"]
        options = {name: stored[name] for name in _STRUCTURE if name in stored}
        options |= {name: stored[name] for name in _PLACES if isinstance(stored.get(name), str)}
        if "{" in str(stored.get("chat_template")):
            options["chat_template"] = stored["chat_template"]
        return options

    @property
    def weights(self) -> dict[str, Tensor]:
        return self.contents["state_dict"]
