"""The callback that writes the files that describe a run, and at its end the model and the report."""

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
from lit_ft.reporting.card import model_card
from lit_ft.training.checkpoints import checkpoints_of
from lit_ft.training.config import config_text
from lit_ft.training.export import write_trained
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

    def setup(self, *_: object, stage: str) -> None:
        """Refuse generation settings that can't work, if a fit will generate, before any weights load."""
        run = self.run
        if stage == "fit" and run.keeps_files and any(rows.has_query.any() for rows in _rows_to_sample(run)):
            check_can_generate(run.module.generation)

    def on_fit_start(self, *_: object) -> None:
        """Generate the starting model's answers, which the report shows beside the trained model's.

        This works for a resumed run too, because its checkpoint's weights are loaded only in `on_train_start`.
        """
        is_pretrained = self.run.module.spec.source.pretrained is not None
        self._starting_samples = _generate_samples(self.run) if self.run.keeps_files and is_pretrained else []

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

        self._export_model()
        self._samples = _generate_samples(run)
        run.findings["cost"] = measure_cost(run.module)
        for sample, before in zip(self._samples, self._starting_samples, strict=False):
            sample["before"] = before["prediction"] + ("…" if before["cut"] else "")

    def _export_model(self) -> None:
        """Write the trained model or adapter, with its model card, to `model/`."""
        run = self.run
        spec = run.module.spec
        step = run.export_from.step if run.export_from else run.trainer.global_step
        is_adapter = spec.has_adapter and not spec.exports_merged
        template = run.data.chat_template
        card = model_card(spec, is_adapter, step, run.history, run.facts(), template, run.module.options)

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
            log.info(summary.format_fit_summary(run.folder))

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
        **run.findings,
        "leaks": run.data.leaked_rows(),
        "data": data_sets,
        "samples": samples or [],
    }
    folder.write_run(run.folder, contents)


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
    sets = run.data.sets["val"] or run.data.sets["train"]
    return [data.first(_SAMPLES_PER_SET) for data in sets[:_SAMPLED_SETS]]


def _generate_samples(run: Run) -> list[Sample]:
    """Return the model's answers to the rows that the report shows. All ranks call this together."""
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
