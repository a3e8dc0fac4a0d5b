"""The ordinary runs that a task sequence consists of: each one's model, data, callbacks and trainer.

`num_trained` identifies a model by how many tasks it has been trained on: 0 is the starting model. `task_number` counts
from 1, so training on task number n gives the model with `num_trained` n.

Three methods against forgetting reach from one task to the next. Replay mixes rows of earlier tasks into a later one.
EWC (elastic weight consolidation) penalizes changes to the weights that mattered to earlier tasks. LwF (learning
without forgetting) distils from the model that a task started with, perhaps on the replayed rows.
"""

import copy
import gc
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, Trainer

from lit_ft.callbacks.ewc import state_file
from lit_ft.callbacks.ewc.callback import EWC
from lit_ft.callbacks.lwf import LwF
from lit_ft.common.console import log
from lit_ft.common.options import as_list
from lit_ft.data.base import PlannedData
from lit_ft.modules.causal import CausalLM
from lit_ft.reporting import sequence_file
from lit_ft.runs import generated_replay
from lit_ft.runs.defaults import default_epochs, missing_prediction_writer
from lit_ft.runs.sequence_settings import global_batch_size
from lit_ft.runs.tasks import Task


@dataclass
class TaskRuns:
    """Builds and starts the runs that train on a sequence's tasks and score its models.

    Attributes:
        model: The starting model and the options of every task. It is copied for each task, and never trained itself.
        data: The options of every task's data, copied in the same way.
        tasks: The tasks, in the order of training.
        trainer_options: The arguments of each task's `Trainer`.
        folder: The sequence's folder, which holds the runs' folders.
        world_size: The number of ranks of each run.
        began_with_generated_labels: Whether the sequence is from a release that trained on generated answers as labels.
    """

    model: CausalLM
    data: PlannedData
    tasks: list[Task]
    trainer_options: dict[str, Any]
    folder: Path = field(default=Path(), init=False)
    world_size: int = field(default=1, init=False)
    began_with_generated_labels: bool = field(default=False, init=False)

    @property
    def callbacks(self) -> list[Callback]:
        """The callbacks among the trainer's options, as a list."""
        return as_list(self.trainer_options.get("callbacks"))

    @property
    def uses_generated_replay(self) -> bool:
        """Whether later tasks replay rows that the model generated, in place of the earlier tasks' real rows."""
        return self.data.replay_source == "generated"

    @property
    def lwf_wants_replay(self) -> bool:
        """Whether an LwF among the callbacks distils on the replayed rows."""
        return any(isinstance(callback, LwF) and callback.wants_replay for callback in self.callbacks)

    @property
    def _distills_generated_rows(self) -> bool:
        """Whether generated rows are distilled on, and stay out of the replay memory, whose labels are trained.

        They are in that memory if the user's LwF reads it, or if an earlier release began the sequence so.
        """
        return self.uses_generated_replay and not (self.lwf_wants_replay or self.began_with_generated_labels)

    def run_folder(self, num_trained: int) -> Path:
        """Return the folder of the run that made and scored the model after `num_trained` tasks."""
        return sequence_file.run_folder(self.folder, [task.name for task in self.tasks], num_trained)

    def _build_model(self, num_trained: int) -> CausalLM:
        """Return a new module that loads the model as it was after `num_trained` tasks."""
        gc.collect()  # a trainer and its model refer to each other, and the last task's must be freed first
        objective = copy.copy(self.model.arguments["objective"])  # an objective may hold on to a task's model
        if num_trained == 0:
            return self.model.changed(objective=objective)

        # For a model trained from scratch, `config` describes the whole architecture, and the export has that already.
        config = self.model.arguments["config"] if self.model.spec.source.pretrained else None
        return self.model.changed(
            pretrained=self.run_folder(num_trained) / "model",
            revision=None,
            tokenizer=None,
            config=config,
            objective=objective,
        )

    def build_trainer(self, task_number: int) -> Trainer:
        """Return a new `Trainer` for one task's run, with copies of the callbacks.

        With `task_number` 0, it is the trainer that scores the starting model.
        """
        options: dict[str, Any] = copy.deepcopy({**self.trainer_options, "callbacks": self.callbacks})
        callbacks = options["callbacks"]
        callbacks += missing_prediction_writer(callbacks)
        for callback in list(callbacks):
            if isinstance(callback, EWC) and task_number > 1:  # it goes on from the state that the last task saved
                callback.reference = None
                callback.state = self.run_folder(task_number - 1) / state_file.NAME
            if isinstance(callback, LwF) and callback.wants_replay and not self._replay_sets(task_number):
                callbacks.remove(callback)  # there are no replayed rows to distil on yet
        if self._distills_generated_rows and (files := self.earlier_sets(task_number)):
            step_size = global_batch_size(self.data, options, self.world_size)
            share = cast(float, self.data.replay_share)  # the data module refuses generated replay without one
            callbacks.append(generated_replay.build_distillation(files, share, step_size))

        options["max_epochs"] = default_epochs(options)
        options.setdefault("logger", False)
        options["default_root_dir"] = self.run_folder(task_number)
        return Trainer(**options)

    def _build_data(self, **options: object) -> PlannedData:
        """Return a copy of the data module with `options` changed, for one task's run."""
        if self.uses_generated_replay:
            options["replay_source"] = "examples"  # to one run, the generated rows are an ordinary file
        return self.data.changed(**options)

    def _replay_sets(self, task_number: int) -> dict[str, object]:
        """Return the sets of a task's replay memory, by name: the user's, and perhaps the earlier tasks'."""
        sets = _as_named_sets(self.data.sources["replay"], "reference")
        return sets if self._distills_generated_rows else sets | self.earlier_sets(task_number)

    def earlier_sets(self, task_number: int) -> dict[str, object]:
        """Return the real or generated rows of the tasks before this one, by name, or none if replay is turned off."""
        sets: dict[str, object] = {}
        if self.data.replay_share is None and not self.lwf_wants_replay:
            return sets

        earlier_tasks = self.tasks[: max(0, task_number - 1)]
        for earlier_number, task in enumerate(earlier_tasks, 1):
            if self.uses_generated_replay:
                sets[task.name] = str(self.run_folder(earlier_number) / generated_replay.FILE_NAME)
            else:
                sets[task.name] = str(task.folder)
        return sets

    def generate_replay(self, task_number: int) -> None:
        """Have a finished task's model write the rows that later tasks replay, if they are wanted and still missing."""
        if not self.uses_generated_replay or task_number == 0:
            return
        run_folder = self.run_folder(task_number)
        if (run_folder / generated_replay.FILE_NAME).exists():
            return

        model = self._build_model(num_trained=task_number)
        data = self._build_data()
        data.connect(model)
        [train_set] = data.read(self.tasks[task_number - 1].as_set(), "train")
        generated_replay.write(run_folder, train_set, model, data, self.trainer_options)

    def train(self, task_number: int) -> None:
        """Train the previous task's model on this task, from the run's last checkpoint if it has one."""
        task = self.tasks[task_number - 1]
        log.info(f"\nTask {task_number} of {len(self.tasks)}: {task.name}")

        val_sets = _as_named_sets(self.data.sources["val"], "val")
        if task.has("val") and not self.data.val_split:
            val_sets |= task.as_set()

        replay_sets = self._replay_sets(task_number)
        replay_share = self.data.replay_share
        if not replay_sets:
            replay_share = None
        elif replay_share is None and self.data.sources["replay"] is None:
            replay_share = 0.0  # only LwF reads the earlier tasks' rows

        data = self._build_data(
            train=task.as_set(), val=val_sets or None, replay=replay_sets or None, replay_share=replay_share
        )
        trainer = self.build_trainer(task_number)
        trainer.fit(self._build_model(num_trained=task_number - 1), datamodule=data, ckpt_path="last")

    def test(self, num_trained: int, tasks: list[Task], score_on: str) -> Trainer:
        """Score the model after `num_trained` tasks on the `score_on` files of `tasks`, and return the trainer."""
        test_sets = {task.name: task.files(score_on) for task in tasks}
        data = self._build_data(test=test_sets, val=None, replay=None, replay_share=None)
        trainer = self.build_trainer(num_trained)
        trainer.test(self._build_model(num_trained), datamodule=data, verbose=False)
        return trainer


def _as_named_sets(sets: Any, default_name: str) -> dict[str, object]:
    """Return the value of a data option, such as `data.val`, as a new map from name to set.

    The tasks' sets can then be added to it. Sets without a name get `default_name`, with a number if there are several.
    """
    if sets is None or type(sets) is dict:  # a subclass of dict, such as a `DatasetDict`, is one set
        return dict(sets or {})
    is_list_of_sets = isinstance(sets, list | tuple) and not isinstance(sets[0], Mapping)  # or else a list of rows
    if is_list_of_sets:
        return {f"{default_name}_{number}": source for number, source in enumerate(sets, 1)}
    return {default_name: sets}
