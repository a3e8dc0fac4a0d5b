"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), in its online form (Schwarz et al., 2018)."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from lit_ft import training as record
from lit_ft.callbacks.ewc import state_file as ewc_file
from lit_ft.callbacks.ewc.fisher import estimate_fisher
from lit_ft.checkpoints import checkpoint_file
from lit_ft.common.console import count, log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.data.sets import SequenceSet, sample_of


class EWC(Callback):
    """Holds the weights that mattered before near their old values: `strength / 2 × Σ F (θ − θ*)²`.

    When a fit ends, the Fisher of its training data is added to `F`, and saved as `ewc.safetensors` for the next task.
    With neither `reference` nor `state` there is nothing to protect yet, and that is all that it does.

    Args:
        strength: The weight of the penalty. At 0 the run is the plain one.
        reference: Data that the starting model should stay good at, given like `data.train`.
        state: The `ewc.safetensors` of the run that this one continues, or that run's folder.
        examples: The most examples that a Fisher is estimated from: a seeded sample.
        labels: `sampled` from the model, for the true Fisher, or `empirical`, for those of the data.
        decay: What the Fisher so far is multiplied by when a task's is added.
    """

    def __init__(
        self,
        strength: float = 300.0,
        reference: Any = None,
        state: str | Path | None = None,
        examples: int = 256,
        labels: Literal["sampled", "empirical"] = "sampled",
        decay: float = 1.0,
    ) -> None:
        check_choice("EWC.labels", labels, ("sampled", "empirical"))
        if not (strength >= 0 and examples >= 1 and 0 <= decay <= 1):
            raise UsageError("EWC needs a strength of at least 0, examples of at least 1, and a decay from 0 to 1.")
        if reference is not None and state is not None:
            raise UsageError("Give EWC a reference or a state, not both. A run's state includes its reference.")
        self.strength, self.reference, self.state = strength, reference, state
        self.examples, self.labels, self.decay = examples, labels, decay
        self._parts: dict[str, dict[str, Tensor]] = {}
        """This rank's parts of the `fisher` and the `anchor`."""
        self._module: Any = None
        self._last: tuple[weakref.ref[Any], Path] | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._parts, self._module = {}, pl_module
        if stage != "fit":
            return
        if sum(isinstance(callback, EWC) for callback in trainer.callbacks) > 1:
            raise UsageError("A run takes one EWC. For several reference sets, give it a list.")
        if pl_module.optim.steps_in_backward:
            raise UsageError("EWC adds its gradient after the backward pass. Turn off the step in backward.")
        fitted_before = self._last is not None and self._last[0]() is pl_module
        state = self._last[1] if self._last and fitted_before else self.state
        self._file = None if state is None else ewc_file.Stored(Path(state))
        self._references: list[SequenceSet] = []
        if self._file is not None:
            self._file.check_model(_adapter_base(pl_module))
        elif self.reference is not None:
            self._references = trainer.datamodule.read(pl_module, self.reference, "EWC.reference")
            for data in self._references:
                trainer.datamodule.describe("reference", data)

    def state_dict(self) -> dict[str, Any]:
        return {kind: self._module.verbs.gather(self._module.trainable(), parts) for kind, parts in self._parts.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._take(state_dict, "The checkpoint's EWC state")

    def _take(self, wholes: Mapping[str, Mapping[str, Tensor]], origin: object) -> None:
        module, verbs = self._module, self._module.verbs
        for kind, tensors in wholes.items():
            checkpoint_file.check_fits(origin, tensors, module.shapes())
            self._parts[kind] = {
                name: verbs.part_of(parameter, tensors[name]).to(verbs.master(parameter), copy=True)
                for name, parameter in module.trainable().items()
            }

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._parts:  # from a checkpoint
            return
        if self._file is not None:
            self._take(self._file.tensors(), self._file.path)
            self._check_start()
        elif self._references:
            self._parts = {"fisher": self._estimate(trainer, self._references), "anchor": self._weights()}

    def _check_start(self) -> None:
        anchors, weights = self._parts["anchor"], self._weights(copy=False)
        sums = [[float((weights[n] - old).square().sum()), float(old.square().sum())] for n, old in anchors.items()]
        moved, size = self._module.verbs.sum(torch.tensor(sums).sum(0)).sqrt().tolist()
        if moved > 0.01 * size:  # more than rounding to 16 bits
            assert self._file is not None
            log.warning(
                f"The model does not start from the weights of {self._file.path}, and EWC will pull it towards them. "
                "To go on from that run, give its model/ folder as model.pretrained."
            )

    def _weights(self, copy: bool = True) -> dict[str, Tensor]:
        master = self._module.verbs.master
        return {name: master(p).to(torch.float32, copy=copy) for name, p in self._module.trainable().items()}

    def _estimate(self, trainer: Any, sets: list[SequenceSet]) -> dict[str, Tensor]:
        data, module = trainer.datamodule, self._module
        sets = sample_of(sets, self.examples, data.seed)
        module.choose_route()
        log.info(f"Estimating the Fisher from {count(sum(map(len, sets)), 'example')}.")
        batches = (batch["tokens"] for one in sets for batch in data.example_loader(one))
        return estimate_fisher(module, batches, sampled=self.labels == "sampled")

    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: Tensor) -> None:
        if self._parts and self.strength and record.loop_of(trainer).is_between_steps:
            pl_module.step.add_penalty("ewc", self._penalty)

    def _penalty(self, name: str, parameter: nn.Parameter) -> tuple[Tensor, Tensor]:
        moved = self._module.verbs.master(parameter) - self._parts["anchor"][name]
        slope = (moved * self._parts["fisher"][name]).mul_(self.strength)
        return moved.flatten() @ slope.flatten() / 2, slope

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        recorder, verbs, trainable = record.of(trainer), pl_module.verbs, pl_module.trainable()
        if not recorder.keeps_files:
            return
        fisher = self._estimate(trainer, trainer.datamodule.sets["train"])
        for name, earlier in self._parts.get("fisher", {}).items():
            fisher[name].add_(earlier, alpha=self.decay)
        path = recorder.folder.resolve() / ewc_file.NAME
        wholes = {"fisher": verbs.gather(trainable, fisher), "anchor": verbs.gather(trainable)}
        verbs.on_rank_zero(ewc_file.write, path, wholes, _adapter_base(pl_module))
        self._last = weakref.ref(pl_module), path

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._parts, self._module = {}, None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": None}  # a copy belongs to no model yet


def _adapter_base(module: Any) -> dict[str, Any]:
    """An adapter's weights mean something only on their base model, and at their scale."""
    if not module.assembly.has_adapter:
        return {}
    return {name: value for name, value in module.identity().items() if name != "model.lora" or value}
