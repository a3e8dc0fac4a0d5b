"""The base class of data modules, which plans the steps of a run and builds the loaders of its sets.

The *plan* says which examples make up each optimizer step. `StagedData` has the options and the sets.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, cast

from transformers import TrainerState

from lit_ft.common.batch import Batch, Encoded
from lit_ft.data.sampling.collate import Collator, pad_left, pad_right
from lit_ft.data.sampling.loaders import Concatenated, EvalLoader, LoaderConfig, StepShare, TrainLoader
from lit_ft.data.sampling.plan import Plan
from lit_ft.data.sets import SequenceSet
from lit_ft.data.staged import HasInputSpec, StagedData
from lit_ft.objectives.objective import Objective, PromptContents
from lit_ft.parallel import PlannedStrategy

_DEFAULT_REPLAY_SHARE = 0.25
_ROWS_SCORED_AT_ONCE = 256


class StepPreparer(Protocol):
    """The training step, as a loader sees it."""

    def prepare(self, share: StepShare, step: int) -> list[Batch]:
        """Turn this rank's part of a step into micro-batches, through the objective. All ranks call this together."""


class TrainedModule(HasInputSpec, Protocol):
    """What the loaders need of the module that a trainer runs."""

    objective: Objective
    step: StepPreparer
    """It exists once a fit has built its optimizer."""


