"""The files that describe a run, and at its end the model and the report."""

from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lit_ft.common.console import count, log
from lit_ft.common.errors import UsageError, first_line
from lit_ft.common.files import NoRoom, write_text
from lit_ft.common.options import run_seed
from lit_ft.generation.predictor import Predictor
from lit_ft.reporting import folder, report, summary
from lit_ft.reporting.card import model_card
from lit_ft.training.config import config_text
from lit_ft.training.export import write_trained
from lit_ft.training.memory import cost
from lit_ft.training.run import Run, RunCallback

_SAMPLED_SETS, _SAMPLES_PER_SET, _SAMPLE_TOKENS = 3, 4, 48


class Results(RunCallback):
    def on_fit_start(self, *_: object) -> None:
        """A resumed model has its starting weights at this point too."""
        is_pretrained = self.run.module.builder.source.pretrained is not None
        self._before = _samples(self.run) if self.run.keeps_files and is_pretrained else []

    def on_train_start(self, *_: object) -> None:
        self.run.status = "running"
        if self.run.writes:
            write_text(self.run.folder / "config.yaml", config_text(self.run))
            for path in self.run.data.written:
                write_text(self.run.folder / path.name, path.read_text(encoding="utf-8"))
            write_run(self.run)

    def on_train_end(self, trainer: Trainer, *_: object) -> None:
        run, engine = self.run, self.run.module.engine
        skipped = [row["train/skipped"] for row in run.history.rows if "train/skipped" in row]
        if skipped and all(skipped):
            raise UsageError(
                f"The model has learnt nothing: the loss or gradient was not finite in {count(len(skipped), 'step')} "
                f"of {len(skipped):,}. Check the starting model with `lit-ft validate`, or try another precision."
            )
        if run.checkpoints is not None and run.keeps_files:
            run.checkpoints.save_if_new(run)
            run.checkpoints.finish(run)
        if run.export_from is not None:
            engine.load_weights(run.export_from.weights, run.export_from.path)
        if run.status == "running":
            run.status = f"finished after {count(trainer.global_step, 'step')}"
        if run.keeps_files:
            self._export()
            self._samples, run.cost = _samples(run), cost(run.module)
            for sample, before in zip(self._samples, self._before, strict=False):
                sample["before"] = before["prediction"] + "…" * before["cut"]

    def _export(self) -> None:
        run, builder = self.run, self.run.module.builder
        step = run.export_from.step if run.export_from else run.trainer.global_step
        is_adapter, template = builder.has_adapter and not builder.exports_merged, run.data.chat_template
        card = model_card(builder, is_adapter, step, run.history, run.facts(), template, run.module.options)
        try:
            write_trained(run.module.engine, run.folder / "model", template, card)
        except NoRoom as error:
            raise UsageError(f"{error} Then ckpt_path=last finishes the run.") from None

    def on_fit_end(self, *_: object) -> None:
        if self.run.writes:
            write_text(self.run.folder / "metrics.csv", self.run.history.text())
            write_run(self.run, self._samples)
            report.write_report(self.run.folder)
            log.info(summary.of_fit(self.run.folder))

    def teardown(self, *_: object, **__: object) -> None:
        if not self.run.is_fit and self.run.writes and (self.run.folder / "run.json").exists():
            report.write_report(self.run.folder)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        run = self.run
        if run.is_fit and run.backend.world_size == 1:  # other ranks may never join in
            run.checkpointer.settle()
        if run.status.startswith(("running", "stopped by")) and run.writes:
            run.status = run.status.replace("running", f"failed: {first_line(exception)}")
            with suppress(OSError):
                write_run(run)
                report.write_report(run.folder)


def write_run(run: Run, samples: list[dict[str, Any]] | None = None) -> None:
    data = [
        {
            "stage": stage,
            "name": one.name,
            "rows": one.row_count,
            "notes": [dict(zip(("action", "place", "cause"), note, strict=True)) for note in one.summary.notes],
        }
        for stage in ("train", "replay", "val")
        for one in run.data.sets.get(stage, [])
    ]
    state = {"status": run.status, "exported_step": run.export_from and run.export_from.step, "restarts": run.restarts}
    findings = {"cost": run.cost, "drift": run.drift, "leaks": run.data.leaks()}
    folder.write_run(run.folder, {**state, **findings, "data": data, "samples": samples or []})


def _samples(run: Run) -> list[dict[str, Any]]:
    """Answers to a few validation rows, or to training rows if there are none. All ranks call this together."""
    predictor, limit = (
        Predictor(run.module.engine, run.module.generation, run_seed()),
        run.module.generation["max_new_tokens"],
    )
    samples, limit = [], min(_SAMPLE_TOKENS, limit)
    for one in (run.data.sets["val"] or run.data.sets["train"])[:_SAMPLED_SETS]:
        few = one.first(_SAMPLES_PER_SET)
        of_ranks = run.backend.all_gather_object(predictor(run.data.eval_loader(few)[0], limit))
        for row in sorted((row for rows in of_ranks for row in rows), key=lambda row: row.number):
            shown = {name: getattr(row, name) for name in ("set", "id", "prompt", "prediction", "target")}
            shown["input"] = row.request.get("input")
            thumbnails = [image.thumbnail() for image in few.query(row.number, 0)[1].images]
            samples.append({**shown, "cut": len(row.token_ids) >= limit, "thumbnails": thumbnails})
    return samples
