"""TensorBoard, MLflow and W&B get a run's metrics, options, sample answers and report. All run offline."""

import json
from pathlib import Path

import pytest

from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def fit(cli, llama):
    def run(*logger_options):
        rows = tiny.write_jsonl("my_rows.jsonl", [{**row, "prompt": "marked " + row["prompt"]} for row in tiny.rows(4)])
        options = [f"--model.pretrained={llama}", "--model.optim.lr=0.003", "--model.generation.max_new_tokens=1"]
        options += [f"--data.{stage}={rows}" for stage in ("train", "val", "test")]
        status, _, messages = cli("fit", *options, "--drift=false", "--trainer.default_root_dir=run", *logger_options)
        assert status == 0 and "didn't take" not in messages, messages

    return run


def test_tensorboard(fit):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    fit("--trainer.logger=TensorBoardLogger", "--trainer.logger.save_dir=board")
    events = accumulator.EventAccumulator("board/lightning_logs/version_0").Reload()
    assert [event.step for event in events.Scalars("test/my_rows/loss")] == [0, 1]
    assert b"marked" in events.Tensors("samples/text_summary")[0].tensor_proto.string_val[0]
    assert b"Run finished" in events.Tensors("summary/text_summary")[0].tensor_proto.string_val[0]
    assert "data.train: my_rows.jsonl" in Path("board/lightning_logs/version_0/hparams.yaml").read_text()


def test_mlflow(fit, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    uri = f"sqlite:///{Path('mlflow.db').resolve()}"
    fit(
        "--trainer.logger=MLFlowLogger",
        f"--trainer.logger.tracking_uri={uri}",
        f"--trainer.logger.artifact_location={Path.cwd()}/files",
    )
    client = mlflow.MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    assert (run.data.params["model.optim.lr"], run.data.params["data.train"]) == ("0.003", "my_rows.jsonl")
    assert {"train/loss", "val/my_rows/loss", "test/my_rows/exact_match"} <= run.data.metrics.keys()
    [report] = Path("files").rglob("report.html")
    assert report.read_text() == Path("run/report.html").read_text()
    assert "marked" in json.loads(report.with_name("samples.json").read_text())["data"][0][2]


def test_wandb(fit, monkeypatch):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    try:
        fit("--trainer.logger=WandbLogger", "--trainer.logger.offline=true")
        assert wandb.run.config["model.optim.lr"] == 0.003 and "test/my_rows/loss" in dict(wandb.run.summary)
    finally:
        wandb.teardown()
    [table], [report] = (list(Path("wandb").glob(f"offline-*/files/media/{kind}/*")) for kind in ("table", "html"))
    assert "marked" in table.read_text() and "Gained and lost" in report.read_text()


def test_a_tracker_that_fails_costs_only_a_warning(capsys):
    from lightning.pytorch.loggers import CSVLogger

    from lit_ft.training.trackers import log_options

    class Away(CSVLogger):
        def log_hyperparams(self, options):
            raise ConnectionError("no route")

    log_options([Away(".")], "seed_everything: 0")
    assert "Away didn't take the run's options: no route" in capsys.readouterr().err
