"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), in its online form (Schwarz et al., 2018).

A task is one fit in a series on different data. "Online" means that one Fisher and one anchor stand for all earlier
tasks. `backend.master(parameter)` is this rank's shard of the weights that the optimizer updates.
"""

import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

from lit_ft.callbacks.early_stop import EarlyStopWithRestart
from lit_ft.callbacks.ewc import state_file
from lit_ft.callbacks.ewc.examples import answered_batches, scored_batches
from lit_ft.callbacks.ewc.fisher import estimate_fisher
from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError, check_choice, check_shapes
from lit_ft.compute.engine import Engine
from lit_ft.data.sets import SequenceSet, sample_across_sets
from lit_ft.models.classifier.layers import output_layers
from lit_ft.models.spec import ModelSpec
from lit_ft.modules.causal import CausalLM
from lit_ft.parallel import Shard
from lit_ft.training.extension import Extension
from lit_ft.training.run import callbacks_of, run_of

_PENALTY_METRIC = "train/ewc"
_ROUNDING_DISTANCE = 0.01
"""A distance from the anchor, relative to the anchor's norm, that is more than rounding to 16 bits explains."""
_UNSTABLE_GROWTH = 100
"""A penalty this many times the first step's penalty and loss means that the run is diverging."""


class _FinishedFit(NamedTuple):
    """A fit that the callback has served: the module that was trained, and the state file that was written."""

    module: weakref.ref[CausalLM]
    state_path: Path


