"""The callback that writes the files that describe a run, and at its end the model and the report."""

import math
import time
from contextlib import suppress
from typing import NotRequired, TypedDict

from lightning.pytorch import LightningModule, Trainer

from lit_ft.common.console import format_count, log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import DiskFullError, write_text
from lit_ft.common.options import run_seed
from lit_ft.data.sets import SequenceSet
from lit_ft.generation.checks import check_can_generate
from lit_ft.generation.predictor import Predictor
from lit_ft.reporting import folder, report, summary
from lit_ft.reporting.card import Trained, model_card
from lit_ft.reporting.changes import changes_of_run
from lit_ft.training import trackers
from lit_ft.training.checkpoints import checkpoints_of
from lit_ft.training.config import config_text
from lit_ft.training.export import write_trained
from lit_ft.training.fit_test import load_test_sets, score_test_sets
from lit_ft.training.memory import measure_cost
from lit_ft.training.record import record_at
from lit_ft.training.run import Run, RunCallback

_SAMPLED_SETS = 3
_SAMPLES_PER_SET = 4
_SAMPLE_TOKENS = 48
_SECONDS_BETWEEN_UPDATES = 30  # of `run.json`, during a fit


class Sample(TypedDict):
    """The model's answer to one row, as `run.json` holds it for the report."""

    set: str
    id: str | int
    prompt: str
    prediction: str
    target: str | None
    input: object
    """For a dialogue, the messages that were answered."""
    cut: bool
    """Whether the answer ran out of tokens."""
    thumbnails: list[str]
    before: NotRequired[str]
    """The starting model's answer."""


class Results(RunCallback):
    """Writes a fit's `config.yaml`, `run.json`, `metrics.csv`, exported model and report to the run's folder."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._next_update = 0.0
        self._scores_test_sets = False

    def setup(self, *_: object, stage: str) -> None:
        """Refuse generation settings that can't work, if a fit will generate, and read its test sets."""
        run = self.run
        if stage == "fit" and run.keeps_files and any(rows.has_query.any() for rows in _rows_to_sample(run)):
            check_can_generate(run.module.generation)
        self._scores_test_sets = stage == "fit" and load_test_sets(run)

    def on_fit_start(self, *_: object) -> None:
        """Log the options, and generate the starting model's answers, which the report shows beside the result's.

        This works for a resumed run too, because its checkpoint's weights are loaded only in `on_train_start`.
        """
        if self.run.writes and self.run.trainer.loggers:
            # TensorBoard keeps only the first options that it gets, and Lightning logs the module's next.
            trackers.log_options(self.run.trainer.loggers, config_text(self.run))

        is_pretrained = self.run.module.spec.source.pretrained is not None
        self._starting_samples = _generate_samples(self.run) if self.run.keeps_files and is_pretrained else []
        if self._scores_test_sets:
            self._test_starting_model()

    def _test_starting_model(self) -> None:
        """Add the starting model's test scores to the history, unless a resumed run has them or has lost that model."""
        run = self.run
        [start, *_] = run.history.fit_records
        has_scores = any(name.startswith("test/") for name in start)
        has_other_weights = run.resumed_from is not None and run.module.lineage.stages
        if not (has_scores or has_other_weights):
            start.update(score_test_sets(run, step=0, is_start=True))

    def on_train_start(self, *_: object) -> None:
        """Write the config, any data that the starting model generated, and a `run.json` with the status `running`."""
        run = self.run
        run.status = "running"
        if not run.writes:
            return

        write_text(run.folder / "config.yaml", config_text(run))
        for path in run.data.self_generated_files:
            write_text(run.folder / path.name, path.read_text(encoding="utf-8"))
        write_run_json(run)

    def between_steps(self, trainer: Trainer) -> None:
        """Now and then, put the objective's findings into `run.json`, for the report of a live or killed run."""
        run = self.run
        if not (run.writes and run.status) or time.monotonic() < self._next_update:
            return
        findings = run.module.objective.findings()
        if any(findings.values()):
            self._next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES
            with suppress(OSError):  # training goes on, and `metrics.csv` has its own warning
                write_run_json(run)

    def on_train_end(self, trainer: Trainer, *_: object) -> None:
        """Save the last checkpoint, export the model, and generate its samples."""
        run = self.run
        _refuse_if_all_steps_skipped(run)

        checkpoints = checkpoints_of(run)
        if checkpoints is not None and run.keeps_files:
            checkpoints.save_last(run)
        if run.export_from is not None:
            run.module.engine.load_weights(run.export_from.weights, run.export_from.path)
        if run.status == "running":
            run.status = f"finished after {format_count(trainer.global_step, 'step')}"
        if not run.keeps_files:
            return

        step = run.export_from.step if run.export_from else trainer.global_step
        self._export_model(step)  # first, so that nothing that goes wrong in the test can cost the model
        if self._scores_test_sets:
            run.history.records.append({"step": step, **score_test_sets(run, step, is_start=False)})
            run.backend.on_rank_zero(write_text, run.folder / "model/README.md", self._model_card(step))
        self._samples = _generate_samples(run)
        seconds = {"seconds": run.training_seconds} if math.isfinite(run.training_seconds) else {}
        run.findings["cost"] = measure_cost(run.module) | seconds
        run.findings["best"] = _best_step(run, step)
        for sample, before in zip(self._samples, self._starting_samples, strict=False):
            sample["before"] = before["prediction"] + ("…" if before["cut"] else "")

    def _model_card(self, step: int) -> str:
        """Return the card of the weights after a step."""
        run, spec = self.run, self.run.module.spec
        is_adapter = spec.has_adapter and not spec.exports_merged
        changes = changes_of_run(run.folder, run.history, step)
        trained = Trained(record_at(run, step), run.history, changes, run.facts(), run.module.options)
        return model_card(spec, is_adapter, run.data.chat_template, trained)

    def _export_model(self, step: int) -> None:
        """Write the trained model or adapter, with its model card, to `model/`."""
        run = self.run
        template, card = run.data.chat_template, self._model_card(step)
        try:
            write_trained(
                run.module.engine, run.folder / "model", template, run.module.generation, card, record_at(run, step)
            )
        except DiskFullError as error:
            raise UsageError(f"{error} Then ckpt_path=last finishes the run.") from None

    def on_fit_end(self, *_: object) -> None:
        """Write the metrics, the final `run.json` and the report, and log the summary."""
        run = self.run
        if run.writes:
            write_text(run.folder / "metrics.csv", run.history.text())
            write_run_json(run, self._samples)
            report.write_report(run.folder)
            text = summary.format_fit_summary(run.folder)
            log.info(text)
            trackers.log_results(run.trainer.loggers, run.folder, run.trainer.global_step, text)

    def teardown(self, *_: object, **__: object) -> None:
        """After a validation, test or prediction in an earlier fit's folder, write that fit's report again."""
        run = self.run
        if not run.is_fit and run.writes and (run.folder / "run.json").exists():
            report.write_report(run.folder)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Let a checkpoint that is being written finish, and record in the run's files that it failed or stopped."""
        run = self.run
        if run.is_fit and run.backend.world_size == 1:  # other ranks may never join in
            run.checkpointer.finish_pending_save()

        if run.status.startswith(("running", "stopped by")) and run.writes:
            run.status = run.status.replace("running", f"failed: {first_line(exception)}")
            with suppress(OSError):
                write_run_json(run)
                report.write_report(run.folder)


