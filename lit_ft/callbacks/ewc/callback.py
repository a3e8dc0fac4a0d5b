"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), in its online form (Schwarz et al., 2018)."""

import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from lit_ft.callbacks.early_stop import EarlyStopWithRestart
from lit_ft.callbacks.ewc import state_file
from lit_ft.callbacks.ewc.fisher import estimate_fisher
from lit_ft.common.console import count, log
from lit_ft.common.errors import UsageError, check_choice, check_shapes
from lit_ft.compute.engine import Engine
from lit_ft.data.sets import SequenceSet, sample_of
from lit_ft.models.builder import ModelBuilder
from lit_ft.modules.causal import CausalLM
from lit_ft.training.run import callbacks_of, run_of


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

    weight_copies = 2  # the Fisher and the anchor; the next Fisher takes the place of the gradients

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
        self._shards: dict[str, dict[str, Tensor]] = {}
        """This rank's shards of the `fisher` and the `anchor`."""
        self._last: tuple[weakref.ref[CausalLM], Path] | None = None

    def setup(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        self._shards = {}
        if stage != "fit":
            return
        self._module = pl_module
        if sum(isinstance(callback, EWC) for callback in callbacks_of(trainer)) > 1:
            raise UsageError("A run takes one EWC. For several reference sets, give it a list.")
        if not run_of(trainer).data.sets["train"]:
            raise UsageError("EWC samples the training rows, which it can't from a DataLoader. Pass a FineTuneData.")
        if pl_module.optim.steps_in_backward:
            raise UsageError("EWC adds its gradient after the backward pass. Turn off the step in backward.")
        fitted_before = self._last is not None and self._last[0]() is pl_module
        state = self._last[1] if self._last and fitted_before else self.state
        self._file = None if state is None else state_file.Stored(Path(state))
        self._references: list[SequenceSet] = []
        if self._file is not None:
            self._file.check_model(_adapter_base(pl_module.builder))
        elif self.reference is not None:
            self._references = run_of(trainer).data.read_reference(self.reference, "EWC.reference")

    @property
    def _engine(self) -> Engine:
        return self._module.engine

    def state_dict(self) -> dict[str, Any]:
        return {kind: self._engine.backend.shards(self._engine.trainable(), own) for kind, own in self._shards.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._take(state_dict, "The checkpoint's EWC state")

    def _take(self, wholes: Mapping[str, Mapping[str, Tensor]], origin: object) -> None:
        engine, backend = self._engine, self._engine.backend
        for kind, tensors in wholes.items():
            check_shapes(origin, tensors, engine.shapes())
            self._shards[kind] = {
                name: backend.shard_of(parameter, tensors[name]).to(backend.master(parameter), copy=True)
                for name, parameter in engine.trainable().items()
            }

    def on_fit_start(self, trainer: Trainer, pl_module: CausalLM) -> None:
        if self._shards:  # from a checkpoint
            return
        if self._file is not None:
            self._take(self._file.tensors(), self._file.path)
            self._check_start()
        elif self._references:
            self._shards = {"fisher": self._estimate(trainer, self._references), "anchor": self._weights()}

    def _check_start(self) -> None:
        anchors, weights = self._shards["anchor"], self._weights(copy=False)
        sums = [[float((weights[n] - old).square().sum()), float(old.square().sum())] for n, old in anchors.items()]
        moved, size = self._engine.backend.all_reduce(torch.tensor(sums).sum(0)).sqrt().tolist()
        if moved > 0.01 * size:  # more than rounding to 16 bits
            assert self._file is not None
            log.warning(
                f"The model does not start from the weights of {self._file.path}, and EWC will pull it towards them. "
                "To go on from that run, give its model/ folder as model.pretrained."
            )

    def _weights(self, copy: bool = True) -> dict[str, Tensor]:
        master = self._engine.backend.master
        return {name: master(p).to(torch.float32, copy=copy) for name, p in self._engine.trainable().items()}

    def _estimate(self, trainer: Trainer, sets: list[SequenceSet]) -> dict[str, Tensor]:
        data = run_of(trainer).data
        sets = sample_of(sets, self.examples, data.seed)
        log.info(f"Estimating the Fisher from {count(sum(map(len, sets)), 'example')}.")
        batches = (batch.scored for one in sets for batch in data.example_loader(one) if batch.scored)
        return estimate_fisher(self._engine, batches, sampled=self.labels == "sampled")

    def on_before_backward(self, trainer: Trainer, pl_module: CausalLM, loss: Tensor) -> None:
        if self._shards and self.strength and run_of(trainer).loop.is_last_micro_batch:
            pl_module.step.add_penalty("ewc", self._penalty)

    def between_steps(self, trainer: Trainer) -> None:
        """Under plain SGD, a weight whose strength × Fisher × rate is above 2 overshoots further in every step."""
        rows = run_of(trainer).history.rows
        first = next((row for row in rows[:3] if "train/ewc" in row), None)
        limit = first and 100 * max(1.0, first["train/ewc"], first["train/loss"])
        if (
            limit
            and rows[-1].get("train/ewc", 0) > limit
            and not any(isinstance(one, EarlyStopWithRestart) for one in callbacks_of(trainer))
        ):
            raise UsageError(
                f"EWC is unstable: its penalty has grown to {rows[-1]['train/ewc']:.3g} by step {trainer.global_step}, "
                "because each step overshoots the old weights. Lower EWC.strength or model.optim.lr, or use adamw."
            )

    def _penalty(self, name: str, parameter: nn.Parameter) -> tuple[Tensor, Tensor]:
        moved = self._engine.backend.master(parameter) - self._shards["anchor"][name]
        grad = (moved * self._shards["fisher"][name]).mul_(self.strength)
        return moved.flatten() @ grad.flatten() / 2, grad

    def on_train_end(self, trainer: Trainer, pl_module: CausalLM) -> None:
        run, backend, trainable = run_of(trainer), self._engine.backend, self._engine.trainable()
        if not run.keeps_files:
            return
        fisher = self._estimate(trainer, run.data.sets["train"])
        for name, earlier in self._shards.get("fisher", {}).items():
            fisher[name].add_(earlier, alpha=self.decay)
        path = run.folder.resolve() / state_file.NAME
        shards = [*backend.shards(trainable, fisher).values(), *backend.shards(trainable).values()]
        write = partial(state_file.write, path, self._engine.shapes(), _adapter_base(pl_module.builder))
        backend.feed_rank_zero(write, map(backend.gather, shards))
        self._last = weakref.ref(pl_module), path

    def teardown(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        self._shards = {}
        vars(self).pop("_module", None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": None}  # a copy belongs to no model yet


def _adapter_base(builder: ModelBuilder) -> dict[str, object]:
    """An adapter's weights mean something only on their base model, and at their scale."""
    if not builder.has_adapter:
        return {}
    return {name: value for name, value in builder.identity().items() if name != "model.lora" or value}