class EWC(Extension, Callback):
    """Hold the weights that mattered before near their old values, with the penalty `strength / 2 × Σ F (θ − θ*)²`.

    `F` is the diagonal Fisher information, or how much each weight mattered. `θ*`, the anchor, is its old value.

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

    guard_name = "EWC"
    weight_copies = 2
    """For the memory estimate: the Fisher and the anchor. The Fisher of this task reuses the gradients' memory."""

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
        self.strength = strength
        self.reference = reference
        self.state = state
        self.examples = examples
        self.labels = labels
        self.decay = decay

        self._shards: dict[str, dict[str, Tensor]] = {}
        """Under `fisher` and `anchor`, this rank's shards by parameter name. Empty while nothing is protected."""
        self._last_fit: _FinishedFit | None = None

    def setup(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        """Refuse a fit that EWC can't serve, then open the state file or read the reference data."""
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
        head = pl_module.spec.score_head
        if head is not None and head.problem == "reward" and self.labels == "empirical":
            raise UsageError("One side of a pair has no label of its own. For a reward model, use EWC.labels=sampled.")

        state_path = self._state_path_for(pl_module)
        self._state_file = None if state_path is None else state_file.EWCStateFile(Path(state_path))
        self._reference_sets: list[SequenceSet] = []
        if self._state_file is not None:
            self._state_file.check_model(_adapter_identity(pl_module.spec))
            self._state_file.check_classes(head.labels if head else ())
        elif self.reference is not None:
            self._reference_sets = run_of(trainer).data.read_reference(self.reference, "EWC.reference")

    def _state_path_for(self, module: CausalLM) -> str | Path | None:
        """Return the state file of this callback's last fit if that trained `module`, or else the `state` option.

        So a second `fit` of the same module, with the same callback, protects what the first one learnt.
        """
        if self._last_fit is not None and self._last_fit.module() is module:
            return self._last_fit.state_path
        return self.state

    @property
    def _engine(self) -> Engine:
        return self._module.engine

    def state_dict(self) -> dict[str, dict[str, Shard]]:
        """Return this rank's shards of the Fisher and the anchor, for a checkpoint."""
        return {
            kind: self._engine.backend.shards(self._engine.trainable(), tensors)
            for kind, tensors in self._shards.items()
        }

    def load_state_dict(self, state_dict: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Restore the Fisher and the anchor from a checkpoint."""
        self._load_shards(state_dict, "The checkpoint's EWC state")

    def _load_shards(self, whole_state: Mapping[str, Mapping[str, Tensor]], origin: str | Path) -> None:
        """Copy this rank's shards out of the whole Fisher and anchor. `origin` names their source in an error."""
        engine = self._engine
        backend = engine.backend
        for kind, tensors in whole_state.items():
            check_shapes(origin, tensors, engine.shapes())
            self._shards[kind] = {
                name: backend.shard_of(parameter, tensors[name]).to(backend.master(parameter), copy=True)
                for name, parameter in engine.trainable().items()
            }

    def on_fit_start(self, trainer: Trainer, pl_module: CausalLM) -> None:
        """Load the Fisher and the anchor from the state file, or compute them from the reference data."""
        if self._shards:  # a checkpoint has supplied them
            return
        if self._state_file is not None:
            stored = self._state_file.load_tensors()
            self._load_shards({kind: self._with_new_classes(stored[kind]) for kind in stored}, self._state_file.path)
            self._warn_if_far_from_anchor(self._state_file.path)
        elif self._reference_sets:
            fisher = self._estimate_fisher(trainer, self._reference_sets)
            self._shards = {"fisher": fisher, "anchor": self._fp32_weights(copy=True)}

    def _with_new_classes(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a stored Fisher or anchor with zeros for the classes that a classifier's head has gained since."""
        grown = dict(tensors)
        if self._engine.spec.generates:
            return grown

        output_parameters = set(output_layers(self._engine.loaded.model)[-1].parameters())
        shapes = self._engine.shapes()
        for name, parameter in self._engine.trainable().items():
            if parameter in output_parameters and name in tensors:
                stored = tensors[name]
                new_classes = shapes[name][0] - len(stored)
                grown[name] = torch.cat([stored, stored.new_zeros(new_classes, *stored.shape[1:])])
        return grown

    def _warn_if_far_from_anchor(self, state_path: Path) -> None:
        """Warn if the model does not start from the weights that the state file was written for."""
        weights = self._fp32_weights(copy=False)
        squared_norms = []  # (parameters, 2): of the distance from the anchor, and of the anchor
        for name, anchor in self._shards["anchor"].items():
            squared_distance = float((weights[name] - anchor).square().sum())
            squared_norms.append([squared_distance, float(anchor.square().sum())])
        distance, anchor_norm = self._engine.backend.all_reduce(torch.tensor(squared_norms).sum(0)).sqrt().tolist()

        if distance > _ROUNDING_DISTANCE * anchor_norm:
            log.warning(
                f"The model does not start from the weights of {state_path}, and EWC will pull it towards them. "
                "To go on from that run, give its model/ folder as model.pretrained."
            )

    def _fp32_weights(self, copy: bool) -> dict[str, Tensor]:
        """Return this rank's shards of the trained weights in fp32, by name. Without `copy` they may be views."""
        backend = self._engine.backend
        return {
            name: backend.master(parameter).to(torch.float32, copy=copy)
            for name, parameter in self._engine.trainable().items()
        }

    def _estimate_fisher(self, trainer: Trainer, sets: list[SequenceSet]) -> dict[str, Tensor]:
        """Estimate the Fisher from a seeded sample of `sets`, and return this rank's shards of it."""
        data = run_of(trainer).data
        samples = sample_across_sets(sets, self.examples, data.seed)
        log.info(f"Estimating the Fisher from {format_count(sum(map(len, samples)), 'example')}.")

        sampling = self._module.objective.sampling
        batches_by_set = [
            answered_batches(data, sample, self._engine, sampling)
            if sampling and sample.kind == "prompts"
            else scored_batches(data, sample)
            for sample in samples
        ]
        return estimate_fisher(self._engine, chain(*batches_by_set), sample_labels=self.labels == "sampled")

    def on_before_backward(self, trainer: Trainer, pl_module: CausalLM, loss: Tensor) -> None:
        """Have the penalty's gradient added once in each optimizer step, with its last micro-batch."""
        if self._shards and self.strength and run_of(trainer).loop.is_last_micro_batch:
            pl_module.step.add_penalty("ewc", self._penalty_and_gradient)

    def _penalty_and_gradient(self, name: str, parameter: nn.Parameter) -> tuple[Tensor, Tensor]:
        """Compute the scalar penalty of this rank's shard of a parameter, and its gradient in the shard's shape."""
        displacement = self._engine.backend.master(parameter) - self._shards["anchor"][name]
        grad = (displacement * self._shards["fisher"][name]).mul_(self.strength)
        penalty = displacement.flatten() @ grad.flatten() / 2
        return penalty, grad

    def between_steps(self, trainer: Trainer) -> None:
        """End the run with an error if the penalty is exploding and no callback will roll the run back.

        Under plain SGD, a weight whose strength × Fisher × learning rate is above 2 overshoots further in every step.
        lit-ft's training loop calls this hook between two optimizer steps.
        """
        logged = run_of(trainer).history.records
        first_step = next((metrics for metrics in logged[:3] if _PENALTY_METRIC in metrics), None)
        if first_step is None:
            return

        limit = _UNSTABLE_GROWTH * max(1.0, first_step[_PENALTY_METRIC], first_step["train/loss"])
        penalty = logged[-1].get(_PENALTY_METRIC, 0)
        if penalty > limit and not _can_roll_back(trainer):
            raise UsageError(
                f"EWC is unstable: its penalty has grown to {penalty:.3g} by step {trainer.global_step}, "
                "because each step overshoots the old weights. Lower EWC.strength or model.optim.lr, or use adamw."
            )

    def on_train_end(self, trainer: Trainer, pl_module: CausalLM) -> None:
        """Add this task's Fisher to the decayed earlier one, and save it with the final weights as the anchor."""
        run = run_of(trainer)
        backend = self._engine.backend
        trainable = self._engine.trainable()
        if not run.keeps_files:
            return

        fisher = self._estimate_fisher(trainer, run.data.sets["train"])
        for name, earlier_fisher in self._shards.get("fisher", {}).items():
            fisher[name].add_(earlier_fisher, alpha=self.decay)

        path = run.folder.resolve() / state_file.NAME
        fisher_shards = backend.shards(trainable, fisher).values()
        anchor_shards = backend.shards(trainable).values()
        whole_tensors = map(backend.gather, [*fisher_shards, *anchor_shards])  # lazy: one is gathered at a time
        head = pl_module.spec.score_head
        identity = _adapter_identity(pl_module.spec) | ({state_file.CLASSES: list(head.labels)} if head else {})
        write = partial(state_file.write, path, self._engine.shapes(), identity)
        backend.feed_rank_zero(write, whole_tensors)
        self._last_fit = _FinishedFit(weakref.ref(pl_module), path)

    def teardown(self, trainer: Trainer, pl_module: CausalLM, stage: str) -> None:
        """Release the Fisher, the anchor and the module."""
        self._shards = {}
        vars(self).pop("_module", None)

    def __getstate__(self) -> dict[str, object]:
        """Return the attributes to pickle or copy, without the last fit: a copy belongs to no model yet."""
        return {**vars(self), "_last_fit": None}


def _can_roll_back(trainer: Trainer) -> bool:
    return any(isinstance(callback, EarlyStopWithRestart) for callback in callbacks_of(trainer))


def _adapter_identity(spec: ModelSpec) -> dict[str, object]:
    """Return the model options that a later run must match to use the state file, or none if there is no adapter.

    A LoRA adapter's Fisher and anchor hold only on the same base model, and at the same LoRA scale. `model.lora` is
    left out where it is unset, as it is when the adapter is loaded from a folder.
    """
    if not spec.has_adapter:
        return {}
    identity = replace(spec, score_head=None).identity()  # a classifier may gain classes
    return {option: value for option, value in identity.items() if option != "model.lora" or value}