def write_run_json(run: Run, samples: list[Sample] | None = None) -> None:
    """Write `run.json`, which the report is made from: the status, callbacks' findings, data sets and samples."""
    data_sets = []
    for stage in ("train", "replay", "val"):
        for data in run.data.sets.get(stage, []):
            notes = [{"action": action, "place": place, "cause": cause} for action, place, cause in data.summary.notes]
            data_sets.append({"stage": stage, "name": data.name, "rows": data.row_count, "notes": notes})

    contents = {
        "status": run.status,
        "exported_step": run.export_from and run.export_from.step,
        "restarts": run.restarts,
        **run.module.objective.findings(),
        **run.module.evaluation.findings(),
        **run.findings,
        "leaks": run.data.leaked_rows(),
        "data": data_sets,
        "samples": samples or [],
    }
    folder.write_run(run.folder, contents)


def _best_step(run: Run, result_step: int) -> dict[str, object] | None:
    """Return the step with the best monitored score, beside the result's step and score, if any step was scored."""
    checkpoints = checkpoints_of(run)
    if checkpoints is None or checkpoints.best_step is None:
        return None
    score = checkpoints.monitor or "val/loss"
    values = [record[score] for record in run.history.fit_records if record["step"] == result_step and score in record]
    return {
        "score": score,
        "step": checkpoints.best_step,
        "value": checkpoints.best_model_score,
        "result_step": result_step,
        "result_value": values[-1] if values else None,
    }


def _refuse_if_all_steps_skipped(run: Run) -> None:
    """Raise an error if every step was skipped for a loss or gradient that was not finite."""
    skipped = [row["train/skipped"] for row in run.history.records if "train/skipped" in row]
    if skipped and all(skipped):
        raise UsageError(
            f"The model has learnt nothing: the loss or gradient was not finite in "
            f"{format_count(len(skipped), 'step')} of {len(skipped):,}. "
            "Check the starting model with `lit-ft validate`, or try another precision."
        )


def _rows_to_sample(run: Run) -> list[SequenceSet]:
    """Return the first rows of a few validation sets, or of training sets if there are none."""
    if not run.module.spec.generates:
        return []
    sets = run.data.sets["val"] or run.data.sets["train"]
    return [data.first(_SAMPLES_PER_SET) for data in sets[:_SAMPLED_SETS]]


def _generate_samples(run: Run) -> list[Sample]:
    """Return the model's answers to the rows that the report shows. All ranks call this together."""
    if not run.module.spec.generates:
        return []
    max_tokens = min(_SAMPLE_TOKENS, run.module.generation["max_new_tokens"])
    predictor = Predictor(run.module.engine, {**run.module.generation, "max_new_tokens": max_tokens}, run_seed())

    samples = []
    for first_rows in _rows_to_sample(run):
        by_rank = run.backend.all_gather_object(predictor(run.data.eval_loader(first_rows)[0]))
        predictions = [prediction for of_rank in by_rank for prediction in of_rank]

        for prediction in sorted(predictions, key=lambda prediction: prediction.number):
            _, encoded_prompt = first_rows.query(prediction.number, 0)  # for its images; the query is unused
            sample = Sample(
                set=prediction.set,
                id=prediction.id,
                prompt=prediction.prompt,
                prediction=prediction.prediction,
                target=prediction.target,
                input=prediction.request.get("input"),
                cut=len(prediction.token_ids) >= max_tokens,
                thumbnails=[image.thumbnail() for image in encoded_prompt.images],
            )
            samples.append(sample)
    return samples
