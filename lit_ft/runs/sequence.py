"""Training on tasks in turn, with every task scored before the first and after each.

Each task is an ordinary run that starts from the export of the one before. So a sequence holds nothing in memory
between tasks, and what is left to do follows from `sequence.json` alone.
"""

import copy
import gc
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer

from lit_ft.callbacks.ewc import state_file
from lit_ft.callbacks.ewc.callback import EWC
from lit_ft.callbacks.lwf import LwF
from lit_ft.common.console import log, table
from lit_ft.common.errors import UsageError, check_choice
from lit_ft.common.files import atomic, write_text
from lit_ft.common.options import listed, run_seed, to_serializable
from lit_ft.data.base import PlannedData
from lit_ft.modules.causal import CausalLM
from lit_ft.parallel import backend_for
from lit_ft.reporting import folder, report, sequence_file, summary
from lit_ft.runs import generated_replay
from lit_ft.runs.defaults import default_epochs, missing_writer
from lit_ft.runs.tasks import Task, find_tasks
from lit_ft.training.config import arguments_of, is_ours
from lit_ft.training.run import run_of

_COST_ONLY = (
    *("metrics", "batch_size", "image_cache_mb", "num_workers", "cache_dir", "eval_batch_size", "packing"),
    *("pass_tokens", "activation_checkpointing", "activation_offload", "sequence_parallel"),
)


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
        metric: `exact_match`, `rouge_l`, `token_accuracy`, or a name in the model's `metrics`.
        score_on: Which of each task's files is scored. Use `val` while you tune.
        ckpt_path: With `last`, the sequence goes on even if the options have changed.
        trainer: The arguments of each task's `Trainer`. `default_root_dir` is the sequence's folder.
    """
    return TaskSequence(model, data, find_tasks(tasks, score_on), metric, score_on, trainer).run(ckpt_path)


@dataclass
class TaskSequence:
    model: CausalLM
    data: PlannedData
    tasks: list[Task]
    metric: str
    score_on: str
    options: dict[str, Any]
    config: str | None = None
    """The text of `config.yaml`, if the CLI has one."""
    measured: list[dict[str, dict[str, float]]] = field(default_factory=list)
    """For the model after each number of tasks: every score of each task, by name."""

    def run(self, ckpt_path: str | None) -> dict[str, Any]:
        self.folder = Path()
        self._check(ckpt_path)
        self.folder = self._choose_folder()
        with folder.lock_folder(self.folder) if self._trainer(0).is_global_zero else nullcontext():
            return self._run(ckpt_path)

    def _run(self, ckpt_path: str | None) -> dict[str, Any]:
        self._open(may_change=ckpt_path is not None)
        for row in range(len(self.tasks) + 1):
            if row == len(self.measured):
                if row:
                    self._generate_replay(row - 1)
                    self._train(row)
                self.measured.append({})
            if missing := [task for task in self.tasks if not self._is_scored(self.measured[row], task.name)]:
                self._score(row, missing)
        if self._trainer(0).is_global_zero:
            self._finish()
        return self._contents()

    def _is_scored(self, row: dict[str, dict[str, float]], task: str) -> bool:
        return self.metric in row.get(task, {})

    def _check(self, ckpt_path: str | None) -> None:
        check_choice("score_on", self.score_on, ("test", "val"))
        if ckpt_path not in (None, "last") or (ckpt_path and not self.options.get("default_root_dir")):
            raise UsageError("A sequence resumes with ckpt_path=last and its trainer.default_root_dir.")
        names = [*self.model.evaluation.text_metrics, "token_accuracy"]
        if not any(self.metric.startswith(f"{name}_") for name in names[2:-1]):  # a metric may return several scores
            check_choice("metric", self.metric, names)
        if not isinstance(self.model.builder.source.pretrained, str | None):
            raise UsageError("Each task loads the model anew. Give model.pretrained as a name or a folder.")
        if self.model.builder.exports_merged and any(isinstance(callback, EWC) for callback in self._callbacks()):
            raise UsageError(
                "This model's adapter is merged after each task, so EWC can't hold it. Start from an export."
            )
        if named := [stage for stage in ("train", "test", "predict") if self.data.sources[stage] is not None]:
            raise UsageError(f"A sequence takes its sets from the tasks. Remove data.{named[0]}.")
        if (
            self.options.get("barebones")
            or self.options.get("fast_dev_run")
            or self.options.get("enable_checkpointing") is False
        ):
            raise UsageError(
                "A sequence needs each task's files and checkpoints. Remove the option that turns them off."
            )
        for task in self.tasks:  # a bad row in the last task is found before the first is trained
            data = self.data.changed(replay=None)
            data.connect(self.model)
            stages = [stage for stage in ("train", "val", "test") if task.has(stage)]
            sets = {stage: data.read(task.as_set(), stage)[0] for stage in stages}
            if task is not self.tasks[-1] and task.name in self._replay(len(self.tasks)):
                data.remember(sets["train"])
                if self._generates:
                    generated_replay.check(sets["train"], self.model)
            if self.metric != "token_accuracy" and not sets[self.score_on].has_query.any():
                raise UsageError(f"The task {task.name} has no prompts to answer. Use the metric token_accuracy.")
        self._digests = [task.digest(self.score_on) for task in self.tasks]

    def _choose_folder(self) -> Path:
        backend = backend_for(self._trainer(0))
        if backend.forks:
            raise UsageError("A sequence can't fork for each task. Run it as a script or a command, with strategy ddp.")
        self._ranks = backend.world_size
        if given := self.options.get("default_root_dir"):
            return Path(given)
        if self._ranks > 1:
            raise UsageError(
                "On several ranks, a sequence needs a folder that all share. Set trainer.default_root_dir."
            )
        return folder.new_folder()

    def _settings(self) -> dict[str, Any]:
        """The options that decide the result."""
        names = (
            "max_epochs",
            "max_steps",
            "gradient_clip_val",
            "precision",
            "limit_train_batches",
            "limit_test_batches",
        )
        trainer = {name: self.options.get(name) for name in names}
        trainer["global_batch_size"] = (
            self.data.batch_size * self.options.get("accumulate_grad_batches", 1) * self._ranks
        )
        callbacks = {type(c).__name__: arguments_of(c) for c in self._callbacks() if is_ours(c)}
        if type(objective := self.model.arguments["objective"]).__module__.startswith("lit_ft."):
            callbacks["objective"] = arguments_of(objective)
        parts = {"model": self.model.options, "data": self.data.options, "trainer": trainer, **callbacks}
        found = {
            f"{part}.{name}": value
            for part, own in parts.items()
            for name, value in own.items()
            if name not in _COST_ONLY
        }
        return json.loads(json.dumps(to_serializable({**found, "seed": run_seed()})))

    def _open(self, may_change: bool) -> None:
        if not (self.folder / sequence_file.NAME).exists():
            if folder.holds_a_run(self.folder):
                raise UsageError(f"{self.folder} holds a run. Set another trainer.default_root_dir.")
            return
        stored, anew = sequence_file.read(self.folder), "Set another trainer.default_root_dir."
        count = len(stored["tasks"])
        if stored["tasks"] != [task.name for task in self.tasks[:count]] or stored["score_on"] != self.score_on:
            raise UsageError(
                f"{self.folder} holds the sequence {', '.join(stored['tasks'])}, scored on {stored['score_on']}. "
                f"To extend it, list those tasks first. Or: {anew}"
            )
        for task, stored_digest, digest in zip(self.tasks, stored["digests"], self._digests, strict=False):
            if stored_digest != digest:
                raise UsageError(f"The files of {task.folder} have changed since {self.folder} began. {anew}")
        then, now = stored["settings"], self._settings()
        changed = [name for name in {**then, **now} if name in then and _differs(then[name], now.get(name))]
        changed += [name for name in now if not any(old.startswith(name.partition(".")[0]) for old in then)]
        if changed and (not may_change or "model.pretrained" in changed):
            way_out = "" if "model.pretrained" in changed else " Or, for the tasks that are left, use ckpt_path=last."
            raise UsageError(f"{self.folder} holds a sequence with another {changed[0]}. {anew}{way_out}")
        self.measured = stored["measured"]

    def _callbacks(self) -> list[Callback]:
        return listed(self.options.get("callbacks"))

    def _run_folder(self, row: int) -> Path:
        return sequence_file.run_folder(self.folder, [task.name for task in self.tasks], row)

    def _model(self, row: int) -> CausalLM:
        gc.collect()  # a trainer and its model refer to each other, and the last task's must go first
        objective = copy.copy(self.model.arguments["objective"])  # it may hold on to a task's model
        if not row:
            return self.model.changed(objective=objective)
        config = self.model.arguments["config"] if self.model.builder.source.pretrained else None  # else it was whole
        return self.model.changed(
            pretrained=self._run_folder(row) / "model",
            revision=None,
            tokenizer=None,
            config=config,
            objective=objective,
        )

    def _trainer(self, row: int) -> Trainer:
        options: dict[str, Any] = copy.deepcopy({**self.options, "callbacks": self._callbacks()})
        options["max_epochs"], callbacks = default_epochs(options), options["callbacks"]
        callbacks += missing_writer(callbacks)
        for callback in list(callbacks):
            if isinstance(callback, EWC) and row > 1:
                callback.reference, callback.state = None, self._run_folder(row - 1) / state_file.NAME
            if isinstance(callback, LwF) and callback.wants_replay and not self._replay(row):
                callbacks.remove(callback)
        options.setdefault("logger", False)
        options["default_root_dir"] = self._run_folder(row)
        return Trainer(**options)

    def _replay(self, row: int) -> dict[str, Any]:
        sets = _by_name(self.data.sources["replay"], "reference")
        if self.data.replay_share is not None or any(isinstance(c, LwF) and c.wants_replay for c in self._callbacks()):
            for at, task in enumerate(self.tasks[: max(0, row - 1)], 1):
                sets[task.name] = str(self._run_folder(at) / generated_replay.NAME if self._generates else task.folder)
        return sets

    @property
    def _generates(self) -> bool:
        return self.data.replay_source == "generated"

    def _data(self, **options: Any) -> PlannedData:
        return self.data.changed(**options, **({"replay_source": "examples"} if self._generates else {}))

    def _generate_replay(self, row: int) -> None:
        if self._generates and row and not (self._run_folder(row) / generated_replay.NAME).exists():
            model, data = self._model(row), self._data()
            data.connect(model)
            [task] = data.read(self.tasks[row - 1].as_set(), "train")
            generated_replay.write(self._run_folder(row), task, model, data, self.options)

    def _train(self, row: int) -> None:
        task, replay = self.tasks[row - 1], self._replay(row)
        log.info(f"\nTask {row} of {len(self.tasks)}: {task.name}")
        val = _by_name(self.data.sources["val"], "val") | (
            task.as_set() if task.has("val") and not self.data.val_split else {}
        )
        share = self.data.replay_share
        if share is None and self.data.sources["replay"] is None:
            share = 0.0  # the memory is LwF's alone
        data = self._data(
            train=task.as_set(), val=val or None, replay=replay or None, replay_share=share if replay else None
        )
        self._trainer(row).fit(self._model(row - 1), datamodule=data, ckpt_path="last")

    def _score(self, row: int, tasks: list[Task]) -> None:
        sets = {task.name: task.files(self.score_on) for task in tasks}
        data = self._data(test=sets, val=None, replay=None, replay_share=None)
        trainer = self._trainer(row)
        trainer.test(self._model(row), datamodule=data, verbose=False)
        scores = summary.by_set(run_of(trainer).scores)
        for task in tasks:
            check_choice("metric", self.metric, scores.get(task.name, {}))
        self.measured[row].update(scores)
        log.info(summary.of_scores(run_of(trainer).scores))
        backend_for(trainer).on_rank_zero(self._write)

    def _contents(self) -> dict[str, Any]:
        names = [task.name for task in self.tasks]
        whole = [row for row in self.measured if all(self._is_scored(row, name) for name in names)]
        scores = [[round(row[name][self.metric], 6) for name in names] for row in whole]
        return {
            "tasks": names,
            "metric": self.metric,
            "score_on": self.score_on,
            "scores": scores,
            **sequence_file.figures(scores),
            "measured": self.measured,
            "digests": self._digests,
            "settings": self._settings(),
        }

    def _write(self) -> None:
        if self.config is not None:
            write_text(self.folder / "config.yaml", self.config)
        sequence_file.write(self.folder, self._contents())
        report.write_report(self.folder)

    def _finish(self) -> None:
        self._write()
        last, contents = self._run_folder(len(self.tasks)), self._contents()
        for name in ("model", "predictions"):
            if (last / name).is_dir():
                with atomic(self.folder / name) as draft:
                    shutil.copytree(last / name, draft)
        stages = ["the start", *contents["tasks"]]
        rows = [[stage, *map(summary.number, scores)] for stage, scores in zip(stages, contents["scores"], strict=True)]
        figures = [
            f"{name.replace('_', ' ')} {contents[name]:.4f}"
            for name in sequence_file.FIGURES
            if contents[name] is not None
        ]
        lines = [f"\n{self.metric}:", table(["after", *contents["tasks"]], rows), ", ".join(figures)]
        log.info("\n".join([*lines, f"Model:  {self.folder / 'model'}", f"Report: {self.folder / 'report.html'}"]))


def _differs(then: Any, now: Any) -> bool:
    """A later release may add a field to a group of options. Its default is None."""
    if isinstance(then, dict) and isinstance(now, dict):
        return any(_differs(then.get(name), now.get(name)) for name in {*then, *now})
    return then != now


def _by_name(given: Any, name: str) -> dict[str, Any]:
    """Sets that the user gave, in the form to which the tasks' can be added."""
    if given is None or type(given) is dict:
        return dict(given or {})
    several = isinstance(given, list | tuple) and not isinstance(given[0], Mapping)
    return {f"{name}_{number}": one for number, one in enumerate(given, 1)} if several else {name: given}
