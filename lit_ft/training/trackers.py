"""Giving experiment trackers more than the metrics: a run's options, its sample answers and its report."""

from collections.abc import Callable, Sequence
from pathlib import Path

import yaml
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lit_ft.common.console import log
from lit_ft.common.errors import first_line
from lit_ft.common.options import flatten_config
from lit_ft.reporting.changes import Table
from lit_ft.reporting.report import table_of_samples


def log_options(loggers: Sequence[Logger], config_text: str) -> None:
    """Give each logger the run's options, under the names of their flags."""
    config = flatten_config(yaml.safe_load(config_text))
    # A logger's own options may hold a key.
    options = {name: value for name, value in config.items() if not name.startswith("trainer.logger")}
    _for_each(loggers, "options", lambda logger: logger.log_hyperparams(options))


def log_results(loggers: Sequence[Logger], folder: Path, step: int, summary: str) -> None:
    """Give each tracker a finished run's sample answers and its report. TensorBoard gets `summary` for that."""
    if not loggers:
        return
    table = table_of_samples(folder)
    report = folder / "report.html"

    def send(logger: Logger) -> None:
        if isinstance(logger, WandbLogger):
            import wandb

            logger.log_table("samples", columns=table.columns, data=table.rows, step=step)
            logger.experiment.log({"report": wandb.Html(report.read_text(encoding="utf-8"), inject=False)})
        elif isinstance(logger, MLFlowLogger):
            # This is the form in which MLflow stores a table. Its `log_table` would append to a resumed run's.
            logger.experiment.log_dict(logger.run_id, {"columns": table.columns, "data": table.rows}, "samples.json")
            for path in (report, folder / "config.yaml"):
                logger.experiment.log_artifact(logger.run_id, str(path))
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_text("samples", _as_code_block(_as_text(table)), step)
            logger.experiment.add_text("summary", _as_code_block(summary), step)

    _for_each(loggers, "results", send)


def _for_each(loggers: Sequence[Logger], what: str, send: Callable[[Logger], None]) -> None:
    """Send something to each logger. A tracker that can't be reached costs the run only a warning."""
    for logger in loggers:
        try:
            send(logger)
        except Exception as error:  # each tracker has errors of its own
            log.warning(f"{type(logger).__name__} didn't take the run's {what}: {first_line(error)}.")


def _as_text(table: Table) -> str:
    """Return a table as a paragraph for each row."""
    paragraphs = [
        "\n".join(f"{name}: {cell}" for name, cell in zip(table.columns, row, strict=True)) for row in table.rows
    ]
    return "\n\n".join(paragraphs)


def _as_code_block(text: str) -> str:
    """Return Markdown that shows a text as it is."""
    return "\n".join(f"    {line}" for line in text.splitlines())
