"""Train on tasks in turn, with every task scored before the first and after each.

Each task is an ordinary run that starts from the export of the one before. So a task sequence holds nothing in memory
between tasks, and what is left to do follows from `sequence.json` alone.

`num_trained` identifies a model by how many tasks it has been trained on: 0 is the starting model.
"""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lit_ft.callbacks.ewc.callback import EWC
from lit_ft.callbacks.lwf import LwF
from lit_ft.common.console import format_table, log
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.files import atomic, write_text
from lit_ft.data.base import PlannedData
from lit_ft.modules.causal import CausalLM
from lit_ft.objectives.recover import Recover
from lit_ft.parallel import backend_for
from lit_ft.reporting import report, sequence_file, summary
from lit_ft.reporting.folder import holds_a_run, lock_folder, new_folder
from lit_ft.runs import generated_replay
from lit_ft.runs.sequence_metric import check_metric, check_scored_set, is_metric
from lit_ft.runs.sequence_settings import Settings, changed_settings, collect_settings
from lit_ft.runs.task_runs import TaskRuns
from lit_ft.runs.tasks import Task, find_tasks
from lit_ft.training.run import run_of
from lit_ft.training.score_files import scores_with_rows

TaskScores = dict[str, dict[str, float]]
"""One model's scores, by the name of the task and then of the metric."""

_USE_ANOTHER_FOLDER = "Set another trainer.default_root_dir."


def run_sequence(
    model: CausalLM,
    data: PlannedData,
    tasks: Sequence[str | Path] | Mapping[str, str | Path],
    *,
    metric: str = "exact_match",
    score_on: Literal["test", "val"] = "test",
    ckpt_path: Literal["last"] | None = None,
    **trainer: Any,
) -> dict[str, Any]:
    """Train on each task in turn, and return what `sequence.json` holds.

    In a folder that holds the same sequence, it goes on from where that stopped, and adds any tasks that are new.

    Args:
        model: The starting model and the options of every task. This object is not trained.
        data: The options of every task's data. It names no sets, except perhaps `val` and `replay`.
        tasks: Folders with `train.*`, `test.*` and perhaps `val.*`, or a map from name to folder.
        metric: `exact_match`, `rouge_l`, `token_accuracy`, or a name in the model's `metrics`. On preference rows,
            also `chosen_log_prob`, and `reward_accuracy` or `reward_margin` if the objective has no reference.
            Under `GRPO`, also `reward`, or `reward_<name>` for one of its rewards. For a `SequenceClassifier`, the
            default stands for `accuracy`, and there are `macro_f1` and `correlation`.
        score_on: Which of each task's files is scored. Use `val` while you tune.
        ckpt_path: With `last`, the sequence goes on even if the options have changed.
        trainer: The arguments of each task's `Trainer`. `default_root_dir` is the sequence's folder.
    """
    runs = TaskRuns(model, data, find_tasks(tasks, score_on), trainer)
    return TaskSequence(runs, metric, score_on).run(ckpt_path)