class PlannedData(StagedData):
    """The base class of our data modules, in which a seed decides the examples of every optimizer step."""

    @property
    def _trained_module(self) -> TrainedModule:
        """The connected model, as the loaders see it."""
        return cast(TrainedModule, self.model)

    @property
    def _replay_share(self) -> float:
        """The share of each step that is replayed, which is 0 if there is nothing to replay."""
        if not self.sets.get("replay"):
            return 0
        return _DEFAULT_REPLAY_SHARE if self.replay_share is None else self.replay_share

    @property
    def eval_rows(self) -> int:
        """The number of rows in one rank's batch of an evaluation.

        A classifier's rows are often too short for a training batch to keep a device busy, so it takes many, in as
        many passes as memory needs. Within a fit, the memory is planned for the training's batches.
        """
        is_fit = self.trainer is None or self.trainer.state.fn == "fit"
        takes_many = self.spec.scored is not None and not is_fit
        return self.eval_batch_size or (max(self.batch_size, _ROWS_SCORED_AT_ONCE) if takes_many else self.batch_size)

    def connect(self, model: HasInputSpec, default_tokenizer: str | None = None) -> None:
        """Learn what encoding needs to know of a model, and which tools its objective offers in prompts."""
        super().connect(model, default_tokenizer)
        if self.spec.rows == "prompts":
            offered_tools = self._trained_module.objective.offered_tools(self.spec.tokenizer)
            self.spec = replace(self.spec, offered_tools=offered_tools)

    def plan(self, step_size: int) -> Plan:
        """Return the order of the training and replay examples, for steps of this many over all ranks."""
        sets = self.sets["train"]
        return Plan(
            sizes=[len(data) for data in sets],
            step_size=step_size,
            seed=self.seed,
            shuffle=self.shuffle,
            weights=[self.weights[data.name] for data in sets] if self.weights else None,
            replay_size=sum(map(len, self.sets.get("replay", []))),
            replay_share=self._replay_share,
            steps_per_batch=self._trained_module.objective.steps_per_batch,
        )

    def train_dataloader(self) -> TrainLoader:
        """Return the loader of this rank's micro-batches."""
        assert self.trainer is not None
        config = self.loader_config(self.batch_size, self.trainer.accumulate_grad_batches)
        plan = self.plan(config.batch_size * config.micro_batches * config.ranks)

        # Under sequence parallelism, the ranks that split the same sequences load as one, with the examples of all.
        sharing = self.spec.sequence_parallel
        config = replace(
            config,
            batch_size=config.batch_size * sharing,
            rank=config.rank // sharing,
            ranks=max(1, config.ranks // sharing),
        )
        sets = [*self.sets["train"], *self.sets.get("replay", [])]
        loader = self.train_loader(sets, plan, self.with_objective_hooks(config), self.train_collator or pad_right)
        if (previous := self._reloaded_loader()) is not None:
            loader.take_over(previous)
        return loader

    def _reloaded_loader(self) -> TrainLoader | None:
        """Return the run's training loader, if `trainer.reload_dataloaders_every_n_epochs` is to replace it."""
        assert self.trainer is not None
        is_reload = getattr(self.trainer, "reload_dataloaders_every_n_epochs", 0) and self.trainer.global_step > 0
        loader = self.trainer.train_dataloader
        return loader if is_reload and isinstance(loader, TrainLoader) else None

    def train_loader(
        self, sets: Sequence[SequenceSet], plan: Plan, config: LoaderConfig, collator: Collator
    ) -> TrainLoader:
        """Build the training loader. A subclass may build another kind."""
        return TrainLoader(sets, plan, config, collator, self.streams)

    def with_objective_hooks(self, config: LoaderConfig) -> LoaderConfig:
        """Return a loader's config with the objective's `counts` and `prepare_step`, if it overrides either."""
        objective = self._trained_module.objective
        if objective.prepares_steps and config.workers:
            name = type(objective).__name__
            self._log_once(f"{name} prepares each step in this process, so data.num_workers serves evaluation alone.")
        return replace(
            config,
            count_group=objective.counts if objective.has_own_counts else None,
            prepare_step=self._prepare_step if objective.prepares_steps else None,
        )

    def _prepare_step(self, share: StepShare) -> list[Batch]:
        """Return this rank's micro-batches of the coming step, as the objective prepares them.

        Lightning asks for a batch only once the step before it has been taken, so the weights are the present ones.
        """
        assert self.trainer is not None
        if not self.trainer.training:  # someone is looking at the batches, and the model must not run for that
            return share.as_planned()
        return self._trained_module.step.prepare(share, self.trainer.global_step)

    def val_dataloader(self) -> list[EvalLoader]:
        """Return a loader for each validation set."""
        return [self.eval_loader(data, "val") for data in self.sets["val"]]

    def test_dataloader(self) -> list[EvalLoader]:
        """Return a loader for each test set."""
        return [self.eval_loader(data, "test") for data in self.sets["test"]]

    def predict_dataloader(self) -> list[EvalLoader]:
        """Return a loader for each set of prompts."""
        return [self.eval_loader(data, "predict") for data in self.sets["predict"]]

    def eval_loader(self, data: SequenceSet, stage: str = "val") -> EvalLoader:
        """Return a loader of a set's prompts and, unless the stage is `predict`, of its sequences to score."""
        config = self.loader_config(self.eval_rows)
        collator = None
        if stage != "predict" or self.spec.scored is not None:
            collator = self.eval_collator or pad_right
            objective = self._trained_module.objective
            if objective.has_own_counts and data.kind == objective.rows:
                config.count_group = objective.counts

        loader = EvalLoader(data, config, collator, self.test_collator or pad_left)
        loader.max_running = self.eval_batch_size
        loader.gives_groups = self.spec.scored is not None
        loader.limit = getattr(self.trainer, f"limit_{stage}_batches")
        return loader

    def example_loader(self, data: SequenceSet) -> EvalLoader:
        """Return a loader that gives each of a set's sequences once, in batches that are collated as in training."""
        return EvalLoader(data, self.loader_config(self.batch_size), self.train_collator or pad_right, None)

    def all_batches(self, kind: str) -> Iterator[Batch]:
        """Return this rank's batches of all the rows of one kind, such as `pairs`, that a run or later test scores.

        A preference loss with `precompute` scores them with the starting model before the first step.
        """
        sets = [data for stage_sets in self.sets.values() for data in stage_sets if data.lengths.any()]
        if "test" not in self.sets:  # by the time of a test, the starting weights are gone
            sets += self.read(self.sources["test"], "test")

        loaders = (self.example_loader(data) for data in sets if data.kind == kind)
        yield from (batch.scored for loader in loaders for batch in loader if batch.scored)

    def replayed_prompt(self, number: int) -> Encoded | None:
        """Return a row of the replay memory, around which the numbers wrap, or None if nothing is replayed."""
        if not self._replay_share:
            return None
        memory = Concatenated(self.sets["replay"])
        [prompt] = memory.group_info(number % len(memory), epoch=0).read()
        return prompt

    def prompt_contents(self) -> PromptContents:
        """Return what the loaded sets of prompts have beside the prompts. Of a stream, only the first rows count."""
        sets = [data for stage_sets in self.sets.values() for data in stage_sets if data.kind == "prompts"]
        columns = {name for data in sets for name in data.summary.columns}
        return PromptContents(columns, any(data.has_targets for data in sets))

    def trainer_state(self) -> TrainerState:
        """Return how far the run has come, in the form that TRL gives to reward functions."""
        trainer = self.trainer
        if trainer is None:  # a preview
            return TrainerState(global_step=0, max_steps=1, epoch=0)

        step = trainer.global_step
        state = TrainerState(global_step=step, max_steps=max(step, 1), is_world_process_zero=trainer.is_global_zero)
        if trainer.state.fn == "fit":
            state.max_steps = cast(int, trainer.estimated_stepping_batches)
            state.epoch = step * trainer.accumulate_grad_batches / trainer.num_training_batches
        return state

    @property
    def is_only_planned(self) -> bool:
        """Whether this is `lit-ft plan`'s dry run, which may be for another machine."""
        return self.trainer is not None and isinstance(self.trainer.strategy, PlannedStrategy)

    def run_folder(self) -> Path:
        """Return the run's folder, as an absolute path."""
        assert self.trainer is not None
        return Path(self.trainer.default_root_dir).resolve()

    @property
    def pad_id(self) -> int:
        """The id that batches are padded with: the pad token's, or else the end token's."""
        tokenizer = self.spec.tokenizer
        return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def loader_config(self, batch_size: int, micro_batches: int = 1) -> LoaderConfig:
        """Return the settings of a loader for this rank of the trainer."""
        assert self.trainer is not None
        return LoaderConfig(
            batch_size,
            self.pad_id,
            rank=self.trainer.global_rank,
            ranks=self.trainer.world_size,
            micro_batches=micro_batches,
            workers=self.num_workers,
            vision=self.spec.vision,
        )

    def identity(self) -> dict[str, object]:
        """Return what must stay the same for a run to be resumed.

        A checkpoint stores these values, and a resume compares them with its own.
        """
        return {
            **{f"{stage}_hash": _hash_of_sets(self.sets[stage]) for stage in ("train", "val", "replay")},
            **{f"{name}_hash": _hash_of_sets(stream.sets) for name, stream in self.streams.items()},
            **{f"{stage}_roles_hash": _hash_of_roles(self.sets[stage]) for stage in ("train", "val", "replay")},
            "data.seed": self.seed,
            "data.shuffle": self.shuffle,
            "data.weights": self.weights and [self.weights[data.name] for data in self.sets["train"]],
            "data.replay_share": self._replay_share,
            "model.objective.num_iterations": self._trained_module.objective.steps_per_batch,
        }


def _hash_of_roles(sets: Sequence[SequenceSet]) -> str | None:
    """Return a short hash of what the loss reads of some sets beside their tokens, or None if there is nothing."""
    digests = [data.roles_digest for data in sets]
    return hashlib.sha256(str(digests).encode()).hexdigest()[:16] if any(digests) else None


def _hash_of_sets(sets: Sequence[SequenceSet]) -> str | None:
    """Return a short hash of the tokens of some sets, or None if there are no sets."""
    if not sets:
        return None
    return hashlib.sha256(" ".join(data.fingerprint for data in sets).encode()).hexdigest()[:16]
