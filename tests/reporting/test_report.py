import base64
import re
import xml.etree.ElementTree as ElementTree
from html.parser import HTMLParser
from pathlib import Path

import pytest
import yaml
from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger

from lit_ft import CausalLM, FineTuneData
from lit_ft.reporting.history import History
from tests import tiny
from tests.training.helpers import ROWS, KillAt, Killed, fit, history

SCRIPT = "<script>alert('$x^$')</script>"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_users_text_stays_text_and_the_report_needs_no_other_file(llama):
    rows = [{"id": SCRIPT, "prompt": f"P{SCRIPT}", "completion": f"C{SCRIPT}", SCRIPT: 1}]
    fit(llama, "run", data={"train": {SCRIPT: [*rows, {"text": ""}]}, "val": {SCRIPT: rows}, "bad_rows": "skip"})
    page = Page("run/report.html")
    assert "script" not in {tag for tag, _ in page.tags}
    assert all(
        text in page.text for text in (f"P{SCRIPT}", f"C{SCRIPT}", f"{SCRIPT} row 2: skipped: the text is empty")
    )
    sources = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert len(sources) == 4 and all(source.startswith("data:image/svg+xml;base64,") for source in sources)
    svgs = [ElementTree.fromstring(base64.b64decode(source.partition(",")[2])) for source in sources]
    drawn = "".join(text for svg in svgs for text in svg.itertext())
    assert all(text in drawn for text in (f"validation: {SCRIPT}", "Learning rate", "Gradient norm", "Tokens a second"))
    assert f"val/{SCRIPT}/loss" in history("run")[0]


@pytest.mark.slow
def test_a_killed_run_has_a_report(llama, cli):
    with pytest.raises(Killed):
        fit(llama, "run", [KillAt(6)])
    assert "failed: Killed" in Page("run/report.html").text
    Path("run/run.json").write_text(re.sub('"failed.*"', '"running"', Path("run/run.json").read_text()))
    with Path("run/metrics.csv").open("a") as stream:
        stream.write("7,1,0.5e")  # as SIGKILL may leave it
    assert cli("report", "run")[0] == 0
    assert "Running, or killed, after step 6" in Page("run/report.html").text
    assert "holds no run" in cli("report", "nowhere")[2]


def test_a_plain_trainer_is_enough(llama, cli, capsys):
    data = FineTuneData(train=tiny.write_jsonl("train.jsonl", ROWS))
    Trainer(max_epochs=1, accelerator="cpu").fit(CausalLM(llama, generation={"max_new_tokens": 1}), data)
    assert re.search(r"2/2 \[.* left, loss [\d.]+, [\d,]+ tokens/s\]", capsys.readouterr().err)
    [run] = Path("runs").iterdir()
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["init_args"]["train"] == "train.jsonl"
    assert (
        cli("fit", "-c", run / "config.yaml", "--trainer.default_root_dir=again", "--trainer.accelerator=cpu")[0] == 0
    )
    assert Path("again/model/model.safetensors").read_bytes() == (run / "model/model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_lightning_logger_gets_the_same_figures_at_the_same_steps(llama, no_plots):
    fit(llama, "run", logger=CSVLogger("logs", version=0), log_every_n_steps=1)
    logged = History.from_run_folder(Path("logs/lightning_logs/version_0")).records
    for name in ("train/loss", "val/val/loss", "lr/decay"):
        ours, theirs = ({row["step"]: row[name] for row in rows if name in row} for rows in (history("run"), logged))
        assert theirs == pytest.approx(ours, rel=1e-5)