@dataclass
class TaskSequence:
    """A continual-learning run, which trains on each task in turn and scores all tasks after each.

    Attributes:
        runs: The tasks, with the options of the runs that train on them and score them.
        metric: The name of the score that the score matrix holds.
        score_on: Which of each task's files is scored: `test` or `val`.
        config: The text of `config.yaml`, if the command line has one.
        measured: The scores so far, indexed by the number of tasks that the model had been trained on.
    """

    runs: TaskRuns
    metric: str
    score_on: str
    config: str | None = None
    measured: list[TaskScores] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        """Where everything is written. `run` chooses it."""
        return self.runs.folder

    def run(self, ckpt_path: str | None) -> dict[str, Any]:
        """Do the training and scoring that the folder still lacks, and return what `sequence.json` holds.

        With `ckpt_path="last"`, a stopped sequence goes on even if its options have changed.
        """
        if not self.runs.model.spec.generates and self.metric == "exact_match":
            self.metric = "accuracy"
        self._check_options(ckpt_path)
        self._check_task_data()
        self._digests = [task.digest(self.score_on) for task in self.runs.tasks]
        self.runs.folder = self._choose_folder()

        with lock_folder(self.folder) if self._is_rank_zero() else nullcontext():
            self._load_progress(allow_changed_options=ckpt_path is not None)
            self._train_and_score()
            if self._is_rank_zero():
                self._write_results()
                self._copy_last_outputs()
                self._log_results()
            return self._results()

    def _train_and_score(self) -> None:
        """Train each model of the sequence that has no scores yet, and take every score that is missing."""
        for num_trained in range(len(self.runs.tasks) + 1):
            if num_trained == len(self.measured):
                if num_trained > 0:
                    self.runs.generate_replay(task_number=num_trained - 1)
                    self.runs.train(task_number=num_trained)
                self.measured.append({})
            if unscored_tasks := self._unscored_tasks(self.measured[num_trained]):
                self._score(num_trained, unscored_tasks)

    def _unscored_tasks(self, scores: TaskScores) -> list[Task]:
        """Return the tasks for which one model's `scores` lack the sequence's metric."""
        return [task for task in self.runs.tasks if self.metric not in scores.get(task.name, {})]

    def _check_options(self, ckpt_path: str | None) -> None:
        """Raise a `UsageError` for an option that a task sequence can't work with."""
        options = self.runs.trainer_options
        check_choice("score_on", self.score_on, ("test", "val"))
        if ckpt_path not in (None, "last") or (ckpt_path and not options.get("default_root_dir")):
            raise UsageError("A sequence resumes with ckpt_path=last and its trainer.default_root_dir.")

        objective = self.runs.model.objective
        if isinstance(objective, Recover):
            raise UsageError("Recover repairs one trained model. Run it with `lit-ft fit` on the sequence's result.")
        check_metric(self.runs.model, self.metric)

        if not self.runs.model.spec.generates and (self.runs.uses_generated_replay or self.runs.lwf_wants_replay):
            raise UsageError("Generated replay and LwF need a model that generates. Use EWC, or replay real rows.")
        if not isinstance(self.runs.model.spec.source.pretrained, str | None):
            raise UsageError("Each task loads the model anew. Give model.pretrained as a name or a folder.")
        if self.runs.model.spec.exports_merged and any(isinstance(callback, EWC) for callback in self.runs.callbacks):
            raise UsageError(
                "This model's adapter is merged after each task, so EWC can't hold it. Start from an export."
            )
        for stage in ("train", "test", "predict"):
            if self.runs.data.sources[stage] is not None:
                raise UsageError(f"A sequence takes its sets from the tasks. Remove data.{stage}.")
        if options.get("barebones") or options.get("fast_dev_run") or options.get("enable_checkpointing") is False:
            raise UsageError(
                "A sequence needs each task's files and checkpoints. Remove the option that turns them off."
            )

    def _check_task_data(self) -> None:
        """Read every task's files, so that a bad row in the last task is reported before the first is trained."""
        for task in self.runs.tasks:
            data = self.runs.data.changed(replay=None)
            data.connect(self.runs.model)
            stages = [stage for stage in ("train", "val", "test") if task.has(stage)]
            sets = {stage: data.read(task.as_set(), stage)[0] for stage in stages}

            is_replayed = task is not self.runs.tasks[-1] and task.name in self.runs.earlier_sets(len(self.runs.tasks))
            if is_replayed:
                data.replay_sample(sets["train"])  # called only for the errors that it may raise
                if self.runs.uses_generated_replay:
                    generated_replay.check(sets["train"], self.runs.model)

            check_scored_set(self.runs.model, self.metric, task.name, sets[self.score_on])

    def _choose_folder(self) -> Path:
        """Return the folder that the user named, or a new one, and note the runs' number of ranks."""
        backend = backend_for(self.runs.build_trainer(0))
        if backend.forks:
            raise UsageError("A sequence can't fork for each task. Run it as a script or a command, with strategy ddp.")
        self.runs.world_size = backend.world_size

        if root_dir := self.runs.trainer_options.get("default_root_dir"):
            return Path(root_dir)
        if self.runs.world_size > 1:
            raise UsageError(
                "On several ranks, a sequence needs a folder that all share. Set trainer.default_root_dir."
            )
        return new_folder()

    def _load_progress(self, allow_changed_options: bool) -> None:
        """Take over the scores that the folder holds, after checking that they belong to the same tasks and options."""
        if not (self.folder / sequence_file.NAME).exists():
            if holds_a_run(self.folder):
                raise UsageError(f"{self.folder} holds a run. {_USE_ANOTHER_FOLDER}")
            return

        stored = sequence_file.read(self.folder)
        stored_tasks = stored["tasks"]
        if stored_tasks != self._task_names[: len(stored_tasks)] or stored["score_on"] != self.score_on:
            raise UsageError(
                f"{self.folder} holds the sequence {', '.join(stored_tasks)}, scored on {stored['score_on']}. "
                f"To extend it, list those tasks first. Or: {_USE_ANOTHER_FOLDER}"
            )
        for task, stored_digest, digest in zip(self.runs.tasks, stored["digests"], self._digests, strict=False):
            if stored_digest != digest:
                raise UsageError(
                    f"The files of {task.folder} have changed since {self.folder} began. {_USE_ANOTHER_FOLDER}"
                )

        for callback in self.runs.callbacks:
            # A sequence that `-c keep` of an earlier release began goes on with the rows that it had.
            if isinstance(callback, LwF) and callback.wants_questions:
                callback.reference = "self" if stored["settings"].get("LwF.reference") == "self" else callback.reference

        changed = changed_settings(stored["settings"], self._settings())
        added = {name.partition(".")[0] for name in changed if name not in stored["settings"]}
        changed_in_place = [name for name in changed if name in stored["settings"]]
        if added and not changed_in_place and not stored.get("recipes_add_up"):
            # Under the release that began this sequence, a later recipe dropped an earlier one's callbacks.
            log.warning(f"{self.folder} began without {' and '.join(sorted(added))}, and goes on with it.")
        elif changed:
            refusal = f"{self.folder} holds a sequence with another {changed[0]}. {_USE_ANOTHER_FOLDER}"
            if "model.pretrained" in changed:
                raise UsageError(refusal)
            if not allow_changed_options:
                raise UsageError(f"{refusal} Or, for the tasks that are left, use ckpt_path=last.")
        self.measured = stored["measured"]
        # The releases that trained on such labels didn't write this key.
        had_generated_labels = stored.get("generated_labels", True)
        self.runs.began_with_generated_labels = self.runs.uses_generated_replay and had_generated_labels

    @property
    def _task_names(self) -> list[str]:
        return [task.name for task in self.runs.tasks]

    def _settings(self) -> Settings:
        """Return the options that decide the result, as `sequence.json` stores them."""
        return collect_settings(self.runs.model, self.runs.data, self.runs.trainer_options, self.runs.world_size)

    def _is_rank_zero(self) -> bool:
        """Return whether this process is the one that writes files, which only a `Trainer` can tell."""
        return self.runs.build_trainer(0).is_global_zero

    def _score(self, num_trained: int, tasks: list[Task]) -> None:
        """Score the model after `num_trained` tasks on `tasks`, and save the scores to `sequence.json`."""
        trainer = self.runs.test(num_trained, tasks, self.score_on)
        task_scores = summary.by_set(run_of(trainer).scores)
        for task in tasks:
            choices = [name for name in task_scores.get(task.name, {}) if is_metric(self.runs.model, name)]
            check_choice(f"metric, for the task {task.name}", self.metric, choices)
        self.measured[num_trained].update(task_scores)
        log.info(summary.format_score_table("test", scores_with_rows(run_of(trainer), "test")))
        backend_for(trainer).on_rank_zero(self._write_results)

    def _results(self) -> dict[str, Any]:
        """Return the contents of `sequence.json`: the score matrix, its summary figures, and what a resume needs."""
        score_matrix = [  # (fully scored models, tasks)
            [round(scores[task.name][self.metric], 6) for task in self.runs.tasks]
            for scores in self.measured
            if not self._unscored_tasks(scores)
        ]
        return {
            "tasks": self._task_names,
            "metric": self.metric,
            "score_on": self.score_on,
            "scores": score_matrix,
            **sequence_file.compute_summary_metrics(score_matrix),
            "measured": self.measured,
            "digests": self._digests,
            "settings": self._settings(),
            "recipes_add_up": True,
            "generated_labels": self.runs.began_with_generated_labels,
        }

    def _write_results(self) -> None:
        """Write `config.yaml`, `sequence.json` and the report, with the scores so far."""
        if self.config is not None:
            write_text(self.folder / "config.yaml", self.config)
        sequence_file.write(self.folder, self._results())
        report.write_report(self.folder)

    def _copy_last_outputs(self) -> None:
        """Copy the last task's model and predictions to the top of the sequence's folder."""
        last_run = self.runs.run_folder(len(self.runs.tasks))
        for name in ("model", "predictions"):
            if (last_run / name).is_dir():
                with atomic(self.folder / name) as draft:
                    shutil.copytree(last_run / name, draft)

    def _log_results(self) -> None:
        """Show the score matrix, its summary figures, and where the model and the report are."""
        results = self._results()
        labels = ["the start", *self._task_names]
        table_lines = [
            [label, *map(summary.number, scores)] for label, scores in zip(labels, results["scores"], strict=True)
        ]
        figures = [
            f"{name.replace('_', ' ')} {results[name]:.3f}"
            for name in sequence_file.SUMMARY_METRICS
            if results[name] is not None
        ]
        lines = [
            f"\n{self.metric}:",
            format_table(["after", *self._task_names], table_lines),
            ", ".join(figures),
            f"Model:  {self.folder / 'model'}",
            f"Report: {self.folder / 'report.html'}",
        ]
        log.info("\n".join(lines))
