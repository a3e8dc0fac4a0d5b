"""Whether a checkpoint fits a run, and putting the run where the checkpoint was."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_ft.checkpoints import checkpoint_file
from lit_ft.common.errors import UsageError
from lit_ft.training.loop import loop_of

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
    *("projector", "vision", "aligner", "language", "processor"),
)


def run_identity(trainer: Any) -> dict[str, Any]:
    """What decides the examples of each step, and the meaning of the optimizer's state."""
    data, micro_batches, limit = trainer.datamodule, trainer.accumulate_grad_batches, trainer.limit_train_batches
    return {
        **data.identity(),
        "global_batch_size": data.batch_size * micro_batches * trainer.world_size,
        "step_limit": limit // micro_batches if type(limit) is int else limit,
        "model.optim.name": trainer.lightning_module.optim.name,
    }


@dataclass
class Saved:
    """A checkpoint that has been opened."""

    path: Path
    contents: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Saved":
        return cls(path, checkpoint_file.read(path))

    @property
    def step(self) -> int:
        return self.contents["global_step"]

    @property
    def ours(self) -> dict[str, Any]:
        return self.contents[checkpoint_file.KEY]

    def check_model(self, module: Any, way_out: str = "Use the model options that made it.") -> None:
        self._check_same(self.ours["model"], module.identity(), way_out)

    def check_run(self, trainer: Any) -> None:
        self._check_same(self.ours["run"], run_identity(trainer), _START_ANEW)
        if not self.contents.get("optimizer_states"):
            raise UsageError(f"{self.path} holds weights only, so it can't be resumed. {_START_ANEW}")

    def _check_same(self, stored: dict[str, Any], now: dict[str, Any], way_out: str) -> None:
        for name, value in now.items():
            if name in stored and stored[name] != value:
                change = f"{_IN_WORDS.get(name, name)} has changed ({stored[name]} then, {value} now)"
                raise UsageError(f"{self.path} does not fit: {change}. {way_out}")

    @property
    def model_class(self) -> str:
        """Ours that rebuilds the model. A user's subclass is not imported on a file's word."""
        return "MultimodalLM" if self.ours["class"] == "MultimodalLM" else "CausalLM"

    def model_options(self) -> dict[str, Any]:
        """Those that rebuild the model. A file gets no say in anything that imports, runs or reads other files."""
        stored = self.contents["hyper_parameters"]
        options = {name: stored[name] for name in _STRUCTURE if name in stored}
        options |= {name: stored[name] for name in _PLACES if isinstance(stored.get(name), str)}
        if "{" in str(stored.get("chat_template")):
            options["chat_template"] = stored["chat_template"]
        return options

    def load_weights(self, module: Any) -> None:
        module.load_weights(self.contents["state_dict"], self.path)

    def move_run_here(self, trainer: Any, restarts: list[dict[str, Any]]) -> None:
        """The weights, the optimizer, the data and the schedule, as the restarts so far have changed the last two."""
        module, loop = trainer.lightning_module, loop_of(trainer)
        self.load_weights(module)
        module.verbs.load_optimizer_state(
            trainer.optimizers[0], module.trainable(), self.contents["optimizer_states"][0]
        )
        loop.seek(self.step, [divmod(restart["to_step"], loop.steps_per_epoch) for restart in restarts])
        trainer.lr_scheduler_configs[0].scheduler.seek(
            self.step, math.prod(restart["lr_factor"] for restart in restarts)
        )
